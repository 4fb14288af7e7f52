"""The `seamkit log` command."""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import click

from seamkit.capabilities.errors import ConfigError
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_diagnostic, style_text
from seamkit.config import Config
from seamkit.policies.audit.reader import AuditReader, AuditRecord, RecordFilter
from seamkit.policies.formatting import escape_control_characters
from seamkit.state.sessions import find_log
lazy from seamkit.consumers.agent import read_log
lazy from seamkit.consumers.agent.report import render_report

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_COLORS = {"allowed": "green", "approved": "yellow", "denied": "red"}
_KINDS = ("tool", "read", "write", "command", "host", "model", "sync")


def _parse_timestamp(context: click.Context, option: click.Parameter, text: str | None) -> float:
    if text is None:
        return 0
    if age := re.fullmatch(r"([0-9]{1,9})([smhd])", text):
        return time.time() - int(age[1]) * _SECONDS_PER_UNIT[age[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise click.BadParameter("write an age, such as 10m, 2h or 7d, or an ISO date") from None


@click.command("log")
@config_options
@click.option("--plugin", metavar="NAME", help="Only this plugin's calls. '' is direct calls.")
@click.option("--sandbox", metavar="ID", help="Only the sandbox with this id prefix.")
@click.option("--kind", "kinds", multiple=True, type=click.Choice(_KINDS), help="May be repeated.")
@click.option("--decision", type=click.Choice(list(_COLORS)))
@click.option("--denied", is_flag=True, help="The same as --decision denied.")
@click.option("--match", metavar="TEXT", help="Text in the call or its target. Takes * and ?.")
@click.option(
    "--since", metavar="WHEN", callback=_parse_timestamp, help="As in 10m, 2h or 2030-01-31."
)
@click.option("-n", "--last", type=click.IntRange(0), metavar="N", help="Only the last N.")
@click.option("-f", "--follow", is_flag=True, help="Wait for new records.")
@click.option(
    "--html",
    is_flag=False,
    flag_value="last",
    metavar="[SESSION]",
    help="Write an HTML report of an agent session instead. Default: the last.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where --html writes. Default: stdout, or SESSION.html at a terminal.",
)
@json_option
def command(
    config: Config,
    plugin: str | None,
    sandbox: str | None,
    kinds: tuple[str, ...],
    decision: str | None,
    denied: bool,
    match: str | None,
    since: float,
    last: int | None,
    follow: bool,
    html: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Read the audit log, oldest first. With --json, each record is one line."""
    if html is not None:
        _write_html_report(find_log(html), output)
        return
    if output:
        raise click.UsageError("--output needs --html.")
    record_filter = RecordFilter(
        plugin, sandbox, kinds, "denied" if denied else decision, match, since
    )
    path = get_audit_path(config)
    if not path.exists():
        print_diagnostic(f"nothing is logged in {path} yet", "yellow")
    reader = AuditReader(path)
    records = filter(record_filter, reader.read_new_records())
    _print_records(records if last is None else deque(records, last), as_json)
    if follow:
        _print_records(filter(record_filter, reader.follow_records()), as_json)


def get_audit_path(config: Config) -> Path:
    if config.audit is None:
        raise ConfigError("the audit log is disabled. Enable it with --set audit=FILE", key="audit")
    return config.audit


def _write_html_report(log: Path, output: Path | None) -> None:
    page = render_report(read_log(log), log.stem).encode()
    if output is None and not sys.stdout.isatty():
        click.echo(page)
        return
    output = output or Path(f"{log.stem}.html")
    if output.exists() and output.samefile(log):
        raise click.UsageError("--output names the log itself, which the report would overwrite.")
    output.touch(0o600)  # The report is as sensitive as the log.
    output.write_bytes(page)
    print_diagnostic(f"wrote {output}", "green")


def _print_records(records: Iterable[AuditRecord], as_json: bool) -> None:
    for record in records:
        click.echo(json.dumps(record) if as_json else _format_record(record))


def _format_record(record: AuditRecord) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record["time"]))
    decision = style_text(
        escape_control_characters(record["decision"]).ljust(8), fg=_COLORS.get(record["decision"])
    )
    target = f"({record['target']})" if record["kind"] == "tool" else record["target"]
    result = [record["rule"]]
    if record["kind"] == "sync":
        result += [record["outcome"]]
    elif record["decision"] != "denied":
        result += [record["outcome"], f"{record['ms']:.1f} ms"]
    caller = escape_control_characters(f"{record['sandbox'][:8]:8} {record['plugin'] or '-':8}")
    description = (
        f"{record['kind']:7} {record['call']} {target}  [{', '.join(filter(None, result))}]"
    )
    return f"{timestamp} {caller} {decision} {escape_control_characters(description)}"
