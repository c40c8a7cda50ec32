from pathlib import Path

import click

from banditstream.commands.options import config_option
from banditstream.commands.pause import set_paused


@click.command("resume")
@config_option
@click.argument("bandit")
@click.argument("context", nargs=-1)
def command(config_path: Path, bandit: str, context: tuple[str, ...]) -> None:
    """Undo `pause`, for a bandit or a subtree of contexts.

    \b
    Example:
      banditstream resume price east boston
    """
    set_paused(config_path, bandit, context, paused=False)
