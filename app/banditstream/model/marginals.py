"""The downward pass of belief propagation: from the roots to the marginals of nodes and cells."""

import numpy as np

from banditstream.model.arrays import Array, add_scaled, add_scaled_matrix, copy_vector
from banditstream.model.compilation import inline, kernel, subroutine
from banditstream.model.gaussian import compute_child_mean, write_child_covariance
from banditstream.model.messages import solve_node
from banditstream.model.nodes import MEAN_BUFFER, SENTINEL, ForestPrior, Nodes

MEANS_ONLY = 1000  # a `from_depth` below every node


@inline
def _update_conditional(nodes: Nodes, prior: ForestPrior, slot: int, now: float) -> None:
    """Solve the node for `now`, unless its `solved_at` shows that this is done."""
    time = max(nodes.time[slot], now) if prior.half_life < np.inf else nodes.time[slot]
    if nodes.solved_at[slot] != time:
        solve_node(nodes, prior, slot, time)


@subroutine
def _queue_ancestors(nodes: Nodes, slots: Array) -> int:
    """List SENTINEL, `slots` and their ancestors in the queue, parents first. Returns how many.

    Each one's mark is its index in the queue, until `_solve_queued_nodes` clears it.
    """
    count = 1
    for slot in slots:
        while slot != SENTINEL and not nodes.marks[slot]:
            top = slot
            while nodes.parents[top, 0] != SENTINEL and not nodes.marks[nodes.parents[top, 0]]:
                top = nodes.parents[top, 0]
            nodes.queue[count], nodes.marks[top] = top, count
            count += 1
    return count


@subroutine
def _solve_queued_nodes(
    nodes: Nodes,
    prior: ForestPrior,
    now: float,
    from_depth: int,
    means: Array,
    sums: Array,
    covariances: Array,
) -> None:
    """Fill row r of `compute_marginals`' results for the node at index r of the queue.

    With the node's gain G and conditional covariance V, and its parent's mean m and covariance C,
    the mean is G (m, 1) and the covariance V + G C G'.
    """
    copy_vector(means[0], prior.mean)
    for row in range(1, len(means)):
        slot = nodes.queue[row]
        parent, gain = nodes.marks[nodes.parents[slot, 0]], nodes.gain[slot]
        _update_conditional(nodes, prior, slot, now)
        compute_child_mean(gain, means[parent], means[row])
        if not nodes.is_repeated[slot]:
            for index in range(len(gain)):
                sums[row, index] = sums[parent, index] + means[row, index] - means[parent, index]
        if nodes.rank[slot] >= 2 * from_depth:
            write_child_covariance(
                gain, nodes.covariance[slot], covariances[parent], covariances[row], prior.workspace
            )
    for row in range(1, len(means)):
        nodes.marks[nodes.queue[row]] = 0


@kernel
def compute_marginals(
    nodes: Nodes, prior: ForestPrior, slots: Array, now: float, from_depth: int
) -> tuple[Array, Array, Array, Array]:
    """The posterior of nodes within their own trees.

    Returns each slot's row in the other results; the means; the sums of the offsets on the way
    from the root, without repeated nodes; and the covariances given all nodes above `from_depth`.
    With a `from_depth` of MEANS_ONLY, the covariances have no elements.
    """
    size, count = len(prior.mean), _queue_ancestors(nodes, slots)
    rows = np.empty(len(slots), np.intp)
    for index in range(len(slots)):
        rows[index] = nodes.marks[slots[index]]
    means, sums = np.zeros((count, size)), np.zeros((count, size))
    covariances = np.zeros((count, size * (from_depth != MEANS_ONLY), size))
    _solve_queued_nodes(nodes, prior, now, from_depth, means, sums, covariances)
    return rows, means, sums, covariances


@subroutine
def apply_cell_conditional(
    nodes: Nodes, prior: ForestPrior, cell: int, now: float, mean: Array, covariance: Array
) -> None:
    """Turn the marginal of the cell's parents into its own, in place. `covariance` may be empty."""
    _update_conditional(nodes, prior, cell, now)
    gain = nodes.gain[cell]
    copy_vector(prior.buffers[MEAN_BUFFER], mean)
    compute_child_mean(gain, prior.buffers[MEAN_BUFFER][: len(mean)], mean)
    if len(covariance):
        conditional = nodes.covariance[cell]
        write_child_covariance(gain, conditional, covariance, covariance, prior.workspace)


@kernel
def compute_posteriors(
    nodes: Nodes,
    prior: ForestPrior,
    anchors: Array,
    depths: Array,
    cells: Array,
    cell_tiers: Array,
    multiplicities: Array,
    now: float,
    from_depth: int,
) -> tuple[Array, Array]:
    """The mean and covariance of the sum of all effects, for n contexts.

    `anchors` (n, trees) has the nearest existing node on the way to the one at `depths`. Where
    `cells` has SENTINEL, the cell has no samples and its offset has the prior of `cell_tiers`.
    """
    (count, tree_count), size = anchors.shape, len(prior.mean)
    rows, node_means, _, marginals = compute_marginals(
        nodes, prior, anchors.ravel(), now, from_depth
    )
    means, covariances = np.zeros((count, size)), np.zeros((count, size, size))
    for index in range(count):
        mean, covariance = means[index], covariances[index]
        for tree in range(tree_count):
            row, scale = rows[index * tree_count + tree], multiplicities[tree]
            add_scaled(mean, node_means[row], scale)
            add_scaled_matrix(covariance, marginals[row], scale)
            depth = nodes.rank[anchors[index, tree]] // 2
            if depth < depths[index, tree]:
                add_scaled_matrix(covariance, prior.cumulative[tree, depths[index, tree]], scale)
                add_scaled_matrix(covariance, prior.cumulative[tree, depth], -scale)
        if cells[index] == SENTINEL:
            add_scaled_matrix(covariance, prior.covariances[cell_tiers[index]], 1.0)
        else:
            apply_cell_conditional(nodes, prior, cells[index], now, mean, covariance)
    return means, covariances
