"""The `seamkit gc` command."""

from functools import partial

import anyio
import click

from seamkit.capabilities.errors import InvalidArgument
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_json
from seamkit.cli.ps import get_status, warn_about_unsynced
from seamkit.config import Config
from seamkit.providers.workspace.undo.catalog import remove_expired_logs
from seamkit.providers.workspace.undo.recovery import remove_leftovers
from seamkit.state.detached import collect_cached_copies, list_provider_sandboxes, remove_sandboxes
from seamkit.state.paths import get_state_directory
from seamkit.state.sandboxes import remove_expired_state


@click.command("gc")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--all",
    "include_detached",
    is_flag=True,
    help="Remove every detached sandbox and cached copy too.",
)
@config_options
@json_option
def command(config: Config, ids: tuple[str, ...], include_detached: bool, as_json: bool) -> None:
    """Remove expired sandboxes and stale cached copies from the target, or these sandboxes.

    A sandbox that is in use is never removed, nor is anything that seamkit did not create. One
    that may contain unsynced changes is removed only if its ID is passed or it has expired.
    Undo logs are removed 7 days after their last change.
    """
    all_sandboxes = anyio.run(list_provider_sandboxes, config.provider)
    unattached = {sandbox.id: sandbox for sandbox in all_sandboxes if not sandbox.attached}
    if unknown := [id for id in ids if id not in unattached]:
        raise InvalidArgument(f"{unknown[0]} is in use or does not exist. See seamkit ps.")
    removable_statuses = ("expired", "detached") if include_detached else ("expired",)
    selected_ids = [
        id
        for id in unattached
        if (id in ids if ids else get_status(unattached[id]) in removable_statuses)
    ]
    anyio.run(remove_sandboxes, config.provider, [unattached[id] for id in selected_ids])
    remove_expired_state({sandbox.id for sandbox in all_sandboxes})
    remove_leftovers(get_state_directory())
    remove_expired_logs(get_state_directory())
    if not ids:
        anyio.run(partial(collect_cached_copies, config.provider, remove_all=include_detached))
    if as_json:
        print_json(selected_ids)
    else:
        click.echo("\n".join(f"removed {id}" for id in selected_ids) or "nothing to remove")
    if not ids:
        warn_about_unsynced(all_sandboxes)
