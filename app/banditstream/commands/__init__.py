"""The `banditstream` command.

Every module here is imported to print `--help`, so each imports what is heavy inside its command.
"""

import atexit
import gc
import io
import sys
from importlib import import_module

import click

from banditstream_schemas import UserError

COMMANDS = (
    *("init", "check", "run", "gateway", "demo", "import", "inspect", "recommend"),
    *("status", "rescale", "rebuild", "recover", "pause", "resume"),
    *("backup", "restore", "retire", "erase"),
    *("simulate", "backtest", "export", "tune", "lift", "schema"),
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = f"{__name__}.{'import_' if cmd_name == 'import' else cmd_name}"
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(module).command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="banditstream")
def main() -> None:
    """Thompson sampling as a Kafka service.

    Start with `banditstream demo`, then `banditstream init`.
    """
    atexit.register(gc.freeze)  # The final collections over Numba's objects would take 0.3 s.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
