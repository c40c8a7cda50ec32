from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from banditstream.commands.options import html_option, json_option, parse_time
from banditstream.commands.output import print_report, show_progress
from banditstream.commands.selection import Selection, selection_options
from banditstream_schemas import Bandit, Config, Prior

if TYPE_CHECKING:
    from banditstream.backtest.replay import Learning


def _validate_margin(context: object, option: object, margin: float) -> float:
    if not 0 <= margin < 1:
        raise click.BadParameter(f"must be a fraction from 0 to below 1, not {margin:g}")
    return margin


@click.command("backtest")
@click.option(
    "--candidate",
    "candidate_paths",
    multiple=True,
    type=click.Path(path_type=Path, dir_okay=False, exists=True),
    help="An edited copy of the configuration file, to replay; repeatable.",
)
@click.option(
    "--learning",
    type=click.Choice(["simulated", "matched", "all", "frozen"]),
    default="simulated",
    show_default=True,
    help="Learn from simulated rewards, from the logged actions that a candidate would have taken "
    "too, from all, or not.",
)
@click.option(
    "--margin",
    type=float,
    default=0.02,
    show_default=True,
    callback=_validate_margin,
    help="A difference within this fraction of the log's payoff is `equivalent`.",
)
@click.option(
    "--score-from",
    callback=parse_time,
    metavar="TIME",
    help="Only learn until then.  [default: the start; if frozen, half way]",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@selection_options()
@html_option
@json_option
def command(
    selection: Selection,
    candidate_paths: tuple[Path, ...],
    learning: Learning,
    margin: float,
    score_from: float | None,
    seed: int,
    html: Path | None,
    as_json: bool,
) -> None:
    """Estimate what other configurations would have earned.

    Replays the outcomes topic, or the log in CSV or Parquet files, through the configuration and
    each candidate. It changes nothing. A file needs `time`, `action` and `reward`, and for a
    verdict `propensity`.

    \b
    Examples:
      banditstream backtest --candidate wider.toml --from 30d --html report.html
      banditstream backtest log.csv --column action=price --column reward=sold --set cost=4
    """
    from banditstream.backtest.log import Log
    from banditstream.backtest.study import backtest, check_comparable
    from banditstream.backtest.study_page import build_backtest_page

    name, logged = selection.name, selection.bandit
    candidates = {"as configured": logged}
    for path in candidate_paths:
        candidates[str(path)] = Config.from_file(path).bandit(name)
        check_comparable(str(path), logged, candidates[str(path)])
    selection = selection.with_bandit(_merge_columns(logged, candidates))
    with (
        closing(Log(selection.read_log_blocks(), logged)) as log,
        show_progress("Replaying") as advance,
    ):
        report = backtest(
            log,
            name,
            candidates,
            learning=learning,
            margin=margin,
            start=score_from,
            seed=seed,
            report_progress=advance,
        )
    report.notes += selection.notes
    print_report(report, build_backtest_page(report), as_json, html)


def _merge_columns(logged: Bandit, candidates: dict[str, Bandit]) -> Bandit:
    """The log's bandit, with the levels and features that any candidate needs from a file.

    It only names columns, so all levels are in one hierarchy: each candidate selects its own.
    """
    levels = dict.fromkeys(level for bandit in candidates.values() for level in bandit.all_levels)
    features = {
        k: v for bandit in reversed(candidates.values()) for k, v in bandit.features.items()
    }
    arm_features = {k: v for bandit in candidates.values() for k, v in bandit.arm_features.items()}
    return msgspec.structs.replace(
        logged,
        levels=tuple(levels),
        crossed=(),
        features=features,
        arm_features=arm_features,
        prior=Prior(),
    )
