"""The protocol between the host and the worker."""
