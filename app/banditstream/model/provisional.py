"""The evidence of decisions whose window is still open.

A row counts the open decisions of one cell with similar regressors and times, and sums the rewards
that they have had. Whenever the cell is fitted, a rewarded decision is a whole sample, and any
other is a sample of the missing reward whose weight depends on its age. Rows expire with their
window, just before the final samples come, so they need no retraction.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from banditstream.model import samples
from banditstream.model.arrays import Array
from banditstream.model.evidence import POSITION_BINS, compute_decays
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.model.row_groups import label_distinct
from banditstream.model.row_pool import RowPool
from banditstream.model.samples import MIN_WEIGHT, Rows

# Sums over a row's decisions, and then over its rewarded ones. The columns after them are its key.
_COUNT, _TIME_OFFSETS, _POSITIONS = range(3)
_REWARDED_COUNT, _EXPOSURES, _TARGETS, _SQUARES = range(3, 7)
_START_TIME, _WINDOW, _POSITION_BIN, _LIST_POSITION, _FEATURES = range(7, 12)

_INTERVALS_PER_WINDOW = 16
# A cell keeps this many distinct rows an interval, over 1 + final samples / _HALVING_SAMPLE_COUNT.
# Further decisions with other regressors wait for their outcome.
_MAX_INTERVAL_ROWS, _MIN_INTERVAL_ROWS, _HALVING_SAMPLE_COUNT = 512, 4, 2
_MIN_MERGED_ROWS = 32

WeightFunction = Callable[[Array, Array, Array, Array], Array]
"""From cells, positions, decision times and present times to the weights of missing rewards."""


class ProvisionalColumns(NamedTuple):
    """`signs` is -1 to retract a decision's earlier state."""

    cells: Array
    positions: Array
    list_positions: Array
    features: Array
    targets: Array
    exposures: Array
    signs: Array
    times: Array


