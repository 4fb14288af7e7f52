"""The `seamkit call` command."""

import base64
import sys

import anyio
import click

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.tools import ToolResult
from seamkit.cli.options import config_options, create_terminal_approver, json_option
from seamkit.cli.output import print_diagnostic, print_json
from seamkit.cli.signals import run_until_signal
from seamkit.config import Config
from seamkit.core import sandbox


@click.command("call")
@config_options
@json_option
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}")
def command(config: Config, as_json: bool, tool: str, arguments: str) -> None:
    """Call one tool, and print the result as a model would receive it.

    JSON contains the arguments; - reads them from stdin. An error result exits with 1.

    \b
      seamkit call grep '{"pattern": "TODO", "glob": "*.py"}'
    """
    text = _read_stdin() if arguments == "-" else arguments
    result = anyio.run(_call_tool, config, tool, text)
    (_print_result_as_json if as_json else _print_result)(result)
    sys.exit(int(result.is_error))


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the JSON on stdin is not UTF-8 text: {error}") from None


async def _call_tool(config: Config, tool: str, arguments: str) -> ToolResult:
    box = await sandbox.start(config, approver=create_terminal_approver())

    async def call_and_close() -> ToolResult:
        async with box:
            return await box.tools.call(tool, arguments)

    return await run_until_signal(call_and_close)


def _print_result(result: ToolResult) -> None:
    # Pass bytes, because click strips escape sequences from text.
    click.echo(result.text.removesuffix("\n").encode(errors="backslashreplace"))
    for image in result.images:
        print_diagnostic(
            f"--json shows the {image.media_type} of {len(image.data):,} bytes", "yellow"
        )


def _print_result_as_json(result: ToolResult) -> None:
    images = [
        {"media_type": image.media_type, "base64": base64.b64encode(image.data).decode()}
        for image in result.images
    ]
    print_json(
        {"text": result.text, "is_error": result.is_error, "rule": result.rule, "images": images}
    )
