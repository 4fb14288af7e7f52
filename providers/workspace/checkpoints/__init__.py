"""Checkpoints of the workspace, stored on the host."""
