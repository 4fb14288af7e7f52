"""The `seamkit mcp` command."""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio
import click

from seamkit.capabilities.errors import ConfigError
from seamkit.cli.options import config_options, create_terminal_approver
from seamkit.cli.signals import run_until_signal
from seamkit.config import Config
from seamkit.core import sandbox
from seamkit.state.paths import get_state_directory
lazy from seamkit.consumers.mcp.http import ENDPOINT_PATH, create_listener, serve_http
lazy from seamkit.consumers.mcp.stdio import reserve_standard_streams, serve_stdio

TOKEN_VARIABLE = "SEAMKIT_MCP_TOKEN"


@click.command("mcp")
@config_options
@click.option(
    "--http",
    "port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve HTTP on 127.0.0.1, instead of stdio. 0 selects a free port.",
)
def command(config: Config, port: int | None) -> None:
    """Serve the tools to an MCP client.

    On stdio, the sandbox closes when the client disconnects. Over HTTP, clients share one sandbox
    and send a token: $SEAMKIT_MCP_TOKEN, or else a generated one, in a file whose path is printed.

    \b
      seamkit init --client claude-code
      seamkit mcp -c seamkit.yaml --http 8765
    """
    serve = (
        partial(_serve_on_stdio, config)
        if port is None
        else partial(_serve_over_http, config, port)
    )
    anyio.run(run_until_signal, serve)


async def _serve_on_stdio(config: Config) -> None:
    # No terminal approver: the terminal, if there is one, is the client's.
    with reserve_standard_streams() as streams:
        async with sandbox.open(config) as box:
            await serve_stdio(box.tools, streams)


async def _serve_over_http(config: Config, port: int) -> None:
    with _provide_token() as (token, token_location), create_listener(port) as listener:
        async with sandbox.open(config, approver=create_terminal_approver()) as box:
            click.echo(f"URL: http://127.0.0.1:{listener.getsockname()[1]}{ENDPOINT_PATH}")
            click.echo(f"Token in: {token_location}")
            await serve_http(box.tools, listener, token)


@contextmanager
def _provide_token() -> Iterator[tuple[str, str]]:
    """Yield the token and its location. No sandbox can read the state directory."""
    if (token := os.environ.pop(TOKEN_VARIABLE, None)) is not None:
        if not re.fullmatch(r"[!-~]{16,}", token):
            raise ConfigError(
                "must be at least 16 ASCII characters, with no space. Unset it to get a new token.",
                key=TOKEN_VARIABLE,
            )
        yield token, f"${TOKEN_VARIABLE}"
        return
    get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", prefix="mcp-token-", dir=get_state_directory()) as file:
        print(token := secrets.token_urlsafe(), end="", file=file, flush=True)
        yield token, file.name