class ProvisionalSamples:
    """A reward whose decision has no row here is ignored, so losing rows causes no bias."""

    def __init__(self, feature_count: int, window: float, missing_target: float) -> None:
        width = _FEATURES + feature_count
        self.pool = RowPool(np.zeros(width, np.intp), [_COUNT])
        self.compute_weights: WeightFunction = lambda cells, *_: np.zeros(len(cells))
        self._window, self._missing_target = float(window), missing_target
        self._merged_counts = np.zeros(0, np.intp)

    def add(self, columns: ProvisionalColumns, sample_counts: Array, now: float) -> Array:
        """Returns the distinct cells. Their evidence changes when they are next fitted.

        `sample_counts` has each slot's SAMPLE_COUNT.
        """
        cells, owners = np.unique(columns.cells, return_inverse=True)
        offsets = columns.times % (self._window / _INTERVALS_PER_WINDOW)
        is_rewarded = (columns.targets != self._missing_target) | (columns.exposures != 1)
        exposures = columns.exposures * is_rewarded
        totals = exposures * columns.targets
        sums = np.ones(len(owners)), offsets, columns.positions, is_rewarded, exposures, totals
        keys = (
            np.round(columns.times - offsets, 3),
            np.full(len(owners), self._window),
            np.minimum(columns.positions * POSITION_BINS // 1, POSITION_BINS - 1),
            columns.list_positions,
        )
        values = np.column_stack([*sums, totals * columns.targets, *keys, columns.features])
        values[:, :_START_TIME] *= columns.signs[:, None]
        self.pool.write(
            cells, np.zeros(len(cells)), Rows(values, owners), np.zeros(len(cells), bool)
        )
        limits = 2 * self._get_merged_counts(cells)[cells] + _MIN_MERGED_ROWS
        if len(full_cells := cells[self.pool.count_rows(cells) > limits]):
            self._merge_rows(full_cells, sample_counts[full_cells], np.full(len(full_cells), now))
        return cells

    def get_refit_intervals(self, cells: Array, now: float, min_interval: int) -> Array:
        """After how many new samples each cell is to be refitted: 1 if its rows have expired."""
        if not self.pool.byte_count:
            return np.full(len(cells), min_interval)
        counts = self.pool.count_rows(cells)
        intervals, indices = np.maximum(counts, min_interval), np.flatnonzero(counts)
        intervals[indices[self._is_expired(self.pool.get_last_rows(cells[indices]), now)]] = 1
        return intervals

    def build_rows(
        self, cells: Array, sample_counts: Array, times: Array, half_life: float
    ) -> Rows | None:
        """As rows of `samples`, as of each cell's entry of `times`. None if there are none."""
        if not self.pool.byte_count or not self.pool.count_rows(cells).any():
            return None
        values, owners = self._merge_rows(cells, sample_counts[cells], times)
        count, rewarded_count = values[:, _COUNT], values[:, _REWARDED_COUNT]
        decision_times = values[:, _START_TIME] + values[:, _TIME_OFFSETS] / count
        positions = (values[:, _POSITIONS] / count).clip(0, 1)
        decays = compute_decays(times[owners] - decision_times, half_life)
        weights = decays * self.compute_weights(
            cells[owners], positions, decision_times, times[owners]
        )

        pairs = np.zeros((len(owners), 2, samples.FEATURES + values.shape[1] - _FEATURES))
        pairs[:, :, samples.PERIOD] = decision_times[:, None] // PERIOD_SECONDS
        pairs[:, :, samples.POSITION], pairs[:, :, samples.CENTER] = positions[:, None], np.nan
        pairs[:, :, samples.LIST_POSITION] = values[:, None, _LIST_POSITION]
        pairs[:, :, samples.FEATURES :] = values[:, None, _FEATURES:]
        missing, rewarded = pairs[:, 0], pairs[:, 1]
        _set_weights(missing, count - rewarded_count, weights)
        missing[:, samples.EXPOSURE] = missing[:, samples.WEIGHT]
        missing[:, samples.MEAN] = self._missing_target
        _set_weights(rewarded, rewarded_count * (values[:, _EXPOSURES] > 0), decays)
        means = values[:, _TARGETS] / values[:, _EXPOSURES].clip(1e-100)
        # The upper bound holds where an extreme reward was replaced, and left its rounding error.
        scatter = (values[:, _SQUARES] - means * values[:, _TARGETS]).clip(0)
        scatter = np.minimum(scatter, 1e4 * (rewarded_count - 1).clip(0) * (1 + means**2))
        rewarded[:, samples.EXPOSURE] = decays * values[:, _EXPOSURES]
        rewarded[:, samples.MEAN], rewarded[:, samples.SCATTER] = means, decays * scatter
        rows = Rows(pairs.reshape(-1, pairs.shape[2]), owners.repeat(2))
        return rows.select(rows.values[:, samples.WEIGHT] >= MIN_WEIGHT)

    def _merge_rows(self, cells: Array, sample_counts: Array, times: Array) -> Rows:
        """Sum the rows that have one key, and drop the expired ones. Returns what is stored."""
        values, owners = self.pool.read(cells, times, np.inf)
        labels, label_count = label_distinct(np.column_stack([owners, values[:, _START_TIME:]]))
        members = np.empty(label_count, np.intp)
        members[labels] = np.arange(len(labels))
        rows = Rows(values, owners).select(members)
        for column in range(_START_TIME):
            rows.values[:, column] = np.bincount(labels, values[:, column])
        is_expired = self._is_expired(rows.values, times[rows.owners])
        rows = rows.select((rows.values[:, _COUNT] > 0) & ~is_expired)
        final_counts = sample_counts - np.bincount(owners, values[:, _COUNT], len(cells))
        limits = _MAX_INTERVAL_ROWS / (1 + final_counts.clip(0) / _HALVING_SAMPLE_COUNT)
        is_first = np.diff(rows.owners, prepend=-1) | (
            np.diff(rows.values[:, _START_TIME], prepend=0) != 0
        )
        indices = np.arange(len(is_first))
        ranks = indices - np.maximum.accumulate(indices * (is_first != 0))
        rows = rows.select(ranks < limits.clip(_MIN_INTERVAL_ROWS)[rows.owners])
        self.pool.write(cells, times, rows, np.ones(len(cells), bool))
        self._get_merged_counts(cells)[cells] = np.bincount(rows.owners, minlength=len(cells))
        return rows

    def _is_expired(self, rows: Array, times: Array | float) -> Array:
        """A change of the window ends the earlier rows at once."""
        has_ended = rows[:, _START_TIME] + self._window - 1e-3 <= times
        return np.asarray(has_ended | (rows[:, _WINDOW] != self._window))

    def _get_merged_counts(self, cells: Array) -> Array:
        """By slot, how many rows the last merge left."""
        if (size := int(cells.max()) + 1) > len(self._merged_counts):
            self._merged_counts = np.pad(self._merged_counts, (0, size))
        return self._merged_counts


def _set_weights(rows: Array, counts: Array, weights: Array) -> None:
    rows[:, samples.COUNT], rows[:, samples.WEIGHT] = counts, counts * weights
    rows[:, samples.SQUARED_WEIGHT] = counts * weights**2
