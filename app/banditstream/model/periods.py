"""Period effects: a transient shock for each UTC day, and a persistent drift from day to day.

The root has them, and so does each node of a `Grouping`. A root's effects move its whole curve,
and a group's move its level. Predictions are for an ordinary day with today's drift, so a sample
enters the trees less its period's *offset*: its shock, plus the drift from today back to then.

The offsets are fitted jointly with the curves of their nodes, given all other effects. So a shock
that all stores share is not fitted as the effect of the price that they shared.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from banditstream.model.arrays import Array, copy_vector
from banditstream.model.compilation import kernel, subroutine
from banditstream.model.nodes import SENTINEL
from banditstream.model.samples import PERIOD

PERIOD_SECONDS = 86_400
MAX_PERIODS = 512  # older periods are merged into the oldest of these


class PeriodStatistics(Struct, array_like=True):
    """The evidence of one grouping, net of the offsets in use; see `chains.smooth_chains`.

    Its targets are measured from `target_offset`. `node_sums` (groups, periods) is what the
    groups' own offsets contribute to each row's sum of targets.
    """

    identifiers: Array
    periods: Array
    rows: Array
    totals: Array
    node_sums: Array
    target_offset: float

    def merge(self, other: PeriodStatistics) -> PeriodStatistics:
        identifiers = np.union1d(self.identifiers, other.identifiers)
        periods = np.union1d(self.periods, other.periods)[-MAX_PERIODS:]
        rows = np.zeros((len(identifiers), len(periods), *self.rows.shape[2:]))
        totals = np.zeros((len(identifiers) + 1, *self.totals.shape[1:]))
        node_sums = np.zeros(rows.shape[:2])
        for part in (self, other.rebase(self.target_offset)):
            groups = np.searchsorted(identifiers, part.identifiers)
            old_count = np.searchsorted(part.periods, periods[0])
            columns = np.searchsorted(periods, part.periods[old_count:])
            for total, values in ((rows, part.rows), (node_sums, part.node_sums)):
                total[groups[:, None], columns] += values[:, old_count:]
                total[groups, 0] += values[:, :old_count].sum(axis=1)
            totals[np.append(groups, -1)] += part.totals
        return PeriodStatistics(identifiers, periods, rows, totals, node_sums, self.target_offset)

    def rebase(self, target_offset: float) -> PeriodStatistics:
        """The same statistics, with their targets measured from `target_offset`."""
        rows, totals = self.rows.copy(), self.totals.copy()
        for matrices in (rows, totals):
            matrices[..., -1] += (self.target_offset - target_offset) * matrices[..., 0]
        return replace(self, rows=rows, totals=totals, target_offset=target_offset)


class GroupingEffects(Struct, array_like=True):
    """The effects of one grouping.

    `offsets` is (groups + 1, periods + 1, m), and `shocks` is their part that is a shock to the
    level. `covariances` has what their uncertainty adds to each group's coefficients. The last
    group and period stand for unknown ones.
    `variances` is that of each kind of offset in `chains`.
    """

    identifiers: Array
    offsets: Array
    shocks: Array
    covariances: Array
    variances: Array

    def find_groups(self, identifiers: Array) -> Array:
        return _find_sorted(self.identifiers, identifiers)


class PeriodEffects(Struct, array_like=True):
    """`groupings` starts with the root, and has None for a grouping with too many nodes.

    `fit_counts` is how many fits have included each period. `retention` scales the precision of
    each period's samples, and ends with 1 for an unknown period. `penalty` is what the offsets add
    to the penalized sum of squared residuals.
    """

    periods: Array
    fit_counts: Array
    retention: Array
    groupings: list[GroupingEffects | None]
    penalty: float

    def find_periods(self, periods: Array) -> Array:
        if len(self.periods) == MAX_PERIODS:
            periods = np.maximum(periods, self.periods[0])
        return _find_sorted(self.periods, periods)


class OffsetTable(NamedTuple):
    """`PeriodEffects` for a kernel, with the groups of all groupings in order of `identifiers`."""

    periods: Array
    retention: Array
    root_offsets: Array  # (periods + 1, m)
    identifiers: Array
    group_offsets: Array  # (groups, periods + 1)


def build_offset_table(effects: PeriodEffects | None) -> OffsetTable:
    identifiers, group_offsets = np.empty(0, np.int64), np.empty((0, 1))
    if effects is None or effects.groupings[0] is None:
        return OffsetTable(np.empty(0), np.ones(1), np.zeros((1, 1)), identifiers, group_offsets)
    if groupings := list(filter(None, effects.groupings[1:])):
        identifiers = np.concatenate([grouping.identifiers for grouping in groupings])
        group_offsets = np.vstack([grouping.offsets[:-1, :, 0] for grouping in groupings])
    order, root_offsets = identifiers.argsort(), effects.groupings[0].offsets[0].copy()
    return OffsetTable(
        effects.periods, effects.retention, root_offsets, identifiers[order], group_offsets[order]
    )


@subroutine
def _search_sorted(keys: Array, value: float) -> int:
    """The index of `value` in the sorted `keys`, or -1."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < value else (low, middle)
    return low if low < len(keys) and keys[low] == value else -1


@kernel
def find_period_offsets(
    periods: Array,
    retention: Array,
    root_offsets: Array,
    identifiers: Array,
    group_offsets: Array,
    parents: Array,
    node_identifiers: Array,
    cells: Array,
    rows: Array,
    owners: Array,
) -> tuple[Array, Array]:
    """Each row's offset (n, m) and retention. The first five arguments are an `OffsetTable`."""
    offsets, row_retention = np.empty((len(owners), root_offsets.shape[1])), np.empty(len(owners))
    groups, group_count = np.empty(len(identifiers), np.intp), 0
    oldest = periods[0] if len(periods) == MAX_PERIODS else -np.inf
    for row in range(len(owners)):
        if len(identifiers) and (row == 0 or owners[row] != owners[row - 1]):
            group_count = 0
            for parent in parents[cells[owners[row]]]:
                node = parent
                while node != SENTINEL:
                    group = _search_sorted(identifiers, node_identifiers[node])
                    if group >= 0:
                        groups[group_count] = group
                        group_count += 1
                    node = parents[node, 0]
        column = _search_sorted(periods, max(rows[row, PERIOD], oldest))
        copy_vector(offsets[row], root_offsets[column])
        row_retention[row] = retention[column]
        for index in range(group_count):
            offsets[row, 0] += group_offsets[groups[index], column]
    return offsets, row_retention


def _find_sorted(keys: Array, values: Array) -> Array:
    """The index of each of `values` in the sorted `keys`, or -1."""
    indices = np.minimum(np.searchsorted(keys, values), len(keys) - 1)
    return np.where(keys[indices] == values, indices, -1)
