"""Packs evidence so that most entries are zero if it comes from few samples.

The matrix of r samples has rank r, and so has its message, but for the last diagonal entry.
Symmetric Gaussian elimination of its first r rows leaves only rounding errors in the others. A
packed vector is the entries before the matrix, the upper triangle after elimination, and r.
"""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, subroutine

_MAX_RANK = 8  # bounds the work for large matrices
# Both are relative to the diagonal before elimination.
_MIN_PIVOT, _ROUNDING_ERROR = 1e-8, 2e-14


@subroutine
def _is_stable_pivot(matrix: Array, scales: Array, pivot: int) -> bool:
    """False too where negative weights have made `matrix` indefinite."""
    value = matrix[pivot, pivot]
    is_stable = value > _MIN_PIVOT * scales[pivot] ** 2
    for column in range(pivot + 1, len(matrix)):
        is_stable &= matrix[pivot, column] ** 2 <= 2 * value * scales[column] ** 2
    return bool(is_stable)


@subroutine
def _add_pivot_row(matrix: Array, pivot: int, sign: float) -> None:
    """Add `sign` u u' / u[pivot] to the upper triangle below the row u at `pivot`."""
    scale = sign / matrix[pivot, pivot]
    for row in range(pivot + 1, len(matrix)):
        factor = scale * matrix[pivot, row]
        for column in range(row, len(matrix)):
            matrix[row, column] += factor * matrix[pivot, column]


@in_place_kernel
def pack_evidence(
    evidence: Array, slots: Array, matrix: Array, scales: Array, packed: Array, offset: int
) -> None:
    """Pack `evidence`[`slots`] into `packed`, from the column `offset` on.

    `matrix` (m, m) and `scales` (m,) are scratch space.
    """
    order = len(matrix)
    start = evidence.shape[1] - order * order
    for index in range(len(slots)):
        source, target = evidence[slots[index]], packed[index][offset:]
        for position in range(start):
            target[position] = source[position]
        for row in range(order):
            for column in range(row, order):
                matrix[row, column] = source[start + row * order + column]
            scales[row] = np.sqrt(abs(matrix[row, row]))
        rank, position = 0, start
        while rank < min(order - 2, _MAX_RANK) and _is_stable_pivot(matrix, scales, rank):
            _add_pivot_row(matrix, rank, -1.0)
            rank += 1
        for row in range(order):
            tolerance = _ROUNDING_ERROR * scales[row] if 0 < rank <= row < order - 1 else 0.0
            for column in range(row, order):
                is_error = abs(matrix[row, column]) < tolerance * scales[column]
                target[position] = 0.0 if is_error else matrix[row, column]
                position += 1
        target[position] = rank


@in_place_kernel
def unpack_evidence(
    packed: Array, offset: int, slots: Array, matrix: Array, evidence: Array
) -> None:
    """The inverse of `pack_evidence`, up to rounding."""
    order = len(matrix)
    start = evidence.shape[1] - order * order
    for index in range(len(slots)):
        source, target = packed[index][offset:], evidence[slots[index]]
        for position in range(start):
            target[position] = source[position]
        position = start
        for row in range(order):
            for column in range(row, order):
                matrix[row, column] = source[position]
                position += 1
        for pivot in range(int(source[position]) - 1, -1, -1):
            _add_pivot_row(matrix, pivot, 1.0)
        for row in range(order):
            for column in range(row, order):
                target[start + row * order + column] = matrix[row, column]
                target[start + column * order + row] = matrix[row, column]
