"""`count` rewards: the mean is m = exposure x exp(f), and the variance a m + b m^2.

With a = 1 this is the negative binomial. The term b bounds one sample's precision in f at 1 / b,
and a covers units that sell in multiples. Sites are steps of Fisher scoring on the
quasi-likelihood (Wedderburn, 1974), which estimates the mean without bias whatever the tails.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import gammaln

from banditstream.model.arrays import Array
from banditstream.model.compilation import kernel
from banditstream.model.defaults import DEFAULTS
from banditstream.model.likelihoods.base import (
    MAX_VARIANCE,
    Likelihood,
    Sites,
    build_newton_site,
    clip_exponent,
    compute_exp,
    compute_lognormal_moments,
    move_center,
)
from banditstream.model.samples import (
    CENTER,
    COUNT,
    EXPOSURE,
    EXTREME_COUNT,
    MEAN,
    SCATTER,
    SQUARED_WEIGHT,
    WEIGHT,
    Rows,
)
from banditstream.model.trimming import TrimmedSum

_MIN_DISPERSION, _MAX_DISPERSION = np.array([1.0, 1e-4]), 1e9
_OUTLIER_SDS, _CANDIDATE_OUTLIER_SDS = 5.0, 4.0


@dataclass(frozen=True)
class Count(Likelihood):
    """`parameters` is (a, b)."""

    @property
    def dispersion(self) -> tuple[float, float]:
        return self.parameters or DEFAULTS.dispersion

    @staticmethod
    def compute_targets(rewards: Array, exposures: Array) -> Array:
        return np.asarray(rewards / exposures)

    def apply_inverse_link(self, values: Array) -> Array:
        return compute_exp(values)

    def compute_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        return compute_lognormal_moments(mean, variance)

    def compute_log_density(
        self, rewards: Array, exposures: Array, mean: Array, variance: Array
    ) -> Array:
        """The negative binomial with the predictive mean and variance."""
        linear, quadratic = self.dispersion
        rate, sd = compute_lognormal_moments(mean, variance)
        expected = rate * exposures
        odds = linear - 1 + expected * (quadratic + (1 + quadratic) * (sd / rate) ** 2)
        shape = expected / odds
        log_count = gammaln(rewards + shape) - gammaln(shape) - gammaln(rewards + 1)
        return np.asarray(log_count + rewards * np.log(odds) - (rewards + shape) * np.log1p(odds))

    def compute_information(self, values: Array) -> Array:
        (linear, quadratic), rates = self.dispersion, compute_exp(values)
        return np.asarray(rates / (linear + quadratic * rates))

    def fit_sites(self, rows: Rows, mean: Array, variance: Array) -> Sites:
        return Sites(*_fit_sites(*rows, mean, variance, *self.dispersion))

    def compute_terms(
        self, rows: Array, sites: Sites, mean: Array, variance: Array
    ) -> tuple[list[Array], Array]:
        """The normal equations of a weighted regression of squared residuals on (m, m^2)."""
        (linear, quadratic), weights = self.dispersion, rows[:, WEIGHT]
        exposures = rows[:, EXPOSURE] / weights
        expected = exposures * compute_exp(mean + np.minimum(variance, MAX_VARIANCE) / 2)
        squares = (
            exposures * rows[:, SCATTER] + weights * (exposures * rows[:, MEAN] - expected) ** 2
        )
        leverages = np.minimum(np.abs(sites.precisions) * variance, 1)
        residual_weights = weights - leverages * rows[:, SQUARED_WEIGHT] / np.abs(weights)
        variances = linear * expected + quadratic * expected**2
        regressors = np.column_stack([expected, expected**2])
        weighted = regressors / (variances * (2 * variances + linear**2))[:, None]
        gram = residual_weights[:, None, None] * weighted[:, :, None] * regressors[:, None, :]
        terms = np.hstack([weighted * squares[:, None], gram.reshape(-1, 4)])
        return [squares / weights / (variances + linear**2)], terms

    def estimate_parameters(self, statistics: list[TrimmedSum]) -> tuple[float, float] | None:
        """Solve the normal equations of `compute_terms` for (a, b) >= _MIN_DISPERSION.

        Residuals beyond both the outlier limit and the 4th largest are left out.
        """
        [sums] = statistics
        limit = max(_OUTLIER_SDS**2, sums.scores[-1] if len(sums.scores) == EXTREME_COUNT else 0)
        totals = sums.rest + sums.terms[sums.scores <= 2 * limit].sum(axis=0)
        # In units of the present values, with the default as two further samples.
        units = np.maximum(self.dispersion, DEFAULTS.dispersion)
        gram = totals[2:].reshape(2, 2) * np.outer(units, units)
        values, vectors = np.linalg.eigh(gram)
        roots = np.sqrt(values.clip(0) + 1)
        moments = totals[:2] * units + DEFAULTS.dispersion / units
        factor = roots[:, None] * vectors.T
        excess, _ = nnls(factor, vectors.T @ moments / roots - factor @ (_MIN_DISPERSION / units))
        linear, quadratic = np.minimum(_MIN_DISPERSION + excess * units, _MAX_DISPERSION).tolist()
        return linear, quadratic

    def measure_change(self, parameters: tuple[float, float] | None) -> float:
        ratios = np.add(parameters or self.dispersion, 0.01) / np.add(self.dispersion, 0.01)
        return float(np.abs(np.log(ratios)).max()) / 2


@kernel
def _fit_sites(
    rows: Array, owners: Array, mean: Array, variance: Array, linear: float, quadratic: float
) -> tuple[Array, Array, Array, Array]:
    """The fields of `Sites`, with the score (y - m) / (a + b m) and the information m / (a + b m).

    (a, b) is (`linear`, `quadratic`). An outlier's site is instead at the logarithm of its ratio to
    m, with a weight of (limit / deviation)^4.
    """
    count = len(rows)
    log_ratios, variances, deviations = np.empty(count), np.empty(count), np.empty(count)
    for index in range(count):
        exposure = rows[index, EXPOSURE] / rows[index, WEIGHT]
        observed = exposure * rows[index, MEAN] + linear
        expected = exposure * math.exp(clip_exponent(mean[index])) + linear
        log_ratios[index] = math.log(observed / expected)
        variances[index] = variance[index] + quadratic + linear / math.sqrt(observed * expected)
        deviations[index] = log_ratios[index] / math.sqrt(variances[index])
    limits = _compute_outlier_limits(deviations, rows, owners)

    precisions, targets, influence = np.empty(count), np.empty(count), np.empty(count)
    for index in range(count):
        row, predicted = rows[index], clip_exponent(mean[index])
        first_center = predicted + log_ratios[index] * variance[index] / variances[index]
        row[CENTER] = move_center(row[CENTER], predicted, first_center)
        influence[index] = (limits[index] / max(abs(deviations[index]), limits[index])) ** 4
        if influence[index] < 1:
            precision, target = influence[index] / variances[index], predicted + log_ratios[index]
        else:
            exposure, shift = row[EXPOSURE] / row[WEIGHT], min(variance[index], MAX_VARIANCE) / 2
            fitted = exposure * math.exp(clip_exponent(row[CENTER] + shift))
            ratio = linear + quadratic * fitted
            score = (exposure * row[MEAN] - fitted) / ratio
            precision, target = build_newton_site(row[CENTER], score, fitted / ratio)
        precisions[index], targets[index] = row[WEIGHT] * precision, target
        # Leaving ordinary rows unfrozen by their outcome would let a new dispersion bias the mean.
        if abs(deviations[index]) <= _CANDIDATE_OUTLIER_SDS:
            deviations[index] = np.nan
    return precisions, targets, influence, deviations


@kernel
def _compute_outlier_limits(deviations: Array, rows: Array, owners: Array) -> Array:
    """For each row, its cell's limit in sds: _OUTLIER_SDS, unless the cell has changed.

    If the 4th largest of its last 8 `deviations` exceeds that, the limit is twice that deviation.
    """
    limits, recent = np.full(len(owners), _OUTLIER_SDS), np.zeros(2 * EXTREME_COUNT)
    limit = _OUTLIER_SDS
    for row in range(len(owners) - 1, -1, -1):
        if row == len(owners) - 1 or owners[row] != owners[row + 1]:
            recent.fill(0)
            filled, source = 0, row
            while filled < len(recent) and source >= 0 and owners[source] == owners[row]:
                for _ in range(int(min(rows[source, COUNT], len(recent) - filled))):
                    recent[filled], filled = abs(deviations[source]), filled + 1
                source -= 1
            for _ in range(EXTREME_COUNT - 1):
                recent[recent.argmax()] = 0
            limit = 2 * recent.max() if recent.max() > _OUTLIER_SDS else _OUTLIER_SDS
        limits[row] = limit
    return limits
