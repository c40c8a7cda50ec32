"""CPU time of the in-process engine: against `bayesianbandits`, and along each of its other paths.

A decision is its request, its action, its reward, the closing of its window and the learning.
"""

import itertools
import resource
import time
from functools import cache

import click
import numpy as np
from scipy import sparse, special
from threadpoolctl import threadpool_limits

from banditstream.engine import Engine
from banditstream_schemas import Config, Request, Reward

LEVELS = ["region", "city", "store"]
PRICES = np.arange(5, 30, 0.5)
COST = 4.0
PRICING = {
    "levels": LEVELS,
    "action": {"min": 5, "max": 29.5, "step": 0.5},
    "reward_type": "binary",
    "payoff": "margin",
    "reward_window": "1s",
}
FEATURES = {"age": {"min": 18, "max": 90}, "device": {"values": ["phone", "tablet", "desktop"]}}
VISITOR = {"features": {"age": 40.0, "device": "phone"}}
PEER_FREQUENCIES = 5  # with a constant and a slope, as many features as the engine has


def build_arm_settings(count, **settings):
    names = [f"arm-{index}" for index in range(count)]
    return {"action": None, "payoff": "reward", "arms": names} | settings


def iterate_paths():
    """Each path's settings, and the fields that it adds to a request."""
    fixed = {"spread": dict.fromkeys(["root", *LEVELS], 0.5), "length_scale": 0.3}
    yield "binary, 50 prices", {}, {}
    yield "fixed prior", {"prior": fixed}, {}
    for kind in ("count", "real", "positive"):
        yield kind, {"reward_type": kind, "missing_reward": "skip"}, {}
    yield "continuous", {"action": {"min": 5, "max": 30}}, {}
    yield "2,500 prices", {"action": {"min": 5, "max": 30, "step": 0.01}}, {}
    yield "`min` and `max`", {}, {"min": 8.0, "max": 20.0}
    yield "10 `allowed` prices", {}, {"allowed": PRICES[::5].tolist()}
    yield "prices with features", {"features": FEATURES}, VISITOR
    for policy in ("bayes_ucb", "epsilon_greedy", "uniform"):
        yield policy, {"policy": policy}, {}
    for policy in ("thompson", "bayes_ucb", "ucb1", "gittins"):
        yield f"{policy}, 10 Bernoulli arms", build_arm_settings(10, levels=[], policy=policy), {}
    for count in (2, 100, 10_000):
        yield f"{count:,} Bernoulli arms", build_arm_settings(count, levels=[]), {}
        yield f"{count:,} arms with levels", build_arm_settings(count), {}
    yield "10 arms with levels and features", build_arm_settings(10, features=FEATURES), VISITOR
    yield (
        "20 open arms",
        build_arm_settings(0, arms="open"),
        {"allowed": build_arm_settings(20)["arms"]},
    )


@cache
def get_cumulative_traffic(context_count):
    return np.cumsum(np.arange(1, context_count + 1) ** -0.8)


def draw_stores(rng, context_count, count):
    """Zipf traffic. Ten stores make a city, and the cities go round-robin to ten regions."""
    cumulative = get_cumulative_traffic(context_count)
    return np.searchsorted(cumulative, rng.random(count) * cumulative[-1]) * 7919 % context_count


def draw_sales(rng, stores, prices):
    return rng.random(len(stores)) < special.expit(np.sin(stores) / 2 - (prices - 10) / 4)


def build_config(settings):
    """The bandit `it`: PRICING with `settings`, in which None removes a key."""
    table = {key: value for key, value in (PRICING | settings).items() if value is not None}
    return Config.from_dict({"bandits": {"it": table}})


