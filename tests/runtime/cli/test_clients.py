import json
import sys
import tomllib

import pytest
from click.testing import CliRunner

from seamkit.cli import main
from seamkit.cli.mcp import command as mcp
from seamkit.config import load_config


@pytest.fixture
def project(tmp_path):
    path = tmp_path.resolve() / 'it\'s "a" $dir: 😀 #1'
    path.mkdir()
    return path


def get_instructions(client, directory):
    result = CliRunner().invoke(main, ["init", "--client", client, str(directory)])
    assert result.exit_code == 0, result.output
    return result.stdout


def get_cursor_server(directory):
    return json.loads(get_instructions("cursor", directory).split("\n\n")[1])["mcpServers"][
        "seamkit"
    ]


def load_server_config(server):
    assert [server["command"], *server["args"][:4]] == [
        sys.executable,
        "-P",
        "-m",
        "seamkit",
        "mcp",
    ]
    parameters = mcp.make_context("mcp", server["args"][4:]).params
    return load_config(parameters["files"], overrides=parameters["overrides"])


def test_the_codex_setup_is_toml_that_disables_its_shell(project):
    settings = tomllib.loads("\n".join(get_instructions("codex", project).split("\n\n")[1:-1]))
    assert settings["features"]["shell_tool"] is False
    assert load_server_config(settings["mcp_servers"]["seamkit"]).workspace == project
    assert list(project.iterdir()) == []


def test_the_codex_setup_forwards_the_variables_that_the_config_reads(project):
    config = {
        "provider": {"type": "e2b"},
        "env": {"pass": ["PASSED"]},
        "plugins": [{"use": "shell", "secrets": ["TOKEN"]}],
    }
    (project / "seamkit.yaml").write_text(json.dumps(config))
    settings = tomllib.loads("\n".join(get_instructions("codex", project).split("\n\n")[1:-1]))
    expected = {"SEAMKIT_USER_CONFIG", "SSH_AUTH_SOCK", "E2B_API_KEY", "PASSED", "TOKEN"}
    assert expected <= set(settings["mcp_servers"]["seamkit"]["env_vars"])


def test_writing_the_client_settings_is_denied(project):
    config = load_server_config(get_cursor_server(project))
    assert config.workspace == project
    assert ".cursor/" in str(config.policy.rules)


def test_the_workspace_is_not_set_implicitly_for_a_remote_provider(project):
    (project / "seamkit.yaml").write_text("provider: {type: command, argv: [env]}")
    config = load_server_config(get_cursor_server(project))
    assert project / "seamkit.yaml" in config.files
    assert config.workspace is None


def test_the_home_directory_is_rejected(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    assert CliRunner().invoke(main, ["init", "--client", "codex", str(project)]).exit_code == 2


def test_an_installation_inside_the_project_causes_a_warning(project, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(project / ".venv"))
    assert "Warning" in get_instructions("claude-code", project)
