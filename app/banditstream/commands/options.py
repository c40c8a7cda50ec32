"""Options and arguments that several commands share."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from banditstream_schemas import Bandit, UserError
from banditstream_schemas.config import DEFAULT_PATH

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    default=DEFAULT_PATH,
    show_default=True,
    help="The configuration file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
html_option = click.option(
    "--html", type=click.Path(path_type=Path), help="Write a report with plots here."
)


def print_json(report: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(report)))


def parse_pairs(context: object, option: object, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise click.BadParameter(f"`{name}` has no =")
        if pairs.setdefault(name, value) != value:
            raise click.BadParameter(f"`{name}` is given twice")
    return pairs


def parse_time(context: object, option: object, text: str | None) -> float | None:
    """A date or time in UTC unless it names a zone, or a duration before now."""
    from banditstream.files.parsing import parse_timestamp
    from banditstream_schemas.values import Duration

    if text is None:
        return None
    if (seconds := parse_timestamp(text)) is not None:
        return seconds
    try:
        return time.time() - Duration.parse(text)
    except ValueError:
        raise click.BadParameter("write 2026-11-01, 2026-11-01T09:30Z or an age: 30d") from None


def parse_context(bandit: Bandit, words: Sequence[str]) -> dict[str, str]:
    """A context from the command line: `level=name` pairs, and names for the other levels.

    Names fill `levels` from coarse to fine, and then each crossed hierarchy.
    """
    if len(words) > len(bandit.all_levels):
        levels = ", ".join(bandit.all_levels) or "none"
        raise UserError(f"{len(words)} names are more than the bandit has levels ({levels})")
    context: dict[str, str] = {}
    positional_names = []
    for word in words:
        level, equals, name = word.partition("=")
        if not equals or level not in bandit.all_levels:
            positional_names.append(word)
        elif context.setdefault(level, name) != name:
            raise UserError(f"the level `{level}` is given twice")
    unnamed_levels = [level for level in bandit.all_levels if level not in context]
    return context | dict(zip(unnamed_levels, positional_names, strict=False))
