"""Scanning, packing and extracting directory trees. The host and the worker run the same code."""
