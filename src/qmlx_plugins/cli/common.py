"""Options, output functions and error reporting that the commands share."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from qmlx_plugins.support.errors import ConfigError
from qmlx_plugins.support.text import escape_unprintable
from qmlx_plugins.web.discovery import ServerUnreachableError

Json = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", help="Path of the config file.")]


class CommandError(Exception):
    """A command cannot continue. The message names the cause."""


@contextmanager
def report_errors(*extra_errors: type[Exception]) -> Iterator[None]:
    """Convert user-fixable errors, and `extra_errors`, into a message and exit status 1."""
    expected_errors: tuple[type[Exception], ...] = (
        CommandError,
        ConfigError,
        ServerUnreachableError,
        OSError,
        *extra_errors,
    )
    try:
        yield
    except BrokenPipeError:
        raise
    except expected_errors as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        for line in text.split("\n"):
            print_line(f"qmlx-plugins: {line}", err=True)
        raise typer.Exit(1) from None


def print_line(text: str = "", **style: Any) -> None:
    """Print one line without wrapping it, and escape its control characters."""
    typer.secho(
        escape_unprintable(text), color=False if os.environ.get("NO_COLOR") else None, **style
    )


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str]
) -> None:
    """Print one unwrapped line per row, so that `grep` works.

    `right` lists the headings of the right-aligned columns.
    """
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(headings, line, widths, strict=True)
        print_line(
            "  ".join(
                cell.rjust(width) if heading in right else cell.ljust(width)
                for heading, cell, width in cells
            ).rstrip()
        )
