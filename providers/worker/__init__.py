"""The code that runs in the target. It needs only Python 3.8 and its standard library."""
