"""Which slot of the forest holds the node of each group and arm: a hash table with chaining."""

from collections.abc import Iterable

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, kernel, subroutine
from banditstream.model.forest import Forest, Query
from banditstream.model.nodes import SENTINEL
from banditstream.state.groups import (
    CONTEXT_HASH,
    HAS_ARMS,
    IS_LIMITED,
    IS_REPEATED,
    KIND,
    LAST_USED,
    NO_GROUP,
    NO_PARTITION,
    NODE_COUNT,
    PARTITION,
    QUERY_ROW,
    RANK,
    SHARDED,
    TARGETS,
    TIER,
    TREE,
    GroupTable,
)
from banditstream.state.keys import NO_ARM, hash_name

# The columns of `entries`. Row i also has the first slot of bucket i, and SENTINEL's row has the
# first free slot as its next one.
_FIRST, _NEXT, _GROUP, _ARM = range(4)
_NO_ARM = 0
_PRIME, _HASH_MASK = 2_654_435_761, 2**32 - 1


class SlotIndex:
    """Arms are numbered from 1, starting with the named ones."""

    def __init__(self, forest: Forest, groups: GroupTable, named_arms: Iterable[str]) -> None:
        self._forest, self._groups = forest, groups
        self.arm_indices, self.arm_names = {NO_ARM: _NO_ARM}, [NO_ARM]
        self._arm_hashes = np.zeros(1, np.int64)
        self.named_arms = self.require_arms(list(named_arms))
        self._entries = np.zeros((len(forest.nodes.rank), 4), np.intp)
        self._entries[forest.roots, _GROUP], groups.rows[groups.roots, NODE_COUNT] = groups.roots, 1
        self.partitions = np.full(len(self._entries), NO_PARTITION)
        self.is_stored = np.zeros(len(self._entries), bool)
        """Whether the store has a record with the slot's key."""
        self.sharded_count = self.replicated_context_count = self._clock = 0
        _link_entries(self._entries)

    def require_arms(self, names: list[str]) -> Array:
        """The index of each arm, which is added if it is new."""
        indices = list(map(self.arm_indices.get, names))
        if None in indices:
            added = [name for name in dict.fromkeys(names) if name not in self.arm_indices]
            self.arm_indices |= {name: i for i, name in enumerate(added, len(self.arm_names))}
            self.arm_names += added
            self._arm_hashes = np.append(self._arm_hashes, list(map(hash_name, added)))
            indices = list(map(self.arm_indices.get, names))
        return np.array(indices, np.intp)

    def require_slots(self, groups: Array, arms: Array) -> Array:
        """The node of each group and arm. It and its ancestors are created if need be."""
        slots = np.empty(len(groups), np.intp)
        self._clock += 1
        while True:
            nodes = self._forest.nodes
            is_complete, sharded_count, context_count = _attach_nodes(
                self._entries,
                self._groups.rows,
                self._arm_hashes,
                self.partitions,
                nodes.tier,
                nodes.rank,
                nodes.identifier,
                nodes.context,
                nodes.is_repeated,
                nodes.parents,
                nodes.targets,
                self._clock,
                groups,
                arms,
                slots,
            )
            self.sharded_count += sharded_count
            self.replicated_context_count += context_count
            if is_complete:
                return slots
            self._grow()

    def build_query(
        self, groups: Array, arm_lists: Array, list_indices: Array
    ) -> tuple[Query, Array]:
        """For n groups of cells, each with the row `list_indices`[i] of `arm_lists` (lists, k).

        The query has k rows for each distinct pair. Also returns the index of each one's pair.
        """
        self._clock += 1
        tables = self._entries, self._groups.rows, self._forest.nodes.parents
        empty_tier = self._forest.effects.empty_tier
        *fields, indices = _find_nodes(
            *tables, empty_tier, self._clock, groups, arm_lists, list_indices
        )
        return Query(*fields), indices

    def get_groups(self, slots: Array | slice = slice(None)) -> Array:
        return self._entries[slots, _GROUP]

    def list_arms(self, slots: Array) -> list[str]:
        return list(map(self.arm_names.__getitem__, self._entries[slots, _ARM].tolist()))

    def get_kinds(self, slots: Array | slice = slice(None)) -> Array:
        return np.asarray(self._groups.rows[self.get_groups(slots), KIND])

    def find_by_kind(self, kind: int) -> Array:
        return np.flatnonzero(self.get_kinds() == kind)

    def build_keys(self, slots: Array) -> list[bytes]:
        """In the store."""
        prefixes = map(self._groups.key_prefixes.__getitem__, self.get_groups(slots).tolist())
        pairs = zip(prefixes, self.list_arms(slots), strict=True)
        return [prefix + arm.encode() for prefix, arm in pairs]

    def release(self, slots: Array) -> None:
        """Free sharded `slots`."""
        self._entries[slots, _GROUP], self.is_stored[slots] = NO_GROUP, False
        self.sharded_count -= len(slots)
        _link_entries(self._entries)

    def _grow(self) -> None:
        added = 0, self._forest.grow()
        self._entries = np.pad(self._entries, [added, (0, 0)])
        self.partitions = np.pad(self.partitions, added)
        self.is_stored = np.pad(self.is_stored, added)
        _link_entries(self._entries)


@subroutine
def _get_bucket(entries: Array, group: int, arm: int) -> int:
    return ((group * _PRIME + arm) & _HASH_MASK) % len(entries)


