"""Features and their catalogue on disk."""
