"""Which history a command reads: the options that say so, and the outcomes that they name."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.commands.options import config_option, parse_pairs, parse_time
from banditstream.commands.output import show_progress, warn
from banditstream_schemas import Bandit, Config, Outcome, UserError

if TYPE_CHECKING:
    import polars as pl

    from banditstream.files.column_mapping import ColumnMapping
    from banditstream.files.events import BadRows

Command = Callable[..., None]

_MAX_BACKLOG_SECONDS = 7 * 86_400


@dataclass
class Selection:
    """One bandit's history as the command line names it: files, or else the outcomes topic."""

    config: Config
    name: str
    paths: Sequence[Path]
    mapping: ColumnMapping
    bad_rows: BadRows
    start: float = -math.inf
    end: float = math.inf
    notes: list[str] = field(default_factory=list)

    @property
    def bandit(self) -> Bandit:
        return self.config.bandits[self.name]

    def with_bandit(self, bandit: Bandit) -> Selection:
        """The same history, with a file's fields being those that `bandit` needs."""
        return replace(self, config=Config(kafka=self.config.kafka, bandits={self.name: bandit}))

    def read_outcomes(self) -> Iterator[list[Outcome]]:
        """From the topic: decisions made, and observations imported, in [`start`, `end`)."""
        with show_progress("Reading outcomes") as advance:
            for batch in self._read_topic():
                advance(len(batch))
                yield [
                    outcome
                    for outcome in batch
                    if outcome.bandit == self.name
                    and self.start
                    <= (outcome.closed_at if outcome.status == "observed" else outcome.time)
                    < self.end
                ]

    def read_log_blocks(self) -> Iterator[pl.DataFrame]:
        """Like `read_outcomes`, as columns, and from the files if there are any."""
        import polars as pl

        from banditstream.files.log_blocks import convert_outcomes, convert_rows
        from banditstream.files.outcomes import read_log_rows

        name, bandit = self.name, self.bandit
        if not self.paths:
            yield from (convert_outcomes(bandit, batch) for batch in self.read_outcomes())
            return
        time = pl.when(pl.col("status") == "observed").then("closed_at").otherwise("time")
        with show_progress("Reading outcomes") as advance:
            for rows in read_log_rows(self.paths, self.mapping, name, bandit, self.bad_rows):
                advance(len(rows))
                rows = rows.filter(time.is_between(self.start, self.end, closed="left"))
                yield convert_rows(name, bandit, rows)
        if self.bad_rows.count:
            self.notes.append(f"Bad rows were skipped: {self.bad_rows.count:,}.")

    def _read_topic(self) -> Iterator[list[Outcome]]:
        from banditstream.kafka.outcomes import get_retention_start, read_outcomes
        from banditstream.report import format_time

        retention_start = get_retention_start(self.config.kafka)
        if retention_start is not None and retention_start > self.start:
            self.notes.append(
                f"Retention has removed outcomes from before {format_time(retention_start)}."
            )
        start = self.start if math.isfinite(self.start) else None
        end = self.end + self.bandit.reward_window + _MAX_BACKLOG_SECONDS
        return read_outcomes(self.config.kafka, start=start, end=end)


def _validate_time_zone(context: object, option: object, name: str) -> str:
    from zoneinfo import available_timezones

    if name != "UTC" and name not in available_timezones():
        raise click.BadParameter(f"`{name}` is not a zone such as Europe/Paris")
    return name


_BANDIT_OPTIONS = (
    config_option,
    click.option("--bandit", help="The bandit, if the configuration has several."),
)
_PERIOD_OPTIONS = (
    click.option(
        "--from", "start", callback=parse_time, metavar="TIME", help="A date, or an age: 30d."
    ),
    click.option("--to", "end", callback=parse_time, metavar="TIME", help="Stop before this time."),
)
_FILE_OPTIONS = (
    click.argument("paths", metavar="[FILE]...", nargs=-1, type=click.Path(path_type=Path)),
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=parse_pairs,
        metavar="FIELD=COLUMN",
        help="Where a field is, if not under its own name. A,B=COLUMN splits a column.",
    ),
    click.option(
        "--set",
        "constants",
        multiple=True,
        callback=parse_pairs,
        metavar="FIELD=VALUE",
        help="One value for every row, such as time=2026-11-01.",
    ),
    click.option("--split", default=" - ", help='What a column is split at.  [default: " - "]'),
    click.option(
        "--decimal", type=click.Choice(".,"), help="The decimal mark, if it is ambiguous."
    ),
    click.option("--time-format", help="As for strptime, if ambiguous: '%d/%m/%Y %H:%M'."),
    click.option(
        "--time-zone",
        default="UTC",
        show_default=True,
        callback=_validate_time_zone,
        help="Of times in files.",
    ),
    click.option("--encoding", default="utf-8", show_default=True, help="Of CSV files."),
    click.option("--skip-bad-rows", is_flag=True, help="List bad rows and go on without them."),
)


def selection_options(*, files: bool = True, period: bool = True) -> Callable[[Command], Command]:
    """Adds the options that name a history, and passes them on as one `selection`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config_path: Path, bandit: str | None, **options: Any) -> None:
            command(
                selection=_build_selection(Config.from_file(config_path), bandit, options),
                **options,
            )

        decorated: Command = run
        for option in reversed(
            (*_BANDIT_OPTIONS, *_PERIOD_OPTIONS * period, *_FILE_OPTIONS * files)
        ):
            decorated = option(decorated)
        return decorated

    return decorate


def _build_selection(config: Config, name: str | None, options: dict[str, Any]) -> Selection:
    """Removes the options that it uses from `options`."""
    from banditstream.files.column_mapping import ColumnMapping
    from banditstream.files.events import BadRows

    def pop_options(*keys: str) -> dict[str, Any]:
        return {key: value for key in keys if (value := options.pop(key, None)) is not None}

    if name is None and len(config.bandits) > 1:
        raise UserError(f"pass --bandit: one of {', '.join(config.bandits)}")
    name = name or next(iter(config.bandits))
    config.bandit(name)
    bad_rows = BadRows(warn, skip=options.pop("skip_bad_rows", False))
    mapping = ColumnMapping(**pop_options(*ColumnMapping.__dataclass_fields__))
    selection = Selection(
        config, name, options.pop("paths", ()), mapping, bad_rows, **pop_options("start", "end")
    )
    if selection.start >= selection.end:
        raise UserError("--from must be before --to")
    return selection
