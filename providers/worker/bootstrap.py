"""The first stage, sent as source. It receives the other modules and starts the supervisor.

1. The first stage sends `GREETING_MARKER` and its bytecode magic number.
2. The host sends a packet: a format byte, then a marshalled dict of modules by name.
3. For `SOURCE_TO_CACHE`, the first stage returns a packet with the bytecode that it compiled.

A packet starts with its size, in `SIZE_PREFIX_LENGTH` big-endian bytes.
"""

from __future__ import annotations

import _socket
import binascii
import gc
import marshal
import os
import sys
from importlib import machinery  # Importing a name from it would also import `warnings`.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any

GREETING_MARKER = b"\0seamkit worker\0"
SIZE_PREFIX_LENGTH = 4
BYTECODE, SOURCE, SOURCE_TO_CACHE = b"b", b"s", b"c"
WORKER_PACKAGE = "seamkit.providers.worker"


class Base64Codec:
    """Lines of base64, for a transport that is not 8-bit clean."""

    def __init__(self) -> None:
        self._partial_line = b""

    def decode(self, data: bytes) -> bytes:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return b"".join(map(binascii.a2b_base64, lines))

    def encode(self, data: bytes | memoryview) -> bytes:
        return binascii.b2a_base64(data)


class BundleImporter:
    """Imports from a dict that maps each module's name to (is_package, source or code)."""

    def __init__(self, modules: dict[str, tuple[bool, bytes | CodeType]]) -> None:
        self.modules = modules
        self.imported_modules: dict[str, tuple[bool, CodeType]] = {}

    def find_spec(
        self, name: str, path: object, target: object = None
    ) -> machinery.ModuleSpec | None:
        if name not in self.modules:
            return None
        loader: Any = self
        return machinery.ModuleSpec(name, loader, is_package=self.modules[name][0])

    def create_module(self, spec: machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        is_package, code = self.modules[name]
        if isinstance(code, bytes):
            code = compile(code, name, "exec", dont_inherit=True, optimize=2)
        self.imported_modules[name] = is_package, code
        exec(code, vars(module))


def build_packet(body: bytes) -> bytes:
    return len(body).to_bytes(SIZE_PREFIX_LENGTH, "big") + body


def _receive_packet(codec: Base64Codec | None) -> tuple[bytes, bytes]:
    """Return the body of the host's packet, and the bytes that were read after it."""
    data = bytearray()
    end = SIZE_PREFIX_LENGTH
    while len(data) < end:
        chunk = os.read(0, 1 << 18)
        if not chunk:
            sys.exit()
        data += codec.decode(chunk) if codec else chunk
        end = SIZE_PREFIX_LENGTH + int.from_bytes(data[:SIZE_PREFIX_LENGTH], "big")
    return bytes(data[SIZE_PREFIX_LENGTH:end]), bytes(data[end:])


def _send_to_host(data: bytes, codec: Base64Codec | None) -> None:
    # The newline ends any partial line that a login script printed.
    remaining = memoryview(b"\n" + codec.encode(data) if codec else data)
    while remaining:
        remaining = remaining[os.write(1, remaining) :]


def _switch_to_socket(path: str) -> None:
    """Move stdin and stdout to the socket at `path`, if the host listens there."""
    connection = _socket.socket(_socket.AF_UNIX)
    if not connection.connect_ex(path):
        os.write(1, b"\n")  # Tells the host that the stream continues on the socket.
        os.dup2(connection.fileno(), 0)
        os.dup2(connection.fileno(), 1)
    connection.close()


def _load_worker(codec: Base64Codec | None) -> bytes:
    """Import every module of the worker, and return the bytes that followed the host's packet."""
    body, initial_data = _receive_packet(codec)
    importer = BundleImporter(marshal.loads(body[1:]))
    sys.meta_path.insert(0, importer)
    for name in importer.modules:
        if name.startswith(WORKER_PACKAGE):
            __import__(name)
    sys.meta_path.remove(importer)
    if body[:1] == SOURCE_TO_CACHE:
        _send_to_host(build_packet(marshal.dumps(importer.imported_modules)), codec)
    return initial_data


def main() -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("this Python is " + sys.version.split()[0])
    if os.isatty(0):
        sys.exit("A terminal would change the stream. Ask for none: ssh -T, or no -t.")
    gc.disable()  # Loading creates many objects and little garbage. The supervisor enables it.
    if sys.argv[-1].startswith("socket="):
        _switch_to_socket(sys.argv[-1].partition("=")[2])
    codec = Base64Codec() if "printable" in sys.argv else None
    _send_to_host(GREETING_MARKER + sys.modules["_frozen_importlib_external"].MAGIC_NUMBER, codec)
    initial_data = _load_worker(codec)
    sys.modules[WORKER_PACKAGE + ".supervisor"].run_supervisor(codec, initial_data)


if __name__ == "__main__":
    main()
