"""The contract for reading, writing, editing, moving and removing files."""

import errno
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
import pytest

from seamkit.capabilities import errors
from seamkit.testing.samples import SPECIAL_FILE_NAMES, reopen_with_write_denied, run_shell
from seamkit.testing.search import SearchContract
lazy from seamkit.core.sandbox import Sandbox

LARGE_CONTENT = random.Random(0).randbytes(3 * 2**20 + 17)
PADDING = b"filler\n" * 200_000


@pytest.mark.anyio
class FileSystemContract(SearchContract):
    @pytest.mark.parametrize(
        "data", [b"", bytes(range(256)), LARGE_CONTENT[: 2**20], LARGE_CONTENT], ids=len
    )
    async def test_bytes_round_trip_unchanged(self, box: Sandbox, data: bytes) -> None:
        result = await box.fs.write_bytes("new/parents/f", data)
        assert result.path == f"{box.layout.workspace}/new/parents/f"
        assert await box.fs.read_bytes("/workspace/new/parents/f") == data
        assert (await box.fs.read_lines("new/parents/f")).version == result.version

    async def test_special_characters_in_names_work_in_every_call(self, box: Sandbox) -> None:
        for name in SPECIAL_FILE_NAMES:
            await box.fs.write_text(f"d/{name}", "old")
            await box.fs.edit(f"d/{name}", "old", "new")
            await box.fs.move(f"d/{name}", f"e/{name}")
        assert [info.name for info in await box.fs.list("e")] == sorted(SPECIAL_FILE_NAMES)
        assert await box.fs.glob("e/*") == [f"e/{name}" for name in sorted(SPECIAL_FILE_NAMES)]
        assert [match.path for match in await box.fs.grep("new")] == await box.fs.glob("e/*")

    async def test_streams_round_trip_through_a_symlink(self, box: Sandbox) -> None:
        await run_shell(box, "mkdir real && ln -s real link")
        await box.fs.write_stream("link/f", iter([b"", LARGE_CONTENT, b"end"]))
        async with box.fs.read_stream("link/f") as chunks:
            assert b"".join([chunk async for chunk in chunks]) == LARGE_CONTENT + b"end"

    async def test_a_read_stream_can_be_closed_early(self, box: Sandbox) -> None:
        await box.fs.write_bytes("f", LARGE_CONTENT)
        async with box.fs.read_stream("f") as chunks:
            assert LARGE_CONTENT.startswith(await anext(chunks))
        assert (await box.fs.stat("f")).size == len(LARGE_CONTENT)

    async def test_a_failed_stream_leaves_the_old_file_and_no_other(self, box: Sandbox) -> None:
        async def generate_chunks() -> AsyncGenerator[bytes]:
            yield LARGE_CONTENT
            assert await box.fs.read_text("d/f") == "old"
            raise ZeroDivisionError

        await box.fs.write_text("d/f", "old")
        with pytest.raises(ZeroDivisionError):
            async with aclosing(generate_chunks()) as chunks:
                await box.fs.write_stream("d/f", chunks)
        assert await run_shell(box, "ls -A d; cat d/f") == "f\nold"

    async def test_a_cancelled_write_leaves_the_old_file_and_no_other(self, box: Sandbox) -> None:
        await box.fs.write_text("d/f", "old")
        with anyio.CancelScope() as scope:

            async def generate_chunks() -> AsyncGenerator[bytes]:
                yield LARGE_CONTENT
                scope.cancel()
                yield LARGE_CONTENT

            async with aclosing(generate_chunks()) as chunks:
                await box.fs.write_stream("d/f", chunks)
        assert await run_shell(box, "ls -A d; cat d/f") == "f\nold"

    @pytest.mark.parametrize("padding", [b"", PADDING], ids=len)
    async def test_read_lines_starts_at_any_line(self, box: Sandbox, padding: bytes) -> None:
        await box.fs.write_bytes("f", padding + b"a\r\nb\n\nd")
        padding_line_count = padding.count(b"\n")
        page = await box.fs.read_lines("f", start=padding_line_count + 2, count=2)
        assert (page.data, page.total_lines) == (b"b\n\n", padding_line_count + 4)
        assert (await box.fs.read_lines("f", start=padding_line_count + 4)).data == b"d"
        assert (await box.fs.read_lines("f", start=padding_line_count + 5)).data == b""
        assert (
            await box.fs.read_lines("f", start=padding_line_count + 1, max_bytes=2)
        ).data == b"a\r"

    @pytest.mark.parametrize("padding", [b"", PADDING], ids=len)
    async def test_a_write_can_expect_a_version(self, box: Sandbox, padding: bytes) -> None:
        first_write = await box.fs.write_bytes("f", padding + b"1")
        await run_shell(box, "touch f")
        await box.fs.write_bytes("f", padding + b"2", expect=first_write.version)
        with pytest.raises(errors.FileChanged):
            await box.fs.write_bytes("f", b"3", expect=first_write.version)
        assert await box.fs.read_bytes("f") == padding + b"2"

    async def test_a_write_keeps_mode_owner_and_symlink(self, box: Sandbox) -> None:
        await run_shell(box, "echo old > f && chmod 751 f && ln -s f link && ln -s made dangling")
        original_metadata = await run_shell(box, "ls -ln f | awk '{print $1, $3, $4}'")
        await box.fs.write_text("link", "new")
        await box.fs.write_text("dangling", "!")
        assert await run_shell(box, "ls -ln f | awk '{print $1, $3, $4}'") == original_metadata
        assert await run_shell(box, "test -L link && test -L dangling && cat f made") == "new!"

    async def test_an_edit_is_visible_through_every_link(self, box: Sandbox) -> None:
        await run_shell(box, "echo old text > f && chmod 750 f && ln f hard && ln -s f link")
        await box.fs.edit("link", "old text", "new")
        assert await run_shell(box, "test -L link && test f -ef hard && cat f hard") == "new\nnew\n"
        assert (await box.fs.stat("hard")).mode == 0o750

    async def test_a_file_in_a_read_only_directory_is_written(self, box: Sandbox) -> None:
        await run_shell(box, "mkdir d && echo old > d/f && chmod 555 d")
        await box.fs.write_text("d/f", "a longer text")
        assert await run_shell(box, "chmod 755 d; cat d/f") == "a longer text"

    async def test_a_read_only_file_raises_no_permission(self, box: Sandbox) -> None:
        await run_shell(box, "echo old > f && chmod 444 f")
        with pytest.raises(errors.NoPermission):
            await box.fs.write_text("f", "new")
        with pytest.raises(errors.NoPermission):
            await box.fs.edit("f", "old", "new")
        assert await box.fs.read_text("f") == "old\n"

    async def test_an_edit_changes_nothing_outside_its_match(self, box: Sandbox) -> None:
        for content, old, new, expected in [
            (b"a\r\nb\r\nc\n", "a\nb", "x\ny", b"x\r\ny\r\nc\n"),
            (b"M\xfcller\nn=1\n", "n=1", "n=2", b"M\xfcller\nn=2\n"),
            (b"\xef\xbb\xbfa\r\nb", "a", "x\ny", b"\xef\xbb\xbfx\r\ny\r\nb"),
            (b"a.*\\1", ".*", "\\0$&", b"a\\0$&\\1"),
        ]:
            await box.fs.write_bytes("f", content)
            await box.fs.edit("f", old, new)
            assert await box.fs.read_bytes("f") == expected

    async def test_an_ambiguous_edit_needs_replace_all(self, box: Sandbox) -> None:
        await box.fs.write_text("f", "x\ny\nx\n")
        with pytest.raises(errors.EditMismatch, match=r"2 times \(line 1, 3\)"):
            await box.fs.edit("f", "x", "z")
        assert (await box.fs.edit("f", "x", "z", replace_all=True)).replacements == 2
        assert await box.fs.read_text("f") == "z\ny\nz\n"

    @pytest.mark.parametrize("padding", [b"", PADDING], ids=len)
    async def test_no_concurrent_edit_is_lost(self, box: Sandbox, padding: bytes) -> None:
        await box.fs.write_bytes("f", padding + b"".join(b"<%d>" % index for index in range(12)))
        await run_shell(box, "ln -s f link")
        async with anyio.create_task_group() as tasks:
            for index in range(12):
                tasks.start_soon(box.fs.edit, "link" if index % 2 else "f", f"<{index}>", "!")
        assert await box.fs.read_bytes("f") == padding + b"!" * 12

    async def test_pipes_devices_and_symlink_loops_fail_without_blocking(
        self, box: Sandbox
    ) -> None:
        await run_shell(box, "mkfifo pipe && ln -s loop loop")
        for path in ("pipe", "/dev/zero", "loop"):
            with anyio.fail_after(20):
                with pytest.raises((errors.FileError, errors.Denied)):
                    await box.fs.read_bytes(path)
                with pytest.raises((errors.FileError, errors.Denied)):
                    await box.fs.write_bytes(path, b"x")
                with pytest.raises((errors.FileError, errors.Denied)):
                    await box.fs.grep("x", path)
        assert await box.fs.grep("x") == []
        assert await run_shell(box, "test -p pipe && test -L loop && rm pipe") == ""

    async def test_each_failure_has_its_own_error(self, box: Sandbox) -> None:
        await box.fs.write_text("d/f", "x")
        for error_type, call in [
            (errors.NotFound, lambda: box.fs.read_bytes("missing")),
            (errors.NotFound, lambda: box.fs.edit("missing", "a", "b")),
            (errors.NotFound, lambda: box.fs.remove("missing")),
            (errors.NotFound, lambda: box.fs.move("missing", "made/f")),
            (errors.IsADirectory, lambda: box.fs.read_bytes("d")),
            (errors.IsADirectory, lambda: box.fs.write_bytes("d", b"")),
            (errors.IsADirectory, lambda: box.fs.write_bytes("made/", b"")),
            (errors.NotADirectory, lambda: box.fs.list("d/f")),
            (errors.NotADirectory, lambda: box.fs.write_bytes("d/f/g", b"")),
            (errors.AlreadyExists, lambda: box.fs.mkdir("d/f")),
            (errors.InvalidArgument, lambda: box.fs.read_bytes("a\0b")),
            (errors.InvalidArgument, lambda: box.fs.read_bytes("\ud800")),
            (errors.InvalidArgument, lambda: box.fs.edit("d/f", "", "y")),
            (errors.InvalidArgument, lambda: box.fs.move("d", "d/inner")),
        ]:
            with pytest.raises(error_type):
                await call()  # type: ignore[no-untyped-call]
        assert await run_shell(box, "find . | sort") == ".\n./d\n./d/f\n"

    async def test_list_and_stat_describe_each_kind(self, box: Sandbox) -> None:
        await run_shell(box, "mkdir d && printf abc > f && ln -s f link && ln -s nowhere broken")
        kinds = {info.name: info.kind for info in await box.fs.list()}
        assert kinds == {"broken": "symlink", "d": "directory", "f": "file", "link": "symlink"}
        target_info = await box.fs.stat("link")
        assert (target_info.path, target_info.size) == (f"{box.layout.workspace}/f", 3)
        assert (await box.fs.stat("link", follow_symlinks=False)).kind == "symlink"
        assert [await box.fs.exists(path) for path in ("d", "broken", "f/g")] == [
            True,
            False,
            False,
        ]

    async def test_a_large_directory_is_listed_completely(self, box: Sandbox) -> None:
        await run_shell(box, f"mkdir d && cd d && touch {' '.join(map(str, range(1100)))}")
        assert [info.name for info in await box.fs.list("d")] == sorted(map(str, range(1100)))

    async def test_remove_follows_no_symlink(self, box: Sandbox) -> None:
        await run_shell(
            box, "mkdir -p kept d/e && touch kept/f && ln -s ../../kept d/e/l && ln -s kept l"
        )
        with pytest.raises(errors.FileError) as exc_info:
            await box.fs.remove("d")
        assert exc_info.value.errno == errno.ENOTEMPTY
        with pytest.raises(errors.InvalidArgument):
            await box.fs.remove("l/.", recursive=True)
        await box.fs.remove("d", recursive=True)
        await box.fs.remove("l/", recursive=True)
        assert await run_shell(box, "find . | sort") == ".\n./kept\n./kept/f\n"

    async def test_the_workspace_cannot_be_removed_or_moved(self, box: Sandbox) -> None:
        await box.fs.write_text("d/f", "x")
        for path in ("", ".", "/workspace/", "d/.."):
            with pytest.raises(errors.InvalidArgument, match="workspace"):
                await box.fs.remove(path, recursive=True)
            with pytest.raises(errors.InvalidArgument, match="workspace"):
                await box.fs.move(path, "/tmp/moved")
        assert await box.fs.read_text("d/f") == "x"

    async def test_a_tree_moves_to_the_temporary_directory_and_back(self, box: Sandbox) -> None:
        await run_shell(box, "mkdir -p d/empty && echo x > d/f && chmod 750 d/f && ln -s f d/link")
        temporary_path = await run_shell(box, 'printf %s "${TMPDIR:-/tmp}/away"')
        await box.fs.move("d", temporary_path)
        await box.fs.move(temporary_path, "back/d")
        assert (
            await run_shell(box, "test -L back/d/link && test -d back/d/empty && ls -A") == "back\n"
        )
        assert (await box.fs.stat("back/d/link")).mode == 0o750
        assert not await box.fs.exists(temporary_path)

    async def test_a_symlink_does_not_bypass_a_rule(self, box: Sandbox) -> None:
        async with reopen_with_write_denied(box, "*.lock") as restricted_box:
            await run_shell(restricted_box, "ln -s a.lock link")
            with pytest.raises(errors.Denied) as exc_info:
                await restricted_box.fs.write_text("link", "x")
            assert exc_info.value.rule == "deny.write *.lock"

    async def test_a_tree_cannot_move_to_a_protected_path(self, box: Sandbox) -> None:
        async with reopen_with_write_denied(box, "tools/hooks/") as restricted_box:
            await restricted_box.fs.write_text("d/hooks/pre-push", "x")
            with pytest.raises(errors.Denied) as exc_info:
                await restricted_box.fs.move("d", "tools")
            assert exc_info.value.rule == "deny.write tools/hooks/"
            assert await run_shell(restricted_box, "ls -A") == "d\n"
