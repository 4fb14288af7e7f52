"""Setup instructions for each MCP client, for `seamkit init --client`."""

import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.config import Config, load_config
from seamkit.providers.local import Local

STARTUP_TIMEOUT = 120
"""Seconds. Opening may pull an image, and a client that times out continues without tools."""
_SEAMKIT_VARIABLES = (
    "SEAMKIT_USER_CONFIG SEAMKIT_STATE_DIR XDG_CONFIG_HOME XDG_STATE_HOME SSH_AUTH_SOCK "
    "DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY"
)
"""Codex forwards few variables by default. Without these, the user's config may not be read."""


def _format_claude_code(argv: list[str], config: Config) -> str:
    servers = json.dumps({"mcpServers": {"seamkit": _make_server_entry(argv)}})
    return f"""\
Start Claude Code with:

MCP_TIMEOUT={STARTUP_TIMEOUT * 1000} claude --tools '' --strict-mcp-config \\
  --setting-sources user --allowedTools mcp__seamkit \\
  --mcp-config {shlex.quote(servers)}

--tools '' disables all of its built-in tools, and --strict-mcp-config its other servers.
--setting-sources user excludes the project's settings and hooks.
Your own hooks, and an @file or !command that you type, act outside the sandbox."""


def _format_codex(argv: list[str], config: Config) -> str:
    # A JSON string is a TOML string, if non-ASCII characters are not escaped.
    program, arguments = (json.dumps(part, ensure_ascii=False) for part in (argv[0], argv[1:]))
    return f"""\
Put this in the project's .codex/config.toml, or in ~/.codex/config.toml:

sandbox_mode = "read-only"
web_search = "disabled"

[features]
shell_tool = false
view_image = false
browser_use = false
computer_use = false
apps = false

[mcp_servers.seamkit]
command = {program}
args = {arguments}
env_vars = {json.dumps([*_SEAMKIT_VARIABLES.split(), *config.host_variable_names])}
required = true
default_tools_approval_mode = "approve"
startup_timeout_sec = {STARTUP_TIMEOUT}
tool_timeout_sec = 600

Codex has no setting that disables all built-in tools. apply_patch runs outside the sandbox.
In read-only mode it asks for approval before it writes: decline."""


def _format_cursor(argv: list[str], config: Config) -> str:
    servers = json.dumps({"mcpServers": {"seamkit": _make_server_entry(argv)}}, indent=2)
    deny = ["Shell(*)", "Read(**)", "Read(/**)", "Write(**)", "Write(/**)", "WebFetch(*)"]
    permissions = json.dumps({"permissions": {"allow": ["Mcp(seamkit:*)"], "deny": deny}})
    return f"""\
Put this in the project's .cursor/mcp.json:

{servers}

For Cursor's command line, put this in .cursor/cli.json. It denies the built-in tools:

{permissions}

No known setting disables the editor's built-in tools. There the agent can still read, edit
and run commands outside the sandbox."""


@dataclass(frozen=True, slots=True)
class McpClient:
    format_instructions: Callable[[list[str], Config], str]
    protected_paths: list[str]
    """Project files through which the client can be made to run programs outside the sandbox."""


CLIENTS = {
    "claude-code": McpClient(_format_claude_code, [".claude/", ".mcp.json"]),
    "codex": McpClient(_format_codex, [".codex/"]),
    "cursor": McpClient(_format_cursor, [".cursor/", ".claude/", ".vscode/"]),
}


def format_setup_instructions(client_name: str, directory: Path) -> str:
    client = CLIENTS[client_name]
    directory = directory.resolve()
    if not directory.is_dir():
        raise InvalidArgument(f"{directory} is not a directory. Pass the project's directory.")
    options, config = _load_project_config(directory)
    # Without -P, Python would import from the current directory, where the agent writes.
    argv = [sys.executable, "-P", "-m", "seamkit", "mcp", *options]
    argv += ["--set", f"policy.deny.write={json.dumps(client.protected_paths)}"]
    text = client.format_instructions(argv, config)
    if Path(sys.prefix).resolve().is_relative_to(directory):
        text += (
            f"\n\nWarning: seamkit is installed in the project, at {sys.prefix}, where the agent "
            "could change it. Install it elsewhere, as pipx or uv tool does, and run this again."
        )
    return text


def _load_project_config(directory: Path) -> tuple[list[str], Config]:
    """Return the server's options and config. Paths are absolute, since its cwd is unknown."""
    file = directory / "seamkit.yaml"
    options = ["-c", str(file)] if file.exists() else []
    config = load_config(options[1:])
    # With another provider, setting the workspace would copy it to that machine.
    if config.workspace is None and isinstance(config.provider, Local):
        if Path.home().resolve().is_relative_to(directory):
            raise InvalidArgument(
                f"{directory} contains the home directory. Pass the project's directory."
            )
        options += ["--set", f"workspace={json.dumps(str(directory), ensure_ascii=False)}"]
    return options, config


def _make_server_entry(argv: list[str]) -> dict[str, object]:
    return {"type": "stdio", "command": argv[0], "args": argv[1:]}
