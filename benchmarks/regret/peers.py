"""Tunes each peer on each scenario, and caches the results so that only the engine is run again."""

import hashlib
import sys
import warnings
from functools import cache, lru_cache
from importlib import import_module

import msgspec
import numpy as np

from banditstream.simulation import Environment, Episode
from banditstream.simulation.study import estimate_mean

from .scenarios import ALL_SCENARIOS, get_seeds

PEERS = {"bayesianbandits": "bayesian", "Vowpal Wabbit": "wabbit"}
MAX_SEED_COUNTS = {"Vowpal Wabbit": 20}  # which is slow, and behind on every scenario
MAX_SEARCH_PASSES = 3
MAX_INTERVAL_RATIO = 1.25  # the top of the 95% interval, over the mean


class Result(msgspec.Struct):
    """Regret on each reported seed, at the defaults and at the best settings found."""

    default: list[float]
    tuned: list[float]
    settings: dict


@lru_cache(64)
def get_episode(name, seed):
    return Episode(Environment(ALL_SCENARIOS[name], seed), seed)


def get_cache_path(peer, name, cache_directory):
    """The file that caches a result. Its name is a hash of the scenario."""
    scenario, episode = ALL_SCENARIOS[name], get_episode(name, 0)
    seeds = get_seeds(name, MAX_SEED_COUNTS.get(peer))
    cache_key = (episode.best.round(6).tolist(), episode.delay_rounds, scenario.noise, seeds)
    if scenario.shocks:
        noise = (scenario.overdispersion, scenario.has_heavy_tails, scenario.error_rate)
        cache_key += (*noise, scenario.history)
    return (
        cache_directory
        / f"{PEERS[peer]}-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]}.json"
    )


def load_or_measure_result(peer, name, cache_directory):
    path = get_cache_path(peer, name, cache_directory)
    if not path.exists():
        print(f"tuning {peer} on {name}", file=sys.stderr)
        result = measure_peer(peer, name)
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(result))
    return msgspec.json.decode(path.read_bytes(), type=Result)


def measure_peer(peer, name):
    module = import_module(f".{PEERS[peer]}", __package__)
    default = {
        setting: values[0] for setting, values in module.build_grid(ALL_SCENARIOS[name]).items()
    }
    reported_seeds, tuning_seeds = get_seeds(name, MAX_SEED_COUNTS.get(peer))
    best = search_settings(module, name, tuning_seeds, default)
    tuned = compute_regrets(module, name, reported_seeds, best)
    if peer not in MAX_SEED_COUNTS and has_high_variance(tuned):
        best = search_settings(module, name, reported_seeds, best)
        tuned = compute_regrets(module, name, reported_seeds, best)
    return Result(compute_regrets(module, name, reported_seeds, default), tuned, best)


def has_high_variance(regrets):
    """Whether settings tuned on a few seeds diverge on others, so that the search must go on."""
    interval = estimate_mean(np.array(regrets))
    return interval.high > MAX_INTERVAL_RATIO * interval.mean


def search_settings(module, name, seeds, start):
    """Tries every value of one setting after another, until a whole pass finds nothing better."""
    grid = module.build_grid(ALL_SCENARIOS[name])

    @cache
    def compute_mean_regret(values):
        try:
            return np.mean(
                compute_regrets(module, name, seeds, dict(zip(grid, values, strict=True)))
            )
        except Exception as error:  # some settings make a peer fail numerically
            print(f"  {values} failed: {error!r}", file=sys.stderr)
            return np.inf

    best = tuple(start.values())
    for _ in range(MAX_SEARCH_PASSES):
        for axis, values in enumerate(grid.values()):
            best = min(
                ((*best[:axis], value, *best[axis + 1 :]) for value in values),
                key=compute_mean_regret,
            )
    return dict(zip(grid, best, strict=True))


def compute_regrets(module, name, seeds, settings):
    episodes = (get_episode(name, seed) for seed in seeds)
    with warnings.catch_warnings(action="ignore"):
        return [
            episode.run_agent(module.build_agent(episode, **settings)).loss_fraction
            for episode in episodes
        ]
