from importlib.resources import files
from pathlib import Path

import click

from banditstream.commands.options import config_option
from banditstream_schemas import UserError


@click.command("init")
@config_option
def command(config_path: Path) -> None:
    """Write a configuration to start from.

    \b
    Example:
      banditstream init -c shop.toml
    """
    try:
        with config_path.open("xb") as file:
            file.write((files(__package__) / "starter.toml").read_bytes())
    except OSError as error:
        raise UserError(f"cannot create {config_path}: {error.strerror}") from error
    click.echo(f"Wrote {config_path}. Edit it, then try `banditstream check` and `run`.")
