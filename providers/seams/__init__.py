"""The fs, subprocess and shell seams, implemented once for all providers over the worker."""
