"""The `seamkit init` command."""

import json
import os
import re
import shlex
from pathlib import Path

import click

from seamkit.capabilities.errors import AlreadyExists
from seamkit.cli.clients import CLIENTS, format_setup_instructions
lazy from seamkit.plugins.discovery import BUILT_IN_PLUGINS


@click.command("init")
@click.option(
    "--client",
    type=click.Choice(list(CLIENTS)),
    help="Write nothing, and print the setup instructions for this MCP client.",
)
@click.option("--plugin", is_flag=True, help="Write a plugin, named after DIRECTORY, instead.")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path), default=".")
def command(client: str | None, plugin: bool, directory: Path) -> None:
    """Write a commented seamkit.yaml in DIRECTORY (default: .). No file is overwritten."""
    if client and plugin:
        raise click.UsageError("Pass --client or --plugin, not both.")
    if plugin:
        _create_plugin(directory)
        return
    if client:
        click.echo(format_setup_instructions(client, directory))
        return
    path = directory / "seamkit.yaml"
    _create_file(path, Path(__file__).with_name("template.yaml").read_text(encoding="utf-8"))
    click.echo(f"Try it: seamkit doctor -c {shlex.quote(str(path))}")


def _create_plugin(directory: Path) -> None:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", directory.resolve().name).strip("_.-")[:64]
    name = "my-plugin" if not name or name.lower() in BUILT_IN_PLUGINS else name
    files = ("plugin.yaml", "tools.py")
    for path in (directory / file for file in files):
        if os.path.lexists(path):
            raise AlreadyExists(f"{path} already exists. Pass another directory.")
    for file in files:
        text = (Path(__file__).parents[1] / "plugins/scaffold" / file).read_text(encoding="utf-8")
        _create_file(directory / file, text.replace("NAME", name))
    override = f"plugins={json.dumps([str(directory.absolute())], ensure_ascii=False)}"
    click.echo(f"Try it: seamkit tools --set {shlex.quote(override)}")


def _create_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise AlreadyExists(f"{path} already exists. Move or delete it first.") from None
    click.echo(f"Wrote {click.format_filename(path)}")
