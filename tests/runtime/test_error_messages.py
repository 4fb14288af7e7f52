import pytest

import seamkit


async def test_a_tool_reports_an_os_error_with_its_path_and_reason(workspace):
    (workspace / "loop").symlink_to("loop")
    async with seamkit.open({"workspace": str(workspace)}) as box:
        result = await box.tools.call("read", {"path": "loop"})
    assert result.text == f"FileError: {workspace}/loop: Too many levels of symbolic links"


@pytest.mark.parametrize("pattern", ["vault", "vault/", "vault/**", "/workspace/vault/"])
async def test_downloading_a_denied_directory_names_the_rule(workspace, tmp_path, pattern):
    (workspace / "vault").mkdir()
    (workspace / "vault/a").write_text("private")
    policy = {"deny": {"read": [pattern]}}
    provider = {"type": "local", "mount": True}  # A copy does not have the directory.
    async with seamkit.open(
        {"workspace": str(workspace), "provider": provider, "policy": policy}
    ) as box:
        with pytest.raises(seamkit.Denied, match=r"deny\.read"):
            await box.fs.download("vault", tmp_path / "copy")
