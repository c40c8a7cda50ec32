"""`binary` rewards: 1 with probability 1 / (1 + exp(-f))."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from banditstream.model.arrays import Array
from banditstream.model.compilation import kernel, subroutine
from banditstream.model.likelihoods.base import (
    MAX_EXPONENT,
    MAX_VARIANCE,
    Likelihood,
    Sites,
    build_newton_site,
    move_center,
)
from banditstream.model.samples import CENTER, MEAN, WEIGHT, Rows


def _build_quadrature(point_count: int) -> tuple[Array, Array]:
    nodes, weights = hermegauss(point_count)
    return nodes, weights / weights.sum()


_FINE, _MEDIUM, _COARSE = map(_build_quadrature, (48, 7, 3))


@dataclass(frozen=True)
class Binary(Likelihood):
    def apply_inverse_link(self, values: Array) -> Array:
        return compute_logistic(values)

    def compute_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        nodes, weights = _FINE
        rates = compute_logistic(mean[..., None] + np.sqrt(variance)[..., None] * nodes)
        average = rates @ weights
        return average, np.sqrt((rates - average[..., None]) ** 2 @ weights)

    def compute_means(self, mean: Array, variance: Array) -> Array:
        # NumPy's exponential is several times faster in single precision.
        mean, sd = mean.astype(np.float32), np.sqrt(variance, dtype=np.float32)
        points = zip(*np.array(_MEDIUM, np.float32), strict=True)
        with np.errstate(over="ignore"):
            return np.asarray(sum(w / (1 + np.exp(-x * sd - mean)) for x, w in points), float)

    def compute_log_density(
        self, rewards: Array, exposures: Array, mean: Array, variance: Array
    ) -> Array:
        return np.asarray(np.log(self.compute_moments(np.where(rewards, mean, -mean), variance)[0]))

    def compute_information(self, values: Array) -> Array:
        return _compute_information(values)

    def fit_sites(self, rows: Rows, mean: Array, variance: Array) -> Sites:
        return Sites(*_fit_sites(rows.values, mean, variance))


@subroutine
def compute_rate(value: float) -> float:
    """`compute_logistic` of one number."""
    return 1 / (1 + math.exp(min(-value, MAX_EXPONENT)))


@kernel
def _compute_information(values: Array) -> Array:
    """p (1 - p) at each of the log odds `values` (n, k)."""
    information = np.empty(values.shape)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            rate = compute_rate(values[row, column])
            information[row, column] = rate * (1 - rate)
    return information


@kernel
def _fit_sites(rows: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """The fields of `Sites`, from a variational Newton step.

    With r the logistic of f ~ Normal(CENTER, `variance`), the score is MEAN - E[r] and the
    information E[r (1 - r)], by Gauss-Hermite quadrature.
    """
    nodes, weights = _COARSE
    precisions, targets = np.empty(len(rows)), np.empty(len(rows))
    for index in range(len(rows)):
        row, sd = rows[index], math.sqrt(min(variance[index], MAX_VARIANCE))
        row[CENTER] = move_center(row[CENTER], mean[index], mean[index])
        score, information = row[MEAN], 0.0
        for point in range(len(nodes)):
            rate = compute_rate(row[CENTER] + sd * nodes[point])
            score -= weights[point] * rate
            information += weights[point] * rate * (1 - rate)
        precision, targets[index] = build_newton_site(row[CENTER], score, information)
        precisions[index] = row[WEIGHT] * precision
    return precisions, targets, np.ones(len(rows))


def compute_logistic(values: Array) -> Array:
    odds = np.negative(values)
    if odds.max(initial=0) > MAX_EXPONENT:
        np.minimum(odds, MAX_EXPONENT, out=odds)
    np.exp(odds, out=odds)
    odds += 1
    return np.asarray(np.divide(1, odds, out=odds))
