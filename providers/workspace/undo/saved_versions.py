"""Saving one version: a file, a symlink, or an empty directory that carries a mode."""

import os
import stat
from contextlib import suppress

from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.fs.regular_files import read_chunks, write_all


def save_version(root: RootDirectory, path: str, destination: str) -> None:
    """Create `destination`, an absolute path, with the current version of `path`."""
    parent_fd, name = root.resolve_parent(path)
    status = os.lstat(name, dir_fd=parent_fd)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(destination, 0o700)
        os.chmod(destination, stat.S_IMODE(status.st_mode))
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(root.read_symlink(path), destination)
    # A write through another hard link would change a version that shares the inode.
    elif status.st_nlink > 1 or not _try_link(parent_fd, name, destination):
        fd, _ = root.open_file(path)
        try:
            copy_file(fd, destination)
        finally:
            os.close(fd)


def copy_file(source_fd: int, destination: str) -> None:
    """Copy the content, mode and mtime. `destination` never exists with partial content."""
    status = os.fstat(source_fd)
    partial_path = f"{destination}.partial"
    fd = os.open(partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        try:
            for chunk in read_chunks(source_fd):
                write_all(fd, chunk)
            os.fchmod(fd, status.st_mode & 0o777)
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
        finally:
            os.close(fd)
        os.rename(partial_path, destination)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial_path)
        raise


def _try_link(parent_fd: int, name: str, destination: str) -> bool:
    try:
        os.link(name, destination, src_dir_fd=parent_fd, follow_symlinks=False)
    except OSError:  # Another file system, one without hard links, or another user's file.
        return False
    return True
