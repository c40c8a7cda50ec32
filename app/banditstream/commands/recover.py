from pathlib import Path

import click

from banditstream.commands.options import config_option
from banditstream_schemas import Config


@click.command("recover")
@click.argument(
    "directories", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@config_option
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Start empty the partitions that no directory has. Their pending decisions are lost.",
)
def command(directories: tuple[Path, ...], config_path: Path, accept_loss: bool) -> None:
    """Write a lost changelog or pool again, from state directories.

    Stop the workers first. It changes only what is lost, so it can be run on each machine in turn.

    \b
    Example:
      banditstream recover banditstream-state/*
    """
    config = Config.from_file(config_path)

    from banditstream.operations.recovery import recover

    recover(config, directories, click.echo, accept_loss=accept_loss)
    click.echo("The changelog and the pool are complete. Start the workers.")
