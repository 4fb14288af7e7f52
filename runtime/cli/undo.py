"""The `seamkit undo` command."""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import click

from seamkit.capabilities.errors import ProviderError
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_diagnostic, print_json, print_table, to_single_line
from seamkit.config import Config
from seamkit.core.undo import undo_changes
from seamkit.providers.workspace.undo.catalog import find_log, list_log_directories
from seamkit.providers.workspace.undo.entries import LogHeader, read_header
from seamkit.providers.workspace.undo.history import list_saved_versions
from seamkit.providers.workspace.undo.report import UndoReport
from seamkit.providers.workspace.undo.revert import find_latest_sandbox
from seamkit.state.paths import get_state_directory

MAX_PRINTED_PATH_COUNT = 50
"""The limit for each kind of change. `--json` prints every path."""


@click.command("undo")
@click.argument("log_id", required=False, metavar="[ID]")
@click.option(
    "--list",
    "is_listing",
    is_flag=True,
    help="Change nothing. List this workspace's IDs, or the files that ID has saved.",
)
@config_options
@json_option
def command(config: Config, log_id: str | None, is_listing: bool, as_json: bool) -> None:
    """Revert what a sandbox changed in its workspace: files, git refs, HEAD and the index.

    The default is the latest sandbox that changed this workspace. Whatever the undo replaces is
    saved under a new ID, so an undo can be undone too. Saved files are kept for 7 days.
    """
    state_directory = get_state_directory()
    header = None if log_id is None else find_log(state_directory, log_id)
    workspace = header.workspace if header else str((config.workspace or Path.cwd()).resolve())
    if is_listing:
        rows = _list_saved_files(header) if header else _list_logs(state_directory, workspace)
        _print_rows(rows, as_json)
        return
    report = undo_changes(header or find_latest_sandbox(state_directory, workspace), config.audit)
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report, workspace)
    if report.skipped:
        click.get_current_context().exit(1)


def _list_logs(state_directory: Path, workspace: str) -> list[dict[str, str]]:
    rows = []
    for directory in list_log_directories(state_directory):
        try:
            header = read_header(directory)
        except ProviderError as error:
            print_diagnostic(str(error), "yellow")
            continue
        if header.workspace == workspace:
            change_time = datetime.fromtimestamp(header.log_path.stat().st_mtime)
            time_text = change_time.isoformat(" ", "seconds")
            rows.append({"id": header.id, "kind": header.kind, "time": time_text})
    return rows


def _list_saved_files(header: LogHeader) -> list[dict[str, str]]:
    return [{"path": path, "saved": str(saved)} for path, saved in list_saved_versions(header)]


def _print_rows(rows: list[dict[str, str]], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_table([[key.upper() for key in rows[0]], *(list(row.values()) for row in rows)])
    else:
        click.echo("nothing is saved")


def _print_report(report: UndoReport, workspace: str) -> None:
    _print_paths("restored", report.restored)
    _print_paths("removed", report.removed)
    _print_paths("restored", report.git)
    _print_paths("skipped", [f"{path}: {reason}" for path, reason in report.skipped.items()])
    if report.undo_id:
        summary = f"undid {report.id} in {workspace}. To revert: seamkit undo {report.undo_id}"
    else:
        summary = f"nothing of {report.id} was undone" + (
            "" if report.skipped else ": its changes are already reverted"
        )
    click.echo(to_single_line(summary))


def _print_paths(action: str, paths: list[str]) -> None:
    for path in paths[:MAX_PRINTED_PATH_COUNT]:
        click.echo(f"{action} {to_single_line(path)}")
    if (omitted_count := len(paths) - MAX_PRINTED_PATH_COUNT) > 0:
        click.echo(f"{action} {omitted_count:,} more")
