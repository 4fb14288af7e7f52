"""The blocking API: the async API, run on an event loop in a dedicated thread."""