@in_place_kernel
def _find_slot(entries: Array, rows: Array, group: int, arm: int) -> int:
    """SENTINEL if there is none. A group without arms has one node for all of them."""
    if rows[group, NODE_COUNT] == 0:
        return SENTINEL
    arm *= rows[group, HAS_ARMS]
    slot: int = entries[_get_bucket(entries, group, arm), _FIRST]
    while slot != SENTINEL and (entries[slot, _GROUP] != group or entries[slot, _ARM] != arm):
        slot = entries[slot, _NEXT]
    return slot


@subroutine
def _link_entry(entries: Array, slot: int) -> None:
    bucket = _get_bucket(entries, entries[slot, _GROUP], entries[slot, _ARM])
    entries[slot, _NEXT], entries[bucket, _FIRST] = entries[bucket, _FIRST], slot


@in_place_kernel
def _link_entries(entries: Array) -> None:
    """Rebuild the buckets' chains, and that of the free slots."""
    for slot in range(len(entries)):
        entries[slot, _FIRST] = entries[slot, _NEXT] = SENTINEL
    for slot in range(len(entries) - 1, SENTINEL, -1):
        if entries[slot, _GROUP] == NO_GROUP:
            entries[slot, _NEXT], entries[SENTINEL, _NEXT] = entries[SENTINEL, _NEXT], slot
        else:
            _link_entry(entries, slot)


@in_place_kernel
def _attach_nodes(
    entries: Array,
    rows: Array,
    arm_hashes: Array,
    partitions: Array,
    tiers: Array,
    ranks: Array,
    identifiers: Array,
    contexts: Array,
    is_repeated: Array,
    parents: Array,
    targets: Array,
    clock: int,
    groups: Array,
    arms: Array,
    slots: Array,
) -> tuple[bool, int, int]:
    """Fill `slots`. Returns whether there were enough free ones; the number of new sharded nodes;
    and that of the replicated contexts that got their first node.
    """
    link_count, sharded_count, context_count = parents.shape[1], 0, 0
    for index in range(len(groups)):
        arm, rows[groups[index], LAST_USED] = arms[index], clock
        slots[index] = _find_slot(entries, rows, groups[index], arm)
        while slots[index] == SENTINEL:
            slot = entries[SENTINEL, _NEXT]
            if slot == SENTINEL:
                return False, sharded_count, context_count
            group, link = groups[index], 0
            while link < link_count:  # go up to a missing node whose targets all exist
                above = rows[group, TARGETS + link]
                target = _find_slot(entries, rows, above, arm)
                targets[slot, link] = target
                parents[slot, link] = parents[target, 0] if ranks[target] % 2 else target
                link += 1
                if target == SENTINEL and above != NO_GROUP:
                    group, link = above, 0
            entries[SENTINEL, _NEXT] = entries[slot, _NEXT]
            entries[slot, _GROUP], entries[slot, _ARM] = group, arm * rows[group, HAS_ARMS]
            _link_entry(entries, slot)
            partitions[slot] = rows[group, PARTITION]
            tiers[slot], ranks[slot] = rows[group, TIER], rows[group, RANK]
            contexts[slot], is_repeated[slot] = rows[group, CONTEXT_HASH], rows[group, IS_REPEATED]
            identifiers[slot] = contexts[slot] + rows[group, TREE] + arm_hashes[entries[slot, _ARM]]
            sharded_count += rows[group, KIND] == SHARDED
            context_count += rows[group, IS_LIMITED] * (rows[group, NODE_COUNT] == 0)
            rows[group, NODE_COUNT] += 1
            if group == groups[index]:
                slots[index] = slot
    return True, sharded_count, context_count


@kernel
def _find_nodes(
    entries: Array,
    rows: Array,
    parents: Array,
    empty_tier: int,
    clock: int,
    groups: Array,
    arm_lists: Array,
    list_indices: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """The fields of a `Query`, and the indices of `SlotIndex.build_query`."""
    indices, firsts, pair_count = np.empty_like(groups), np.empty_like(groups), 0
    for index in range(len(groups)):
        group = groups[index]
        is_seen = rows[group, LAST_USED] == clock
        if not (is_seen and list_indices[firsts[rows[group, QUERY_ROW]]] == list_indices[index]):
            rows[group, LAST_USED], rows[group, QUERY_ROW] = clock, pair_count
            firsts[pair_count] = index
            pair_count += 1
        indices[index] = rows[group, QUERY_ROW]

    arm_count, tree_count = arm_lists.shape[1], parents.shape[1]
    anchors = np.empty((pair_count * arm_count, tree_count), np.intp)
    depths = np.empty((len(anchors), tree_count), np.intp)
    cells, tiers = np.empty(len(anchors), np.intp), np.empty(len(anchors), np.intp)
    for pair in range(pair_count):
        group, list_index = groups[firsts[pair]], list_indices[firsts[pair]]
        has_cells = rows[group, TIER] != empty_tier
        for column in range(arm_count):
            row, arm = pair * arm_count + column, arm_lists[list_index, column]
            cell = _find_slot(entries, rows, group, arm) if has_cells else SENTINEL
            cells[row], tiers[row] = cell, rows[group, TIER]
            for tree in range(tree_count):
                above, anchor = rows[group, TARGETS + tree], parents[cell, tree]
                depths[row, tree] = rows[above, RANK] // 2
                if column and not rows[above, HAS_ARMS]:
                    anchor = anchors[row - 1, tree]
                while anchor == SENTINEL:
                    if rows[above, RANK] % 2 == 0:  # not a partial aggregate
                        anchor = _find_slot(entries, rows, above, arm)
                    above = rows[above, TARGETS]
                anchors[row, tree] = anchor
    return anchors, depths, cells, tiers, indices
