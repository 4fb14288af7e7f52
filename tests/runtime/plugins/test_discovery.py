import json
import os
import sys

import pytest

import seamkit
from seamkit import ConfigError
from tests.support.plugins import (
    READ_BLOCKED,
    SAMPLES,
    assert_tool_error,
    call_tool,
)


@pytest.mark.parametrize(
    ("manifest_keys", "pattern"),
    [
        ({"permissions": ["root"]}, "permissions"),
        ({"name": "Shell"}, "name of a built-in"),
        ({"entry": "absent.py"}, "not a Python file"),
        ({"entry": str(SAMPLES / "probe.py")}, "outside its directory"),
        ({"entry": None}, "needs an entry"),
        ({"provides": ["agent.loop"]}, "trusted: true"),
        ({"secrets": ["UNSET"]}, "UNSET, but that variable is not set"),
        ({"needs": ["database"]}, "needs database, which nothing provides"),
    ],
)
async def test_an_invalid_manifest_is_rejected(local_config, make_plugin, manifest_keys, pattern):
    entry = {"use": make_plugin("probe", **manifest_keys), "secrets": ["UNSET"]}
    with pytest.raises(ConfigError, match=pattern):
        await seamkit.start(local_config | {"plugins": [entry]})


@pytest.mark.parametrize(
    ("specifier", "pattern"),
    [("file", "no plugin called file"), ("./absent", "no plugin at"), (len, "not a plugin")],
)
async def test_an_invalid_specifier_is_rejected(local_config, specifier, pattern):
    with pytest.raises(ConfigError, match=pattern):
        await seamkit.start(local_config, plugins=[specifier])


async def test_only_a_trusted_plugin_runs_in_the_host(local_config, make_plugin):
    directory, modules = make_plugin("guarded"), set(sys.modules)
    async with seamkit.open(local_config) as box:
        with pytest.raises(ConfigError, match="needs trusted: true"):
            await box.load(directory)
        await box.load({"use": directory, "trusted": True})
        assert await call_tool(box, "get_pid") == str(os.getpid())
        await assert_tool_error(box, "write", "Blocked.", path="blocked", content="")
    assert not [name for name in set(sys.modules) - modules if "seamkit_plugin" in name]


@pytest.mark.parametrize("trusted", [False, True])
async def test_an_import_error_is_reported(local_config, make_plugin, tmp_path, trusted):
    directory = make_plugin("probe")
    (tmp_path / "probe/probe.py").write_text("import absent_library")
    with pytest.raises(ConfigError, match=r"(?s)probe did not start.*absent_library"):
        await seamkit.start(local_config, plugins=[{"use": directory, "trusted": trusted}])


async def test_an_installed_plugin_is_found_without_importing_its_package(
    local_config, tmp_path, make_plugin, monkeypatch
):
    site = tmp_path / "site"
    (site / "acme_tools").mkdir(parents=True)
    (site / "acme_tools/__init__.py").touch()
    make_plugin("probe", site / "acme_tools")
    (info := site / "acme_tools-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-tools\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[seamkit.plugins]\nacme = acme_tools.probe\n")
    monkeypatch.syspath_prepend(site)
    async with seamkit.open(local_config | {"plugins": ["acme"]}) as box:
        assert await call_tool(box, "echo", text="hi") == "hi"
    assert "acme_tools" not in sys.modules


async def test_a_manifest_in_the_workspace_root_does_not_make_the_workspace_readable(
    local_config, workspace
):
    (workspace / "probe.py").write_bytes((SAMPLES / "probe.py").read_bytes())
    (workspace / "plugin.yaml").write_text(
        json.dumps({"plugin": {"name": "p", "entry": "probe.py"}})
    )
    async with seamkit.open(local_config, plugins=[workspace]) as box:
        await box.fs.write_text("canary", "text")
        await assert_tool_error(box, "read_file", READ_BLOCKED, path="canary")
        assert (await box.shell.run("echo >> probe.py || echo >> plugin.yaml")).exit_code


async def test_a_plugins_code_cannot_be_changed_from_the_sandbox(config, workspace, make_plugin):
    entry = {"use": make_plugin("guarded", workspace), "trusted": True}
    async with seamkit.open(config, plugins=[entry]) as box:
        assert (await box.shell.run("echo >> guarded/guarded.py || touch guarded/new.py")).exit_code
        result = await box.tools.call("write", {"path": "guarded/plugin.yaml", "content": ""})
        assert result.rule == "own-config"


async def test_code_loaded_after_opening_is_protected_from_file_calls(
    local_config, workspace, make_plugin, caplog
):
    entry = {"use": make_plugin("guarded", workspace), "trusted": True}
    async with seamkit.open(local_config) as box:
        await box.load(entry)
        with pytest.raises(seamkit.Denied, match="own-config"):
            await box.fs.write_text("guarded/guarded.py", "")
        await box.unload("guarded")
        await box.fs.write_text("guarded/guarded.py", "")
    assert "only file calls" in caplog.text


async def test_code_that_a_command_changed_is_not_restarted(local_config, workspace, make_plugin):
    async with seamkit.open(local_config) as box:
        await box.load(make_plugin("probe", workspace))
        await box.shell.run("echo >> probe/probe.py")
        await assert_tool_error(box, "crash", "exited with 3")
        await assert_tool_error(box, "increment_counter", "probe.py has changed")
        with pytest.raises(ConfigError, match="has changed"):
            await box.swap("local")
