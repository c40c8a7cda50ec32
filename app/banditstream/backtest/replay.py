"""Replays a log's requests through a candidate that has learned only what was known at the time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
import polars as pl

from banditstream.backtest.candidate import Candidate
from banditstream.backtest.log import Log
from banditstream.backtest.reward_model.model import RewardModel
from banditstream.backtest.tally import Floats
from banditstream.model.arrays import Array
from banditstream.policies.distribution import Distribution
from banditstream_schemas import Bandit

Learning = Literal["simulated", "matched", "all", "frozen"]


@dataclass(frozen=True)
class ReplayedDecisions:
    """One step. Arrays have an entry for each of `rows`, and `distribution` for each accepted one.

    `actions` are the candidate's, or the logged ones where it would have rejected the request.
    `uniform_samples` are in (0, 1], and decide which rows rejection sampling keeps.
    """

    rows: pl.DataFrame
    is_accepted: Array
    actions: Array
    distribution: Distribution
    uniform_samples: Floats
    has_same_measure: bool  # whether both policies' propensities are densities, or neither's

    @cached_property
    def propensities(self) -> Floats:
        """The candidate's, for the actions that the log drew."""
        propensities, drawn = np.zeros(len(self.rows)), self.rows["action"].filter(self.is_accepted)
        propensities[self.is_accepted] = self.distribution.get_propensities(drawn.to_list())
        return propensities

    @cached_property
    def weights(self) -> Floats:
        """`propensities` over the log's; 1 where the candidate rejects the request."""
        logged = self.rows["propensity"].to_numpy()
        ratios = self.propensities / np.where(logged > 0, logged, np.inf)
        # A density cannot be divided by a probability. `allowed` actions are always discrete.
        ratios *= self.has_same_measure | (self.rows["allowed_count"].to_numpy() > 0)
        return np.where(self.is_accepted, ratios, 1.0)

    @cached_property
    def is_usable(self) -> Array:
        """The logged propensity belongs to the drawn action, not to one applied in its place."""
        was_applied = self.rows["applied_action"] == self.rows["action"]
        return np.asarray(self.is_accepted & was_applied.to_numpy())


class SimulatedRewards:
    """The rewards of a candidate's own actions, in the market of the model's `draw_index`."""

    def __init__(self, model: RewardModel, draw_index: int, extra_delay: float) -> None:
        self._model, self._coefficients = model, model.draws[:, draw_index].copy()
        self._extra_delay = extra_delay
        self._pending: list[pl.DataFrame] = []

    def add(self, decisions: ReplayedDecisions, rng: np.random.Generator) -> None:
        rows, model = decisions.rows, self._model
        choices = model.build_choices(rows, decisions.actions)
        rewards = model.family.draw_rewards(model.predict_rewards(choices, self._coefficients), rng)
        actions = pl.Series(decisions.actions.tolist(), dtype=rows["action"].dtype)
        known_at = rows["known_at"] + self._extra_delay
        self._pending.append(
            rows.with_columns(applied_action=actions, reward=rewards, known_at=known_at)
        )

    def take_known_blocks(self, now: float) -> list[pl.DataFrame]:
        if not self._pending:
            return []
        rows = pl.concat(self._pending)
        is_known = rows["known_at"] < now
        self._pending = [rows.filter(~is_known)]
        return [rows.filter(is_known)]


def replay(
    log: Log,
    candidate: Candidate,
    learning: Learning | SimulatedRewards,
    start: float,
    rng: np.random.Generator,
    lead_time: float = 0.0,
) -> Iterator[ReplayedDecisions]:
    """Everything known before `start` is learned first. Of later decisions, the candidate learns:

    - `SimulatedRewards`: those of its own actions, in place of the logged ones;
    - `matched`: each with probability min(1, weight), so only from actions that it would have taken
      itself, and not from the logging policy's exploration;
    - `all`: every one;
    - `frozen`: nothing at all, and its time stays at the first step's.

    Rewards count as known `lead_time` seconds early.
    """
    training_mask = np.ones(log.size, bool)
    action_range = candidate.bandit.action
    action_count = len(action_range.grid if action_range else candidate.bandit.named_arms)
    simulator = learning if isinstance(learning, SimulatedRewards) else None
    now = None
    for step in log.iterate_steps(start, training_mask, action_count, True, lead_time):
        if now is None or learning != "frozen":
            now = step.now
            simulated_blocks = simulator.take_known_blocks(now + lead_time) if simulator else []
            candidate.train(chain(step.training_blocks, simulated_blocks), now)
        decisions = decide_rows(log.bandit, candidate, step.evaluation_rows, now, rng)
        indices = decisions.rows["index"].to_numpy()
        if simulator:
            simulator.add(decisions, rng)
            training_mask[indices] = False
        elif learning == "matched":
            training_mask[indices] = decisions.uniform_samples <= decisions.weights
        yield decisions


def decide_rows(
    logged: Bandit, candidate: Candidate, rows: pl.DataFrame, now: float, rng: np.random.Generator
) -> ReplayedDecisions:
    results = candidate.validator.list_constraints(rows)
    is_accepted = np.array([result is not None for result in results])
    constraints = list(filter(None, results))
    distribution = (
        candidate.learner.compute_distribution(constraints, now)
        if constraints
        else Distribution([], 0)
    )
    actions = rows["applied_action"].to_numpy().copy()
    actions[is_accepted] = distribution.sample(rng)[0]
    has_same_measure = _is_continuous(logged) == _is_continuous(candidate.bandit)
    return ReplayedDecisions(
        rows, is_accepted, actions, distribution, 1 - rng.random(len(rows)), has_same_measure
    )


def _is_continuous(bandit: Bandit) -> bool:
    return bandit.action is not None and bandit.action.is_continuous
