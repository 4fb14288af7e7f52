"""The requests and replies of each operation, and the `Operation` constants that pair them."""
