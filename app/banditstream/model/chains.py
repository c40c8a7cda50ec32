"""The smoother for one group's effects over time.

The group's coefficients in period t are b_t + shocks_t, with b_t = b_(t+1) + steps_t and the last
b as today's. Shocks and steps are Gaussian, and act on the first m coefficients. Eliminating them
in order of time leaves evidence about today's b, and substituting back gives their posterior: the
two-filter form of the Kalman smoother.
"""

import numpy as np

from banditstream.model.arrays import (
    Array,
    add_cross_product,
    add_scaled,
    add_scaled_matrix,
    compute_dot,
    multiply,
    multiply_by_transpose,
)
from banditstream.model.compilation import in_place_kernel, kernel
from banditstream.model.gaussian import (
    EXPLAINED,
    WHITENED,
    WORKSPACE_COUNT,
    eliminate_offset,
    solve_siblings,
)

LEVEL_SHOCK, SHAPE_SHOCK, LEVEL_STEP, SHAPE_STEP = range(4)
KIND_COUNT = 4


def smooth_chains(
    rows: Array,
    totals: Array,
    factors: Array,
    ranks: Array,
    scales: Array,
    root_factor: Array,
    factor: Array,
) -> tuple[Array, Array, Array, Array]:
    """Smooth G groups over T periods. Their b are siblings, as in `solve_siblings`.

    `rows` (G, T, m, size + 1) has the first m rows of each period's evidence. `totals`
    (G + 1, size + 1, size + 1) has the whole evidence of each group, and last that of no group.
    The covariance of each kind of offset is F'F times its entry of `scales` (kinds, T), where F is
    the first `ranks` rows of `factors` (kinds, rank, m).

    Returns the offsets' means (kinds, G, T, m); the covariances of today's b; and for each entry
    of `scales`, summed over groups, the squared norm of the whitened offset's mean and the number
    of its dimensions that the evidence determines.
    """
    loadings = np.ascontiguousarray(np.sqrt(scales.T)[:, :, None, None] * factors)
    (group_count, period_count, offset_size, width), max_rank = rows.shape, factors.shape[1]
    # A whitened offset, given b, is Normal(gain @ (-b, 1), conditional).
    gains = np.zeros((group_count, period_count, KIND_COUNT, max_rank, width))
    conditionals = np.zeros((group_count, period_count, KIND_COUNT, max_rank, max_rank))
    totals, workspace = totals.copy(), np.zeros((WORKSPACE_COUNT, offset_size, width))
    chain = loadings, ranks, gains, conditionals
    _eliminate_offsets(*chain, rows.copy(), totals, np.eye(max_rank), workspace)
    means, covariances = solve_siblings(totals, root_factor, factor)

    offsets = np.zeros((KIND_COUNT, group_count, period_count, offset_size))
    squares, counts = np.zeros((2, KIND_COUNT, period_count))
    _substitute_back(*chain, means, covariances, offsets, squares, counts)
    return offsets, covariances, squares, counts


@in_place_kernel
def _eliminate_offsets(
    loadings: Array,
    ranks: Array,
    gains: Array,
    conditionals: Array,
    rows: Array,
    totals: Array,
    identity: Array,
    workspace: Array,
) -> None:
    """Each period's `rows` become the evidence of all periods so far about the next one's b."""
    for group in range(len(rows)):
        for period in range(len(loadings)):
            evidence = rows[group, period]
            for kind in range(KIND_COUNT):
                if kind == LEVEL_STEP and period > 0:
                    add_scaled_matrix(evidence, rows[group, period - 1], 1.0)
                if ranks[kind]:
                    loading = loadings[period, kind][: ranks[kind]]
                    eliminate_offset(evidence, loading, identity, workspace)
                    explained = workspace[EXPLAINED][: ranks[kind]]
                    inverse = workspace[WHITENED][: ranks[kind]]
                    add_cross_product(totals[group], explained, explained, -1.0)
                    add_cross_product(gains[group, period, kind], inverse, explained, 1.0)
                    add_cross_product(conditionals[group, period, kind], inverse, inverse, 1.0)


@kernel
def _substitute_back(
    loadings: Array,
    ranks: Array,
    gains: Array,
    conditionals: Array,
    means: Array,
    covariances: Array,
    offsets: Array,
    squares: Array,
    counts: Array,
) -> None:
    """From today's `means` and `covariances` of b, go back in time and fill the results.

    A whitened offset has the mean u = gain @ (-b, 1), and the variance V = conditional + G C G' for
    b's covariance C. It adds u'u to `squares`, and tr(I - V) to `counts`.
    """
    for group in range(len(gains)):
        state_mean, state_covariance = means[group], covariances[group].copy()
        for period in range(len(loadings) - 1, -1, -1):
            mean, covariance = state_mean, state_covariance
            for kind in range(KIND_COUNT - 1, -1, -1):
                if kind == SHAPE_SHOCK:  # shocks do not carry over to earlier periods
                    mean, covariance = mean.copy(), covariance.copy()
                rank, offset = ranks[kind], offsets[kind, group, period]
                if rank == 0:
                    continue
                gain, loading = gains[group, period, kind][:rank], loadings[period, kind][:rank]
                cross = multiply_by_transpose(gain, covariance)
                variance = multiply_by_transpose(cross, gain)
                for index in range(rank):
                    add_scaled(
                        variance[index], conditionals[group, period, kind, index][:rank], 1.0
                    )
                    value = gain[index, -1] - compute_dot(gain[index], mean)
                    squares[kind, period] += value * value
                    counts[kind, period] += 1 - variance[index, index]
                    add_scaled(offset, loading[index], value)
                add_scaled(mean, offset, 1.0)
                add_cross_product(covariance, loading, cross, -1.0)
                add_cross_product(covariance, cross, loading, -1.0)
                add_cross_product(covariance, loading, multiply(variance, loading), 1.0)
