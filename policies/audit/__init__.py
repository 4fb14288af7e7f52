"""The audit log: one JSON record for the start and the end of each call."""
