"""Check whether an image's Python can run the worker. This script runs in the image.

On success, print the real paths of the interpreter and of the first argument, separated by NUL.
"""

import os
import sys

# The worker's imports that a minimal build or a distribution's packaging can omit.
REQUIRED_MODULES = (
    "binascii bisect ctypes fcntl grp hashlib json pwd re resource select selectors signal socket "
    "struct termios zlib"
)

if __name__ == "__main__" and sys.version_info >= (3, 8):
    for name in REQUIRED_MODULES.split():
        __import__(name)
    real_paths = map(os.path.realpath, (sys.executable, sys.argv[1]))
    sys.stdout.buffer.write(b"\0".join(map(os.fsencode, real_paths)))
