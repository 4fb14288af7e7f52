"""Terminal output. click removes the colors if the output is not a terminal."""

import json
import os
from collections.abc import Sequence
from typing import Any

import click

from seamkit.policies.formatting import escape_control_characters

_MAX_COLUMN_WIDTH = 48


def style_text(text: str, **style: Any) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def to_single_line(text: str) -> str:
    """Join the lines of `text`, and escape its control characters."""
    line = " ".join(part.strip() for part in text.splitlines()) if "\n" in text else text
    return escape_control_characters(line)


def print_diagnostic(message: str, color: str = "red") -> None:
    """Print `message` to stderr, as one line with the program's name."""
    click.echo(f"{style_text('seamkit:', fg=color, bold=True)} {to_single_line(message)}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print aligned columns. A value wider than `_MAX_COLUMN_WIDTH` shifts only its own row."""
    escaped_rows = [[to_single_line(value) for value in row] for row in rows]
    columns = zip(*escaped_rows, strict=True)
    widths = [
        max((len(value) for value in column if len(value) <= _MAX_COLUMN_WIDTH), default=0)
        for column in columns
    ]
    for row in escaped_rows:
        click.echo(indent + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip())
