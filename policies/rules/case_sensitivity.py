"""Find out, without writing, whether a directory's file system ignores the case of names."""

import os
import sys


def is_case_insensitive(directory: str) -> bool:
    """Look up an entry of `directory`, or else `directory` itself, under a name of another case."""
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if (result := _probe_name(directory, entry.name)) is not None:
                    return result
    except OSError:
        pass
    result = _probe_name(*os.path.split(directory))
    return sys.platform == "darwin" if result is None else result


def _probe_name(directory: str, name: str) -> bool | None:
    """Return None if the result is inconclusive."""
    other_name = name.swapcase()
    if other_name == name or not name.isascii():
        return None
    try:
        if not os.path.lexists(os.path.join(directory, other_name)):
            return False if os.path.lexists(os.path.join(directory, name)) else None
        # Inode numbers are not compared, because FUSE may report one for each spelling.
        return other_name not in os.listdir(directory)
    except OSError:
        return None
