"""Finding the changes of a directory tree from file system events."""