def build_context(levels, store):
    return dict(zip(levels, map(str, (store // 10 % 10, store // 10, store)), strict=False))


def get_prices(bandit, actions):
    """Every arm sells as one fixed price does."""
    return np.array([action.action if bandit.action else 15.5 for action in actions])


class EngineRunner:
    def __init__(self, settings, fields):
        self.config = build_config(settings)
        self.engine, self.fields = Engine(self.config, seed=0), fields
        self.now, self.ids = time.time(), map(str, itertools.count())

    def run_batch(self, rng, stores):
        """CPU seconds for a batch."""
        bandit = self.config.bandit("it")
        contexts = [build_context(bandit.levels, store) for store in stores.tolist()]
        requests = [
            Request("it", next(self.ids), context, cost=COST, **self.fields) for context in contexts
        ]
        started = time.process_time()
        actions = self.engine.decide(requests, now=self.now)
        cpu_seconds = time.process_time() - started

        prices = get_prices(bandit, actions)
        amounts = draw_sales(rng, stores, prices) + float(bandit.reward_type == "positive")
        rewards = [
            Reward(action.decision_id, amount)
            for action, amount in zip(actions, amounts.tolist(), strict=True)
            if amount != bandit.default_reward
        ]
        started = time.process_time()
        self.engine.reward(rewards, now=self.now)
        self.now += bandit.reward_window
        self.engine.advance(self.now)
        return cpu_seconds + time.process_time() - started


class PeerRunner:
    """The stacked design in one sparse regression. A whole batch may share one draw."""

    def __init__(self, context_count):
        from bayesianbandits import NormalInverseGammaRegressor
        from bayesianbandits._sparse_bayesian_linear_regression import SparseSolver, solver

        if solver is not SparseSolver.CHOLMOD:
            raise click.ClickException("bayesianbandits has no CHOLMOD: see benchmarks/README.md")
        positions = np.linspace(0, 1, len(PRICES))
        angles = np.outer(positions, np.pi * np.arange(1, PEER_FREQUENCIES + 1))
        fourier_features = np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(PEER_FREQUENCIES)
        self.basis = np.column_stack([np.ones(len(PRICES)), 2 * positions - 1, fourier_features])
        self.city_count = context_count // 10
        self.width = (11 + self.city_count + context_count) * self.basis.shape[1]
        self.identity = sparse.eye_array(self.width, format="csc")
        self.model = NormalInverseGammaRegressor(sparse=True, random_state=0)

    def run_batch(self, rng, stores):
        started, size = time.process_time(), self.basis.shape[1]
        cities = stores // 10
        nodes = np.array(
            [0 * stores, 1 + cities % 10, 11 + cities, 11 + self.city_count + stores]
        ).T
        curves = self.model.sample(self.identity).reshape(-1, size)[nodes].sum(axis=1)
        chosen = (curves @ self.basis.T * (PRICES - COST)).argmax(axis=1)
        columns = (nodes[:, :, None] * size + np.arange(size)).ravel()
        rows = np.arange(len(stores)).repeat(4 * size)
        values = np.tile(self.basis[chosen], 4).ravel()
        design = sparse.csc_array((values, (rows, columns)), (len(stores), self.width))
        self.model.partial_fit(design, draw_sales(rng, stores, PRICES[chosen]).astype(float))
        return time.process_time() - started


def train_runner(runner, context_count, decision_count, batch_size):
    rng = np.random.default_rng(0)
    for _ in range(decision_count // batch_size):
        runner.run_batch(rng, draw_stores(rng, context_count, batch_size))
    return runner


def measure_microseconds(runner, context_count, batch_size, seconds):
    """Per decision, over at least three batches."""
    rng, cpu_seconds = np.random.default_rng(batch_size), []
    while len(cpu_seconds) < 3 or sum(cpu_seconds) < seconds:
        cpu_seconds.append(runner.run_batch(rng, draw_stores(rng, context_count, batch_size)))
    return 1e6 * np.mean(cpu_seconds) / batch_size


def print_peer_table(seconds):
    print("| Contexts | Batch | Engine, µs | bayesianbandits, µs | Times faster |")
    print("|---:|---:|---:|---:|---:|")
    for context_count in (100, 10_000):
        engine = train_runner(EngineRunner({}, {}), context_count, 100_000, 1000)
        peer = train_runner(PeerRunner(context_count), context_count, 100_000, 25_000)
        for batch_size in (1, 100, 1000):
            engine_cost, peer_cost = (
                measure_microseconds(runner, context_count, batch_size, seconds)
                for runner in (engine, peer)
            )
            costs = f"{engine_cost:,.0f} | {peer_cost:,.0f} | {peer_cost / engine_cost:,.0f}"
            print(f"| {context_count:,} | {batch_size:,} | {costs} |")


def print_path_table(seconds):
    print("| Path, over 1,000 contexts | µs, batch of 1 | µs, batch of 1,000 | `fit_prior`, s |")
    print("|---|---:|---:|---:|")
    for name, settings, fields in iterate_paths():
        decision_count = 1000 if len(settings.get("arms", ())) > 1000 else 10_000
        runner = train_runner(EngineRunner(settings, fields), 1000, decision_count, 1000)
        single, batched = (
            measure_microseconds(runner, 1000, batch_size, seconds / 4) for batch_size in (1, 1000)
        )
        started = time.process_time()
        runner.engine.fit_prior()
        print(f"| {name} | {single:,.0f} | {batched:,.0f} | {time.process_time() - started:.2f} |")


def print_context_table(seconds):
    print("| Contexts | µs, batch of 1,000 | Peak memory so far, MB |\n|---:|---:|---:|")
    for context_count in (1000, 10_000, 1_000_000):
        engine = train_runner(EngineRunner({}, {}), context_count, 500_000, 1000)
        cost = measure_microseconds(engine, context_count, 1000, 2 * seconds)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"| {context_count:,} | {cost:,.0f} | {memory:,.0f} |")


TABLES = {"contexts": print_context_table, "peer": print_peer_table, "paths": print_path_table}


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--seconds", default=2.0, show_default=True, help="CPU time for each figure.")
def main(tables, seconds):
    with threadpool_limits(1):
        for name in tables or TABLES:
            TABLES[name](seconds)
            print()


if __name__ == "__main__":
    main()
