"""Write this Python to stdout as a tar archive. It runs on the host or in `python_image`.

The archive includes the dynamic loader and shared libraries, so it runs in any image.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

EXCLUDED_PATHS = re.compile(
    r"/(tests?|idlelib|tkinter|turtledemo|ensurepip|lib2to3|pydoc_data|config-[^/]*"
    r"|(site|dist)-packages|sitecustomize.py|_tkinter[^/]*|[^/]*\.opt-\d\.pyc)$"
)


def find_loader() -> str:
    return str(re.findall(r"/\S*/ld-[^/\s]*\.so\S*", Path("/proc/self/maps").read_text())[0])


def find_libraries(binary: Path) -> dict[str, str]:
    listing = subprocess.run([find_loader(), "--list", binary], capture_output=True, text=True)
    return dict(re.findall(r"([^\s/]+) => (/.*) \(0x", listing.stdout))


def filter_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.uid = entry.gid = 0
    entry.mode = 0o755
    return None if EXCLUDED_PATHS.search(entry.name) else entry


def main() -> None:
    executable = Path(sys.executable).resolve()
    stdlib = Path(os.__file__).parent
    shared_objects = {"ld.so": find_loader()}
    for binary in [executable, *stdlib.glob("lib-dynload/*.so")]:
        if not EXCLUDED_PATHS.search(str(binary)):
            shared_objects.update(find_libraries(binary))
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as archive:
        archive.add(executable, "bin/python3", filter=filter_entry)
        archive.add(stdlib, f"{stdlib.parent.name}/{stdlib.name}", filter=filter_entry)
        for name, path in shared_objects.items():
            archive.add(path, f"shared/{name}", filter=filter_entry)


if __name__ == "__main__":
    main()
