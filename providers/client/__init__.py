"""The host's end of the stream to a worker."""
