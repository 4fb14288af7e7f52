"""Git for sync. The repository is untrusted, so only a confined compartment does this."""

from __future__ import annotations

import json
import os
import select
import signal
from contextlib import suppress

from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.portable.git.index_writer import write_new_file
from seamkit.providers.portable.git.repository import find_common_directory, find_git_directory
from seamkit.providers.portable.git.state import GitCommandError, RepositoryLost, StateReader
from seamkit.providers.portable.git.state_writer import CHANGED, apply_changes
from seamkit.providers.portable.protocol.messages.git import (
    GIT_APPLY_CHANGES,
    GIT_READ_STATE,
    GIT_RUN,
    MAX_GIT_STDERR_LENGTH,
    GitApplyReply,
    GitApplyRequest,
    GitReply,
    GitRequest,
    GitStateReply,
    GitStateRequest,
)
from seamkit.providers.worker.calls import CallContext, handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Callable

_CANCEL_POLL_INTERVAL = 0.2
_MARKER_NAME = "seamkit-id"
_GIT_OPTIONS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=")


class _Repository:
    def __init__(self, call: CallContext, working_tree: str, env: dict[str, str]) -> None:
        self.call = call
        self.cursor = ""
        self._working_tree = working_tree
        self._env = env
        gitdir = find_git_directory(working_tree) or f"{working_tree}/.git"
        self.reader = StateReader(gitdir, find_common_directory(gitdir), self._run_git)

    def read_marker(self) -> str:
        path = f"{find_git_directory(self._working_tree)}/{_MARKER_NAME}"
        return (read_file(path, 64) or b"").decode(errors="replace")

    def write_marker(self, marker: str) -> None:
        path = f"{self.reader.gitdir}/{_MARKER_NAME}"
        with suppress(OSError):  # A git directory that is read-only cannot be replaced.
            with suppress(FileNotFoundError):
                os.unlink(path)
            write_new_file(path, marker.encode())

    def _run_git(
        self, *arguments: str, input: bytes = b"", env: Mapping[str, str] | None = None
    ) -> bytes:
        chunks: list[bytes] = []
        env = {**self._env, **(env or {})}
        reply = _run_git(
            self.call, self._working_tree, arguments, env, iter([input]), chunks.append
        )
        if reply["outcome"] != "succeeded":
            raise GitCommandError(reply["stderr"].strip())
        return b"".join(chunks)


_repositories: dict[str, _Repository] = {}


@handles(GIT_RUN)
def run_git(call: CallContext, request: GitRequest) -> GitReply:
    working_tree = _get_working_tree(call, request["repository_path"])
    input_chunks = iter(call.receive, b"")
    return _run_git(
        call, working_tree, request["arguments"], request["env"], input_chunks, call.send
    )


@handles(GIT_READ_STATE)
def read_state(call: CallContext, request: GitStateRequest) -> GitStateReply:
    working_tree = _get_working_tree(call, request["repository_path"])
    reply = GitStateReply(outcome="changes", error="", cursor="", marker="")
    repository = _repositories.get(working_tree)
    if repository is None or not request["cursor"] or repository.cursor != request["cursor"]:
        if _find_git(request["env"]) is None:
            reply["outcome"] = "no_git"
            return reply
        repository = _repositories[working_tree] = _Repository(call, working_tree, request["env"])
        reply["outcome"] = "whole_state"
    repository.call, reader = call, repository.reader
    if request["new_marker"]:
        repository.write_marker(request["new_marker"])
    try:
        reader.refresh()
    except RepositoryLost:
        reply["outcome"] = "lost" if os.path.isdir(working_tree) else "no_working_tree"
    except (GitCommandError, OSError) as error:
        reply["outcome"], reply["error"] = "failed", str(error)
    else:
        if reader.changed_keys or not repository.cursor:
            repository.cursor = os.urandom(8).hex()
            changes = {key: reader.values.get(key, "") for key in reader.changed_keys}
            reader.changed_keys.clear()
            call.send(json.dumps(changes).encode(), buffered=True)
    reply["cursor"], reply["marker"] = repository.cursor, repository.read_marker()
    return reply


