"""The effects that a bandit's linear predictor sums, and the trees that they are solved in.

A *cell* holds the samples of one context and arm. Its coefficients are

    root + arm + an offset for each level of each hierarchy + the cell's own offset

and with arms each level has two offsets: one for the arm, and a main effect on all arms.

Each tree solves its own effects exactly, given those of the other trees (backfitting). Every tree
repeats the root, and the arm if it has arms, so that no constant moves slowly between trees: this
is the collapsed sampler of Papaspiliopoulos, Roberts and Zanella (2020), applied to means. A
tree with only those repeated nodes and a negative `multiplicity` removes their double count from
means, variances and sums of squares. It lags behind the other trees as the main tree does, so the
sum is also right while backfitting is under way.
"""

from typing import Literal, NamedTuple

from banditstream_schemas import Bandit

Role = Literal["all_arms", "root", "level", "main_effect", "interaction"]

MAIN_TREE = 0
ARM_GROUPING = 1  # with arms, among the period effects, which start with the root's


class Tier(NamedTuple):
    """Offsets with one prior covariance. `name` is their key in `prior.spread`, if any."""

    role: Role
    name: str | None


class Tree(NamedTuple):
    """`tiers` has the tier at each depth. `hierarchy` 0 is `levels`, and the rest are `crossed`."""

    hierarchy: int
    has_arms: bool
    tiers: tuple[int, ...]
    multiplicity: int = 1

    @property
    def level_count(self) -> int:
        return len(self.tiers) - 1 - self.has_arms


class Grouping(NamedTuple):
    """Nodes that have period effects: those of `tree` whose path has `path_length` names."""

    tree: int
    path_length: int


class Effects:
    """`cell_tier` is that of a context that names every level. Other cells have `empty_tier`."""

    def __init__(self, bandit: Bandit) -> None:
        self.has_arms = has_arms = bandit.action is None
        self.hierarchies = hierarchies = (bandit.levels, *bandit.crossed)
        self.tiers: list[Tier] = []
        top = self._add_tiers("all_arms", [None] * has_arms) + self._add_tiers("root", ["root"])
        self.trees = [
            Tree(index, has_arms, top + self._add_tiers("level", [*levels]))
            for index, levels in enumerate(hierarchies)
        ]
        self.cell_is_finest_level = bool(bandit.levels) and not bandit.crossed
        cell_tiers: tuple[int, ...] = ()
        if self.cell_is_finest_level:
            cell_tiers = self.trees[MAIN_TREE].tiers[-1:]
        elif bandit.levels:
            cell_tiers = self._add_tiers("interaction", ["interaction"])
        main_effect_trees = [
            Tree(index, False, top[:1] + self._add_tiers("main_effect", [*levels]))
            for index, levels in enumerate(hierarchies)
            if has_arms and levels
        ]
        self.trees += main_effect_trees
        if bandit.crossed:
            self.trees.append(Tree(0, has_arms, top, -len(bandit.crossed)))
        if main_effect_trees:
            self.trees.append(Tree(0, False, top[:1], -len(main_effect_trees)))
        self.empty_tier = len(self.tiers)
        self.cell_tier = cell_tiers[0] if cell_tiers else self.empty_tier

        self.groupings = [Grouping(MAIN_TREE, 0)] * has_arms + [
            Grouping(index, length)
            for index, tree in enumerate(self.trees)
            for length in range(1, tree.level_count + 1)
            if not tree.has_arms and tree.tiers[length] != self.cell_tier
        ]

    def get_tier(self, tree: int, path_length: int) -> int:
        return self.trees[tree].tiers[path_length + self.trees[tree].has_arms]

    def _add_tiers(self, role: Role, names: list[str | None]) -> tuple[int, ...]:
        self.tiers += [Tier(role, name) for name in names]
        return tuple(range(len(self.tiers) - len(names), len(self.tiers)))
