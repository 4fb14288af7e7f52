"""The `seamkit` command. Each subcommand is a module that exports `command`."""

from seamkit.cli.app import main

__all__ = ["main"]
