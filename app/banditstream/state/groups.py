"""Numbers the groups that are in memory, and describes each in a row of integers for kernels.

A *group* is the nodes of one tree and path, or the cells of one context: one for each arm.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.effects import MAIN_TREE, Effects
from banditstream.model.forest import Forest
from banditstream.state.keys import (
    ARM_SEPARATOR,
    CELL,
    PARTIAL_AGGREGATE,
    GroupKey,
    ModelKeys,
    decode_group_name,
    hash_name,
)
from banditstream.state.store import get_key_partition
from banditstream_schemas.keys import ContextPath
from banditstream_schemas.versioned import serialize

# The columns of `GroupTable.rows`. Kernels maintain the first three.
NODE_COUNT = 0
LAST_USED = 1
QUERY_ROW = 2  # scratch space
KIND = 3
PARTITION = 4  # that stores it, or NO_PARTITION
TIER = 5
RANK = 6
HAS_ARMS = 7
TREE = 8
CONTEXT_HASH = 9
IS_REPEATED = 10
IS_LIMITED = 11  # whether it counts toward the limit on replicated contexts
TARGETS = 12  # for each link, the group that takes its messages

FREE, SHARDED, REPLICATED, AGGREGATE = range(4)  # the kinds
NO_GROUP, NO_PARTITION = 0, -1


class _CellShape(NamedTuple):
    """What follows from the lengths of a context's paths.

    `parents` has each tree, its hierarchy, and the length of the path of the cell's parent.
    """

    parents: tuple[tuple[int, int, int], ...]
    tier: int


def _build_cell_shape(effects: Effects, path_lengths: tuple[int, ...]) -> _CellShape:
    lengths = [min(path_lengths[tree.hierarchy], tree.level_count) for tree in effects.trees]
    is_complete = path_lengths == tuple(map(len, effects.hierarchies))
    if is_complete and effects.cell_is_finest_level:
        lengths[MAIN_TREE] -= 1
    return _CellShape(
        tuple((index, tree.hierarchy, lengths[index]) for index, tree in enumerate(effects.trees)),
        effects.cell_tier if is_complete else effects.empty_tier,
    )


class GroupTable:
    """A group's name is its serialized `GroupKey`. Its ancestors are always in the table too.

    Each partition's children of a replicated group send to a group of partial aggregates.
    `key_prefixes` is empty for a group that is not stored.
    """

    def __init__(self, forest: Forest, keys: ModelKeys) -> None:
        self._effects, self._cell_rank, self._keys = forest.effects, forest.cell_rank, keys
        self._trees = trees = forest.effects.trees
        self.indices: dict[bytes, int] = {}
        self.names, self.key_prefixes = [b""], [b""]
        self.rows = np.zeros((1, TARGETS + len(trees)), np.int64)
        self._free_groups: list[int] = []
        self._added_groups: list[int] = []
        self._added_values: list[int] = []
        self._cell_shapes: dict[tuple[int, ...], _CellShape] = {}
        self._unused_links = (NO_GROUP,) * (len(trees) - 1)
        self.roots = [
            self._append(
                serialize((index, None if tree.has_arms else (), (), None)),
                b"",
                (REPLICATED, NO_PARTITION, tree.tiers[0], 0, 0, index, 1, 0, 0),
                (NO_GROUP, *self._unused_links),
            )
            for index, tree in enumerate(trees)
        ]
        self.commit()

    def is_sharded(self, tree: int, path: ContextPath) -> bool:
        return len(path) >= self._keys.shard_depth and self._trees[tree].hierarchy == 0

    def find_nodes(self, tree: int, path: ContextPath) -> int:
        """The group at `path`, or NO_GROUP."""
        return self.indices.get(serialize((tree, path, (), None)), NO_GROUP)

    def has_nodes(self, tree: int, path: ContextPath) -> bool:
        return bool(self.rows[self.find_nodes(tree, path), NODE_COUNT])

    def require(self, name: bytes) -> int:
        """The group's index. If it is new, it has no row until `commit`."""
        if group := self.indices.get(name):
            return group
        key = decode_group_name(name)
        return self._add_cells(name, key) if key.tree == CELL else self._add_nodes(name, key)

    def commit(self) -> Array:
        """Write the rows of the groups that were added since the last call. Returns those."""
        if (missing_count := len(self.names) - len(self.rows)) > 0:
            self.rows = np.pad(self.rows, [(0, missing_count + len(self.rows) // 2), (0, 0)])
        groups = np.array(self._added_groups, np.intp)
        values = np.fromiter(self._added_values, np.int64, len(self._added_values))
        self.rows[groups, KIND:] = values.reshape(-1, self.rows.shape[1] - KIND)
        self._added_groups, self._added_values = [], []
        return groups

    def find_least_used(self, fraction: float) -> Array:
        """About `fraction` of the groups that can be removed, with all their descendants."""
        rows = self.rows
        is_pinned = (rows[:, KIND] != SHARDED) & (rows[:, NODE_COUNT] > 0)
        never = np.iinfo(np.int64).max
        times, targets = np.where(is_pinned, never, rows[:, LAST_USED]), rows[:, TARGETS:].T.copy()
        for _ in range(self._cell_rank // 2 + 1):  # a group is used when any descendant is
            for link_targets in targets:
                np.maximum.at(times, link_targets, times.copy())
        groups = np.flatnonzero((rows[:, KIND] != FREE) & (times < never))
        if not len(groups):
            return groups
        return np.asarray(groups[times[groups] <= np.quantile(times[groups], fraction)])

    def remove(self, groups: Array) -> None:
        self.rows[groups] = 0
        self._free_groups += (removed := groups.tolist())
        for group in removed:
            del self.indices[self.names[group]]

    def _add_cells(self, name: bytes, key: GroupKey) -> int:
        """Without a salt, a context above the shard level has no cells, and is only queried."""
        paths = key.path, *key.crossed
        if (shape := self._cell_shapes.get(lengths := tuple(map(len, paths)))) is None:
            shape = self._cell_shapes[lengths] = _build_cell_shape(self._effects, lengths)
        head = self._keys.build_key_head(key.path, key.salt)
        partition = get_key_partition(head) if head else NO_PARTITION
        targets = [
            self._require_target(tree, paths[hierarchy][:length], partition)
            for tree, hierarchy, length in shape.parents
        ]
        has_arms = self._effects.has_arms
        values = SHARDED, partition, shape.tier, self._cell_rank, has_arms, CELL, 0, 0, 0
        return self._append(name, head, values, targets)

    def _add_nodes(self, name: bytes, key: GroupKey) -> int:
        index, path, _, salt = key
        tree, head, kind, partition = self._trees[index], b"", REPLICATED, NO_PARTITION
        depth = len(path) + tree.has_arms
        values: tuple[int, ...]
        if salt is not None:
            head = self._keys.build_partition_key(salt, PARTIAL_AGGREGATE)
            values = AGGREGATE, salt, self._effects.empty_tier, 2 * depth + 1
            values += tree.has_arms, index, 0, 0, 0
            target = self.require(serialize((index, path, (), None)))
            return self._append(name, head, values, (target, *self._unused_links))
        if self.is_sharded(index, path):
            head, kind = self._keys.build_key_head(path, None), SHARDED
            partition = get_key_partition(head)
        target = self._require_target(index, path[:-1], partition) if path else self.roots[index]
        is_repeated = index != MAIN_TREE and not path
        is_limited = kind == REPLICATED and bool(path) and index < len(self._effects.hierarchies)
        values = kind, partition, tree.tiers[depth], 2 * depth, tree.has_arms, index
        values += hash_name((tree.hierarchy, path)), is_repeated, is_limited
        return self._append(name, head, values, (target, *self._unused_links))

    def _require_target(self, tree: int, path: ContextPath, partition: int) -> int:
        """The group at `path`, or its partial aggregates for a child that `partition` stores."""
        is_direct = partition == NO_PARTITION or self.is_sharded(tree, path)
        return self.require(serialize((tree, path, (), None if is_direct else partition)))

    def _append(
        self, name: bytes, head: bytes, values: tuple[int, ...], targets: Iterable[int]
    ) -> int:
        """`values` are the columns from KIND up to TARGETS."""
        prefix = head and head + name + ARM_SEPARATOR
        if self._free_groups:
            group = self._free_groups.pop()
            self.names[group], self.key_prefixes[group] = name, prefix
        else:
            group = len(self.names)
            self.names.append(name)
            self.key_prefixes.append(prefix)
        self.indices[name] = group
        self._added_groups.append(group)
        self._added_values += values
        self._added_values += targets
        return group
