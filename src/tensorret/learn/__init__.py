"""Models learned from a collection."""
