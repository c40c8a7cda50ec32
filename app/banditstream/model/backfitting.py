"""Backfitting: each tree is fitted to the cells' messages, less the other trees' effects."""

import numpy as np

from banditstream.model.arrays import Array, add_scaled, compute_dot, copy_vector
from banditstream.model.compilation import kernel, subroutine
from banditstream.model.evidence import get_matrix
from banditstream.model.gaussian import subtract_from_targets
from banditstream.model.marginals import compute_marginals
from banditstream.model.messages import propagate_messages, receive_message
from banditstream.model.nodes import CHANGE_BUFFER, MESSAGE_BUFFER, SENTINEL, ForestPrior, Nodes


@subroutine
def _move_offset(nodes: Nodes, prior: ForestPrior, cell: int, tree: int, step: Array) -> float:
    """Add `step` to the offset of the cell's link to `tree`, and send the change of its message.

    Returns `step`' J `step`, where J is the precision of that message.
    """
    change, before = prior.buffers[CHANGE_BUFFER], prior.buffers[MESSAGE_BUFFER]
    copy_vector(change, nodes.outgoing[cell])
    matrix, squares = get_matrix(change, len(step)), 0.0
    subtract_from_targets(matrix, nodes.offsets[cell, tree])
    copy_vector(before, change)
    subtract_from_targets(matrix, step)
    for row in range(len(step)):
        squares += step[row] * compute_dot(matrix[row], step)
    add_scaled(change, before, -1.0)
    add_scaled(nodes.offsets[cell, tree], step, 1.0)
    receive_message(nodes, nodes.targets[cell, tree], change, nodes.time[cell], prior.half_life)
    return squares


@kernel
def backfit_trees(
    nodes: Nodes, prior: ForestPrior, cells: Array, now: float, from_depth: int
) -> float:
    """Refit each tree in turn to `cells`, given the other trees' present means.

    Returns the largest change of an offset, in sds of a cell's message with unit noise.
    `from_depth` is MEANS_ONLY: as a constant it would compile `compute_marginals` again.
    """
    tree_count, max_change = nodes.parents.shape[1], 0.0
    width, step = tree_count + 1, np.empty(len(prior.mean))
    slots, targets = np.empty(len(cells) * width, np.intp), np.empty(len(cells), np.intp)
    for tree in range(tree_count):
        for index in range(len(cells)):
            for link in range(tree_count):
                slots[index * width + link] = nodes.parents[cells[index], link]
            shared = nodes.parents[cells[index], 0]  # the main tree's original of what is repeated
            while shared != SENTINEL and nodes.rank[shared] > 2 * prior.shared_depths[tree]:
                shared = nodes.parents[shared, 0]
            slots[index * width + tree_count] = shared
        rows, _, sums, _ = compute_marginals(nodes, prior, slots, now, from_depth)
        for index in range(len(cells)):
            cell = cells[index]
            step.fill(0)
            for link in range(width):
                if link != tree:
                    sign = -1.0 if link == tree_count else 1.0
                    add_scaled(step, sums[rows[index * width + link]], sign)
            add_scaled(step, nodes.offsets[cell, tree], -1.0)
            targets[index] = nodes.targets[cell, tree]
            max_change = max(max_change, _move_offset(nodes, prior, cell, tree, step))
        propagate_messages(nodes, prior, targets)
    return float(np.sqrt(max_change))
