"""File operations: reading, atomic writing, editing, walking and search."""
