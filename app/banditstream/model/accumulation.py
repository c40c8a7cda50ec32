"""Kernels that pass over the rows of a batch of cells.

`owners` (rows,) has each row's index in the batch, and `design` (rows, size) its regressors x.
"""

import numpy as np

from banditstream.model.arrays import (
    Array,
    add_scaled,
    add_scaled_matrix,
    compute_dot,
    multiply_into,
)
from banditstream.model.compilation import kernel, subroutine
from banditstream.model.evidence import (
    DEGREES_OF_FREEDOM,
    FAILURES,
    REWARD_SUM,
    SAMPLE_COUNT,
    SCALAR_COUNT,
    SUCCESSES,
    WEIGHT_SUM,
    WEIGHTED_PRECISION,
    get_matrix,
)
from banditstream.model.gaussian import add_observation, subtract_from_targets
from banditstream.model.likelihoods.binary import compute_rate
from banditstream.model.marginals import apply_cell_conditional, compute_marginals
from banditstream.model.nodes import ForestPrior, Nodes
from banditstream.model.samples import (
    COUNT,
    EXPOSURE,
    MEAN,
    POSITION,
    SCATTER,
    SQUARED_WEIGHT,
    WEIGHT,
    get_position_bin,
)


@subroutine
def _compute_row_variance(row: Array, covariance: Array, buffer: Array) -> float:
    """x'C x for the one `row` of a matrix."""
    multiply_into(buffer, row, covariance, 1.0, 0.0)
    return max(compute_dot(buffer[0], row[0]), 0.0)


@kernel
def compute_row_moments(
    nodes: Nodes,
    prior: ForestPrior,
    multiplicities: Array,
    now: float,
    from_depth: int,
    cells: Array,
    is_selected: Array,
    owners: Array,
    design: Array,
    offsets: Array,
    cell_means: Array,
    mean: Array,
    variance: Array,
) -> None:
    """Write the mean of each selected cell's b, and the moments of x'b + offset for its rows x.

    `from_depth` is 0, or MEANS_ONLY to leave `variance` as it is.
    """
    tree_count, size, count = len(multiplicities), len(prior.mean), 0
    parents = np.empty(len(cells) * tree_count, np.intp)
    for index in range(len(cells)):
        for tree in range(tree_count):
            parents[count] = nodes.parents[cells[index], tree]
            count += is_selected[index]
    rows, means, _, covariances = compute_marginals(nodes, prior, parents[:count], now, from_depth)
    covariance, buffer = np.empty((covariances.shape[1], size)), np.empty((1, size))
    count = row = 0
    for index in range(len(cells)):
        cell_mean = cell_means[index]
        if is_selected[index]:
            cell_mean.fill(0)
            covariance.fill(0)
            for scale in multiplicities:
                add_scaled(cell_mean, means[rows[count]], scale)
                add_scaled_matrix(covariance, covariances[rows[count]], scale)
                count += 1
            apply_cell_conditional(nodes, prior, cells[index], now, cell_mean, covariance)
        while row < len(owners) and owners[row] == index:
            if is_selected[index]:
                mean[row] = compute_dot(design[row], cell_mean) + offsets[row]
                if len(covariance):
                    variance[row] = _compute_row_variance(design[row : row + 1], covariance, buffer)
            row += 1


@kernel
def accumulate_evidence(
    evidence: Array,
    owners: Array,
    is_selected: Array,
    rows: Array,
    design: Array,
    precisions: Array,
    targets: Array,
    influence: Array,
    retention: Array,
    is_bernoulli: bool,
    mean: Array,
    offsets: Array,
) -> None:
    """Add each selected row's site to the evidence of its owner.

    With `is_bernoulli`, successes and failures are weighted by the `mean` of f and its period's
    `offsets`, so that their ratio estimates the odds of an ordinary period.
    """
    size = design.shape[1]
    buffer = np.empty((1, size + 1))
    has_histogram = evidence.shape[1] > SCALAR_COUNT + (size + 1) ** 2
    for index in range(len(owners)):
        if not is_selected[index]:
            continue
        total, row = evidence[owners[index]], rows[index]
        scale = retention[index]
        precision, fraction = scale * precisions[index], scale * influence[index]
        total[SAMPLE_COUNT] += row[COUNT]
        total[WEIGHTED_PRECISION] += scale * precision * row[SQUARED_WEIGHT] / row[WEIGHT]
        total[WEIGHT_SUM] += row[WEIGHT]
        total[REWARD_SUM] += row[EXPOSURE] * row[MEAN]
        total[DEGREES_OF_FREEDOM] += row[WEIGHT] * fraction
        if is_bernoulli:
            offset, weight = offsets[index], scale * row[WEIGHT]
            rate = compute_rate(mean[index] - offset / 2)
            total[SUCCESSES] += weight * row[MEAN] * np.exp(-offset * rate)
            total[FAILURES] += weight * (1 - row[MEAN]) * np.exp(offset * (1 - rate))
        if has_histogram:
            total[SCALAR_COUNT + get_position_bin(row[POSITION])] += row[WEIGHT]
        add_observation(get_matrix(total, size), design[index], targets[index], precision, buffer)
        total[-1] += row[SCATTER] * fraction


@kernel
def accumulate_site_periods(
    sums: Array,
    groups: Array,
    periods: Array,
    owners: Array,
    design: Array,
    precisions: Array,
    targets: Array,
    fixed_coefficients: Array,
) -> None:
    """Add each site to `sums`[group of its owner, period], as in `add_observation`.

    Its target is y - x'b, where b is its owner's row of `fixed_coefficients` (cells, size).
    """
    buffer = np.empty((1, design.shape[1] + 1))
    for index in range(len(owners)):
        total = sums[groups[owners[index]], periods[index]]
        target = targets[index] - compute_dot(design[index], fixed_coefficients[owners[index]])
        add_observation(total, design[index], target, precisions[index], buffer)


@kernel
def accumulate_matrix_periods(
    sums: Array,
    groups: Array,
    periods: Array,
    owners: Array,
    evidence: Array,
    fixed_coefficients: Array,
) -> None:
    """Like `accumulate_site_periods`, for the matrices of `evidence` (n, width)."""
    for index in range(len(owners)):
        total = sums[groups[owners[index]], periods[index]]
        matrix = get_matrix(evidence[index], fixed_coefficients.shape[1]).copy()
        subtract_from_targets(matrix, fixed_coefficients[owners[index]])
        for row in range(len(total)):
            add_scaled(total[row], matrix[row], 1.0)
