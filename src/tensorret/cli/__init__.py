"""The command line: configuration in, tables and exit codes out."""
