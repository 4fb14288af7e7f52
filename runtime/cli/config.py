"""The `seamkit config` command."""

import json

import click

from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_json, print_table
from seamkit.config import Config
from seamkit.config.export import export_config
from seamkit.config.nodes import format_key


@click.command("config")
@config_options
@json_option
def command(config: Config, as_json: bool) -> None:
    """Show the merged config, each value with its origin.

    The layers are the profile, your own config.yaml, each -c and each --set, in that order.
    """
    root = export_config(config)
    leaves = {format_key(key): node for key, node in root.walk() if not node.children}
    if as_json:
        origins = {key: node.origin for key, node in leaves.items()}
        print_json({"config": root.to_data(), "origins": origins, "files": config.files})
    else:
        print_table([(key, _format_value(node.value), node.origin) for key, node in leaves.items()])


def _format_value(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)
