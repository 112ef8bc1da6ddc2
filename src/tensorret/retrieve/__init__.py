"""First stages, which score a whole collection."""
