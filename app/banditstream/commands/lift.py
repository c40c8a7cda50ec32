from pathlib import Path

import click

from banditstream.commands.options import html_option, json_option
from banditstream.commands.output import print_report
from banditstream.commands.selection import Selection, selection_options
from banditstream_schemas import UserError


@click.command("lift")
@selection_options()
@html_option
@json_option
def command(selection: Selection, html: Path | None, as_json: bool) -> None:
    """Measure what the policy earned beyond the holdout.

    Reads the outcomes topic, or files that `export` wrote. Look as often as you like: with a
    fixed --from, the verdict stays valid.

    \b
    Example:
      banditstream lift --from 2026-11-01 --html lift.html
    """
    from banditstream.backtest.lift import measure_lift
    from banditstream.backtest.lift_page import build_lift_page
    from banditstream.files.outcomes import is_export

    for path in selection.paths:
        if not is_export(path, selection.mapping):
            raise UserError(f"{path} was not written by `export`, so it shows no holdout")
    report = measure_lift(selection.name, selection.bandit, selection.read_log_blocks())
    report.notes += selection.notes
    print_report(report, build_lift_page(report), as_json, html)
