import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import seamkit
from tests.support.plugins import (
    EXAMPLES,
    READ_BLOCKED,
    SAMPLES,
    WRITE_BLOCKED,
    assert_tool_error,
    call_tool,
)
from tests.targets.node import install_npm_packages

COMMAND = ["python3", "server.py"]


async def test_a_server_runs_in_the_target_under_its_manifest(
    config, workspace, tmp_path, make_plugin, monkeypatch
):
    monkeypatch.setenv("TOKEN", "canary-token")
    for name in ("docs/a", "private/a"):
        (workspace / name).parent.mkdir()
        (workspace / name).write_text(name)
    files = {"read": ["docs"], "write": ["out"]}
    directory = make_plugin("server", command=COMMAND, filesystem=files, secrets=["TOKEN"])
    config |= {"plugins": [{"use": directory, "secrets": ["TOKEN"]}], "audit": f"{tmp_path}/audit"}
    async with seamkit.open(config) as box:
        root = box.layout.workspace
        assert await call_tool(box, "cat", path=f"{root}/docs/a") == "docs/a"
        await assert_tool_error(box, "cat", READ_BLOCKED, path=f"{root}/private/a")
        await assert_tool_error(box, "touch", WRITE_BLOCKED, path=f"{root}/docs/b")
        await call_tool(box, "touch", path=f"{root}/out/b")
        assert await call_tool(box, "token") not in ("none", "canary-token")
    assert (workspace / "out/b").exists()
    records = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert ("server", "touch") in {(record["plugin"], record["call"]) for record in records}


async def test_a_denied_file_in_a_servers_directory_is_unreadable(config, workspace, make_plugin):
    directory = Path(make_plugin("server", workspace, command=COMMAND))
    (directory / "keys").mkdir()
    for name in (".env", "keys/a", "needs-approval", "data"):
        (directory / name).write_text("canary")
    config |= {"policy": {"deny": {"read": ["keys/"]}, "ask": {"read": ["needs-approval"]}}}
    async with seamkit.open(config, plugins=[directory]) as box:
        assert await call_tool(box, "cat", path="data") == "canary"
        for name in (".env", "keys/a", "needs-approval"):
            await assert_tool_error(box, "cat", READ_BLOCKED, path=name)


async def test_a_denied_file_is_not_uploaded_as_a_servers_script(
    local_config, ssh_provider, workspace, monkeypatch
):
    monkeypatch.chdir(workspace)
    (workspace / ".env").write_text("canary")
    entry = {"plugin": {"name": "reader", "command": ["cat", ".env"]}}
    with pytest.raises(seamkit.ConfigError, match="denies reading its code"):
        await seamkit.start(local_config | {"provider": ssh_provider, "plugins": [entry]})


async def test_an_inline_server_is_subject_to_guards_and_restarts_after_a_failure(
    local_config, monkeypatch
):
    monkeypatch.chdir(SAMPLES)
    policy = {"deny": {"tools": ["cat"]}, "limits": {"timeout": 0.5}}
    entry = {"plugin": {"name": "inline", "command": COMMAND}}
    async with seamkit.open(local_config | {"plugins": [entry], "policy": policy}) as box:
        assert (await box.tools.call("cat", {"path": "a"})).rule == "deny.tools cat"
        await assert_tool_error(box, "touch", "bad arguments")
        await assert_tool_error(box, "exit", "exiting on request")
        await assert_tool_error(box, "hang", "did not finish")
        assert await call_tool(box, "match", path="a" * 100 + "!") == "done"
        assert (
            "pattern" in box.tools.registered_tools["match"].tool.input_schema["properties"]["path"]
        )


@pytest.mark.parametrize(
    ("command", "pattern"), [("false", "exited with 1"), ("nil", "nil .* on PATH")]
)
async def test_a_server_that_fails_to_start_is_named_in_the_error(local_config, command, pattern):
    entry = {"plugin": {"name": "broken", "command": [command]}}
    with pytest.raises(seamkit.ConfigError, match=f"broken did not start.*{pattern}"):
        await seamkit.start(local_config | {"plugins": [entry]})


@pytest.mark.parametrize(
    "schema",
    ['{"type": "array"}', '{"$schema": 5}', r'{"title": "\ud800"}', '{"a":' * 99 + "1" + "}" * 99],
    ids=["not an object", "invalid dialect", "lone surrogate", "too deep"],
)
async def test_a_schema_that_would_break_the_tool_list_is_rejected(
    local_config, make_plugin, schema
):
    with pytest.raises(seamkit.ConfigError, match=r"server did not start.*schema"):
        await seamkit.start(
            local_config, plugins=[make_plugin("server", command=[*COMMAND, schema])]
        )


async def test_a_server_that_supports_only_the_stateless_protocol_works(
    local_config, make_plugin, monkeypatch
):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    directory = make_plugin("stateless", command=[sys.executable, "stateless.py"])
    async with seamkit.open(local_config, plugins=[directory]) as box:
        assert await call_tool(box, "get_protocol_version") == "2026-07-28"


async def test_the_reference_filesystem_server_serving_the_root_sees_only_its_grant(
    local_config, workspace, tmp_path
):
    directory = shutil.copytree(EXAMPLES / "filesystem", tmp_path / "filesystem", symlinks=True)
    install_npm_packages(directory)
    for path in (workspace / "docs/a", workspace / "private/a", tmp_path / "outside/a"):
        path.parent.mkdir()
        path.write_text("text")
    async with seamkit.open(local_config, plugins=[directory]) as box:
        assert await call_tool(box, "list_allowed_directories") == "Allowed directories:\n/"
        assert await call_tool(box, "read_text_file", path=f"{workspace}/docs/a") == "text"
        assert await call_tool(box, "list_directory", path=str(workspace)) == "[DIR] docs"
        await assert_tool_error(
            box, "read_text_file", "ENOENT|EACCES|does not exist", path=f"{workspace}/private/a"
        )
        await assert_tool_error(
            box, "read_text_file", "ENOENT|EACCES|does not exist", path=f"{tmp_path}/outside/a"
        )
        await assert_tool_error(
            box, "write_file", "EROFS|EACCES", path=f"{workspace}/docs/a", content="changed"
        )
