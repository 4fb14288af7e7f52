"""Inspecting the undo logs in the state directory."""

from seamkit.providers.workspace.undo.catalog import list_log_directories
from seamkit.providers.workspace.undo.entries import read_header
from seamkit.providers.workspace.undo.history import list_saved_versions


def read_saved_files(state_directory):
    """Return the path and the text of every version that `seamkit undo --list` shows."""
    return [
        (path, saved_path.read_text())
        for directory in list_log_directories(state_directory)
        for path, saved_path in list_saved_versions(read_header(directory))
    ]


def list_temporary_paths(workspace):
    return list(workspace.rglob(".seamkit-*"))
