"""Saving files on the host before they are overwritten. The saved copies outlive the sandbox."""

import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from seamkit.providers.portable.archive.conditional_extractor import ApplyResult, VersionChanges
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import HostReplica, Replica


async def save_conflict_copies(
    source: Replica, versions: Mapping[str, str], state_directory: Path
) -> tuple[Path, ApplyResult]:
    """Copy the paths in `versions` to a new directory. Return it, and which paths were saved."""
    directory = await run_host_io(_create_timestamped_directory, state_directory / "conflicts")
    archive = source.open_archive(list(versions))
    destination = HostReplica(str(directory))
    return directory, await destination.apply_changes(
        VersionChanges(versions), archive, ProgressBar(None)
    )


def _create_timestamped_directory(parent: Path) -> Path:
    os.makedirs(parent, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
