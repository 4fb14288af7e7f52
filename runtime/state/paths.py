"""The locations of seamkit's own files on the host."""

import os
from pathlib import Path

import platformdirs


def get_state_directory() -> Path:
    """Return the directory for the audit log and the sandboxes' state. It may not exist yet."""
    return _get_path_from_env("SEAMKIT_STATE_DIR") or platformdirs.user_state_path("seamkit")


def get_user_config_path() -> Path:
    """Return the user's config file. The `profiles` and `bundles` directories are its siblings."""
    return (
        _get_path_from_env("SEAMKIT_USER_CONFIG")
        or platformdirs.user_config_path("seamkit") / "config.yaml"
    )


def _get_path_from_env(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None
