import math
from pathlib import Path

import click
import msgspec

from banditstream.commands.options import config_option, parse_pairs, parse_time
from banditstream.commands.output import show_steps
from banditstream_schemas import Config, Outcome, UserError
from banditstream_schemas.errors import format_unknown_name
from banditstream_schemas.events import Context


@click.command("rebuild")
@config_option
@click.argument("bandit")
@click.option(
    "--set",
    "new_levels",
    multiple=True,
    callback=parse_pairs,
    metavar="LEVEL=NAME",
    help="Give history from before a level was added this name for it.",
)
@click.option("--skip-from", callback=parse_time, metavar="TIME", help="A date, or an age: 2d.")
@click.option("--skip-to", callback=parse_time, metavar="TIME", help="The end of what is left out.")
@click.option(
    "--skip-context",
    "context",
    multiple=True,
    callback=parse_pairs,
    metavar="LEVEL=NAME",
    help="Leave out only this context; repeat for each level that names it.",
)
@click.option("--partial", is_flag=True, help="Go on if some history is gone or does not fit.")
def command(
    config_path: Path,
    bandit: str,
    new_levels: dict[str, str],
    skip_from: float | None,
    skip_to: float | None,
    context: dict[str, str],
    partial: bool,
) -> None:
    """Relearn a bandit from its outcomes and imported history.

    Use it after a change that stored evidence cannot follow, or to forget bad data: what matches
    all the --skip options is left out. Workers answer from the old model until the last moment,
    and then take this file's settings for the bandit if their own no longer fit.

    \b
    Examples:
      banditstream rebuild price --set country=us
      banditstream rebuild price --skip-from 2026-11-27 --skip-to 2026-11-28 \\
        --skip-context region=east
    """
    config = Config.from_file(config_path)
    levels = config.bandit(bandit).all_levels
    for option, names in (("--set", new_levels), ("--skip-context", context)):
        for level in names.keys() - levels:
            raise UserError(f"{option}: {format_unknown_name('level', level, levels)}")
    try:
        msgspec.convert(new_levels, Context)
    except msgspec.ValidationError as error:
        raise UserError(f"--set: invalid name: {error}") from None
    start = -math.inf if skip_from is None else skip_from
    end = math.inf if skip_to is None else skip_to
    if start >= end:
        raise UserError("--skip-from is not before --skip-to")
    has_filter = bool(context) or (skip_from, skip_to) != (None, None)

    def should_exclude(outcome: Outcome) -> bool:
        return (
            has_filter
            and start <= outcome.time < end
            and context.items() <= outcome.context.items()
        )

    from banditstream.operations.rebuild import rebuild

    with show_steps() as report_progress:
        result, deferral_seconds = rebuild(
            config, bandit, new_levels, should_exclude, partial, report_progress
        )
    click.echo(
        f"Relearned {bandit} from {result.learned_count:,} outcomes; "
        f"left out {result.excluded_count:,}."
    )
    for reason, count in result.incompatible_counts.most_common(5):
        click.echo(f"{count:,} did not fit: {reason}")
    click.echo(f"Its requests were queued for {deferral_seconds:.1f} s.")
