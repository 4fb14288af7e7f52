"""The `seamkit ps` command."""

import time
from collections.abc import Iterable
from datetime import datetime

import anyio
import click

from seamkit.capabilities.provider import Remains
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_diagnostic, print_json, print_table
from seamkit.config import Config
from seamkit.state.detached import list_provider_sandboxes
from seamkit.state.sandboxes import find_unsynced_ref_path


@click.command("ps")
@config_options
@json_option
def command(config: Config, as_json: bool) -> None:
    """List the sandboxes that seamkit has created in the configured target."""
    all_sandboxes = anyio.run(list_provider_sandboxes, config.provider)
    if as_json:
        print_json(
            [
                {"id": sandbox.id, "status": get_status(sandbox), "expires": sandbox.expires}
                for sandbox in all_sandboxes
            ]
        )
    else:
        rows = [
            (sandbox.id, get_status(sandbox), _format_time(sandbox.expires))
            for sandbox in all_sandboxes
        ]
        print_table([("ID", "STATUS", "EXPIRES"), *rows])
    warn_about_unsynced(all_sandboxes)


def get_status(sandbox: Remains) -> str:
    if sandbox.attached:
        return "in use"
    if sandbox.expires and sandbox.expires < time.time():
        return "expired"
    return "unsynced" if find_unsynced_ref_path(sandbox.id) else "detached"


def warn_about_unsynced(all_sandboxes: Iterable[Remains]) -> None:
    for id in (sandbox.id for sandbox in all_sandboxes if get_status(sandbox) == "unsynced"):
        print_diagnostic(
            f"{id} may contain unsynced changes. To recover them, attach with the ref in "
            f"{find_unsynced_ref_path(id)}. To discard them, run seamkit gc {id} with this config.",
            "yellow",
        )


def _format_time(timestamp: float | None) -> str:
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}" if timestamp else "-"
