from contextlib import suppress
from pathlib import Path

import click

from banditstream.commands.options import config_option, parse_context
from banditstream.commands.output import warn
from banditstream_schemas import Config, UserError


def set_paused(config_path: Path, bandit: str, names: tuple[str, ...], *, paused: bool) -> None:
    from banditstream.kafka.queries import Inspector
    from banditstream.operations.pausing import publish_pause_command
    from banditstream.operations.status import HEARTBEAT_TIMEOUT_SECONDS
    from banditstream.state.pauses import get_pause_path

    config = Config.from_file(config_path)
    settings = config.bandit(bandit)
    path = get_pause_path(settings, parse_context(settings, names))
    publish_pause_command(config, bandit, path, paused=paused)
    click.echo(f"{'Paused' if paused else 'Resumed'} {' / '.join((bandit, *path))}.")
    if path:
        # The command takes effect whether or not a worker can confirm that the context exists.
        with suppress(UserError), Inspector(config, HEARTBEAT_TIMEOUT_SECONDS) as inspector:
            if not inspector.inspect(bandit, path, {}, None).own_evidence:
                warn("The service has no evidence about this context. Is it spelt right?")


@click.command("pause")
@config_option
@click.argument("bandit")
@click.argument("context", nargs=-1)
def command(config_path: Path, bandit: str, context: tuple[str, ...]) -> None:
    """Stop exploring, for a bandit or a subtree of contexts.

    Requests get their `baseline`, or else the best known action, until `resume`.
    CONTEXT is names along `levels`; a crossed level cannot be paused.

    \b
    Example:
      banditstream pause price east boston
    """
    set_paused(config_path, bandit, context, paused=True)
