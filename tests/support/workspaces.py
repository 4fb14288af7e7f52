"""Creating and reading workspaces and git repositories on the host."""

import os
import subprocess
from pathlib import Path

COPYING_PROVIDER = {"type": "command", "argv": ["env"]}
"""A provider that copies the workspace to a local directory, which a test can inspect."""


def write_files(root, files):
    """Write `files`, a mapping from relative path to text, and create their parents."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(os.fsencode(text))


def read_files(root):
    """Return the text of each file below `root` and outside `.git`, by relative path."""
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): path.read_text() for path in files}


def run_git(directory, *arguments, **options):
    """Run git in `directory`, assert that it succeeds, and return its stripped stdout."""
    identity = ["-c", "user.name=T", "-c", "user.email=t@example.com"]
    argv = ["git", "-C", directory, *identity, "-c", "protocol.file.allow=always", *arguments]
    result = subprocess.run(argv, capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode().strip()


def create_repository(root, files):
    """Commit `files` to the branch "main", with the subject "first"."""
    write_files(root, files)
    run_git(root, "init", "-b", "main")
    run_git(root, "add", "-f", ".")
    run_git(root, "commit", "-m", "first")


def get_copy_directory(box):
    """Return the sandbox's copy of the workspace. Its target must be this machine."""
    return Path(box.layout.workspace)
