"""Refits a slice of the nodes under the present hyperparameters, and sums their statistics."""

import numpy as np

from banditstream.model.accumulation import accumulate_matrix_periods, accumulate_site_periods
from banditstream.model.arrays import Array
from banditstream.model.compaction import compact_old_periods
from banditstream.model.fitting import CellBatch
from banditstream.model.hyperparameters import ScanStatistics, get_max_groups
from banditstream.model.list_positions import PositionStatistics, compute_position_statistics
from banditstream.model.marginals import MEANS_ONLY
from banditstream.model.model import Model
from banditstream.model.nodes import SENTINEL
from banditstream.model.periods import MAX_PERIODS, PeriodStatistics
from banditstream.model.samples import BLOCK_TERMS, PERIOD
from banditstream.model.tier_statistics import compute_tier_statistics
from banditstream.model.trimming import TrimmedSum


def scan_slots(model: Model, slots: Array, now: float) -> ScanStatistics:
    """Refit `slots`, which are distinct cells and nodes, and return their statistics."""
    is_cell = model.forest.is_cell(slots)
    cells = slots[is_cell]
    model.forest.propagate(slots[~is_cell])
    if not len(cells):
        return ScanStatistics(compute_tier_statistics(model, slots, now))
    batch = CellBatch(model, cells, now)
    batch.fit(batch.rows)
    batch.update_moments(batch.is_refitted, with_variance=not model.is_gaussian)
    has_lists = any(part.get_list_positions().any() for part in (batch.rows, batch.blocks))
    statistics = ScanStatistics(
        compute_tier_statistics(model, slots, now),
        _sum_likelihood_terms(batch),
        backfit_change=batch.backfit_change,
        positions=_sum_positions(batch) if has_lists else None,
    )
    # A day whose rewards come in a later batch would be fitted as a change of the market.
    batch.drop_provisional_rows()
    statistics.periods = _sum_periods(batch) if model.has_periods else []
    compact_old_periods(batch)
    batch.store_samples()
    return statistics


def _sum_likelihood_terms(batch: CellBatch) -> list[TrimmedSum]:
    arguments = batch.rows.values, batch.sites, batch.mean, batch.variance
    rankings, terms = batch.likelihood.compute_terms(*arguments)
    sums = [TrimmedSum.from_terms(scores, terms) for scores in rankings]
    for trimmed in sums:
        trimmed.rest += batch.blocks.values[:, BLOCK_TERMS].sum(axis=0)
    return sums


def _sum_positions(batch: CellBatch) -> PositionStatistics:
    """A block acts as one site, for a constant added to all of its samples."""
    rows, blocks, sites = batch.rows, batch.blocks, batch.sites
    moments = batch.model.layout.get_matrices(batch.compute_block_evidence())[:, 0]
    precisions = sites.precisions * batch.retention
    block_scores = moments[:, -1] - np.vecdot(moments[:, :-1], batch.cell_means[blocks.owners])
    # The variance of each cell's f at the mean of its samples' regressors.
    forest = batch.model.forest
    totals = batch.model.layout.get_matrices(forest.nodes.incoming[batch.cells])[:, 0, :-1]
    regressors = totals / totals[:, :1].clip(1e-9)
    _, covariances = forest.compute_posteriors(forest.build_cell_query(batch.cells), batch.now)
    return compute_position_statistics(
        np.append(rows.owners, blocks.owners),
        np.append(rows.get_list_positions(), blocks.get_list_positions()),
        np.append(precisions, moments[:, 0]),
        np.append(precisions * (sites.targets - batch.mean), block_scores),
        np.vecdot(regressors, np.matvec(covariances, regressors)).clip(0),
    )


def _sum_periods(batch: CellBatch) -> list[PeriodStatistics | None]:
    """For each grouping, the evidence about the root and its nodes, given all other effects.

    Revisions are left out. The latest days have had few refunds yet, which would be fitted as a
    drift that undoes all earlier ones.
    """
    model, forest, rows, blocks = batch.model, batch.model.forest, batch.rows, batch.blocks
    periods = np.union1d(rows.values[:, PERIOD], blocks.values[:, PERIOD])[-MAX_PERIODS:]
    if not len(periods):
        return []
    row_periods = np.searchsorted(periods, rows.values[:, PERIOD])
    block_periods = np.searchsorted(periods, blocks.values[:, PERIOD])
    is_original = rows.find_originals()
    sites = (
        batch.design,
        batch.sites.precisions * batch.retention * is_original,
        batch.sites.targets - batch.offsets,
    )
    block_evidence = batch.compute_block_evidence() * blocks.find_originals()[:, None]
    evidence = np.zeros((len(batch.cells), model.layout.width))
    cells, starts = np.unique(blocks.owners, return_index=True)
    evidence[cells] = np.add.reduceat(block_evidence, starts)
    batch.accumulate_sites(evidence, rows.owners, is_original, batch.offsets, batch.retention)
    size, cell_indices = model.design.size, np.arange(len(batch.cells))

    all_groups = model.find_groups(forest.nodes.parents[batch.cells])
    nodes = all_groups.ravel()
    means = forest.compute_node_marginals(
        np.append(nodes, forest.nodes.parents[nodes, 0]), batch.now, MEANS_ONLY
    )
    node_means, parent_means = means.mean.reshape(2, *all_groups.shape, size)
    node_offsets = node_means - parent_means
    statistics: list[PeriodStatistics | None] = []
    for index, slots in enumerate(all_groups):
        cell_identifiers = forest.nodes.identifier[slots]
        identifiers, firsts = np.unique(cell_identifiers[slots != SENTINEL], return_index=True)
        if len(identifiers) > get_max_groups(size):
            statistics.append(None)
            continue
        groups = np.where(slots == SENTINEL, -1, np.searchsorted(identifiers, cell_identifiers))
        fixed = batch.cell_means - node_offsets[0] - (node_offsets[index] if index else 0)
        offset_size = 1 if index else model.design.curve_size
        sums = np.zeros((len(identifiers) + 1, len(periods), offset_size, size + 1))
        accumulate_site_periods(sums, groups, row_periods, rows.owners, *sites, fixed)
        accumulate_matrix_periods(sums, groups, block_periods, blocks.owners, block_evidence, fixed)
        totals = np.zeros((len(identifiers) + 1, 1, size + 1, size + 1))
        accumulate_matrix_periods(totals, groups, 0 * groups, cell_indices, evidence, fixed)
        group_offsets = node_offsets[index, slots != SENTINEL][firsts]
        node_sums = np.matvec(sums[:-1, :, 0, :-1], group_offsets)
        arrays = sums[:-1], totals[:, 0], node_sums
        statistics.append(PeriodStatistics(identifiers, periods, *arrays, model.target_offset))
    return statistics
