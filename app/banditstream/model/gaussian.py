"""Elimination of one Gaussian offset from evidence, which trees and chains both use.

Evidence about coefficients b is the matrix [[J, h], [h', s]] = sum of w (x, y)(x, y)'. With
b = parent + F'u and u ~ Normal(0, I), let L L' = I + F J F' and E = inverse(L) F (J, h). Then

    the message to the parent is    the evidence minus E'E,
    u, given the parent, is         Normal(inverse(L)' E (-parent, 1), inverse(L L')).
"""

import numpy as np

from banditstream.model.arrays import (
    Array,
    add_cross_product,
    add_scaled_matrix,
    compute_dot,
    copy_transposed,
    copy_vector,
    multiply_into,
    multiply_row_into,
)
from banditstream.model.compilation import in_place_kernel, inline, kernel, subroutine

# A workspace is (WORKSPACE_COUNT, m, size + 1), for offsets that act on m coefficients.
EXPLAINED, WHITENED, _GRAM, _TRANSPOSED = range(4)
WORKSPACE_COUNT = 4


@in_place_kernel
def eliminate_offset(evidence: Array, factor: Array, loading: Array, workspace: Array) -> None:
    """Turn `evidence` into its message, in place.

    `factor` is F (rank, m). It acts on the first m coefficients, so `evidence` needs only m rows.
    The first `rank` rows of `workspace`[EXPLAINED] become E, and those of `workspace`[WHITENED]
    inverse(L) `loading`. For positive semidefinite evidence every pivot of L is at least 1. A
    smaller one comes from rounding or from negative sample weights, and is raised to 1. One
    below 0 is raised to the size of its diagonal entry, or later rows would grow without bound.
    """
    rank = len(factor)
    explained, whitened = workspace[EXPLAINED][:rank], workspace[WHITENED][:rank]
    upper = workspace[_GRAM][:rank]  # F J F', replaced row by row with L'
    multiply_into(explained, factor, evidence, 1.0, 0.0)
    copy_transposed(workspace[_TRANSPOSED], factor)
    multiply_into(upper, explained, workspace[_TRANSPOSED], 1.0, 0.0)
    for row in range(rank):
        copy_vector(whitened[row], loading[row])
        pivot = 1 + upper[row, row]
        for earlier in range(row):
            pivot -= upper[earlier, row] ** 2
        scale = 1 / np.sqrt(max(pivot if pivot >= 0 else abs(upper[row, row]), 1.0))
        for index in range(_GRAM + 1):  # forward substitution in all three
            matrix = workspace[index]
            multiply_row_into(matrix, upper.T, matrix, row, row, -scale, scale)
    add_cross_product(evidence, explained, explained, -1.0)


@inline
def compute_conditional(
    evidence: Array, factor: Array, gain: Array, covariance: Array, workspace: Array
) -> None:
    """Turn `evidence` into its message, and write the distribution of b given the parent.

    That is Normal(`gain` @ (parent, 1), `covariance`), with `gain` (size, size + 1).
    """
    eliminate_offset(evidence, factor, factor, workspace)
    root, size = workspace[WHITENED][: len(factor)], len(gain)
    multiply_into(gain, root.T, workspace[EXPLAINED], -1.0, 0.0)
    multiply_into(covariance, root.T, root, 1.0, 0.0)
    for index in range(size):
        gain[index, index] += 1
        gain[index, size] *= -1


@subroutine
def compute_child_mean(gain: Array, parent_mean: Array, mean: Array) -> None:
    """`mean` = `gain` @ (`parent_mean`, 1)."""
    for index in range(len(mean)):
        mean[index] = gain[index, len(mean)] + compute_dot(gain[index], parent_mean)


@in_place_kernel
def write_child_covariance(
    gain: Array, conditional: Array, parent_covariance: Array, covariance: Array, workspace: Array
) -> None:
    """`covariance` = `conditional` + G `parent_covariance` G'. The last two may be one array."""
    multiply_into(workspace[EXPLAINED], gain, parent_covariance, 1.0, 0.0)
    copy_transposed(workspace[_TRANSPOSED], gain)
    multiply_into(covariance, workspace[EXPLAINED], workspace[_TRANSPOSED], 1.0, 0.0)
    add_scaled_matrix(covariance, conditional, 1.0)


@in_place_kernel
def subtract_from_targets(evidence: Array, offset: Array) -> None:
    """Replace each y in `evidence` by y - x'`offset`. Missing trailing coefficients are 0."""
    size = len(evidence) - 1
    squares = evidence[size, size] - compute_dot(evidence[size], offset)
    for index in range(size):
        evidence[index, size] -= compute_dot(evidence[index], offset)
        evidence[size, index] = evidence[index, size]
    evidence[size, size] = squares - compute_dot(evidence[size], offset)


@subroutine
def add_observation(
    evidence: Array, row: Array, target: float, precision: float, buffer: Array
) -> None:
    """Add `precision` (x, y)(x, y)' to the rows that `evidence` has. `buffer` is (1, size + 1)."""
    copy_vector(buffer[0], row)
    buffer[0, len(row)] = target
    multiply_into(evidence, buffer.T, buffer, precision, 1.0)


@kernel
def solve_siblings(evidence: Array, root_factor: Array, factor: Array) -> tuple[Array, Array]:
    """The means and covariances of n nodes below one root with a prior mean of 0.

    `evidence` is (n + 1, size + 1, size + 1), and ends with the root's own.
    """
    count, size = len(evidence) - 1, evidence.shape[1] - 1
    gains, covariances = np.empty((count + 1, size, size + 1)), np.empty((count + 1, size, size))
    total, workspace = evidence[count].copy(), np.zeros((WORKSPACE_COUNT, size, size + 1))
    for node in range(count):
        message = evidence[node].copy()
        compute_conditional(message, factor, gains[node], covariances[node], workspace)
        add_scaled_matrix(total, message, 1.0)
    compute_conditional(total, root_factor, gains[count], covariances[count], workspace)
    means, marginals = np.zeros((count, size)), np.zeros((count, size, size))
    root_mean = gains[count, :, size].copy()
    for node in range(count):
        compute_child_mean(gains[node], root_mean, means[node])
        write_child_covariance(
            gains[node], covariances[node], covariances[count], marginals[node], workspace
        )
    return means, marginals
