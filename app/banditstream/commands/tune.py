from contextlib import closing

import click

from banditstream.commands.options import json_option, print_json
from banditstream.commands.output import show_steps
from banditstream.commands.selection import Selection, selection_options


@click.command("tune")
@selection_options()
@json_option
def command(selection: Selection, as_json: bool) -> None:
    """Choose the half-life and the prior that best predict the log.

    Replays the outcomes topic, or CSV or Parquet files, and predicts each reward before learning
    it. It needs no propensities, and prints the lines to put in the configuration.

    \b
    Examples:
      banditstream tune --from 90d
      banditstream tune sales.csv --column action=price --column reward=sold
    """
    import msgspec

    from banditstream.backtest.log import Log
    from banditstream.backtest.tuning import tune
    from banditstream.report import Section, Table

    bandit = selection.bandit
    # Predicting rewards takes no costs or values, so a file need not have them.
    reward_selection = selection.with_bandit(msgspec.structs.replace(bandit, payoff="reward"))
    with (
        closing(Log(reward_selection.read_log_blocks(), bandit, evaluate_all=True)) as log,
        show_steps() as report_progress,
    ):
        report = tune(log, selection.name, bandit, report_progress=report_progress)
    report.notes += selection.notes
    if as_json:
        print_json(report)
        return
    table = Table(
        f"Log likelihood of {report.rewards:,} rewards, against the configuration's",
        ["half_life", "prior ({} is learned)", "gain", "standard error"],
        [
            [result.half_life, result.prior, round(result.gain, 1), round(result.error, 1)]
            for result in report.attempts
        ],
    )
    Section("", [table, *report.notes, "Put in the configuration:", "", *report.lines]).print()
