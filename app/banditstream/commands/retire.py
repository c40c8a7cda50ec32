from pathlib import Path

import click

from banditstream.commands.options import config_option
from banditstream.commands.output import show_steps
from banditstream_schemas import Config


@click.command("retire")
@config_option
@click.argument("bandit")
def command(config_path: Path, bandit: str) -> None:
    """Drop a bandit's model.

    Workers then reject its requests and rewards, and close its pending decisions as `skipped`.
    Its outcomes stay, so `rebuild` can bring it back.

    \b
    Example:
      banditstream retire headline
    """
    config = Config.from_file(config_path)

    from banditstream.operations.retirement import retire

    with show_steps() as report_progress:
        retire(config, bandit, report_progress)
    click.echo(f"Retired {bandit}.")
    if bandit in config.bandits:
        click.echo(f"Remove it from {config_path}: a worker that starts with it adds it anew.")
