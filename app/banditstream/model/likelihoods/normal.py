"""`real` and `positive` rewards: a target is f plus Gaussian noise, unless it is an outlier.

Take the interval from the 4th lowest target to the 4th highest, and widen it by `margin` times its
length on each side. Within that, every sample has its full weight, so the mean of a skewed reward
is unbiased. Beyond it, weights fall with the cube of the distance. An outlier is kept, and regains
its weight once there are 4 like it.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import betaln

from banditstream.model.arrays import Array
from banditstream.model.likelihoods.base import (
    Likelihood,
    Sites,
    compute_exp,
    compute_lognormal_moments,
)
from banditstream.model.samples import CENTER, COUNT, EXTREME_COUNT, MEAN, TERM_COUNT, WEIGHT, Rows
from banditstream.model.trimming import TrimmedSum
from banditstream_schemas.values import MAX_MAGNITUDE

_MIN_SAMPLE_COUNT = 4 * EXTREME_COUNT


@dataclass(frozen=True)
class Normal(Likelihood):
    """`parameters` is the interval of targets with full weight, if that can be judged yet."""

    is_gaussian = True
    margin: ClassVar[float] = 10.0

    def apply_inverse_link(self, values: Array) -> Array:
        return values + self.target_offset

    def compute_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        return mean + self.target_offset, np.sqrt(variance * self.noise.variance)

    def compute_log_density(
        self, rewards: Array, exposures: Array, mean: Array, variance: Array
    ) -> Array:
        """Student's t around `mean`, with the squared scale (1 + `variance`) x the noise's."""
        scale, freedom = self.noise
        errors = self.compute_targets(rewards, exposures) - self.target_offset - mean
        squared_width = (1 + variance) * scale * freedom
        log_kernel = (freedom + 1) / 2 * np.log1p(errors**2 / squared_width)
        return np.asarray(-betaln(0.5, freedom / 2) - np.log(squared_width) / 2 - log_kernel)

    def fit_sites(self, rows: Rows, mean: Array, variance: Array) -> Sites:
        targets, influence = rows.values[:, MEAN], np.ones(len(rows.values))
        bounds, rows.values[:, CENTER] = self.parameters, 0
        if bounds is None or ((targets < bounds[0]) | (targets > bounds[1])).any():
            # These rows may hold enough samples beyond the last estimate to widen it.
            rankings, terms = _rank_targets(rows.values)
            local = self.estimate_parameters([TrimmedSum.from_terms(by, terms) for by in rankings])
            if ends := [*(bounds or ()), *(local or ())]:
                radius = (max(ends) - min(ends)) / 2
                distances = np.abs(targets - (min(ends) + radius))
                influence = (radius / np.maximum(distances, radius)) ** 3
        precisions = rows.values[:, WEIGHT] * influence
        return Sites(precisions, targets - self.target_offset, influence, targets)

    def compute_terms(
        self, rows: Array, sites: Sites, mean: Array, variance: Array
    ) -> tuple[list[Array], Array]:
        return _rank_targets(rows)

    def estimate_parameters(self, statistics: list[TrimmedSum]) -> tuple[float, float] | None:
        lowest, highest = statistics
        if len(lowest.scores) < EXTREME_COUNT or lowest.rest[0] < _MIN_SAMPLE_COUNT - EXTREME_COUNT:
            return None
        low, high = float(-lowest.scores[-1]), float(highest.scores[-1])
        margin = self.margin * (high - low)
        return (low - margin, high + margin) if margin > 0 else None

    def measure_change(self, parameters: tuple[float, float] | None) -> float:
        if parameters is None or self.parameters is None:
            return float(parameters != self.parameters)
        low, high = self.parameters
        # The interval affects only outliers, so a small change of it needs no new scan.
        return float(
            np.abs(np.subtract(parameters, self.parameters)).max() / (high - low) / self.margin
        )


@dataclass(frozen=True)
class LogNormal(Normal):
    """The target is the reward's logarithm, whose tails are light."""

    margin = 1.5

    @staticmethod
    def compute_targets(rewards: Array, exposures: Array) -> Array:
        return np.asarray(np.log(np.maximum(rewards, 1 / MAX_MAGNITUDE)))

    def apply_inverse_link(self, values: Array) -> Array:
        return compute_exp(values + self.target_offset + self.noise.variance / 2)

    def compute_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        noise = self.noise.variance
        return compute_lognormal_moments(mean + self.target_offset + noise / 2, variance * noise)

    def compute_log_density(
        self, rewards: Array, exposures: Array, mean: Array, variance: Array
    ) -> Array:
        density = super().compute_log_density(rewards, exposures, mean, variance)
        return np.asarray(density - np.log(rewards))


def _rank_targets(rows: Array) -> tuple[list[Array], Array]:
    """The scores of the lowest and of the highest targets, and terms that count the samples."""
    return [-rows[:, MEAN], rows[:, MEAN]], np.outer(rows[:, COUNT], np.eye(TERM_COUNT)[0])
