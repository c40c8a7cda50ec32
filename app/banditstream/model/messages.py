"""The upward pass of belief propagation: from the cells' evidence to the roots."""

from banditstream.model.arrays import Array, add_scaled, copy_vector
from banditstream.model.compilation import in_place_kernel, subroutine
from banditstream.model.evidence import (
    DEGREES_OF_FREEDOM,
    SAMPLE_COUNT,
    WEIGHTED_PRECISION,
    compute_decay,
    compute_weight_correction,
    get_matrix,
    scale_weights,
)
from banditstream.model.gaussian import compute_conditional, subtract_from_targets
from banditstream.model.nodes import CHANGE_BUFFER, MESSAGE_BUFFER, SENTINEL, ForestPrior, Nodes

_MAX_INFORMATION = 1e12  # times the prior's; beyond it, rounding errors would outweigh the prior


@subroutine
def receive_message(nodes: Nodes, slot: int, change: Array, time: float, half_life: float) -> None:
    """Add `change`, whose weights refer to `time`, to the slot's `incoming`.

    Whichever of the two is older is first decayed to the time of the other, in place.
    """
    if time > nodes.time[slot]:
        factor = compute_decay(time - nodes.time[slot], half_life)
        scale_weights(nodes.incoming[slot], factor)
        scale_weights(nodes.outgoing[slot], factor)
        nodes.time[slot] = time
    scale_weights(change, compute_decay(nodes.time[slot] - time, half_life))
    add_scaled(nodes.incoming[slot], change, 1.0)


@in_place_kernel
def receive_messages(
    nodes: Nodes, slots: Array, changes: Array, times: Array, half_life: float
) -> None:
    """`receive_message` for each of `slots` (n,), with `changes` (n, width) and `times` (n,)."""
    for index in range(len(slots)):
        receive_message(nodes, slots[index], changes[index], times[index], half_life)


@in_place_kernel
def solve_node(nodes: Nodes, prior: ForestPrior, slot: int, time: float) -> None:
    """Update the node's `gain` and `covariance` for `time`, as in `compute_conditional`.

    Its message is left in the MESSAGE_BUFFER of `prior`.
    """
    size, tier = len(prior.mean), nodes.tier[slot]
    message, gain = prior.buffers[MESSAGE_BUFFER], nodes.gain[slot]
    copy_vector(message, nodes.incoming[slot])
    scale_weights(message, compute_decay(time - nodes.time[slot], prior.half_life))
    matrix, trace = get_matrix(message, size), 0.0
    for index in range(size):
        trace += matrix[index, index]
    scale_weights(message, 1 / max(trace * prior.traces[tier] / _MAX_INFORMATION, 1.0))
    correction = compute_weight_correction(message, size)
    factor = prior.factors[tier][: prior.ranks[tier]]
    compute_conditional(matrix, factor, gain, nodes.covariance[slot], prior.workspace)
    nodes.solved_at[slot] = time
    message[WEIGHTED_PRECISION] = matrix[0, 0]
    for index in range(size):
        message[DEGREES_OF_FREEDOM] += correction * (1 - gain[index, index])
        message[WEIGHTED_PRECISION] -= correction * matrix[0, index] * gain[index, 0]


@in_place_kernel
def propagate_messages(nodes: Nodes, prior: ForestPrior, slots: Array) -> None:
    """Recompute the messages of `slots` and of all their ancestors."""
    queue, count, max_rank = nodes.queue, 0, 0
    message, change = prior.buffers[MESSAGE_BUFFER], prior.buffers[CHANGE_BUFFER]
    link_count = nodes.targets.shape[1]
    for slot in slots:
        if not nodes.marks[slot]:
            queue[count], nodes.marks[slot] = slot, 1
            count += 1
            max_rank = max(max_rank, nodes.rank[slot])
    for rank in range(max_rank, -1, -1):
        for index in range(count):
            slot = queue[index]
            if nodes.rank[slot] != rank:
                continue
            if nodes.incoming[slot, SAMPLE_COUNT] == 0:
                nodes.incoming[slot].fill(0)  # clears the rounding errors of removed children
            if rank % 2:
                copy_vector(message, nodes.incoming[slot])
                nodes.needs_publish[slot] = True
            else:
                solve_node(nodes, prior, slot, nodes.time[slot])
            for link in range(link_count):
                target = nodes.targets[slot, link]
                if target == SENTINEL:
                    continue
                copy_vector(change, message)
                add_scaled(change, nodes.outgoing[slot], -1.0)
                if link_count > 1:
                    matrix = get_matrix(change, len(prior.mean))
                    subtract_from_targets(matrix, nodes.offsets[slot, link])
                receive_message(nodes, target, change, nodes.time[slot], prior.half_life)
                if not nodes.marks[target]:
                    queue[count], nodes.marks[target] = target, 1
                    count += 1
            copy_vector(nodes.outgoing[slot], message)
            nodes.is_dirty[slot], nodes.marks[slot] = True, 0


@in_place_kernel
def replace_evidence(
    incoming: Array,
    outgoing: Array,
    slot_times: Array,
    cells: Array,
    evidence: Array,
    times: Array,
    half_life: float,
) -> None:
    """Make `evidence` (n, width) the `incoming` of `cells`, and decay `outgoing` to `times`."""
    for index in range(len(cells)):
        cell = cells[index]
        scale_weights(outgoing[cell], compute_decay(times[index] - slot_times[cell], half_life))
        copy_vector(incoming[cell], evidence[index])
        slot_times[cell] = times[index]
