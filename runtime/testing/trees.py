"""The contract for uploads, downloads and checkpoints."""

import os
import random
from pathlib import Path

import pytest

from seamkit.capabilities import errors
from seamkit.testing.samples import (
    SPECIAL_FILE_NAMES,
    create_files,
    reopen_with_write_denied,
    run_shell,
)
lazy from seamkit.core.sandbox import Sandbox

LARGE_CONTENT = random.Random(1).randbytes(3 * 2**20 + 5)


def snapshot_tree(root: Path) -> dict[str, object]:
    """Return the mode and content, or the symlink target, of each path below `root`."""
    snapshot: dict[str, object] = {}
    for directory, directories, files in os.walk(root):
        for path in (Path(directory, name) for name in directories + files):
            snapshot[str(path.relative_to(root))] = (
                os.readlink(path)
                if path.is_symlink()
                else (path.stat().st_mode & 0o7777, path.is_file() and path.read_bytes())
            )
    return snapshot


def create_sample_tree(root: Path) -> Path:
    """Create a tree with every kind of member at `root`, and return `root`."""
    (root / "deep/er/empty").mkdir(parents=True)
    for name in SPECIAL_FILE_NAMES:
        (root / "deep" / name).write_bytes(os.fsencode(name))
    (root / "large").write_bytes(LARGE_CONTENT)
    (root / "nothing").touch(0o600)
    (root / "run").touch()
    (root / "run").chmod(0o775)
    (root / "deep").chmod(0o750)
    (root / "link").symlink_to("deep")
    (root / "dangling").symlink_to("/no/such/file")
    return root


@pytest.mark.anyio
class TreeContract:
    async def test_a_tree_round_trips_unchanged(self, box: Sandbox, tmp_path: Path) -> None:
        await box.fs.upload(create_sample_tree(tmp_path / "out"), "new/tree")
        await box.fs.download("new/tree", tmp_path / "new/back")
        assert snapshot_tree(tmp_path / "new/back") == snapshot_tree(tmp_path / "out")

    async def test_a_file_round_trips_with_its_mode(self, box: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "out").write_bytes(LARGE_CONTENT)
        (tmp_path / "out").chmod(0o750)
        await box.fs.upload(tmp_path / "out", "bin/tool")
        await box.fs.download("bin/tool", tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == LARGE_CONTENT
        assert (tmp_path / "back").stat().st_mode & 0o777 == 0o750

    async def test_an_upload_merges_with_existing_files(self, box: Sandbox, tmp_path: Path) -> None:
        await create_files(box, {"d/kept": "kept ", "d/replaced": "old"})
        (tmp_path / "out/d").mkdir(parents=True)
        (tmp_path / "out/d/replaced").write_text("new")
        await box.fs.upload(tmp_path / "out", ".")
        assert await run_shell(box, "ls -A d; cat d/*") == "kept\nreplaced\nkept new"

    async def test_a_denied_member_fails_the_whole_upload(
        self, box: Sandbox, tmp_path: Path
    ) -> None:
        (create_sample_tree(tmp_path / "out") / "deep/a.lock").write_text("x")
        async with reopen_with_write_denied(box, "*.lock") as restricted_box:
            with pytest.raises(errors.Denied) as exc_info:
                await restricted_box.fs.upload(tmp_path / "out", "tree")
            assert exc_info.value.rule == "deny.write *.lock"
            assert await restricted_box.fs.list() == []

    async def test_an_upload_follows_no_symlink_in_the_destination(
        self, box: Sandbox, tmp_path: Path
    ) -> None:
        await run_shell(box, "mkdir tree other && ln -s ../other tree/deep")
        with pytest.raises(errors.NotADirectory):
            await box.fs.upload(create_sample_tree(tmp_path / "out"), "tree")
        assert await run_shell(box, "ls -A other; ls -A tree") == "deep\n"

    async def test_a_download_follows_no_symlink_in_the_destination(
        self, box: Sandbox, tmp_path: Path
    ) -> None:
        await create_files(box, {"tree/a": "1", "tree/d/f": "2"})
        for name in ("back", "other"):
            (tmp_path / name).mkdir()
        (tmp_path / "back/d").symlink_to("../other")
        with pytest.raises(errors.NotADirectory):
            await box.fs.download("tree", tmp_path / "back")
        assert (os.listdir(tmp_path / "back"), os.listdir(tmp_path / "other")) == (["d"], [])

    async def test_a_download_drops_setuid_bits_and_pipes(
        self, box: Sandbox, tmp_path: Path
    ) -> None:
        await run_shell(box, "mkdir t && : > t/f && chmod 4755 t/f && mkfifo t/pipe")
        await box.fs.download("t", tmp_path / "back")
        assert snapshot_tree(tmp_path / "back") == {"f": (0o755, b"")}

    async def test_a_missing_source_is_not_found(self, box: Sandbox, tmp_path: Path) -> None:
        with pytest.raises(errors.NotFound):
            await box.fs.upload(tmp_path / "absent", "a")
        with pytest.raises(errors.NotFound):
            await box.fs.download("absent", tmp_path / "back/a")
        assert not (tmp_path / "back").exists()

    async def test_restore_reverts_every_change_since_the_checkpoint(
        self, box: Sandbox, tmp_path: Path
    ) -> None:
        await box.fs.upload(create_sample_tree(tmp_path / "out"), ".")
        checkpoint = await box.checkpoint()
        await run_shell(box, "rm -r deep link run; mkdir -p run/x; echo 1 > deep; echo 2 >> large")
        await run_shell(box, "chmod 755 nothing; ln -sf large dangling; echo 3 > new")
        await box.restore(checkpoint)
        await run_shell(box, "chmod 750 deep")  # A checkpoint keeps no directory's mode.
        await box.fs.download(".", tmp_path / "back")
        assert snapshot_tree(tmp_path / "back") == snapshot_tree(tmp_path / "out")
        assert await box.diff(checkpoint) == ""

    async def test_a_diff_shows_an_edit(self, box: Sandbox) -> None:
        await create_files(box, {"a": "1\n2\n"})
        await box.checkpoint()
        await box.fs.edit("a", "2", "3")
        assert (await box.diff()).endswith("--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n 1\n-2\n+3\n")
