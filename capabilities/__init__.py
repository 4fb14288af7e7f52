"""The seams' protocols, data types and errors. No I/O."""
