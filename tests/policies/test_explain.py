import json

import pytest
from click.testing import CliRunner

import seamkit
from seamkit.cli import main
from seamkit.config import load_manifest

CONFIG = """\
workspace: .
policy:
  deny:
    read: [vault/]
    commands: [git push]
  ask: {write: ["*.md"]}
  allow: {hosts: [a.test]}
"""


@pytest.fixture
def run_explain(workspace):
    (workspace / "s.yaml").write_text(CONFIG)
    (workspace / "vault").mkdir()
    (workspace / "link").symlink_to("vault/a")
    return lambda *arguments: CliRunner().invoke(
        main, ["explain", "-c", f"{workspace}/s.yaml", *arguments]
    )


@pytest.mark.parametrize(
    ("arguments", "decision", "rule", "line_number", "enforced_by"),
    [
        ("read link", "denied", "deny.read vault/", "4", "kernel"),
        ("read vault", "denied", "deny.read vault/", "4", "kernel"),
        ("write a.md", "ask", "ask.write *.md", "6", "kernel"),
        ("run git push", "denied", "deny.commands git push", "5", "guard"),
        ("host a.test", "allowed", "allow.hosts a.test", "7", None),
        ("write a", "allowed", "default: the workspace", "", None),
        ("write /dev/null", "denied", "allow.write", "", "guard"),
        ("--plugin files run ls", "denied", "manifest.permissions", "", "guard"),
    ],
)
def test_explain_reports_the_rule_its_line_and_its_enforcement(
    run_explain, arguments, decision, rule, line_number, enforced_by
):
    result = run_explain("--json", *arguments.split())
    explanation = json.loads(result.stdout)
    assert (explanation["decision"], explanation["rule"], explanation["enforced_by"]) == (
        decision,
        rule,
        enforced_by,
    )
    assert explanation["origin"].rpartition(":")[2] == line_number
    assert result.exit_code == (decision != "allowed")


def test_an_unenforced_rule_is_not_reported_as_kernel_enforced(run_explain):
    assert (
        "a guard only" in run_explain("--set", "policy.unenforced=[masks]", "read", "vault").stdout
    )


def test_an_unknown_plugin_is_an_error_that_lists_the_loaded_plugins(run_explain):
    result = run_explain("--plugin", "nope", "read", "a")
    assert result.exit_code == 2
    assert "files, shell" in result.stderr


def test_a_suggestion_is_a_valid_manifest(run_explain, workspace):
    (workspace / "a: #b").write_text("")
    with seamkit.open_sync(workspace / "s.yaml") as box:
        box.tools.call("read", {"path": "a: #b"})
        box.tools.call("read", {"path": ".env"})
    manifest_path = workspace / "plugin.yaml"
    manifest_path.write_text(run_explain("--suggest", "files").stdout + "  entry: main.py\n")
    manifest = load_manifest(manifest_path)
    assert (manifest.permissions, manifest.filesystem.read) == (("fs.read",), ("a: #b",))


def test_an_allowed_command_or_host_reports_the_remaining_checks(run_explain):
    assert "path and host rules still apply" in run_explain("run", "cat vault/a").stdout
    assert "not looked up" in run_explain("host", "a.test").stdout
