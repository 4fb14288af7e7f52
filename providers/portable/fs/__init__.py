"""File system primitives that are safe in a tree that the sandbox controls."""
