"""Regret of the engine at its defaults against the peers. See benchmarks/README.md."""

import sys
from pathlib import Path

import click
import numpy as np
from msgspec.structs import astuple, replace
from threadpoolctl import threadpool_limits

from banditstream.simulation.coverage import compute_coverage
from banditstream.simulation.engine_agent import EngineAgent

from . import tables
from .peers import PEERS, get_cache_path, get_episode, load_or_measure_result
from .scenarios import ALL_SCENARIOS, OPEN, REALISTIC_OPEN, get_seeds

QUICK_SEEDS = 5


def measure_scenario(name, seeds, cache_directory, quick):
    peer_names = [
        peer for peer in PEERS if not quick or get_cache_path(peer, name, cache_directory).exists()
    ]
    if not peer_names:
        raise click.ClickException(
            f"no peer has been measured on `{name}` yet: run once without --quick"
        )
    peers = {peer: load_or_measure_result(peer, name, cache_directory) for peer in peer_names}
    print(f"running {name}", file=sys.stderr)
    ours, with_exploration, coverage = [], [], []
    for seed in get_seeds(name)[0][:seeds]:
        episode = get_episode(name, seed)
        agent = EngineAgent(episode, replace(episode.environment.bandit, explore_share=0.0))
        ours.append(episode.run_agent(agent).loss_fraction)
        coverage.append(astuple(compute_coverage(agent.engine, episode)))
        if not quick:
            with_exploration.append(episode.run_agent(EngineAgent(episode)).loss_fraction)
    return tables.Row(name, np.array(ours), with_exploration, np.array(coverage, float), peers)


@click.command(help=__doc__)
@click.argument(
    "scenario_names", nargs=-1, type=click.Choice(list(ALL_SCENARIOS)), metavar="[SCENARIO]..."
)
@click.option("--quick", is_flag=True, help="The open scenarios, few seeds, no explore_share.")
@click.option("--seeds", type=click.IntRange(2), help=f"[default: all; quick: {QUICK_SEEDS}]")
@click.option(
    "--cache",
    type=click.Path(path_type=Path),
    default=Path.home() / ".cache" / "banditstream" / "regret",
    help="Where the peers' results are cached.",
)
def main(scenario_names, quick, seeds, cache):
    seeds = seeds or (QUICK_SEEDS if quick else None)
    scenario_names = scenario_names or (OPEN | REALISTIC_OPEN if quick else ALL_SCENARIOS)
    with threadpool_limits(1):
        rows = [measure_scenario(name, seeds, cache, quick) for name in scenario_names]
    formatters = [tables.format_regret, tables.format_coverage] + (
        [] if quick else [tables.format_peers]
    )
    print("\n\n".join(formatter(rows) for formatter in formatters))


main()
