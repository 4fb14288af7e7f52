"""Options that several subcommands share."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from seamkit.config import load_config
lazy from seamkit.policies.approval import TerminalApprover

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def create_terminal_approver() -> TerminalApprover | None:
    """Return an approver for `ask` rules, if the command runs on a terminal."""
    return TerminalApprover() if any(map(os.isatty, range(3))) else None


def config_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add -c, --profile and --set. The command receives the merged `Config` as `config`."""

    @click.option(
        "-c",
        "--config",
        "files",
        multiple=True,
        type=click.Path(readable=False),
        metavar="FILE",
        help="A config file. Repeat it to add layers.",
    )
    @click.option("--profile", metavar="NAME", help="read-only, container or one of your own.")
    @click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Set one value, as in provider.type=docker. May be repeated.",
    )
    @functools.wraps(function)
    def run_with_config(
        *args: Any,
        files: tuple[str, ...],
        profile: str | None,
        overrides: tuple[str, ...],
        **kwargs: Any,
    ) -> Any:
        return function(
            *args, config=load_config(files, profile=profile, overrides=overrides), **kwargs
        )

    return run_with_config
