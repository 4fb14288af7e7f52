"""Where things run. A provider starts the worker in a target; the seams speak to it."""
