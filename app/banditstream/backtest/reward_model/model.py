"""The reward model of one log: its fit, its predictions and the actions that it has data on."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from banditstream.backtest.log import Log
from banditstream.backtest.reward_model.covariates import CovariateEncoder
from banditstream.backtest.reward_model.effects import (
    build_design,
    choose_effects,
    list_peak_effects,
)
from banditstream.backtest.reward_model.families import FAMILIES, RewardSums
from banditstream.backtest.reward_model.peaks import Peak, find_peak
from banditstream.backtest.reward_model.regression import DesignMatrix, Regression
from banditstream.backtest.reward_model.variables import ACTION, PERIOD, TIME, Columns
from banditstream.model.arrays import Array
from banditstream_schemas import Bandit

DRAW_COUNT = 100

_VOCABULARY_ROWS = 20_000
_MAX_CELLS = 100_000
_MAX_DESIGN_ENTRIES = 5_000_000
_ACTION_BINS, _FEATURE_BINS = 64, 4
_MAX_PEAKS = 3
_MAX_SUPPORT_DISTANCE = 0.05  # as a fraction of the range of the logged actions

_EXPOSURE, _REWARD = pl.col("exposure"), pl.col("reward")
_SUMS = {
    "decisions": pl.lit(1.0),
    "exposure": _EXPOSURE,
    "reward": _REWARD,
    "squared_exposure": _EXPOSURE**2,
    "squared_reward": _REWARD**2,
    "product": _EXPOSURE * _REWARD,
}


class Choices(NamedTuple):
    """An action for each of some requests. Arrays have one entry for each."""

    columns: Columns
    design: DesignMatrix
    exposures: Array
    unit_payoffs: Array  # of one unit of reward


class RewardModel:
    """Fitted to the policy's decisions, as cells of decisions with nearly equal covariates.

    `draws` are `DRAW_COUNT` columns of coefficients from the posterior: each is a possible market.
    Every second one lacks the `peaks` that are not certain, so that any two runs allow for both.
    """

    def __init__(self, log: Log, candidates: Iterable[Bandit], seed: int) -> None:
        _, sample = log.sample_evaluation_rows(_VOCABULARY_ROWS, -math.inf, seed)
        self.encoder = CovariateEncoder(log, candidates, sample)
        self.effects = choose_effects(self.encoder)
        entry_count = self.build_choices(sample[:1]).design.indices.size
        cells = self._aggregate_cells(log, min(_MAX_DESIGN_ENTRIES // entry_count, _MAX_CELLS))
        self.sums = RewardSums(*(cells[name].to_numpy() for name in RewardSums._fields))
        self.cells = {name: cells[name].to_numpy() for name in cells.columns if name not in _SUMS}
        self.family = FAMILIES[log.bandit.reward_type](self.sums)
        self.peaks: list[Peak] = []
        self.regression = certain_regression = self._fit_regression()
        while len(self.peaks) < (_MAX_PEAKS if log.bandit.action else 0) and (
            peak := find_peak(self.regression, self.cells[ACTION])
        ):
            self.peaks.append(peak)
            self.effects += list_peak_effects(self.encoder, peak.center)
            self.regression = self._fit_regression()
            if peak.is_certain:
                certain_regression = self.regression
        self.draws = self._draw_markets(certain_regression, np.random.default_rng([seed, 2]))
        self._tried_actions = np.unique(self.cells[ACTION])

    def build_choices(self, rows: pl.DataFrame, actions: Array | None = None) -> Choices:
        """For the requests of `rows`. `actions` are by default those that were applied."""
        actions = rows["applied_action"].to_numpy() if actions is None else actions
        columns = self.encoder.encode_decisions(rows, actions)
        return Choices(
            columns,
            build_design(self.effects, columns),
            rows["exposure"].fill_null(1).to_numpy(),
            self.encoder.compute_unit_payoffs(columns, actions),
        )

    def predict_rewards(self, choices: Choices, coefficients: Array | None = None) -> Array:
        """(n,), or (draws, n) for a matrix of `coefficients`. By default, at their mean."""
        coefficients = self.regression.mean if coefficients is None else coefficients
        predictors = choices.design.to_sparse() @ coefficients
        return np.asarray(self.family.compute_means(predictors.T) * choices.exposures)

    def predict_payoffs(self, choices: Choices, coefficients: Array | None = None) -> Array:
        return np.asarray(self.predict_rewards(choices, coefficients) * choices.unit_payoffs)

    def compute_information(self, choices: Choices) -> Array:
        """The Fisher information of as many decisions like `choices` as the model was fitted to."""
        exposures, ones = choices.exposures, np.ones(len(choices.exposures))
        means = self.predict_rewards(choices) / exposures
        sums = RewardSums(ones, exposures, ones, exposures**2, ones, ones)
        slopes = self.family.compute_slopes(means) * exposures
        weights = slopes**2 / self.family.compute_variances(means, sums)
        return choices.design.compute_gram_matrix(weights * self.sums.decisions.sum() / len(ones))

    def compute_recent_information(self) -> Array:
        """Likewise for decisions like those of the last quarter of the log."""
        times, counts = self.cells[TIME], self.sums.decisions
        is_recent = times >= np.quantile(times, 0.75, method="inverted_cdf", weights=counts)
        weights = self.regression.cell_information * is_recent * counts.sum() / (counts @ is_recent)
        return self.regression.design.compute_gram_matrix(weights)

    def find_unsupported(self, choices: Choices) -> Array:
        """Whether each action is an arm without an effect, or far from every logged amount."""
        actions, tried = choices.columns[ACTION], self._tried_actions
        if self.encoder.action.size is not None:
            return np.asarray(actions >= self.count_resolved_categories(ACTION))
        above = tried.searchsorted(actions)
        neighbors = tried.take([above - 1, above], mode="clip")
        return np.asarray(np.abs(neighbors - actions).min(axis=0) > _MAX_SUPPORT_DISTANCE)

    def count_resolved_categories(self, column: str) -> int:
        """How many of the commonest categories of `column` have an effect of their own."""
        bases = (basis for effect in self.effects for basis in effect.bases)
        return max((basis.size for basis in bases if basis.column == column), default=0)

    def measure_unresolved_fractions(self) -> dict[str, float]:
        """By context column, the fraction of decisions whose context has no effect of its own."""
        return {
            name: float(
                np.average(
                    self.cells[name] > self.count_resolved_categories(name) - 0.5,
                    weights=self.sums.decisions,
                )
            )
            for name, _ in self.encoder.contexts
        }

    def _fit_regression(self) -> Regression:
        return Regression(
            build_design(self.effects, self.cells),
            self.sums,
            self.family,
            np.repeat(np.arange(len(self.effects)), [effect.size for effect in self.effects]),
            np.array([effect.prior_sd for effect in self.effects]),
        )

    def _draw_markets(self, certain_regression: Regression, rng: np.random.Generator) -> Array:
        """`certain_regression` has only the first of the effects."""
        draws = self.regression.draw_coefficients(DRAW_COUNT, rng)
        if missing_count := len(draws) - len(certain_regression.mean):
            certain_draws = certain_regression.draw_coefficients(DRAW_COUNT // 2, rng)
            draws[:, ::2] = np.pad(certain_draws, ((0, missing_count), (0, 0)))
        return draws

    def _aggregate_cells(self, log: Log, max_cells: int) -> pl.DataFrame:
        """Sums of rewards and means of covariates. Of too many cells, those with the lowest hashes.

        A cell of a rare action is then as likely to stay as one of a common action.
        """
        encoder, keys = self.encoder, [pl.col(PERIOD)]
        variables = encoder.action, *encoder.contexts, *encoder.features
        for name, size in variables:
            if size is None:
                bin_count = _ACTION_BINS if name == ACTION else _FEATURE_BINS
                keys.append((pl.col(name) * bin_count).round())
            else:
                keys.append(pl.col(name).clip(upper_bound=self.count_resolved_categories(name)))
        cells: list[pl.DataFrame] = []
        for rows in log.iterate_evaluation_blocks():
            columns = encoder.encode_decisions(rows, rows["applied_action"].to_numpy())
            block = pl.DataFrame(columns).with_columns(
                rows["reward"], rows["exposure"].fill_null(1)
            )
            block = block.with_columns(**_SUMS, cell=pl.struct(keys).hash())
            merged = pl.concat([*cells, block], how="diagonal").group_by("cell").sum()
            cells = [merged.sort("cell").head(max_cells)]
        return cells[0].with_columns(pl.col(list(columns)) / pl.col("decisions")).drop("cell")
