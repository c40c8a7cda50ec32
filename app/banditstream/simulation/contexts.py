"""The contexts of an environment: nested levels, crossed hierarchies and their interaction."""

from collections.abc import Sequence
from itertools import chain, product

import numpy as np
from numpy.typing import NDArray

from banditstream_schemas import Bandit
from banditstream_schemas.keys import ContextPath


class ContextGraph:
    """Every node that has an effect, as a tuple of names in the order of `bandit.all_levels`.

    `nodes` holds the root, then each hierarchy's nodes by depth, then, if hierarchies cross, one
    interaction node per leaf. `lineage[leaf]` holds the indices of the nodes that affect a leaf.
    """

    def __init__(self, bandit: Bandit, child_counts: Sequence[int]) -> None:
        self._levels = bandit.all_levels
        names = {
            level: [f"{level}-{index}" for index in range(count)]
            for level, count in zip(self._levels, child_counts, strict=True)
        }
        self._level_by_name = {name: level for level in names for name in names[level]}
        hierarchies = [levels for levels in (bandit.levels, *bandit.crossed) if levels]
        level_groups = [()] + [
            levels[: depth + 1] for levels in hierarchies for depth in range(len(levels))
        ]
        if len(hierarchies) > 1:
            level_groups.append(self._levels)
        groups = [list(product(*(names[level] for level in levels))) for levels in level_groups]
        self.leaves: list[ContextPath] = groups[-1]
        self.nodes: list[ContextPath] = list(chain(*groups))
        self.group_indices = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        """Per node: 0 for the root, then one index for each level, then the interaction's."""
        self._level_groups = level_groups
        self._node_indices = {node: index for index, node in enumerate(self.nodes)}
        self.lineage = np.array([self.get_lineage(leaf) for leaf in self.leaves])

    def get_context(self, node: ContextPath) -> dict[str, str]:
        return {self._level_by_name[name]: name for name in node}

    def get_lineage(self, node: ContextPath) -> list[int]:
        """The indices of `node` and of its ancestors in every hierarchy, from the root down."""
        context = self.get_context(node)
        return [
            self._node_indices[tuple(context[level] for level in levels)]
            for levels in self._level_groups
            if context.keys() >= set(levels)
        ]

    def get_ancestors(self, level: str | None) -> NDArray[np.intp]:
        """Per leaf, the index of its ancestor at `level`, or of the root if `level` is None."""
        return self.lineage[:, 0 if level is None else 1 + self._levels.index(level)]
