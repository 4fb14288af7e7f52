"""The agent's session logs. They are outside every workspace, so no tool can modify them."""

import secrets
import time
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.state.paths import get_state_directory


def new_log() -> Path:
    """Return the log path for a new session. Its stem is the session's id."""
    session_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return _get_sessions_directory() / f"{session_id}.jsonl"


def find_log(name: str) -> Path:
    """Return the log path for `name`: a session id, a path, or "last" for the newest log."""
    if name == "last":
        log_paths = [
            path for path in _get_sessions_directory().glob("*.jsonl") if "." not in path.stem
        ]
        if not log_paths:
            raise InvalidArgument(f"there is no session in {_get_sessions_directory()} yet")
        return max(log_paths, key=lambda path: path.stat().st_mtime_ns)
    is_path = "/" in name or name.endswith(".jsonl")
    path = Path(name) if is_path else _get_sessions_directory() / f"{name}.jsonl"
    if not path.is_file():
        raise InvalidArgument(f"there is no session log at {path}. Give an id, a path or 'last'.")
    return path.absolute()


def _get_sessions_directory() -> Path:
    return get_state_directory() / "sessions"
