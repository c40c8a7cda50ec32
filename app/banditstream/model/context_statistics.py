"""A context's sample statistics and period covariances, read from its ancestor nodes."""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, subroutine
from banditstream.model.evidence import POSITION_BINS, SCALAR_COUNT, WEIGHT_SUM, compute_decay
from banditstream.model.forest import Query
from banditstream.model.model import Model
from banditstream.model.nodes import SENTINEL

_MIN_TRIED_WEIGHT = 0.25


def get_own_statistics(model: Model, query: Query, now: float) -> Array:
    """The decayed scalar statistics of each context's own samples.

    A context that stops early in some hierarchy gets those of its node with the fewest.
    """
    nodes, effects = model.forest.nodes, model.effects
    statistics = np.empty((len(query.cells), SCALAR_COUNT))
    _gather_statistics(
        nodes.incoming,
        nodes.time,
        nodes.rank,
        *query,
        effects.empty_tier,
        len(effects.hierarchies),
        float(now),
        model.forest.half_life,
        statistics,
    )
    return statistics


def measure_coverage(
    model: Model, query: Query, indices: Array, now: float
) -> tuple[Array, Array, float]:
    """What the samples cover of the contexts `indices` (n,) of `query`, on a range.

    Returns the weight (n,) of each one's own samples; the positions (n, 2) that the top-level
    nodes of all its hierarchies have tried; and the weight of the root's samples. A node with no
    samples is left out. Where the others do not overlap, the positions are the root's.
    """
    nodes, effects = model.forest.nodes, model.effects
    weights, intervals = np.empty(len(indices)), np.empty((len(indices), 2))
    total_weight = _fill_coverage(
        nodes.incoming,
        nodes.time,
        nodes.rank,
        nodes.parents,
        *query,
        indices,
        effects.empty_tier,
        len(effects.hierarchies),
        model.root,
        float(now),
        model.forest.half_life,
        weights,
        intervals,
    )
    return weights, intervals, total_weight


def add_period_covariances(model: Model, query: Query, groupings: slice, totals: Array) -> None:
    """Add the uncertainty of the offsets of `groupings` to `totals` (n, size, size)."""
    if model.periods is None:
        return
    nodes, trees = model.forest.nodes, model.effects.trees
    depths = [(0, 0)] + [
        (tree, length + trees[tree].has_arms) for tree, length in model.effects.groupings
    ]
    for effects, (tree, depth) in zip(
        model.periods.groupings[groupings], depths[groupings], strict=True
    ):
        if effects is not None:
            _add_group_covariances(
                nodes.rank,
                nodes.parents,
                nodes.identifier,
                query.anchors,
                tree,
                depth,
                effects.identifiers,
                effects.covariances,
                totals,
            )


@subroutine
def find_ancestor(ranks: Array, parents: Array, slot: int, depth: int) -> int:
    """The node at `depth` on the way to `slot`, or SENTINEL if `slot` is shallower."""
    while ranks[slot] > 2 * depth:
        slot = parents[slot, 0]
    return slot if ranks[slot] == 2 * depth else SENTINEL


@subroutine
def compute_slot_decay(times: Array, slot: int, now: float, half_life: float) -> float:
    return 1.0 if slot == SENTINEL else compute_decay(now - times[slot], half_life)


@subroutine
def _find_sparsest_node(
    incoming: Array,
    times: Array,
    ranks: Array,
    anchors: Array,
    depths: Array,
    now: float,
    half_life: float,
) -> int:
    """Of a context's nodes at `depths`, that with the least weight. SENTINEL if one is missing."""
    slot, min_weight = SENTINEL, np.inf
    for tree in range(len(anchors)):
        node = anchors[tree] if ranks[anchors[tree]] == 2 * depths[tree] else SENTINEL
        weight = incoming[node, WEIGHT_SUM] * compute_slot_decay(times, node, now, half_life)
        if weight < min_weight:
            slot, min_weight = node, weight
    return slot


