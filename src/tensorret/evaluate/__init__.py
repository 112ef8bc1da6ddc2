"""Average precision, precision and recall."""
