"""Logs that the service's learner writes in simulated markets, and what candidates earn there."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import structs
from scipy.special import expit

from banditstream.backtest.log import Log
from banditstream.backtest.study import backtest
from banditstream.engine.learner import Learner
from banditstream.files.log_blocks import convert_rows
from banditstream.simulation import curves
from banditstream.simulation.environment import DAY, Environment
from banditstream.simulation.episode import START
from banditstream.simulation.realistic import ONLINE_WEEK
from banditstream.simulation.scenarios import SCENARIOS
from banditstream.simulation.shocks import Shocks
from banditstream.state.store import Shard
from banditstream_schemas.samples import TrainingSample
from banditstream_schemas.validation import EventValidator
from banditstream_schemas.values import Duration


def compute_stepped_demand(latents, positions):
    """Demand halves above a threshold price, which differs between contexts."""
    threshold = 0.35 + 0.05 * curves.split_latents(latents)[3]
    return curves.compute_demand(latents, positions) * np.where(positions > threshold, 0.5, 1)


def compute_two_peaked_demand(latents, positions):
    """A luxury segment buys only near one high price, where the margin has a second peak."""
    luxury = 0.3 * expit(curves.split_latents(latents)[3]) * 2
    peak = luxury * np.exp(-(((positions - 0.85) / 0.05) ** 2))
    return np.minimum(curves.compute_demand(latents, positions) + peak, 1)


def _add_shocks(name, **changes):
    scenario = SCENARIOS[name]
    shocks = Shocks(
        global_sd=0.15,
        group_sd=0.15,
        latent_sd=0.1,
        group_level=scenario.bandit.levels[0],
        weekday_factors=ONLINE_WEEK,
    )
    settings = {"decisions": 30_000, "days": 14, "rounds": 28, "shocks": shocks}
    return replace(scenario, **settings | changes)


MARKETS = {
    "pricing": _add_shocks("pricing"),
    "bidding": _add_shocks("bidding"),
    "arms": _add_shocks("arms"),
    "rare": _add_shocks("pricing-rare", decisions=300_000),
    "step": _add_shocks("pricing", curve=compute_stepped_demand),
    "two peaks": _add_shocks("pricing", curve=compute_two_peaked_demand),
    "drift": _add_shocks("pricing", change="drifting"),
}


def limit_range(bandit, **limits):
    return structs.replace(bandit, action=structs.replace(bandit.action, **limits))


class Market:
    """One draw of a scenario with binary rewards, and its requests in rounds.

    Costs and values are whole numbers, so that requests repeat and the learner batches them.
    """

    def __init__(self, scenario, seed):
        self.environment = environment = Environment(scenario, seed)
        self.bandit, self._seed = scenario.bandit, seed
        rng = np.random.default_rng([seed, 1])
        self._times = START + np.arange(scenario.rounds) * scenario.days * DAY / scenario.rounds
        self._batches = []
        for index, time in enumerate(self._times):
            size, progress = scenario.decisions // scenario.rounds, index / scenario.rounds
            batch = environment.draw_batch(size, rng, progress, int(time // DAY))
            self._batches.append(replace(batch, costs_or_values=batch.costs_or_values.round()))

    def run(self, bandit, stream=1):
        """`bandit`'s expected payoff per decision, and its decisions. `stream` seeds its noise."""
        environment, rng = self.environment, np.random.default_rng([self._seed, 2, stream])
        learner, validator = Learner("b", bandit, Shard(), rng), EventValidator({"b": bandit}, 1)
        arm_indices = {arm: index for index, arm in enumerate(environment.arms)}
        constraints_by_key, payoffs, rounds, samples = {}, [], [], []
        for now, batch in zip(self._times.tolist(), self._batches, strict=True):
            learner.learn(samples, now)
            learner.catch_up(now)
            keys = list(zip(batch.leaves.tolist(), batch.costs_or_values.tolist(), strict=True))
            new_rows = {key: row for row, key in enumerate(keys) if key not in constraints_by_key}
            if new_rows:
                requests = environment.build_requests(batch[list(new_rows.values())], "b", "r")
                for request in requests:
                    request.context = {level: request.context[level] for level in bandit.levels}
                constraints = validator.validate_requests(requests).constraints
                constraints_by_key |= dict(zip(new_rows, constraints, strict=True))
            constraints = [constraints_by_key[key] for key in keys]
            actions, propensities = learner.choose(constraints, now)
            numbers = np.array([arm_indices[arm] for arm in actions] if arm_indices else actions)
            means = environment.compute_expected_rewards(batch, numbers)
            payoffs.append(means * environment.compute_unit_payoffs(batch.costs_or_values, numbers))
            rewards = (rng.random(len(means)) < means).astype(float).tolist()
            samples = [
                TrainingSample(request.path, request.key_hash, {}, action, reward, 1.0, now)
                for request, action, reward in zip(constraints, actions, rewards, strict=True)
            ]
            rounds.append({"action": actions, "propensity": propensities, "reward": rewards})
        return float(np.mean(payoffs)), pl.concat(map(pl.DataFrame, rounds))

    def list_best_payoffs(self):
        """Each action, and the mean best payoff with it as the ceiling, and as the floor."""
        environment, batch = self.environment, self._batches[len(self._batches) // 2][:500]
        actions = environment.list_candidate_actions(99)
        rewards = environment.scenario.curve(batch.latents, environment.to_positions(actions)[None])
        table = environment.compute_payoff_table(batch, actions, rewards)
        ceilings = np.maximum.accumulate(table, axis=1).mean(axis=0)
        floors = np.maximum.accumulate(table[:, ::-1], axis=1)[:, ::-1].mean(axis=0)
        return actions, ceilings, floors

    def build_rows(self, decisions):
        """The columns of a log file, for `decisions` from `run`."""
        environment, sizes = self.environment, list(map(len, self._batches))
        contexts = pl.DataFrame([environment.get_context(leaf) for leaf in environment.leaves])
        leaves = np.concatenate([batch.leaves for batch in self._batches])
        costs_or_values = np.concatenate([batch.costs_or_values for batch in self._batches])
        field_name = {"margin": "cost", "surplus": "value"}.get(self.bandit.payoff)
        return decisions.with_columns(
            *contexts[leaves].select(pl.all().name.prefix("context.")),
            *([pl.Series(field_name, costs_or_values)] if field_name else []),
            time=np.repeat(self._times, sizes),
        )

    def build_log(self, decisions, bandit=None):
        """Rewards are known just before the next round, as they were in `run`."""
        bandit = bandit or self.bandit
        rows = self.build_rows(decisions).with_columns(
            id=pl.lit(""),
            applied_action="action",
            closed_at=pl.col("time") + np.diff(self._times)[0] - 1,
            status=pl.lit("rewarded"),
        )
        return Log([convert_rows("b", bandit, rows)], bandit)


class Trial(NamedTuple):
    """A backtest's result against the truth. Gains are fractions of the log's expected payoff."""

    candidate: str
    truth: float
    verdict: str
    is_wrong: bool
    is_covered: bool | None
    gain: tuple[float, float, float] | None
    runs: int


def choose_candidate(market, decisions, seed):
    """`seed` selects the setting. A limit or `explore_share` is drawn to lose about 1% to 40%."""
    bandit, rng = market.bandit, np.random.default_rng([seed, 3])
    kind, loss = seed % 5, 0.4 * rng.uniform(0.15, 1) ** 2
    if kind == 4:
        changes = [
            {"levels": ()},
            {"half_life": Duration.parse("1d")},
            {"policy": "epsilon_greedy"},
            {"policy": "bayes_ucb"},
        ][seed // 5 % 4]
        return next(iter(changes)), structs.replace(bandit, **changes)
    if kind == 3 or (kind == 2 and not bandit.action):
        return "explore_share", structs.replace(bandit, explore_share=2 * loss)
    if not bandit.action:
        ranked = decisions.group_by("action").len().sort("len", "action")["action"]
        return "fewer arms", structs.replace(bandit, arms=tuple(ranked[: rng.integers(2, 8)]))
    actions, ceilings, floors = market.list_best_payoffs()
    name, payoffs = ("min", floors) if (kind + seed // 5) % 2 else ("max", ceilings)
    limit = actions[np.abs(payoffs / payoffs.max() - (1 - loss)).argmin()]
    return name, limit_range(bandit, **{name: float(limit)})


def evaluate_backtest(market, logged, logged_payoff, decisions, candidates):
    """A `Trial` for each of `candidates`. The true gain of the log's own configuration is 0."""
    with closing(market.build_log(decisions, logged)) as log:
        report = backtest(log, "b", candidates)
    trials = []
    for result in report.candidates:
        bandit, gain = candidates[result.name], result.estimates[result.headline].gain
        truth = 0.0 if bandit == logged else market.run(bandit)[0] / logged_payoff - 1
        is_wrong = {
            "better": truth <= 0,
            "worse": truth >= 0,
            "equivalent": abs(truth) > report.margin,
            "cannot tell": False,
        }[result.verdict]
        gain = gain and tuple(bound / logged_payoff for bound in structs.astuple(gain))
        is_covered = gain and gain[1] <= truth <= gain[2]
        trials.append(
            Trial(result.name, truth, result.verdict, is_wrong, is_covered, gain, result.runs)
        )
    return trials


def run_trial(scenario, seed):
    market = Market(scenario, seed)
    payoff, decisions = market.run(market.bandit, stream=0)
    name, candidate = choose_candidate(market, decisions, seed)
    candidates = {"unchanged": market.bandit, name: candidate}
    return evaluate_backtest(market, market.bandit, payoff, decisions, candidates)


def run_untried_trial(seed, **changes):
    """The log has a lower ceiling or fewer arms than the candidate, whose best may lie beyond."""
    market = Market(replace(MARKETS["arms" if seed % 2 else "two peaks"], **changes), seed)
    bandit, rng = market.bandit, np.random.default_rng([seed, 3])
    if bandit.action:
        logged = limit_range(bandit, max=float(rng.integers(12, 27)))
    else:
        logged = structs.replace(bandit, arms=bandit.arms[: rng.integers(4, 8)])
    return evaluate_backtest(market, logged, *market.run(logged, stream=0), {"wider": bandit})
