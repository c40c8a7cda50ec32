"""One candidate's runs on a log, and the estimates that follow from them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from banditstream.backtest.candidate import Candidate
from banditstream.backtest.direct import DirectEstimator
from banditstream.backtest.estimators import (
    DIRECT_ESTIMATOR,
    MIN_EFFECTIVE_PAYOFFS,
    ROBUST_ESTIMATOR,
    Estimate,
    apply_margin,
    compute_logged_value,
    estimates,
)
from banditstream.backtest.log import Log
from banditstream.backtest.replay import (
    Learning,
    ReplayedDecisions,
    SimulatedRewards,
    decide_rows,
    replay,
)
from banditstream.backtest.reward_model.model import Choices
from banditstream.backtest.scored_sample import OVERALL, ScoredSample, SegmentKey
from banditstream.backtest.tally import HAS_PAYOFF, Scores, Tally
from banditstream.backtest.validation import RowValidator
from banditstream.model.arrays import Array
from banditstream_schemas import Bandit

MAX_RUNS = 8

_MIN_RUNS, _MIN_RUNS_ON_LONG_LOGS, _LONG_LOG_DECISIONS = 3, 2, 100_000
_MIN_MAINTENANCE_COUNT = 8
_UNIFORM_SAMPLE_ROWS = 2_000
_NO_PROPENSITIES = "the log has no propensities, so its actions may follow what it does not record"
_FEW_PAYOFFS = f"the log has fewer than {MIN_EFFECTIVE_PAYOFFS} payoffs that are not zero"
_CONTRADICTED = "the reward model contradicts the doubly robust estimate"


@dataclass(frozen=True)
class BacktestSetup:
    """What all candidates share. `misfit` says how the reward model fails on the log, if so.

    Rewards are learned `lead_time` seconds before the log says that they closed.
    """

    name: str
    log: Log
    sample: ScoredSample
    start: float
    seed: int
    margin: float
    misfit: str | None
    report_progress: Callable[[int], None]
    lead_time: float = 0.0

    def choose_uniformly(self, bandit: Bandit) -> tuple[Array, Choices]:
        """Indices of rows of the sample, and an action for each from all that `bandit` allows."""
        keys = dict.fromkeys(("exploration", "quantile", "epsilon", "discount"))
        uniform = Candidate(RowValidator(self.name, replace(bandit, policy="uniform", **keys)), 0)
        rng = np.random.default_rng([self.seed, 4])
        indices = rng.permutation(len(self.sample.rows))[:_UNIFORM_SAMPLE_ROWS]
        rows = self.sample.rows[indices]
        actions = decide_rows(self.log.bandit, uniform, rows, self.start, rng).actions
        return indices, self.sample.model.build_choices(rows, actions)


class DivergenceError(Exception):
    """A run has come to differ from the log by more than its `max_difference`."""

    def __init__(self, difference: float) -> None:
        super().__init__(f"the run's payoff differs from the log's by {difference:g}")
        self.difference = difference


class SampledRun(NamedTuple):
    """A run's decisions on the rows of the sample."""

    actions: Array
    is_usable: Array
    is_possible: Array  # whether the logged action had a propensity above 0


