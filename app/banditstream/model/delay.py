"""The distribution of the delay from a decision to its first reward.

Delays are counted in bins that double in width every two, up to the end of the window. A bin's
*mass* is the probability that a decision gets its first reward there: its rewards, over the
decisions that have been old enough for one. So the estimate is right long before any window ends.
"""

from collections.abc import Mapping

import numpy as np

from banditstream.model.arrays import Array

BIN_COUNT = 28
EDGES = np.append(0, np.exp2((np.arange(BIN_COUNT) + 1 - BIN_COUNT) / 2))  # of the window

_TOLERANCE = 1e-7  # of the window; a reward is due at its own delay, despite rounding
_WIDTHS = np.diff(EDGES)
_MIN_OBSERVED_FRACTION = 0.1  # of the decisions; below it, a bin's mass is partly extrapolated
_RECENCY_WEIGHTS = 2.0 ** np.arange(BIN_COUNT)
_POOLING_STRENGTH = 2.0  # in rewards


def find_bins(delay_fractions: Array) -> Array:
    """The bin of each delay, which is given as a fraction of the window."""
    return np.asarray(EDGES[1:-1].searchsorted(delay_fractions))


def compute_coverage(age_fractions: Array) -> Array:
    """(n, BIN_COUNT): how much of each bin lies below each age."""
    return np.asarray(((age_fractions[:, None] - EDGES[:-1]) / _WIDTHS).clip(0, 1))


def build_knots(bounds: Mapping[int, tuple[float, float]], max_age_fraction: float) -> Array:
    """(BIN_COUNT, 2): the interval of each bin in which its delays lie.

    `bounds` has the shortest and the longest delay seen in some bins. With it a fixed delay is a
    step, and not a ramp that would count a decision's reward as missing before it is due.
    """
    knots = np.column_stack([EDGES[:-1], EDGES[1:]])
    for index, (shortest, longest) in bounds.items():
        is_passed = max_age_fraction >= EDGES[index + 1]
        knots[index] = shortest, longest if is_passed else EDGES[index + 1]
    return np.asarray(knots.clip(EDGES[:-1, None], EDGES[1:, None]))


def compute_observed_fractions(
    masses: Array, knots: Array, groups: Array, age_fractions: Array
) -> Array:
    """For each of n decisions, the CDF of its delay at its entry of `age_fractions`.

    `groups` (n,) has its row of `masses` (groups, BIN_COUNT). The CDF is linear between `knots`.
    """
    cumulative = masses.cumsum(axis=1)
    fractions = np.dstack([cumulative - masses, cumulative]) / cumulative[:, -1:, None]
    # One interpolation serves all rows, each shifted to its own interval.
    offsets = 4.0 * np.arange(len(masses))
    points = age_fractions.clip(-1, 2) + offsets[groups]
    ages = np.concatenate([[-1], knots.ravel() - _TOLERANCE, [2]]) + offsets[:, None]
    fractions = np.pad(fractions.reshape(len(masses), -1), [(0, 0), (1, 1)], "edge")
    return np.asarray(np.interp(points, ages.ravel(), fractions.ravel()))


def fit_masses(reward_counts: Array, observed_counts: Array) -> Array:
    """(groups + 1, BIN_COUNT), from the rewards and the decisions of each group and bin.

    The last row is for all groups together, and the others are shrunk toward it. A bin that few
    decisions have reached continues the mass of the last bins that many have.
    """
    rewards = np.vstack([reward_counts, reward_counts.sum(axis=0)])
    observed = np.maximum(np.vstack([observed_counts, observed_counts.sum(axis=0)]), rewards)
    shortfalls = (_MIN_OBSERVED_FRACTION * observed[:, :1] - observed).clip(0) + 1e-9
    tails = rewards @ _RECENCY_WEIGHTS / (observed @ _RECENCY_WEIGHTS + 1e-9)
    masses = (rewards + shortfalls * tails[:, None]) / (observed + shortfalls)
    rates, counts = masses.sum(axis=1, keepdims=True), rewards.sum(axis=1, keepdims=True)
    shapes = masses / rates.clip(1e-100)
    shapes = (counts * shapes + _POOLING_STRENGTH * shapes[-1]) / (counts + _POOLING_STRENGTH)
    return np.asarray(shapes * np.where(counts > 0, rates, rates[-1]).clip(max=1))


def compute_missing_weights(observed_fractions: Array, rates: Array) -> Array:
    """The weight with which a decision that has no reward yet counts as one that gets none.

    With rate p and a fraction F of the delay distribution observed, its likelihood is 1 - p F. A
    whole sample of weight F (1 - p) / (1 - p F) has the same score.
    """
    rates = rates.clip(max=1 - 1e-6)
    return np.asarray(observed_fractions * (1 - rates) / (1 - rates * observed_fractions))
