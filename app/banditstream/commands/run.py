import logging
import os
from functools import partial
from pathlib import Path

import click

from banditstream.commands.options import config_option
from banditstream_schemas import Config

log = logging.getLogger(__name__)


@click.command("run")
@config_option
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    help="This worker's RocksDB directory.  [default: banditstream-state/<first free>]",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Where probes, metrics and the console listen. Beyond loopback, the console needs a "
    "token in BANDITSTREAM_CONSOLE_TOKEN.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="Their port.  [default: the first free from 8470]",
)
def command(config_path: Path, state: Path | None, host: str, port: int | None) -> None:
    """Run a worker. Start more to share the partitions.

    It creates the topics that are missing, and stops cleanly on SIGTERM. It serves the console
    at /, probes at /healthz and /readyz, and Prometheus metrics at /metrics.

    \b
    Example:
      banditstream run -c shop.toml --state /var/lib/banditstream --port 8470
    """
    config = Config.from_file(config_path)

    import asyncio

    from threadpoolctl import threadpool_limits

    from banditstream.engine import Engine
    from banditstream.state.rocksdb import claim_state_directory
    from banditstream_agents.app import run_worker
    from banditstream_agents.logs import start_logging
    from banditstream_agents.web.server import TOKEN_VARIABLE, listen, serve

    token = os.getenv(TOKEN_VARIABLE, "").strip()
    start_logging(secrets=[*config.kafka.secrets, token])
    Engine(config)  # Refuses a policy that does not fit its model, before any topic exists.
    # The matrices are small: BLAS threads would only spin on cores that other workers need.
    with listen(host, port) as listener, threadpool_limits(1):
        state_directory = state or claim_state_directory(Path("banditstream-state"))
        log.info("starting; the first start compiles the model, which takes about a minute")
        asyncio.run(run_worker(config, state_directory, partial(serve, listener, token)))
