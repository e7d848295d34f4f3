"""Options and output that commands share. Results go to stdout, and progress to stderr."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from jaxq.cli.terminal import printable
from jaxq.codes.formats import get_format

json_option = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")


def checked_by(check: Callable[[str], object]) -> Callable[..., str | None]:
    """An option's callback, which makes a value that `check` refuses a bad argument."""

    def callback(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
        try:
            if text is not None:
                check(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error
        return text

    return callback


def format_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--format", callback=checked_by(get_format), metavar="FORMAT", help=help)


def note(message: str) -> None:
    click.echo(message, err=True)


def print_json(fields: Mapping[str, Any]) -> None:
    click.echo(json.dumps(fields, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
