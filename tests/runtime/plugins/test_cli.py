import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import seamkit
from seamkit.cli import main
from tests.support.plugins import (
    EXAMPLES,
    FULL_ACCESS,
)


@pytest.fixture
def cli(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return lambda *argv: CliRunner().invoke(main, argv)


def test_the_scaffold_runs_unmodified_and_overwrites_no_file(cli, workspace):
    *_, option, setting = shlex.split(cli("init", "--plugin", "plugins/line counter").stdout)
    (workspace / "a").write_text("1\n2\n")
    assert cli("call", option, setting, "count_lines", '{"path": "a"}').stdout == "2\n"
    (workspace / "tools.py").write_text("existing")
    assert cli("init", "--plugin").exit_code == 1
    assert not (workspace / "plugin.yaml").exists()


def test_the_tools_command_lists_granted_and_withheld_access(cli, workspace):
    result = cli("tools", "--json", "--set", f"plugins=[{EXAMPLES}/reviewer]")
    (reviewer,) = json.loads(result.stdout)
    assert (reviewer["kind"], reviewer["gets"]["read"]) == ("confined", [f"{workspace}/assets"])
    assert reviewer["withheld"] == ["host api.example-model.com", "secret VISION_PROVIDER_KEY"]


def test_a_suggested_manifest_allows_only_the_recorded_accesses(
    cli, config, workspace, tmp_path, make_plugin
):
    def is_allowed(box, method, *arguments):
        call = {"seam": "fs", "method": method, "arguments": list(arguments)}
        return not box.tools.call("call_seam", call).is_error

    directory, config_path = make_plugin("probe", **FULL_ACCESS), tmp_path / "config.yaml"
    config_path.write_text(json.dumps(config | {"plugins": [directory]}))
    (workspace / "a").touch()
    (workspace / "b").touch()
    with seamkit.open_sync(config_path) as box:
        grant = box.enforcers["probe"].evaluator.grant
        assert is_allowed(box, "read_text", "a") and is_allowed(
            box, "write_text", f"{grant.home}/file", ""
        )
        assert is_allowed(box, "write_text", f"{grant.tmp}/file", "")
    suggestion = cli("explain", "-c", str(config_path), "--suggest", "probe").stdout
    assert suggestion.endswith("read:\n    - a\n    write: []\n")
    Path(directory, "plugin.yaml").write_text(suggestion)
    with seamkit.open_sync(config_path) as box:
        assert is_allowed(box, "read_text", "a") and not is_allowed(box, "read_text", "b")
