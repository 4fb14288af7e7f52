"""The contract for the results of the file tools."""

import json
import re

import pytest

from seamkit.capabilities.tools import Image
from seamkit.testing.samples import SPECIAL_FILE_NAMES, create_files, run_shell
lazy from seamkit.core.sandbox import Sandbox

PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


async def _call_tool(
    box: Sandbox, tool: str, *, expect_error: bool = False, **arguments: object
) -> str:
    result = await box.tools.call(tool, arguments)
    assert result.is_error == expect_error, result.text
    assert len(result.text) <= 30_000
    return result.text


@pytest.mark.anyio
class FileToolsContract:
    async def test_read_numbers_the_lines(self, box: Sandbox) -> None:
        await create_files(box, {"f": b"\xef\xbb\xbfa\r\n\n\tc\x0c\xff\n"})
        assert (
            await _call_tool(box, "read", path="f") == "     1\ta\n     2\t\n     3\t\tc\x0c\ufffd"
        )

    async def test_paging_by_offset_reads_every_line_once(self, box: Sandbox) -> None:
        lines = [f"{index} {'é' * (index % 90)}" for index in range(2500)]
        await create_files(box, {"f": "\n".join(lines)})
        read_lines: list[str] = []
        offsets = ["1"]
        while offsets:
            text = await _call_tool(box, "read", path="f", offset=int(offsets[0]))
            read_lines += re.findall(r"(?m)^ *\d+\t(.*)", text)
            offsets = re.findall(r"offset=(\d+)", text)
        assert read_lines == lines

    async def test_a_long_line_is_truncated_and_later_lines_are_readable(
        self, box: Sandbox
    ) -> None:
        await create_files(box, {"f": "a\n" + "x" * 3_000_000 + "\nlast\n"})
        assert "offset=2" in await _call_tool(box, "read", path="f")
        text = await _call_tool(box, "read", path="f", offset=2)
        assert "line truncated" in text and "offset=3" in text
        assert await _call_tool(box, "read", path="f", offset=3) == "     3\tlast"

    async def test_read_explains_why_it_returns_no_lines(self, box: Sandbox) -> None:
        await create_files(box, {"empty": "", "binary": b"\0\1", "d/f": "a\n"})
        assert await _call_tool(box, "read", path="empty") == "empty is empty."
        assert "binary file of 2 bytes" in await _call_tool(box, "read", path="binary")
        assert "Use list" in await _call_tool(box, "read", path="d", expect_error=True)
        assert "glob" in await _call_tool(box, "read", path="missing", expect_error=True)
        assert "has 1 line" in await _call_tool(
            box, "read", path="d/f", offset=2, expect_error=True
        )

    async def test_utf16_is_reported_and_not_modified(self, box: Sandbox) -> None:
        await create_files(box, {"f": (content := "n=1\r\n".encode("utf-16"))})
        assert "UTF-16" in await _call_tool(box, "read", path="f")
        assert "UTF-16" in await _call_tool(
            box, "edit", path="f", old="1", new="10", expect_error=True
        )
        assert await box.fs.read_bytes("f") == content

    async def test_write_reports_changed_line_endings(self, box: Sandbox) -> None:
        await create_files(box, {"f": "a\r\n"})
        await _call_tool(box, "read", path="f")
        assert "CRLF" in await _call_tool(box, "write", path="f", content="b\n")
        assert "CRLF" not in await _call_tool(box, "write", path="f", content="c\n")

    async def test_a_tilde_path_creates_no_directory(self, box: Sandbox) -> None:
        assert "full path" in await _call_tool(
            box, "write", path="~/f", content="", expect_error=True
        )
        assert "full path" in await _call_tool(box, "read", path="~/f", expect_error=True)
        assert await box.fs.list() == []

    async def test_read_returns_an_image_as_an_image(self, box: Sandbox) -> None:
        await create_files(box, {"picture": PNG_HEADER})
        result = await box.tools.call("read", {"path": "picture"})
        assert result.images == (Image(PNG_HEADER, "image/png"),)

    async def test_write_rejects_a_file_that_changed_since_it_was_read(self, box: Sandbox) -> None:
        await run_shell(box, "echo one > f && ln -s f link")
        await _call_tool(box, "read", path="f")
        await run_shell(box, "echo two > f")
        assert "Read it again" in await _call_tool(
            box, "write", path="link", content="", expect_error=True
        )
        await _call_tool(box, "edit", path="f", old="two", new="three")
        await _call_tool(box, "write", path="f", content="", expect_error=True)
        await _call_tool(box, "read", path="link")
        await _call_tool(box, "write", path="f", content="four")
        assert await box.fs.read_text("f") == "four"

    async def test_changes_through_the_tools_do_not_block_a_write(self, box: Sandbox) -> None:
        await create_files(box, {"f": "never read"})
        await _call_tool(box, "write", path="f", content="one")
        await _call_tool(box, "read", path="f")
        await _call_tool(box, "edit", path="f", old="one", new="two")
        await _call_tool(box, "write", path="f", content="three")
        await run_shell(box, "rm f")
        assert await _call_tool(box, "write", path="f", content="é") == "Wrote 2 bytes to f."

    async def test_a_failed_edit_reports_the_difference(self, box: Sandbox) -> None:
        await create_files(box, {"Makefile": "all:\n\tcc main.c\n"})
        text = await _call_tool(
            box, "edit", path="Makefile", old="    cc main.c", new="", expect_error=True
        )
        assert "line 2, which has a tab at column 1 where your text has a space" in text
        assert r"'\tcc main.c'" in text

    async def test_every_name_that_glob_shows_can_be_read(self, box: Sandbox) -> None:
        for name in SPECIAL_FILE_NAMES:
            await _call_tool(box, "write", path=name, content="x")
        output_lines = (await _call_tool(box, "glob", pattern="*")).split("\n")
        names = [json.loads(line) if line.startswith('"') else line for line in output_lines]
        assert names == sorted(SPECIAL_FILE_NAMES)
        assert {"日本語é🙂", r'"9.41\u202fPM"', r'"e\u0301"'} <= set(output_lines)
        assert await _call_tool(box, "grep", pattern="x") == "\n".join(
            f"{line}:1:x" for line in output_lines
        )
        for name in names:
            assert await _call_tool(box, "read", path=name) == "     1\tx"

    async def test_list_shows_kinds_and_sizes(self, box: Sandbox) -> None:
        await run_shell(box, "mkdir d && printf abc > f && ln -s f link")
        assert await _call_tool(box, "list") == "d/\nf  (3 bytes)\nlink  (symlink)"

    async def test_a_long_result_reports_truncation(self, box: Sandbox) -> None:
        await create_files(box, {"f": "a line that matches\n" * 5000})
        assert re.search(
            r"first \d+ of more than \d+\. Narrow", await _call_tool(box, "grep", pattern="a")
        )

    async def test_grep_reports_a_glob_that_selects_no_file(self, box: Sandbox) -> None:
        await create_files(box, {"[id]/page": "x"})
        assert "selects no text file" in await _call_tool(box, "grep", pattern="x", glob="[id]/*")
        assert r"write \[" in await _call_tool(box, "glob", pattern="[id]/*")
        assert await _call_tool(box, "grep", pattern="y", glob=r"\[id]/*") == "No matches."

    async def test_an_empty_result_is_not_an_error(self, box: Sandbox) -> None:
        assert await _call_tool(box, "grep", pattern="x") == "No matches."
        assert "a|b" in await _call_tool(box, "grep", pattern=r"x\|y")
        assert "**/*.md" in await _call_tool(box, "glob", pattern="*.md")
        await _call_tool(box, "grep", pattern="x", path="missing", expect_error=True)
