"""Finds, loads and runs plugins. A confined plugin imports this module, so it stays empty."""