@in_place_kernel
def _gather_statistics(
    incoming: Array,
    times: Array,
    ranks: Array,
    anchors: Array,
    depths: Array,
    cells: Array,
    cell_tiers: Array,
    empty_tier: int,
    hierarchy_count: int,
    now: float,
    half_life: float,
    statistics: Array,
) -> None:
    for row in range(len(cells)):
        slot = cells[row]
        if cell_tiers[row] == empty_tier:
            nodes = anchors[row][:hierarchy_count]
            slot = _find_sparsest_node(incoming, times, ranks, nodes, depths[row], now, half_life)
        decay = compute_slot_decay(times, slot, now, half_life)
        for column in range(SCALAR_COUNT):
            statistics[row, column] = incoming[slot, column] * (decay if column else 1.0)


@subroutine
def _find_tried_interval(evidence: Array, decay: float) -> tuple[float, float]:
    """The positions that leave less than _MIN_TRIED_WEIGHT of the histogram on each side.

    The interval is reversed if it is empty.
    """
    low, weight = 0, 0.0
    while low < POSITION_BINS:
        weight += decay * evidence[SCALAR_COUNT + low]
        if weight >= _MIN_TRIED_WEIGHT:
            break
        low += 1
    high, weight = POSITION_BINS, 0.0
    while high > 0:
        weight += decay * evidence[SCALAR_COUNT + high - 1]
        if weight >= _MIN_TRIED_WEIGHT:
            break
        high -= 1
    return low / POSITION_BINS, high / POSITION_BINS


@in_place_kernel
def _fill_coverage(
    incoming: Array,
    times: Array,
    ranks: Array,
    parents: Array,
    anchors: Array,
    depths: Array,
    cells: Array,
    cell_tiers: Array,
    indices: Array,
    empty_tier: int,
    hierarchy_count: int,
    root: int,
    now: float,
    half_life: float,
    weights: Array,
    intervals: Array,
) -> float:
    root_decay = compute_slot_decay(times, root, now, half_life)
    overall = _find_tried_interval(incoming[root], root_decay)
    for index in range(len(indices)):
        row = indices[index]
        slot, nodes, (low, high) = cells[row], anchors[row][:hierarchy_count], overall
        if cell_tiers[row] == empty_tier:
            slot = _find_sparsest_node(incoming, times, ranks, nodes, depths[row], now, half_life)
        weights[index] = incoming[slot, WEIGHT_SUM] * compute_slot_decay(
            times, slot, now, half_life
        )
        for tree in range(hierarchy_count):
            top = find_ancestor(ranks, parents, nodes[tree], 1)
            top_low, top_high = _find_tried_interval(
                incoming[top], compute_slot_decay(times, top, now, half_life)
            )
            if top_low < top_high:
                low, high = max(low, top_low), min(high, top_high)
        intervals[index, 0], intervals[index, 1] = (low, high) if low < high else overall
    return float(max(root_decay * incoming[root, WEIGHT_SUM], 0.0))


@in_place_kernel
def _add_group_covariances(
    ranks: Array,
    parents: Array,
    node_identifiers: Array,
    anchors: Array,
    tree: int,
    depth: int,
    identifiers: Array,
    covariances: Array,
    totals: Array,
) -> None:
    """`identifiers` is sorted. The last of `covariances` is for groups that it lacks."""
    last_node, group, width = -1, -1, totals.shape[1] * totals.shape[2]
    sources, targets = (
        covariances.reshape(len(covariances), width),
        totals.reshape(len(totals), width),
    )
    for row in range(len(anchors)):
        node = find_ancestor(ranks, parents, anchors[row, tree], depth)
        if node != last_node:
            last_node, group, count = node, 0, len(identifiers)
            while count > 1:
                half = count // 2
                group += half * (identifiers[group + half] <= node_identifiers[node])
                count -= half
            if count == 0 or identifiers[group] != node_identifiers[node]:
                group = len(covariances) - 1
        for index in range(width):
            targets[row, index] += sources[group, index]