@handles(GIT_APPLY_CHANGES)
def apply_state_changes(call: CallContext, request: GitApplyRequest) -> GitApplyReply:
    changes = json.loads(b"".join(iter(call.receive, b"")))
    working_tree = _get_working_tree(call, request["repository_path"])
    repository = _repositories.get(working_tree) or _Repository(call, working_tree, request["env"])
    repository.call = call
    failures = dict.fromkeys(changes, CHANGED)
    try:
        if repository.read_marker() == request["marker"]:
            with suppress(RepositoryLost):
                failures = apply_changes(repository.reader, changes)
    except (GitCommandError, OSError) as error:
        return GitApplyReply(error=str(error) or "git failed")
    call.send(json.dumps(failures).encode(), buffered=True)
    return GitApplyReply(error="")


def _get_working_tree(call: CallContext, repository_path: str) -> str:
    return os.path.normpath(os.path.join(call.workspace, repository_path))


def _find_git(env: Mapping[str, str]) -> str | None:
    candidates = (os.path.join(directory, "git") for directory in os.get_exec_path(env))
    return next((path for path in candidates if os.access(path, os.X_OK)), None)


def _run_git(
    call: CallContext,
    working_tree: str,
    arguments: Sequence[str],
    env: dict[str, str],
    input_chunks: Iterator[bytes],
    write_output: Callable[[bytes], None],
) -> GitReply:
    executable, gitdir = _find_git(env), find_git_directory(working_tree)
    if executable is None or gitdir is None:
        return GitReply(outcome="unavailable", stderr="git is not installed, or .git is missing")
    location = ["-C", working_tree, f"--git-dir={gitdir}", f"--work-tree={working_tree}"]
    argv = [executable, *location, *_GIT_OPTIONS, *arguments]
    process = _Process(argv, env)
    try:
        stderr = process.communicate(call, input_chunks, write_output)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    finally:
        wait_status = process.wait()
    return GitReply(
        outcome="failed" if wait_status else "succeeded", stderr=stderr.decode(errors="replace")
    )


class _Process:
    """A child in a new process group, with a pipe for each standard stream."""

    def __init__(self, argv: list[str], env: dict[str, str]) -> None:
        child_stdin_fd, self._stdin_fd = os.pipe()
        self._stdout_fd, child_stdout_fd = os.pipe()
        self._stderr_fd, child_stderr_fd = os.pipe()
        self._open_fds = [self._stdin_fd, self._stdout_fd, self._stderr_fd]
        child_fds = (child_stdin_fd, child_stdout_fd, child_stderr_fd)
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(child_fds)]
        try:
            self.pid = os.posix_spawn(argv[0], argv, env, file_actions=actions, setpgroup=0)
        except OSError:
            self._close_pipes(*self._open_fds)
            raise
        finally:
            for fd in child_fds:
                os.close(fd)
        os.set_blocking(self._stdin_fd, False)

    def communicate(
        self,
        call: CallContext,
        input_chunks: Iterator[bytes],
        write_output: Callable[[bytes], None],
    ) -> bytes:
        """Transfer stdin and stdout until the pipes close, and return the tail of stderr."""
        stderr, pending_input = b"", memoryview(b"")
        while self._open_fds:
            call.poll_frames()
            output_fds = [fd for fd in self._open_fds if fd != self._stdin_fd]
            input_fds = [fd for fd in self._open_fds if fd == self._stdin_fd]
            readable, writable, _ = select.select(output_fds, input_fds, [], _CANCEL_POLL_INTERVAL)
            if writable:
                pending_input = self._write_input(
                    pending_input or memoryview(next(input_chunks, b""))
                )
            for fd in readable:
                data = os.read(fd, READ_CHUNK_SIZE)
                if not data:
                    self._close_pipes(fd)
                elif fd == self._stdout_fd:
                    write_output(data)
                else:
                    stderr = (stderr + data)[-MAX_GIT_STDERR_LENGTH:]
        return stderr

    def wait(self) -> int:
        self._close_pipes(*self._open_fds)
        return os.waitpid(self.pid, 0)[1]

    def _write_input(self, data: memoryview) -> memoryview:
        """Return the rest of `data`. Empty `data` closes stdin."""
        with suppress(BrokenPipeError):
            if data:
                return data[os.write(self._stdin_fd, data) :]
        self._close_pipes(self._stdin_fd)
        return memoryview(b"")

    def _close_pipes(self, *fds: int) -> None:
        for fd in fds:
            self._open_fds.remove(fd)
            os.close(fd)
