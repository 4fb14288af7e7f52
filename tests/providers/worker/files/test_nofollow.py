"""Opening and removing paths without following symlinks."""

import errno
import os

import pytest

from seamkit.providers.portable.fs.nofollow import open_nofollow
from seamkit.providers.portable.fs.removal import remove_tree


@pytest.fixture
def root(tmp_path):
    (tmp_path / "canary").mkdir()
    (tmp_path / "canary/file").touch()
    (tmp_path / "tree/directory").mkdir(parents=True)
    (tmp_path / "tree/directory/file").touch()
    (tmp_path / "tree/link").symlink_to("../canary")
    return tmp_path.resolve()


@pytest.mark.parametrize("path", ["tree/link", "tree/link/file", "tree/link/.."])
def test_a_symlink_in_any_component_is_rejected(root, path):
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ELOOP):
        open_nofollow(f"{root}/{path}")


def test_a_final_symlink_can_be_opened_itself(root):
    fd = open_nofollow(f"{root}/tree/link", allow_final_symlink=True)
    try:
        assert os.path.samestat(os.fstat(fd), os.lstat(root / "tree/link"))
    finally:
        os.close(fd)


def test_removal_follows_no_symlink_and_accepts_a_missing_path(root):
    remove_tree(f"{root}/tree")
    remove_tree(f"{root}/tree")
    assert (os.listdir(root), os.listdir(root / "canary")) == (["canary"], ["file"])


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to a read-only directory")
def test_a_read_only_directory_is_removed_only_with_force(root):
    (root / "tree/directory").chmod(0o500)
    with pytest.raises(PermissionError) as exc_info:
        remove_tree(f"{root}/tree")
    assert exc_info.value.filename == f"{root}/tree/directory/file"
    remove_tree(f"{root}/tree", force=True)
    assert os.listdir(root) == ["canary"]
