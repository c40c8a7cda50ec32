"""Smooths one grouping's period effects, and learns their variances.

Shocks and steps have Student's t distributions, written as Gaussians with a scale for each period.
In every fit all kinds start about equally wide, and the scales follow MacKay's fixed point. That
prefers the sparser solution: one abnormal day is a shock, and the same deviation on the following
days makes it a step.
"""

from typing import NamedTuple

import numpy as np

from banditstream.model.arrays import Array, factorize_covariance
from banditstream.model.chains import (
    KIND_COUNT,
    LEVEL_SHOCK,
    LEVEL_STEP,
    SHAPE_SHOCK,
    SHAPE_STEP,
    smooth_chains,
)
from banditstream.model.defaults import DEFAULTS
from banditstream.model.evidence import compute_decays
from banditstream.model.gaussian import solve_siblings
from banditstream.model.periods import PERIOD_SECONDS, PeriodStatistics

_ROOT_ITERATIONS, _GROUP_ITERATIONS = 6, 3
_MAX_VARIANCE = 1e6
_MAX_PRECISION = 1e9  # of a group; beyond it, rounding errors would outweigh the priors
_MAX_LINKED_VARIANCE = 9.0  # of a logit or a logarithm, which a day with no sales sends to infinity
_FIRST_RATIOS = np.array([1, 1, 0.5, 0.5])  # of each kind's variance to the level shock's
_MAX_GAP = 365.0  # periods
_RANK_TOLERANCE = 0.003


class PeriodPrior(NamedTuple):
    """`factors` has the prior factor of each grouping's nodes, starting with the root's."""

    factors: list[Array]
    drift_covariance: Array  # (m, m), up to a scale
    has_drift: bool
    has_arms: bool
    is_gaussian: bool
    noise_variance: float
    information: float  # of a typical sample, up to 1
    half_life: float


def smooth_grouping(
    index: int, statistics: PeriodStatistics, variances: Array, prior: PeriodPrior
) -> tuple[Array, Array, Array, Array, float]:
    """Smooth grouping `index`, and update its `variances` (kinds,).

    Each iteration sets a scale s to (v + s q) / (v + n), for Student's degrees of freedom v and the
    squares q and counts n of `smooth_chains`. Returns the offsets (kinds, groups, periods, m);
    their scales (kinds, periods); what they add to the groups' covariances; the new variances; and
    their penalty in the sum of squared residuals.
    """
    periods, excess = statistics.periods, np.abs(statistics.totals[:, 0, 0]).max() / _MAX_PRECISION
    rows, totals = statistics.rows / max(excess, 1), statistics.totals / max(excess, 1)
    factors, ranks = _LEVEL_FACTORS if index else build_factors(prior.drift_covariance)
    tree_factors = prior.factors[0], prior.factors[index] if index else prior.factors[0][:0]
    lengths = np.ones((KIND_COUNT, len(periods)))
    lengths[LEVEL_STEP:] = np.append(np.diff(periods).clip(max=_MAX_GAP), 0) * prior.has_drift
    # However long the gap before it, one period alone is no evidence that a change will last.
    lengths[LEVEL_STEP:, -2] = prior.has_drift
    lengths[LEVEL_STEP:] *= min(DEFAULTS.drift_half_life / prior.half_life, 1)
    decays = compute_decays((periods[-1] - periods) * PERIOD_SECONDS, prior.half_life)
    freedom, strength = DEFAULTS.period_degrees_of_freedom, DEFAULTS.period_strength
    max_variance = _MAX_VARIANCE if prior.is_gaussian else _MAX_LINKED_VARIANCE

    traces = np.square(factors).sum(axis=(1, 2)) + (ranks == 0)
    first_scales = _FIRST_RATIOS * variances[LEVEL_SHOCK] / (variances * traces)
    scales = (first_scales[:, None] / np.where(lengths > 0, lengths, 1)).clip(1)
    for _ in range(_GROUP_ITERATIONS if index else _ROOT_ITERATIONS):
        sizes = np.minimum(variances[:, None] * lengths * scales, max_variance)
        offsets, covariances, squares, counts = smooth_chains(
            rows, totals, factors, ranks, sizes, *tree_factors
        )
        squares, counts = squares / prior.noise_variance, counts.clip(0)
        # Decayed evidence is less noisy than its weight says, and so gives smaller squares.
        counts *= decays + (1 - decays) * np.minimum(counts / len(rows), 1)
        scales = (freedom + scales * squares) / (freedom + counts)
        if index:  # a heavy tail here would absorb the rare large rewards of small groups
            scales[LEVEL_SHOCK] = 1
    sums = variances * squares.sum(axis=1) + strength * np.array(DEFAULTS.period_variances)
    variances = np.minimum(sums / (counts.sum(axis=1) + strength), max_variance)
    # A larger one would leave only recent periods to tell the shape, whatever the `half_life`.
    variances[SHAPE_STEP] = min(variances[SHAPE_STEP], DEFAULTS.period_variances[SHAPE_STEP])
    added_covariances = covariances - solve_siblings(totals, *tree_factors)[1]
    return offsets, scales, added_covariances, variances, squares.sum() * prior.noise_variance


def build_factors(shape_covariance: Array) -> tuple[Array, Array]:
    """The factor of each kind of offset, and its rank. One coefficient has no shape."""
    size = len(shape_covariance)
    shape = factorize_covariance(shape_covariance * (size > 1), _RANK_TOLERANCE)
    factors = np.zeros((KIND_COUNT, max(len(shape), 1), size))
    factors[[LEVEL_SHOCK, LEVEL_STEP], 0, 0] = 1
    factors[[SHAPE_SHOCK, SHAPE_STEP], : len(shape)] = shape
    return factors, np.count_nonzero(factors.any(axis=2), axis=1)


_LEVEL_FACTORS = build_factors(np.ones((1, 1)))
