"""The effect of each position of a ranked list: an offset to f that all arms and contexts share.

The first position's is 0, and each next one differs by a Gaussian step. A scan sums the gradient
and the information of the offsets, and the next version takes one Newton step.
"""

import numpy as np
from msgspec import Struct

from banditstream.model.arrays import Array
from banditstream.model.defaults import DEFAULTS

_MAX_LEVERAGE = 0.9  # bounds the step where arms and positions are confounded


class PositionStatistics(Struct, array_like=True):
    """`gradient` (k,) and `information` (k, k), for the first k positions."""

    gradient: Array
    information: Array

    def merge(self, other: PositionStatistics | None) -> PositionStatistics:
        if other is None:
            return self
        short, long = sorted((self, other), key=lambda part: len(part.gradient))
        padding = 0, len(long.gradient) - len(short.gradient)
        return PositionStatistics(
            long.gradient + np.pad(short.gradient, padding),
            long.information + np.pad(short.information, padding),
        )


def compute_position_statistics(
    owners: Array, positions: Array, precisions: Array, scores: Array, cell_variances: Array
) -> PositionStatistics:
    """From each site's cell, list position, precision and score, and each cell's variance of f.

    The best arms hold the first positions, so offsets and arms are confounded. The information is
    therefore diag(column sums of T) - T' diag(`cell_variances`) T, where T (cells, k) sums
    `precisions`.
    """
    totals = np.zeros((len(cell_variances), positions.max() + 1))
    np.add.at(totals, (owners, positions), precisions)
    variances = np.minimum(cell_variances, _MAX_LEVERAGE / totals.sum(axis=1).clip(1e-9))
    information = np.diag(totals.sum(axis=0)) - totals.T * variances @ totals
    return PositionStatistics(np.bincount(positions, scores), information)


def update_position_effects(
    effects: Array, statistics: PositionStatistics
) -> tuple[list[float], float]:
    """The offsets from the second position on, and the largest change.

    The step is inverse(information + P) (gradient - P `effects`), for the prior's precision P.
    """
    old = effects[: len(statistics.gradient)]
    steps = np.diff(np.eye(len(old)), axis=0)
    prior = steps.T @ steps / DEFAULTS.position_step_variance
    values, vectors = np.linalg.eigh(statistics.information[1:, 1:])  # retractions may be negative
    information = vectors * values.clip(0) @ vectors.T + prior[1:, 1:]
    change = np.linalg.solve(information, (statistics.gradient - prior @ old)[1:])
    return (old[1:] + change).tolist(), float(np.abs(change).max())
