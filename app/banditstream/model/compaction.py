"""Bounds the number of rows of a cell, while keeping as many as possible refittable.

Rows with the same regressors are merged. Where a period or a cell still has too many, they become
blocks, whose sites are frozen. Where there are too many blocks, old ones move into a later period,
less the present difference of the two offsets. A cell's extreme samples always stay single rows.
"""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.evidence import subtract_offsets
from banditstream.model.fitting import CellBatch
from banditstream.model.row_groups import count_period_rows, find_extremes, merge_rows
from banditstream.model.samples import (
    BLOCK_EVIDENCE,
    BLOCK_TERMS,
    LABELS,
    LIST_POSITION,
    PERIOD,
    REVISION_OFFSET,
    Rows,
)

_MAX_UNMERGED_ROWS, MAX_PERIOD_ROWS = 12, 48  # in one period of a cell
_FIRST_MAX_PERIOD_ROWS = 2048
_MAX_CELL_ROWS, _MAX_CELL_BLOCKS = 256, 12
_MIN_FIT_COUNT = 8  # before a period's offset is known well enough to be frozen


def compact_new_rows(batch: CellBatch) -> None:
    """Merge and freeze rows after `batch.fit`. Only a refitted cell can exceed a limit."""
    if not batch.is_any_refitted:
        return
    is_excluded = count_period_rows(*batch.rows) <= _MAX_UNMERGED_ROWS
    if not is_excluded.all():
        is_excluded |= _find_extremes(batch)
    batch.rows = Rows(*merge_rows(*batch.rows, is_excluded, not batch.model.is_gaussian))
    # The first versions of the hyperparameters are rough, so few sites are frozen under them.
    version = batch.model.hyperparameters.version
    limit = max(MAX_PERIOD_ROWS, _FIRST_MAX_PERIOD_ROWS * 0.5**version)
    if (exceeds_limit := count_period_rows(*batch.rows) > limit).any():
        batch.set_rows(batch.rows)
        batch.update_moments(np.ones(len(batch.cells), bool))
        batch.fit_sites()
        _freeze_rows(batch, exceeds_limit)


def compact_old_periods(batch: CellBatch) -> None:
    """Freeze old rows and merge old blocks. A scan calls it after `batch.fit`."""
    (values, owners), cell_count = batch.rows, len(batch.cells)
    is_selected = np.zeros(len(owners), bool)
    if (is_full := np.bincount(owners, minlength=cell_count) > _MAX_CELL_ROWS).any():
        order = np.lexsort((values[:, PERIOD], owners))
        later_counts = np.searchsorted(owners, owners, side="right") - order.argsort()
        is_old = is_full[owners] & (later_counts > _MAX_CELL_ROWS * 3 // 4)
        is_selected = is_old & _is_converged(batch, values[:, PERIOD])
    if len(batch.blocks.owners):  # rows that were extremes once join their period's block
        _, indices = _index_periods(_join_periods(batch.rows, batch.blocks))
        is_selected |= np.isin(indices[: len(owners)], indices[len(owners) :])
    if (is_selected & ~_find_extremes(batch)).any():
        _freeze_rows(batch, is_selected)
    if (np.bincount(batch.blocks.owners, minlength=cell_count) > _MAX_CELL_BLOCKS).any():
        coefficients, _ = batch.model.get_period_offsets(batch.cells, batch.blocks)
        offsets = Rows(coefficients, batch.blocks.owners)
        rows, blocks = batch.rows.split(cell_count), batch.blocks.split(cell_count)
        cells = zip(rows, blocks, offsets.split(cell_count), strict=True)
        merged = [_merge_blocks(batch, *cell) for cell in cells]
        batch.blocks = Rows(np.vstack(merged), np.arange(cell_count).repeat(list(map(len, merged))))


def _find_extremes(batch: CellBatch) -> Array:
    if (deviations := batch.sites.deviations) is None:
        return np.zeros(len(batch.rows.owners), bool)
    return find_extremes(batch.rows, deviations)


def _index_periods(rows: Rows) -> tuple[Array, Array]:
    """One row of each distinct cell, list position and period, in order; and each row's index."""
    periods, ranks = np.unique(rows.values[:, PERIOD], return_inverse=True)
    positions = rows.values[:, LIST_POSITION].astype(np.intp)
    keys = (rows.owners * 2 * REVISION_OFFSET + positions) * len(periods) + ranks
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _join_periods(rows: Rows, blocks: Rows) -> Rows:
    periods = np.vstack([rows.values[:, LABELS], blocks.values[:, LABELS]])
    return Rows(periods, np.append(rows.owners, blocks.owners))


def _is_converged(batch: CellBatch, periods: Array) -> Array:
    if not (effects := batch.model.periods):
        return np.full(len(periods), not batch.model.has_periods)
    return np.asarray(
        np.append(effects.fit_counts, 0)[effects.find_periods(periods)] >= _MIN_FIT_COUNT
    )


def _freeze_rows(batch: CellBatch, is_selected: Array) -> None:
    """Move the rows in `is_selected`, except the extremes, into their periods' blocks."""
    is_selected = is_selected & ~_find_extremes(batch)
    frozen, old = batch.rows.select(is_selected), batch.blocks
    labels = _join_periods(frozen, old)
    firsts, indices = _index_periods(labels)
    row_blocks, old_blocks = np.split(indices, [len(frozen.owners)])
    evidence = np.zeros((len(firsts), batch.model.layout.width))
    owners, no_offsets = np.zeros(len(is_selected), np.intp), np.zeros(len(is_selected))
    owners[is_selected] = row_blocks
    batch.accumulate_sites(evidence, owners, is_selected, no_offsets, no_offsets + 1)
    blocks = np.zeros((len(firsts), old.values.shape[1]))
    blocks[old_blocks] = old.values
    blocks[:, LABELS] = labels.values[firsts]
    blocks[:, BLOCK_EVIDENCE] += evidence
    _, terms = batch.likelihood.compute_terms(
        batch.rows.values, batch.sites, batch.mean, batch.variance
    )
    np.add.at(blocks[:, BLOCK_TERMS], row_blocks, terms[is_selected])
    batch.rows, batch.blocks = batch.rows.select(~is_selected), Rows(blocks, labels.owners[firsts])


def _merge_blocks(batch: CellBatch, rows: Array, blocks: Array, offsets: Array) -> Array:
    """Merge the neighbours that are closest for their age, which spaces blocks geometrically.

    The extreme `rows` move with their period's block, in place. Alone in a period, they would be
    fitted as its shock.
    """
    while len(blocks) > _MAX_CELL_BLOCKS * len(np.unique(blocks[:, LIST_POSITION])):
        periods = blocks[:, PERIOD]
        is_converged = _is_converged(batch, periods)
        can_merge = is_converged[:-1] & is_converged[1:] & (np.diff(blocks[:, LIST_POSITION]) == 0)
        if not can_merge.any():
            break
        costs = np.diff(periods) / (periods.max() - periods[1:] + 1)
        index = int(np.where(can_merge, costs, np.inf).argmin())
        evidence = blocks[index : index + 1, BLOCK_EVIDENCE].copy()
        subtract_offsets(evidence, offsets[[index]] - offsets[index + 1], batch.model.design.size)
        blocks[index + 1, BLOCK_EVIDENCE] += evidence[0]
        blocks[index + 1, BLOCK_TERMS] += blocks[index, BLOCK_TERMS]
        rows[(rows[:, LABELS] == blocks[index, LABELS]).all(axis=1), PERIOD] = periods[index + 1]
        blocks, offsets = np.delete(blocks, index, axis=0), np.delete(offsets, index, axis=0)
    return blocks
