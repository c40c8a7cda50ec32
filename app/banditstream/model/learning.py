"""How samples enter the model.

A new sample's site is added to its cell's evidence. The cell's earlier sites are fitted again only
each time that its sample count has grown by a quarter or by MAX_PERIOD_ROWS, so the work for one
sample does not grow with the cell.
"""

import math
from typing import NamedTuple

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compaction import MAX_PERIOD_ROWS, compact_new_rows
from banditstream.model.compilation import kernel
from banditstream.model.design import locate_actions
from banditstream.model.evidence import SAMPLE_COUNT, compute_decay
from banditstream.model.features import FEATURE_LIMIT
from banditstream.model.fitting import CellBatch, refit_cells
from banditstream.model.model import Model
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.model.provisional import ProvisionalColumns
from banditstream.model.samples import (
    CENTER,
    FEATURES,
    MIN_WEIGHT,
    REVISION_OFFSET,
    Rows,
    write_sample,
)

_LOG_REFIT_GROWTH = math.log(1.25)


class SampleColumns(NamedTuple):
    """`actions` is in the range's own units, and is not read for arms. `weights` are signed."""

    cells: Array
    actions: Array
    list_positions: Array
    features: Array
    targets: Array
    exposures: Array
    weights: Array
    times: Array


class OutlierCounts(NamedTuple):
    """How many samples had their influence bounded, by cause."""

    reward: int
    feature: int
    action: int


def learn_samples(model: Model, samples: SampleColumns, now: float) -> OutlierCounts:
    nodes, half_life = model.forest.nodes, model.forest.half_life
    intervals = model.provisional.get_refit_intervals(samples.cells, now, MAX_PERIOD_ROWS)
    locations = locate_samples(model, samples)
    cells, is_refitted, values, owners, feature_count, action_count = _group_samples(
        nodes.incoming, nodes.time, nodes.marks, *locations, intervals, now, half_life, *samples
    )
    if model.is_gaussian and model.hyperparameters.likelihood is None:
        is_refitted[:] = True  # without limits from a scan, outliers are judged among these rows
    batch = CellBatch(model, cells, now, is_refitted)
    rows = batch.rows.extend(Rows(values, owners))
    is_new = np.isnan(rows.values[:, CENTER])
    batch.fit(rows)
    batch.drop_provisional_rows()
    outlier_owners = rows.owners[is_new & (batch.sites.influence < 1)]
    compact_new_rows(batch)
    batch.store_samples()
    # With the cell's earlier samples, an outlier may fall within the limits.
    if len(outlier_owners) and len(owners := outlier_owners[~is_refitted[outlier_owners]]):
        refit_cells(model, cells[np.unique(owners)], now)
    return OutlierCounts(len(outlier_owners), feature_count, action_count)


def learn_revisions(model: Model, samples: SampleColumns, now: float) -> OutlierCounts:
    """Each retraction comes with its replacement. They stay in rows and blocks of their own."""
    labels = samples.list_positions + REVISION_OFFSET
    return learn_samples(model, samples._replace(list_positions=labels), now)


def add_provisional_samples(model: Model, samples: SampleColumns, now: float) -> None:
    positions, boundary_weights = locate_samples(model, samples)
    columns = ProvisionalColumns(*samples)._replace(
        positions=positions, signs=samples.weights * (boundary_weights > 0.5)
    )
    nodes = model.forest.nodes
    nodes.is_dirty[model.provisional.add(columns, nodes.incoming[:, SAMPLE_COUNT], now)] = True


def locate_samples(model: Model, samples: SampleColumns) -> tuple[Array, Array]:
    """The positions and boundary weights of `locate_actions`. Arms have 0 and 1."""
    if model.design.range:
        return locate_actions(samples.actions, *model.design.normalization)
    return np.zeros(len(samples.cells)), np.ones(len(samples.cells))


@kernel
def _is_refit_due(old_count: float, new_count: float, interval: int) -> bool:
    if old_count < 1 or old_count // interval != new_count // interval:
        return True
    old_step = int(math.log(old_count) / _LOG_REFIT_GROWTH)
    return old_step != int(math.log(new_count) / _LOG_REFIT_GROWTH)


@kernel
def _group_samples(
    incoming: Array,
    slot_times: Array,
    marks: Array,
    positions: Array,
    boundary_weights: Array,
    refit_intervals: Array,
    now: float,
    half_life: float,
    sample_cells: Array,
    actions: Array,
    list_positions: Array,
    features: Array,
    targets: Array,
    exposures: Array,
    weights: Array,
    times: Array,
) -> tuple[Array, Array, Array, Array, int, int]:
    """Convert the columns of `SampleColumns` to rows, and group them by cell.

    Returns the distinct cells, and which are due for a refit; the rows, and their owners; and how
    many samples have a clipped feature, and an action outside the range.
    """
    count = len(sample_cells)
    cells, added_counts = np.empty(count, np.intp), np.zeros(count, np.intp)
    rows, owners = np.empty((count, FEATURES + features.shape[1])), np.empty(count, np.intp)
    is_refitted, intervals = np.zeros(count, np.bool_), np.empty(count, np.intp)
    cell_count = row_count = feature_count = action_count = 0
    for index in range(count):
        cell = sample_cells[index]
        if not marks[cell]:
            cells[cell_count], marks[cell] = cell, cell_count + 1
            intervals[cell_count] = refit_intervals[index]
            cell_count += 1
        owner, is_clipped = marks[cell] - 1, False
        for value in features[index]:
            is_clipped |= abs(value) >= FEATURE_LIMIT
        feature_count += is_clipped
        action_count += boundary_weights[index] < 0.5
        decay = compute_decay(max(slot_times[cell], now) - times[index], half_life)
        weight = weights[index] * boundary_weights[index] * decay
        period = times[index] // PERIOD_SECONDS
        if abs(weight) >= MIN_WEIGHT:
            inputs = period, positions[index], list_positions[index], features[index]
            write_sample(rows[row_count], *inputs, weight, exposures[index], targets[index])
            owners[row_count] = owner
            row_count += 1
            added_counts[owner] += 1
            # A retraction cancels only a site that was fitted at the same f.
            is_refitted[owner] |= weight < 0
    for owner in range(cell_count):
        cell = cells[owner]
        marks[cell], old_count = 0, incoming[cell, SAMPLE_COUNT]
        is_idle = now - slot_times[cell] > half_life
        new_count = old_count + added_counts[owner]
        is_refitted[owner] |= is_idle or _is_refit_due(old_count, new_count, intervals[owner])
    return (
        cells[:cell_count],
        is_refitted[:cell_count],
        rows[:row_count],
        owners[:row_count],
        feature_count,
        action_count,
    )
