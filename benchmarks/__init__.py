"""Benchmarks and load tests. Run one as a module: `python -m benchmarks.soak`."""
