"""Images, folders, tables and benchmark ground truth."""
