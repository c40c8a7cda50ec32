"""Warnings and progress on standard error, and reports on standard output."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from banditstream.commands.options import print_json

if TYPE_CHECKING:
    from banditstream.report import Page


def warn(message: str) -> None:
    from banditstream.report.table import escape_controls

    click.echo(escape_controls(message), err=True)


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TextColumn("{task.completed:,.0f}"))
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield functools.partial(bar.advance, bar.add_task(description, total=total))


@contextmanager
def show_steps() -> Iterator[Callable[[str], None]]:
    """Yields a callback that displays the current step of a long command."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: click.echo(step, err=True)
        return
    with console.status("") as status:
        yield lambda step: status.update(Text(step))


def print_report(report: object, page: Page, as_json: bool, html: Path | None) -> None:
    """The terminal gets the page's first section."""
    try:
        if html:
            page.write(html)
    finally:
        # Print the result of a long run even if writing the page fails.
        if as_json:
            print_json(report)
        else:
            page.sections[0].print()
