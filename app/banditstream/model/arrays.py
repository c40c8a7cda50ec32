"""The array type, and linear algebra on small matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditstream.model.compilation import in_place_kernel, kernel, subroutine
from banditstream.model.simd import combine_rows

Array = NDArray[Any]


@subroutine
def multiply_row_into(
    target: Array,
    left: Array,
    right: Array,
    row: int,
    count: int,
    scale: float,
    target_scale: float,
) -> None:
    """One `row` of `multiply_into`, from the first `count` rows of `right`.

    A pass takes the latency of one multiply-add for each of those rows, so passes are wide.
    """
    start, width = 0, min(target.shape[1], right.shape[1])
    while start < width:
        stop = width if width - start <= 36 else start + 32
        if stop - start > 14:
            combine_rows(target, left, right, row, start, stop, 9, 4, count, scale, target_scale)
        elif stop - start > 12:
            combine_rows(target, left, right, row, start, stop, 7, 2, count, scale, target_scale)
        elif stop - start >= 4:
            combine_rows(target, left, right, row, start, stop, 3, 4, count, scale, target_scale)
        else:
            combine_rows(target, left, right, row, start, stop, 3, 1, count, scale, target_scale)
        start = stop


@in_place_kernel
def multiply_into(
    target: Array, left: Array, right: Array, scale: float, target_scale: float
) -> None:
    """`target = target_scale * target + scale * left @ right`, over the sizes that all have.

    The rows of `target` and of `right` must be contiguous.
    """
    count = min(left.shape[1], len(right))
    for row in range(min(len(target), len(left))):
        multiply_row_into(target, left, right, row, count, scale, target_scale)


@subroutine
def copy_transposed(target: Array, source: Array) -> None:
    """`target = source.T`, over the rows and columns that both sides have."""
    for row in range(min(len(target), source.shape[1])):
        for column in range(min(target.shape[1], len(source))):
            target[row, column] = source[column, row]


@kernel
def multiply(left: Array, right: Array) -> Array:
    """`left @ right`, ignoring the trailing columns or rows by which either is too long."""
    product = np.empty((left.shape[0], right.shape[1]))
    multiply_into(product, left, right, 1.0, 0.0)
    return product


@kernel
def multiply_by_transpose(left: Array, right: Array) -> Array:
    """`left @ right.T`, over the columns that both have."""
    transposed = np.empty((right.shape[1], right.shape[0]))
    copy_transposed(transposed, right)
    return multiply(left, transposed)


@in_place_kernel
def add_cross_product(target: Array, left: Array, right: Array, scale: float) -> None:
    """`target += scale * left.T @ right`, over the rows and columns that both sides have."""
    multiply_into(target, left.T, right, scale, 1.0)


@in_place_kernel
def copy_vector(target: Array, source: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@in_place_kernel
def add_scaled(target: Array, source: Array, scale: float) -> None:
    """`target += scale * source`, for vectors."""
    for index in range(len(source)):
        target[index] += scale * source[index]


@in_place_kernel
def add_scaled_matrix(target: Array, source: Array, scale: float) -> None:
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] += scale * source[row, column]


@in_place_kernel
def compute_dot(left: Array, right: Array) -> float:
    """The dot product over the entries that both vectors have."""
    total = 0.0
    for index in range(min(len(left), len(right))):
        total += left[index] * right[index]
    return total


def factorize_covariance(covariance: Array, tolerance: float = 1e-13) -> Array:
    """F of shape (rank, size) with F'F = `covariance`.

    Eigenvalues below `tolerance` times the largest are left out.
    """
    values, vectors = np.linalg.eigh(covariance)
    is_kept = values > max(tolerance * values[-1], 0)
    return np.ascontiguousarray((vectors[:, is_kept] * np.sqrt(values[is_kept])).T)


def compute_quadratic_forms(rows: Array, matrices: Array) -> Array:
    """x'M x for each row x of (n, k, size) and its M of (n, size, size), at least 0."""
    return np.asarray(np.maximum(np.vecdot(rows @ matrices, rows), 0))
