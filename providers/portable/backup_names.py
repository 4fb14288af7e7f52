"""The names under which editors and other programs keep a second version of a file."""

from __future__ import annotations

import re

BACKUP_SUFFIX_REGEX = (
    r"(?:~|#|\.~[0-9]+~|___jb_[a-z]+___|\.(?:sw[a-px]|swpx|kate-swp|un~|bak|backup|old|orig|rej"
    r"|new|save(?:\.[0-9]+)?|vsctmp|crswap|te?mp(?:[.-][^/]*)?|[0-9]{6,}))"
)
"""What a program appends to a file's name. It may also prepend "." or "#"."""

RSYNC_SUFFIX_REGEX = r"\.[0-9A-Za-z]{6}"
"""What rsync appends to a file's name. It always prepends "."."""

_BACKUP_NAME_REGEX = (
    rf"(?s)(.+?){BACKUP_SUFFIX_REGEX}|\.#(.+)|\.(.+){RSYNC_SUFFIX_REGEX}"  # One group matches.
)
_TEMPORARY_NAME_REGEX = r"""(?sx)
    sed[0-9A-Za-z]{6}                                        # sed -i
    | \.![0-9]+!.+                                           # sed -i on macOS
    | \.goutputstream-\w+                                    # GLib
    | \.subl\w+\.tmp                                         # Sublime Text
    | (?:\.?tmp[.-]?|\.temp-)[0-9A-Za-z_-]{6,}(?:\.tmp)?     # mktemp and the tempfile libraries
    | (?![A-Z]?[a-z]+\Z|[A-Z]+\Z)[0-9A-Za-z]{8}              # perl -i
    | .*(?:~|\.te?mp)
"""


class BackupNames:
    """A class, so that the worker, which needs only the constants, compiles no regex."""

    def __init__(self) -> None:
        self._backup_pattern = re.compile(_BACKUP_NAME_REGEX)
        self._temporary_pattern = re.compile(_TEMPORARY_NAME_REGEX)

    def get_original_names(self, name: str) -> tuple[str, ...]:
        """Return the names of the files of which `name` may be a backup or a swap file."""
        match = self._backup_pattern.fullmatch(name)
        if match is None:
            return ()
        stem = match[1] or match[2] or match[3]
        return (stem, stem[1:]) if stem[0] in ".#" and stem[1:] else (stem,)

    def is_temporary_name(self, name: str) -> bool:
        """Return whether `name` is typical of a file that will be renamed over another."""
        return self._temporary_pattern.fullmatch(name) is not None
