"""The contract for `glob` and `grep`."""

import anyio
import pytest

from seamkit.capabilities import errors
from seamkit.capabilities.fs import Match
from seamkit.testing.samples import create_files, run_shell
lazy from seamkit.core.sandbox import Sandbox

SLOW_PATTERN, SLOW_LINE = "(a+)+$", "a" * 60 + "!"


class SearchContract:
    """Part of `FileSystemContract`."""

    async def test_glob_syntax_is_the_same_on_every_provider(self, box: Sandbox) -> None:
        await create_files(
            box, dict.fromkeys([".h.md", "a.md", "d/b.txt", "d/e/c.md", "d/X.MD"], "")
        )
        for pattern, expected in {
            "*.md": [".h.md", "a.md"],
            "**/*.md": [".h.md", "a.md", "d/e/c.md"],
            "d/**/*.{md,txt}": ["d/b.txt", "d/e/c.md"],
            "./?/[a-c].*": ["d/b.txt"],
            "{a.md,d/e/*}": ["a.md", "d/e/c.md"],
            "d/e/": ["d/e/c.md"],
            "/workspace/d/*.txt": ["d/b.txt"],
            "missing/*": [],
        }.items():
            assert await box.fs.glob(pattern) == expected, pattern
        assert await box.fs.glob("*/*.md", "d") == ["d/e/c.md"]
        assert await box.fs.glob("../a.*", "d") == ["a.md"]

    async def test_the_literal_directory_of_a_glob_is_always_searched(self, box: Sandbox) -> None:
        await create_files(box, {".gitignore": "vendor/\n", "vendor/p/a.js": "x", "d/b.js": "x"})
        await run_shell(box, "ln -s d link")
        for pattern, expected in {"vendor/p/*.js": ["vendor/p/a.js"], "link/*": ["d/b.js"]}.items():
            assert await box.fs.glob(pattern) == expected
            assert [match.path for match in await box.fs.grep("x", glob=pattern)] == expected
        assert await box.fs.glob("**/*.js") == ["d/b.js"]
        assert not await box.fs.glob("d/b.js/*") and not await box.fs.grep("x", glob="missing/*")
        with pytest.raises(errors.NotFound):
            await box.fs.glob("d/*", "missing")

    async def test_a_negated_glob_excludes_a_directory(self, box: Sandbox) -> None:
        await create_files(box, dict.fromkeys(["d/tests/a", "tests/a", "tests2/a"], "x"))
        assert await box.fs.grep("x", glob="!tests") == [Match("tests2/a", 1, "x")]
        assert len(await box.fs.grep("x", glob="!d/tests")) == 2

    async def test_a_glob_can_have_several_wildcards(self, box: Sandbox) -> None:
        await create_files(box, dict.fromkeys(["d/e/f/a.test.js", "d/e/f/a.js", "d/b.test.js"], ""))
        assert await box.fs.glob("**/e/**/*.test.*") == ["d/e/f/a.test.js"]

    async def test_grep_searches_a_named_binary_file_and_reports_utf16_as_skipped(
        self, box: Sandbox
    ) -> None:
        await create_files(box, {"log": b"\0\0\nerror\n", "wide": "error\n".encode("utf-16")})
        assert await box.fs.grep("error", "log") == [Match("log", 2, "error")]
        matches = await box.fs.grep("error")
        assert not matches and matches.skipped == ("wide",)

    async def test_unreadable_paths_are_reported_as_skipped(self, box: Sandbox) -> None:
        await create_files(box, {"a.md": "x", "locked/b.md": "x", "mine.md": "x"})
        await run_shell(box, "chmod 0 locked mine.md")
        names, lines = await box.fs.glob("**/*.md"), await box.fs.grep("x")
        await run_shell(box, "chmod 700 locked mine.md")
        assert (names, names.skipped) == (["a.md", "mine.md"], ("locked/",))
        assert (lines, lines.skipped) == ([Match("a.md", 1, "x")], ("locked/", "mine.md"))

    async def test_gitignored_paths_are_excluded(self, box: Sandbox) -> None:
        files = ["a.log", "build/a", "d/build", "d/keep.log", "d/no.log", "d/own", "local"]
        await create_files(box, dict.fromkeys(files, "x"))
        await create_files(
            box, {".gitignore": "*.log\nbuild/\n", "d/.gitignore": "!keep.log\n/own\n"}
        )
        await create_files(box, {".git/info/exclude": "local\n", ".git/x": "x"})
        assert [match.path for match in await box.fs.grep("x")] == ["d/build", "d/keep.log"]
        assert await box.fs.glob("[!.]*", "d") == ["d/build", "d/keep.log"]
        assert await box.fs.glob("*", "build") == ["build/a"]
        assert await box.fs.glob("**/[!.]*", ignored=True) == files

    async def test_grep_returns_the_matching_lines_of_text_files(self, box: Sandbox) -> None:
        await create_files(
            box, {"a": b"no\nend\r\nM\xfc end", "binary": b"\0\nend\n", "d/b.py": "end\n"}
        )
        await run_shell(box, "ln -s a link && ln -s . loop")
        python_matches = [Match("d/b.py", 1, "end")]
        expected = [Match("a", 2, "end"), Match("a", 3, "M\ufffd end"), *python_matches]
        for pattern in ("end$", r"end\z", "(?i)END", "[e][[:lower:]]{2}$", "absent|end"):
            assert await box.fs.grep(pattern) == expected, pattern
        assert await box.fs.grep("end", glob="*.py") == python_matches
        assert await box.fs.grep("end", glob="!a") == python_matches
        assert await box.fs.grep("end", "d/b.py") == python_matches

    async def test_grep_counts_lines_through_a_large_file(self, box: Sandbox) -> None:
        await create_files(
            box, {"f": "filler\n" * 500_000 + "x" * 3_000_000 + "needle" + "y" * 5000}
        )
        (match,) = await box.fs.grep("needle")
        assert match.line == 500_001
        assert "xneedley" in match.text and len(match.text) <= 1000

    async def test_matches_in_many_files_are_ordered_and_limited(self, box: Sandbox) -> None:
        names = sorted(map(str, range(1200)))
        await run_shell(
            box, f"mkdir d && cd d && for n in {' '.join(names)}; do echo x$n > $n; done"
        )
        matches = await box.fs.grep("x", limit=1200)
        assert matches == [Match(f"d/{name}", 1, f"x{name}") for name in names]
        assert not matches.truncated
        limited_matches = await box.fs.grep("x", limit=3)
        assert (limited_matches, limited_matches.truncated) == (matches[:3], True)

    async def test_a_slow_pattern_times_out_and_blocks_no_other_call(self, box: Sandbox) -> None:
        await create_files(box, {"f": SLOW_LINE})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(box.fs.grep, SLOW_PATTERN)
            await anyio.sleep(0.05)
            assert await box.fs.grep("!") == [Match("f", 1, await box.fs.read_text("f"))]
            tasks.cancel_scope.cancel()
        with pytest.raises(errors.TimedOut):
            await box.fs.grep(SLOW_PATTERN, timeout=0.1)

    async def test_an_invalid_pattern_is_rejected(self, box: Sandbox) -> None:
        with pytest.raises(errors.InvalidArgument, match="backslash"):
            await box.fs.grep("print(")
