"""Operations on the sandbox's git repositories. `portable.git.state` describes the values.

The state operations run in the compartment's own process, which keeps each repository's last
state. They can block, so the host uses a compartment that serves nothing else.
"""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Operation, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

MAX_GIT_STDERR_LENGTH = 2000


class GitRequest(TypedDict):
    repository_path: str
    arguments: list[str]
    env: dict[str, str]


class GitReply(TypedDict):
    outcome: Literal["succeeded", "failed", "unavailable"]
    """It is "unavailable" if git is not installed or the repository does not exist."""
    stderr: str


class GitStateRequest(TypedDict):
    repository_path: str
    env: dict[str, str]
    cursor: str
    """From the previous reply. If the worker does not know it, the output has the whole state."""
    new_marker: str
    """Unless it is empty, it is written to the git directory first."""


class GitStateReply(TypedDict):
    outcome: Literal["changes", "whole_state", "failed", "lost", "no_working_tree", "no_git"]
    error: str
    cursor: str
    marker: str
    """Identifies the git directory, so that one which replaced it is not read as a change."""


class GitApplyRequest(TypedDict):
    repository_path: str
    env: dict[str, str]
    marker: str


class GitApplyReply(TypedDict):
    error: str
    """If it is not empty, there is no output."""


GIT_RUN = Operation("git_run", GitRequest, GitReply, in_executor=True)
"""Run git on a repository. Input: its stdin. Output: its stdout."""

GIT_READ_STATE = Operation("git_read_state", GitStateRequest, GitStateReply)
"""Output: a JSON object with the values that changed since `cursor`, if there are any."""

GIT_APPLY_CHANGES = Operation("git_apply_changes", GitApplyRequest, GitApplyReply)
"""Input: a JSON object of `[expected, new]` values. Output: one with the failures' reasons."""
