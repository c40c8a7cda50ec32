"""The trees of one bandit, as slots in arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from banditstream.model import marginals, messages
from banditstream.model.arrays import Array, factorize_covariance
from banditstream.model.backfitting import backfit_trees
from banditstream.model.effects import MAIN_TREE, Effects
from banditstream.model.evidence import (
    DEGREES_OF_FREEDOM,
    SAMPLE_COUNT,
    EvidenceLayout,
    compute_decay,
    compute_decays,
)
from banditstream.model.gaussian import WORKSPACE_COUNT
from banditstream.model.nodes import SENTINEL, ForestPrior, Nodes

_FLAT_VARIANCE = 1e10
_TIME_STEPS_PER_HALF_LIFE = 1024
_UNSET_TIME = -1e18
_LARGE_SLOT_COUNT = 2000


class Marginals(NamedTuple):
    """The coefficients' `mean` (n, size) and `covariance`, in units of the noise variance."""

    mean: Array
    covariance: Array


class Query(NamedTuple):
    """Contexts by their nodes; see `marginals.compute_posteriors`."""

    anchors: Array
    depths: Array
    cells: Array
    cell_tiers: Array


class Forest:
    """Its owner links the nodes below the roots, and chooses which of them stay in memory.

    A *partial aggregate* is a slot with no offset: it passes the sum of some of a node's children
    on to that node, so that the sum can be stored and published on its own.
    """

    prior: ForestPrior

    def __init__(self, effects: Effects, layout: EvidenceLayout, half_life: float) -> None:
        self.effects, self.layout, self.half_life = effects, layout, float(half_life)
        self._max_depth = max(len(tree.tiers) for tree in effects.trees)
        self.multiplicities = np.array([float(tree.multiplicity) for tree in effects.trees])
        self._arm_multiplicities = self.multiplicities * [tree.has_arms for tree in effects.trees]
        self.cell_rank = 2 * self._max_depth
        self.slot_bytes = sum(array.nbytes for array in self._allocate_nodes(1))
        self.expected_slot_count = 0
        self.roots = list(range(SENTINEL + 1, SENTINEL + 1 + len(effects.trees)))
        self.nodes = nodes = self._allocate_nodes(1 + len(self.roots))
        self._reserved = nodes  # `nodes` views its first slots
        self._reset_times(slice(None))
        nodes.tier[self.roots] = [tree.tiers[0] for tree in effects.trees]
        nodes.identifier[self.roots] = nodes.context[self.roots] = 1
        nodes.is_repeated[self.roots[MAIN_TREE + 1 :]] = True

    def __getstate__(self) -> dict[str, Any]:
        """With the number of reserved slots in place of their memory."""
        return vars(self) | {"_reserved": len(self._reserved.rank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._reserve_slots(state["_reserved"])
        self.nodes = Nodes(*(array[: len(self.nodes.rank)] for array in self._reserved))

    def set_prior(self, covariances: Array, mean: Array, is_flat: bool) -> None:
        """`covariances` is by tier. With `is_flat`, the root's constant has a flat prior."""
        size, trees = self.layout.size, self.effects.trees
        covariances = np.concatenate([covariances, np.zeros((1, size, size))])
        cumulative = np.zeros((len(trees), self._max_depth, size, size))
        for index, tree in enumerate(trees):
            cumulative[index, : len(tree.tiers)] = covariances[list(tree.tiers)].cumsum(axis=0)
        if is_flat:
            covariances[0, 0] = covariances[0, :, 0] = 0
        tier_factors = [factorize_covariance(covariance) for covariance in covariances]
        if is_flat:
            tier_factors[0] = np.vstack([np.eye(1, size) * _FLAT_VARIANCE**0.5, tier_factors[0]])
        factors, ranks = np.zeros_like(covariances), np.array(list(map(len, tier_factors)))
        for tier, factor in enumerate(tier_factors):
            factors[tier, : len(factor)] = factor
        traces = np.einsum("tii->t", covariances)
        shared_depths = np.array([-1, *(int(tree.has_arms) for tree in trees[1:])])
        self.prior = ForestPrior(
            mean,
            covariances,
            factors,
            ranks,
            traces,
            cumulative,
            shared_depths,
            self.half_life,
            workspace=np.zeros((WORKSPACE_COUNT, size, size + 1)),
            buffers=np.zeros((3, self.layout.width)),
        )
        self.nodes.solved_at[:] = math.nan

    def get_factor(self, tier: int) -> Array:
        """F (rank, size), with F'F the prior covariance of `tier`."""
        factor: Array = self.prior.factors[tier, : self.prior.ranks[tier]]
        return factor

    def is_cell(self, slots: Array) -> Array:
        return np.asarray(self.nodes.rank[slots] == self.cell_rank)

    def find_ancestors(self, slots: Array, depth: int) -> Array:
        """The node at `depth` on the way to each of `slots`, or SENTINEL if that is shallower."""
        while (is_deeper := self.nodes.rank[slots] > 2 * depth).any():
            slots = np.where(is_deeper, self.nodes.parents[slots, 0], slots)
        return np.where(self.nodes.rank[slots] == 2 * depth, slots, SENTINEL)

    def release(self, slots: Array) -> None:
        """Reset `slots` for reuse. Their messages stay with their parents."""
        for array in self.nodes:
            if array is not self.nodes.gain and array is not self.nodes.covariance:
                array[slots] = 0  # those two are unused once `solved_at` is reset
        self._reset_times(slots)

    def grow(self) -> int:
        """Extend `nodes` by unused slots. Returns how many."""
        old_count = len(self.nodes.rank)
        count = old_count * 3 // 2 + 16
        if old_count == len(self._reserved.rank):
            # Copying large arrays would delay requests, and untouched pages use no memory.
            expected_count = self.expected_slot_count * (old_count > _LARGE_SLOT_COUNT)
            self._reserve_slots(max(count, expected_count))
        count = min(count, len(self._reserved.rank))
        self.nodes = Nodes(*(array[:count] for array in self._reserved))
        self._reset_times(slice(old_count, count))
        return count - old_count

    def quantize_time(self, now: float) -> float:
        """A time just before `now` that seldom changes, so that solved nodes can be reused."""
        step = self.half_life / _TIME_STEPS_PER_HALF_LIFE
        return float(now if step == math.inf else now - now % step)

    def receive(self, slots: Array, changes: Array, times: Array) -> None:
        messages.receive_messages(self.nodes, slots, changes, times, self.half_life)

    def propagate(self, slots: Array | list[int]) -> None:
        messages.propagate_messages(self.nodes, self.prior, np.asarray(slots, np.intp))

    def update_cells(self, cells: Array, evidence: Array, times: Array, now: float) -> float:
        """Replace the cells' evidence. Returns the largest change that backfitting made."""
        nodes = self.nodes
        arrays = nodes.incoming, nodes.outgoing, nodes.time
        messages.replace_evidence(*arrays, cells, evidence, times, self.half_life)
        messages.propagate_messages(nodes, self.prior, cells)
        if len(self.roots) == 1:
            return 0.0
        return backfit_trees(nodes, self.prior, cells, now, marginals.MEANS_ONLY)

    def get_statistics(self, slots: Array | list[int], now: float) -> Array:
        """The scalar statistics and the histogram of all samples at and below `slots`."""
        statistics: Array = self.nodes.incoming[slots, : self.layout.matrix_start]
        decays = compute_decays(now - self.nodes.time[slots], self.half_life)
        statistics[:, SAMPLE_COUNT + 1 :] *= decays[:, None]
        return statistics

    def get_residual_squares(self) -> tuple[float, float]:
        """The penalized sum of squared residuals, and its degrees of freedom."""
        nodes, squares, freedom = self.nodes, 0.0, 0.0
        for root, multiplicity in zip(self.roots, self.multiplicities.tolist(), strict=True):
            age = nodes.time[self.roots[MAIN_TREE]] - nodes.time[root]
            scale = multiplicity * compute_decay(age, self.half_life)
            squares += scale * nodes.outgoing[root, -1]
            freedom += scale * nodes.outgoing[root, DEGREES_OF_FREEDOM]
        return float(max(squares, nodes.outgoing[self.roots[MAIN_TREE], -1], 0)), float(freedom)

    def build_cell_query(self, cells: Array) -> Query:
        anchors = self.nodes.parents[cells]
        return Query(anchors, np.zeros_like(anchors), cells, self.nodes.tier[cells])

    def compute_posteriors(self, query: Query, now: float) -> Marginals:
        """For each row of `query`, the sum of all effects except the period effects."""
        arguments = *query, self.multiplicities, float(now), 0
        return Marginals(*marginals.compute_posteriors(self.nodes, self.prior, *arguments))

    def compute_arm_covariances(self, query: Query, now: float) -> Array:
        """The covariances (n, size, size), conditional on the effects that all arms share."""
        arguments = *query, self._arm_multiplicities, float(now), 1
        return marginals.compute_posteriors(self.nodes, self.prior, *arguments)[1]

    def compute_node_marginals(self, slots: Array, now: float, from_depth: int = 0) -> Marginals:
        """The marginals of `slots` in their own trees, given the nodes above `from_depth`.

        The mean of SENTINEL is the prior mean.
        """
        rows, means, _, covariances = marginals.compute_marginals(
            self.nodes, self.prior, np.ascontiguousarray(slots), float(now), from_depth
        )
        return Marginals(means[rows], covariances[rows])

    def _reserve_slots(self, count: int) -> None:
        self._reserved = self._allocate_nodes(count)
        for new, old in zip(self._reserved, self.nodes, strict=True):
            new[: len(old)] = old

    def _reset_times(self, slots: Array | slice) -> None:
        self.nodes.time[slots], self.nodes.solved_at[slots] = _UNSET_TIME, math.nan

    def _allocate_nodes(self, count: int) -> Nodes:
        size, link_count = self.layout.size, len(self.effects.trees)
        return Nodes(
            incoming=np.zeros((count, self.layout.width)),
            outgoing=np.zeros((count, self.layout.width)),
            time=np.zeros(count),
            identifier=np.zeros(count, np.int64),
            context=np.zeros(count, np.int64),
            tier=np.zeros(count, np.intp),
            rank=np.zeros(count, np.intp),
            is_repeated=np.zeros(count, bool),
            parents=np.zeros((count, link_count), np.intp),
            targets=np.zeros((count, link_count), np.intp),
            offsets=np.zeros((count, link_count, size)),
            gain=np.zeros((count, size, size + 1)),
            covariance=np.zeros((count, size, size)),
            solved_at=np.zeros(count),
            is_dirty=np.zeros(count, bool),
            needs_publish=np.zeros(count, bool),
            marks=np.zeros(count, np.intp),
            queue=np.zeros(count, np.intp),
        )
