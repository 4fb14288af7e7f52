"""Starting a program as the leader of a new session, with libc's `posix_spawn`.

`os.posix_spawn(setsid=True)` exists only if Python was compiled against a recent C library, which
portable builds are not. ctypes calls the library that is loaded, so every build avoids `fork`,
which takes more than twice as long.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import signal
import sys

from seamkit.providers.worker.syscalls import libc

POSIX_SPAWN_SETSIGDEF = 0x04
POSIX_SPAWN_SETSIGMASK = 0x08
POSIX_SPAWN_SETSID = 0x400 if sys.platform == "darwin" else 0x80

# Large enough for the opaque structures of glibc, musl and macOS, of which the largest has 336
# bytes. A `sigset_t` has at most 128.
_OpaqueStruct = ctypes.c_uint64 * 64
_ALL_SIGNALS = b"\xff" * 128
_NO_SIGNALS = bytes(128)


class Redirections:
    """The descriptors that the child sets up before `exec`."""

    def __init__(self) -> None:
        self.terminal_path: str | None = None
        """Opened as descriptor 0 after `setsid`, which makes it the controlling terminal."""
        self.duplicates: list[tuple[int, int]] = []
        """The arguments of each `dup2` call that follows."""


def spawn_session_leader(
    path: str, argv: list[str], env: dict[str, str], redirections: Redirections
) -> int:
    """Start the program at `path` with no signal ignored or blocked, and return its pid.

    Raises:
        OSError: `exec` failed. A script without a `#!` line fails with ENOEXEC.
    """
    attributes = _get_spawn_attributes()
    if attributes is None:
        return _fork_session_leader(path, argv, env, redirections)
    c_argv = _encode_string_array(argv)
    c_env = _encode_string_array([f"{name}={value}" for name, value in env.items()])
    pid, actions = ctypes.c_int(), _OpaqueStruct()
    _check_error(libc.posix_spawn_file_actions_init(actions))
    try:
        _add_file_actions(actions, redirections)
        c_path = os.fsencode(path)
        error_number = libc.posix_spawn(
            ctypes.byref(pid), c_path, actions, attributes, c_argv, c_env
        )
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
    _check_error(error_number, path)
    return pid.value


@functools.lru_cache(maxsize=None)
def _get_spawn_attributes() -> ctypes.Array[ctypes.c_uint64] | None:
    """Return the `posix_spawnattr_t` of every spawn, or None if libc lacks POSIX_SPAWN_SETSID."""
    attributes = _OpaqueStruct()
    _check_error(libc.posix_spawnattr_init(attributes))
    _check_error(libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS))
    _check_error(libc.posix_spawnattr_setsigmask(attributes, _NO_SIGNALS))
    flags = POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID
    return None if libc.posix_spawnattr_setflags(attributes, flags) else attributes


def _add_file_actions(actions: ctypes.Array[ctypes.c_uint64], redirections: Redirections) -> None:
    if redirections.terminal_path:
        path = os.fsencode(redirections.terminal_path)
        _check_error(libc.posix_spawn_file_actions_addopen(actions, 0, path, os.O_RDWR, 0))
    for source_fd, target_fd in redirections.duplicates:
        _check_error(libc.posix_spawn_file_actions_adddup2(actions, source_fd, target_fd))


def _encode_string_array(strings: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    """Return `strings` as a NULL-terminated `char *[]`."""
    encoded = os.fsencode("\0".join(strings)).split(b"\0") if strings else []
    if len(encoded) != len(strings):  # C would truncate the string at the NUL.
        raise ValueError("an argument or environment variable contains a NUL character")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _check_error(error_number: int, path: str | None = None) -> None:
    """The `posix_spawn` functions return an error number instead of setting `errno`."""
    if error_number:
        raise OSError(error_number, os.strerror(error_number), path)


def _fork_session_leader(
    path: str, argv: list[str], env: dict[str, str], redirections: Redirections
) -> int:
    """Spawn on glibc before 2.26 (CentOS 7), whose `posix_spawn` cannot create a session."""
    error_reader, error_writer = os.pipe()  # A successful `exec` closes it without writing.
    try:
        try:
            pid = os.fork()
            if not pid:
                try:
                    _exec_session_leader(path, argv, env, redirections)
                except BaseException as error:
                    os.write(error_writer, b"%d" % (getattr(error, "errno", None) or errno.EINVAL))
                finally:
                    os._exit(127)
        finally:
            os.close(error_writer)
        error_number = int(os.read(error_reader, 16) or 0)
    finally:
        os.close(error_reader)
    if error_number:
        os.waitpid(pid, 0)
    _check_error(error_number, path)
    return pid


def _exec_session_leader(
    path: str, argv: list[str], env: dict[str, str], redirections: Redirections
) -> None:
    os.setsid()
    for signal_number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if redirections.terminal_path:
        os.dup2(os.open(redirections.terminal_path, os.O_RDWR), 0)
    for source_fd, target_fd in redirections.duplicates:
        os.dup2(source_fd, target_fd)
    os.execve(path, argv, env)