class Evaluation:
    """Runs `bandit` once, or if `simulated`, until it has a verdict or `MAX_RUNS` runs.

    The first run gives the weighted estimates, `rejected_count` and `overridden_count`. It raises
    `DivergenceError` once its modelled payoff, summed over the decisions so far, is more than
    `max_difference` from the log's.
    """

    def __init__(
        self,
        setup: BacktestSetup,
        bandit: Bandit,
        learning: Learning,
        max_difference: float = math.inf,
    ) -> None:
        self.setup, self.learning = setup, learning
        self._difference, self._max_difference = 0.0, max_difference
        self.validator = RowValidator(setup.name, bandit)
        self.tallies: dict[SegmentKey, Tally] = defaultdict(Tally)
        self.rejected_count = self.overridden_count = 0
        untried_fraction = 0.0
        if learning == "simulated":
            _, choices = setup.choose_uniformly(bandit)
            untried_fraction = float(setup.sample.model.find_unsupported(choices).mean())
        self.direct = DirectEstimator(setup.sample, untried_fraction)
        self.first_run = self._run()
        while learning == "simulated" and self._needs_another_run():
            self._run()

    def compute_estimates(self, key: SegmentKey = OVERALL) -> dict[str, Estimate]:
        setup, tally = self.setup, self.tallies[key]
        by_name = estimates(tally, setup.log.has_propensities)
        direct = self.direct.compute_estimate(key)
        support = by_name.pop(DIRECT_ESTIMATOR)
        direct.effective_size = support.effective_size
        direct.largest_weight = support.largest_weight
        if misfit := setup.misfit or self._find_contradiction():
            direct = replace(direct, value=None, gain=None, verdict="cannot tell", doubt=misfit)
        elif not setup.log.has_propensities:
            direct = replace(direct, verdict="cannot tell", doubt=_NO_PROPENSITIES)
        elif round(tally.count * tally.compute_mean(HAS_PAYOFF)) < MIN_EFFECTIVE_PAYOFFS:
            direct = replace(direct, verdict="cannot tell", doubt=_FEW_PAYOFFS)
        margin = setup.margin * abs(compute_logged_value(tally).mean)
        by_name = {DIRECT_ESTIMATOR: direct} | by_name
        return {name: apply_margin(estimate, margin) for name, estimate in by_name.items()}

    def choose_headline(self) -> str:
        """The direct estimator, unless it has a warning and the doubly robust one has none."""
        by_name = self.compute_estimates()
        is_replaced = by_name[DIRECT_ESTIMATOR].doubt and not by_name[ROBUST_ESTIMATOR].doubt
        return ROBUST_ESTIMATOR if is_replaced else DIRECT_ESTIMATOR

    def _find_contradiction(self) -> str | None:
        by_name = estimates(self.tallies[OVERALL], self.setup.log.has_propensities)
        robust, direct = by_name[ROBUST_ESTIMATOR], self.direct.compute_estimate().gain
        if robust.doubt or not (robust.gain and direct):
            return None
        is_disjoint = robust.gain.low > direct.high or robust.gain.high < direct.low
        return _CONTRADICTED if is_disjoint else None

    def _needs_another_run(self) -> bool:
        run_count, estimate = len(self.direct.runs), self.compute_estimates()[DIRECT_ESTIMATOR]
        if self.rejected_count == self.tallies[OVERALL].count:
            return False
        if run_count < _get_min_run_count(self.setup.sample):
            return True
        if estimate.doubt or estimate.verdict != "cannot tell" or run_count == MAX_RUNS:
            return False
        errors = self.direct.compute_gain_errors()
        return errors.runs > errors.model

    def _run(self) -> SampledRun:
        setup, run_index = self.setup, len(self.direct.runs)
        log, sample, bandit = setup.log, setup.sample, self.validator.bandit
        learning: Learning | SimulatedRewards = self.learning
        maintenance_interval = 0
        if learning == "simulated":
            # A longer window delays no reward of a candidate that learns before it ends.
            extra_delay = bandit.reward_window - log.bandit.reward_window + setup.lead_time
            if bandit.learns_early:
                extra_delay = min(extra_delay, 0)
            learning = SimulatedRewards(sample.model, run_index, extra_delay)
            maintenance_interval = sample.decision_count // _MIN_MAINTENANCE_COUNT
        candidate = Candidate(self.validator, [setup.seed, 0, run_index], maintenance_interval)
        rng = np.random.default_rng([setup.seed, 1, run_index])
        parts, offset = [], 0
        for decisions in replay(log, candidate, learning, setup.start, rng, setup.lead_time):
            row_count = len(decisions.rows)
            sampled = sample.select_sampled(offset, row_count)
            fields = decisions.actions, decisions.is_usable, decisions.propensities > 0
            parts.append([values[sampled] for values in fields])
            if not run_index:
                self._add_scores(decisions, offset)
            offset += row_count
            setup.report_progress(row_count)
        run = SampledRun(*map(np.concatenate, zip(*parts, strict=True)))
        self.direct.add_run(run.actions, run.is_usable)
        return run

    def _add_scores(self, decisions: ReplayedDecisions, offset: int) -> None:
        sample, rows = self.setup.sample, decisions.rows
        model = sample.model
        scores = Scores(
            payoff=rows["payoff"].to_numpy(),
            weight=decisions.weights * decisions.is_usable,
            direct=model.predict_payoffs(model.build_choices(rows, decisions.actions)),
            modelled=model.predict_payoffs(model.build_choices(rows)),
            unusable_weight=decisions.weights * ~decisions.is_usable,
            uniform_sample=decisions.uniform_samples,
        )
        self._difference += float((scores.direct - scores.modelled).sum())
        if abs(self._difference) > self._max_difference:
            raise DivergenceError(self._difference)
        for key, indices in sample.split_rows(rows, offset + np.arange(len(rows))):
            self.tallies[key].add(scores.select(indices))
        self.rejected_count += int((~decisions.is_accepted).sum())
        self.overridden_count += int((rows["applied_action"] != rows["action"]).sum())


def _get_min_run_count(sample: ScoredSample) -> int:
    """A run either finds a narrow peak or misses it, so a few runs can agree by chance."""
    if any(peak.is_certain for peak in sample.model.peaks):
        return MAX_RUNS
    return _MIN_RUNS_ON_LONG_LOGS if sample.decision_count > _LONG_LOG_DECISIONS else _MIN_RUNS
