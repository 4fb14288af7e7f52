import json
import re

import pytest
from click.testing import CliRunner

from seamkit.cli import main
from seamkit.cli.app import COMMAND_SUMMARIES
from seamkit.config import load_config


@pytest.fixture
def invoke_cli(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    return lambda *arguments, **options: CliRunner().invoke(
        main, arguments, catch_exceptions=False, **options
    )


def test_help_lists_every_command(invoke_cli):
    assert all(f"  {name} " in invoke_cli("--help").stdout for name in COMMAND_SUMMARIES)


def test_an_unknown_command_suggests_the_most_similar_name(invoke_cli):
    assert "Did you mean exec?" in invoke_cli("exe").stderr


def test_a_config_option_before_the_command_is_a_usage_error(invoke_cli):
    result = invoke_cli("-c", "a.yaml", "config")
    assert result.exit_code == 2
    assert "-c must follow the command's name" in result.stderr


@pytest.mark.parametrize(
    ("terminal", "no_color", "is_colored"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_color_requires_a_terminal_and_an_empty_no_color_variable(
    invoke_cli, terminal, no_color, is_colored
):
    result = invoke_cli("config", "--set", "wrong", color=terminal, env={"NO_COLOR": no_color})
    assert ("\x1b[" in result.stderr) == is_colored


def test_version_is_a_number(invoke_cli):
    assert re.fullmatch(r"seamkit \d\S+\n", invoke_cli("--version").stdout)


def test_shell_completion_lists_options(invoke_cli):
    env = {"_SEAMKIT_COMPLETE": "bash_complete", "COMP_WORDS": "seamkit exec --pr"}
    assert invoke_cli(env={**env, "COMP_CWORD": "2"}).stdout == "plain,--profile\n"


def test_config_prints_the_origin_of_each_value(invoke_cli, workspace):
    (workspace / "a.yaml").write_text("\npolicy: {deny: {read: [x]}}")
    arguments = ("config", "-c", "a.yaml", "--set", "ttl=1m")
    assert re.search(r'policy.deny.read\[0\] +"x" +/\S+/a.yaml:2\n', invoke_cli(*arguments).stdout)
    output = json.loads(invoke_cli(*arguments, "--json").stdout)
    assert (output["config"]["ttl"], output["origins"]["ttl"]) == (60, "--set")
    assert output["origins"]["audit"] == "default"


def test_control_characters_in_an_error_are_escaped(invoke_cli):
    result = invoke_cli("config", "--set", "a\x1b]0;x\nb=1")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "\x1b" not in result.stderr


def test_init_writes_the_defaults_and_never_overwrites(invoke_cli, workspace):
    assert invoke_cli("init").exit_code == 0
    file = workspace / "seamkit.yaml"
    assert load_config(file).policy == load_config().policy
    file.write_text("mine")
    assert (invoke_cli("init").exit_code, file.read_text()) == (1, "mine")


def test_every_line_that_init_comments_out_is_valid(invoke_cli, workspace):
    invoke_cli("init")
    file = workspace / "seamkit.yaml"
    text = file.read_text()
    examples = re.findall(r"^ *#\w.*", text, re.MULTILINE)
    for line in examples:
        without_provider = text.replace("provider: {type: local}", "")
        file.write_text(without_provider.replace(line, line.replace("#", "", 1)))
        assert load_config(file).origins
    assert len(examples) > 10


def test_call_prints_the_result(invoke_cli, workspace):
    assert (
        invoke_cli("call", "write", "-", input='{"path": "a", "content": "hello"}').exit_code == 0
    )
    assert "hello" in invoke_cli("call", "read", '{"path": "a"}').stdout


def test_call_accepts_utf8_with_a_bom_and_rejects_other_encodings(invoke_cli, workspace):
    text = '{"path": "a", "content": "é"}\r\n'
    assert invoke_cli("call", "write", "-", input=text.encode("utf-8-sig")).exit_code == 0
    rejected = invoke_cli("call", "write", "-", input=text.encode("latin-1"))
    assert (rejected.exit_code, "not UTF-8" in rejected.stderr) == (2, True)
    assert (workspace / "a").read_bytes() == "é".encode()


def test_call_fails_with_the_rule(invoke_cli, workspace):
    result = invoke_cli("call", "--json", "read", '{"path": ".env"}')
    assert (result.exit_code, json.loads(result.stdout)["rule"]) == (1, "env-files")


def test_tools_prints_the_access_of_each_plugin(invoke_cli, workspace):
    (workspace / "src").mkdir()
    arguments = ("tools", "--set", "policy={allow: {write: [src]}, deny: {tools: [edit]}}")
    files = json.loads(invoke_cli(*arguments, "--json").stdout)[0]
    assert (files["name"], files["gets"]["write"]) == ("files", [str(workspace / "src")])
    assert "[deny.tools edit]" in invoke_cli(*arguments).stdout


def get_findings(result, provider):
    return {row["check"]: row for row in json.loads(result.stdout)["providers"][provider]}


def test_doctor_reports_protections_and_warnings(invoke_cli):
    result = invoke_cli("doctor", "--json", "--set", "policy.deny.tools=[bsh]")
    local = get_findings(result, "local")
    assert result.exit_code == 0
    assert (local["commands"]["status"], local["network"]["status"]) == ("ok", "enforced")
    assert local["deny.tools"]["status"] == "warning"
    assert get_findings(result, "docker")["open"]["status"] == "not tried"


def test_doctor_warns_if_the_default_api_key_variable_is_unset(invoke_cli):
    arguments = ("doctor", "--json", "--set", "llm.default={type: openai, model: m}")
    local = get_findings(invoke_cli(*arguments, env={"OPENAI_API_KEY": None}), "local")
    assert "OPENAI_API_KEY is not set" in local["variables"]["detail"]


def test_doctor_fails_if_the_configured_provider_does(invoke_cli):
    result = invoke_cli("doctor", "--json", "--set", "provider.type=docker")
    assert (result.exit_code, get_findings(result, "docker")["open"]["status"]) == (1, "failed")
    assert get_findings(result, "local")["open"]["status"] == "ok"


def test_doctor_warns_if_shell_init_writes_to_stderr(invoke_cli):
    local = get_findings(invoke_cli("doctor", "--json", "--set", "shell.init=. ./absent"), "local")
    assert local["commands"]["status"] == "warning"
    assert "./absent" in local["commands"]["detail"]


def test_doctor_warns_about_an_unread_config_file(invoke_cli, workspace):
    (workspace / "seamkit.yaml").write_text("ports: []\n")
    assert (
        "-c seamkit.yaml"
        in get_findings(invoke_cli("doctor", "--json"), "local")["config"]["detail"]
    )
    assert "config" not in get_findings(
        invoke_cli("doctor", "--json", "-c", "seamkit.yaml"), "local"
    )
