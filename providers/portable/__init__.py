"""Code that both the host and the worker import. Python 3.8, standard library only."""
