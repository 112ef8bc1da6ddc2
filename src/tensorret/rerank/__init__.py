"""Later stages: pair scorers and ranking refiners."""
