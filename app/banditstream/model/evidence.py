"""Evidence as a vector of sufficient statistics, which add up over samples.

It holds scalar statistics, then a histogram of the sample weights along the action range, and
last the matrix of `gaussian`, row by row.
"""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, inline, subroutine
from banditstream.model.gaussian import subtract_from_targets

SAMPLE_COUNT = 0  # not decayed
WEIGHTED_PRECISION = 1  # the sum of weight x precision, so it decays twice as fast
WEIGHT_SUM = 2
REWARD_SUM = 3
DEGREES_OF_FREEDOM = 4  # of the noise variance
SUCCESSES, FAILURES = 5, 6  # of a binary reward, net of period effects
SCALAR_COUNT = 7
POSITION_BINS = 32


class EvidenceLayout:
    """The layout for `size` coefficients, and its packed form without the lower triangle."""

    def __init__(self, size: int, has_range: bool) -> None:
        self.size = size
        self.matrix_start = start = SCALAR_COUNT + POSITION_BINS * has_range
        self.width = start + (size + 1) ** 2
        rows, columns = np.triu_indices(size + 1)
        self._packed = np.append(np.arange(start), start + rows * (size + 1) + columns)
        self.packed_width = len(self._packed)
        triangle = np.empty((size + 1, size + 1), np.intp)
        triangle[rows, columns] = triangle[columns, rows] = np.arange(start, self.packed_width)
        self._unpacked = np.append(np.arange(start), triangle)

    def get_matrices(self, evidence: Array) -> Array:
        return evidence[:, self.matrix_start :].reshape(-1, self.size + 1, self.size + 1)

    def pack(self, evidence: Array) -> Array:
        return evidence.take(self._packed, axis=1)

    def unpack(self, packed: Array) -> Array:
        return packed.take(self._unpacked, axis=1)


@inline
def get_matrix(evidence: Array, size: int) -> Array:
    """A view of the matrix in one evidence vector."""
    return evidence[len(evidence) - (size + 1) ** 2 :].reshape((size + 1, size + 1))


@in_place_kernel
def scale_weights(evidence: Array, factor: float) -> None:
    """Multiply the weight of every sample in one evidence vector by `factor`."""
    if factor != 1:
        sample_count = evidence[SAMPLE_COUNT]
        for index in range(len(evidence)):
            evidence[index] *= factor
        evidence[SAMPLE_COUNT] = sample_count
        evidence[WEIGHTED_PRECISION] *= factor


def discount_evidence(evidence: Array, factors: Array, matrix_start: int) -> None:
    """Scale the information in `evidence` (n, width) by `factors` (n,), but not its counts."""
    evidence[:, [DEGREES_OF_FREEDOM, SUCCESSES, FAILURES]] *= factors[:, None]
    evidence[:, matrix_start:] *= factors[:, None]
    evidence[:, WEIGHTED_PRECISION] *= factors**2


@in_place_kernel
def subtract_offsets(evidence: Array, offsets: Array, size: int) -> None:
    """`subtract_from_targets` for each row of `evidence` and of `offsets`."""
    for index in range(len(evidence)):
        subtract_from_targets(get_matrix(evidence[index], size), offsets[index])


@subroutine
def compute_decay(age: float, half_life: float) -> float:
    """2^(-`age` / `half_life`), and 1 for a negative `age`."""
    return 1.0 if age <= 0 else float(np.exp2(-age / half_life))


def compute_decays(ages: Array, half_life: float) -> Array:
    """`compute_decay` of each of `ages`."""
    return np.asarray(np.exp2(np.maximum(ages, 0) / -half_life))


@subroutine
def compute_weight_correction(evidence: Array, size: int) -> float:
    """1 - sum(w^2) / sum(w): the fraction by which decayed evidence is less noisy than 1 / J."""
    precision = max(get_matrix(evidence, size)[0, 0], 1e-300)
    return float(1 - min(max(evidence[WEIGHTED_PRECISION], 0.0), precision) / precision)
