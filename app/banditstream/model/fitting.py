"""Fits a batch of cells: from their samples to sites, to evidence, and up the trees."""

import numpy as np

from banditstream.model.accumulation import accumulate_evidence, compute_row_moments
from banditstream.model.arrays import Array, copy_vector
from banditstream.model.compilation import kernel
from banditstream.model.evidence import (
    SAMPLE_COUNT,
    compute_decay,
    discount_evidence,
    scale_weights,
    subtract_offsets,
)
from banditstream.model.likelihoods import Sites
from banditstream.model.marginals import MEANS_ONLY
from banditstream.model.model import Model
from banditstream.model.nodes import SENTINEL
from banditstream.model.samples import BLOCK_EVIDENCE, CENTER, FEATURES, POSITION, Rows

_MAX_PASSES, _MAX_BACKFIT_PASSES = 20, 4
_SITE_TOLERANCE = 0.15  # between the posterior mean of f and where its site was fitted
_BACKFIT_TOLERANCE = 0.5  # sds


class CellBatch:
    """Distinct `cells`, with their samples decayed to `now`. `store_samples` writes them back.

    Only the cells in `is_refitted`, by default all, bring their samples. The others keep the
    evidence that they have, and `fit` adds to it. `mean` and `variance` are those of each row's f,
    with its offset, and `cell_means` are those of each cell's coefficients.
    """

    sites: Sites

    def __init__(
        self, model: Model, cells: Array, now: float, is_refitted: Array | None = None
    ) -> None:
        forest = model.forest
        self.model, self.cells, self.now = model, cells, forest.quantize_time(now)
        self.is_refitted = np.ones(len(cells), bool) if is_refitted is None else is_refitted
        self.times, self._fixed_evidence, refitted, self.is_any_refitted = _read_cells(
            forest.nodes.incoming, forest.nodes.time, cells, self.is_refitted, now, forest.half_life
        )
        self.rows, self.blocks = model.rows.empty, model.blocks.empty
        self._provisional_rows: Rows | None = None
        if self.is_any_refitted:
            self._provisional_rows = model.provisional.build_rows(
                refitted, forest.nodes.incoming[:, SAMPLE_COUNT], self.times, forest.half_life
            )
            self.rows = model.rows.read(refitted, self.times, forest.half_life)
            self.blocks = model.blocks.read(refitted, self.times, forest.half_life)
        if len(self.blocks.owners):
            owners, starts = np.unique(self.blocks.owners, return_index=True)
            self._fixed_evidence[owners] = np.add.reduceat(self.compute_block_evidence(), starts)
        self.cell_means = np.empty((len(cells), model.design.size))
        self.likelihood = model.get_likelihood()
        self.backfit_change = 0.0

    def set_rows(self, rows: Rows) -> None:
        self.rows, values = rows, rows.values
        self.design = self.model.design.build_rows(values[:, POSITION], values[:, FEATURES:])
        coefficients, self.retention = self.model.get_period_offsets(self.cells, rows)
        self.offsets = np.vecdot(self.design[:, : coefficients.shape[1]], coefficients)
        self.mean, self.variance = np.zeros(len(values)), np.zeros(len(values))

    def compute_block_evidence(self) -> Array:
        """(blocks, width): each block's evidence, less its offset and times its retention."""
        evidence = self.blocks.values[:, BLOCK_EVIDENCE].copy()
        coefficients, retention = self.model.get_period_offsets(self.cells, self.blocks)
        subtract_offsets(evidence, coefficients, self.model.design.size)
        discount_evidence(evidence, retention, self.model.layout.matrix_start)
        return evidence

    def update_moments(self, is_selected: Array, *, with_variance: bool = True) -> None:
        """Update `cell_means`, `mean` and `variance` for the cells in `is_selected`."""
        forest = self.model.forest
        compute_row_moments(
            forest.nodes,
            forest.prior,
            forest.multiplicities,
            self.now,
            0 if with_variance else MEANS_ONLY,
            self.cells,
            is_selected,
            self.rows.owners,
            self.design,
            self.offsets,
            self.cell_means,
            self.mean,
            self.variance,
        )

    def fit_sites(self) -> None:
        self.sites = self.likelihood.fit_sites(self.rows, self.mean, self.variance)

    def fit(self, rows: Rows) -> None:
        """Add `rows` and the provisional rows to the cells' fixed evidence.

        It alternates between fitting the sites and solving the trees, until both converge.
        """
        model = self.model
        self.set_rows(
            rows := self._provisional_rows.extend(rows) if self._provisional_rows else rows
        )
        is_active = all_cells = np.ones(len(self.cells), bool)  # those that have not converged
        for pass_count in range(1, _MAX_PASSES + 1):
            if not model.is_gaussian:
                self.update_moments(is_active)
            self.fit_sites()
            updates = self.cells, self.compute_evidence(is_active), self.times
            if is_active is not all_cells:
                updates = self.cells[is_active], updates[1][is_active], self.times[is_active]
            change = model.forest.update_cells(*updates, self.now)
            if model.is_gaussian:
                self.likelihood = model.get_likelihood()
                change /= self.likelihood.noise.scale**0.5
            self.backfit_change = max(self.backfit_change, change)
            if change > _BACKFIT_TOLERANCE and pass_count < _MAX_BACKFIT_PASSES:
                is_active = all_cells
                continue
            if model.is_gaussian:
                return
            self.update_moments(all_cells, with_variance=False)
            is_active, has_moved = _find_moved_cells(*rows, self.mean, len(self.cells))
            if not has_moved:
                return

    def drop_provisional_rows(self) -> None:
        """After `fit`, leave only the rows that it was given."""
        if self._provisional_rows:
            owners, provisional_owners = self.rows.owners, self._provisional_rows.owners
            ranks = np.arange(len(owners)) - owners.searchsorted(owners)
            is_final = ranks >= np.bincount(provisional_owners, minlength=len(self.cells))[owners]
            self.rows, self._provisional_rows = self.rows.select(is_final), None
            self.sites = self.sites.select(is_final)
            self.design, self.offsets = self.design[is_final], self.offsets[is_final]
            self.mean, self.variance = self.mean[is_final], self.variance[is_final]
            self.retention = self.retention[is_final]

    def compute_evidence(self, is_selected: Array) -> Array:
        """The cells' evidence (cells, width). Only that of those in `is_selected` is complete."""
        evidence = self._fixed_evidence.copy()
        owners = self.rows.owners
        self.accumulate_sites(evidence, owners, is_selected[owners], self.offsets, self.retention)
        return evidence

    def accumulate_sites(
        self, evidence: Array, owners: Array, is_selected: Array, offsets: Array, retention: Array
    ) -> None:
        """Add the selected rows' sites, less `offsets`, to `evidence`[`owners`]."""
        accumulate_evidence(
            evidence,
            owners,
            is_selected,
            self.rows.values,
            self.design,
            self.sites.precisions,
            self.sites.targets - offsets,
            self.sites.influence,
            retention,
            self.model.is_bernoulli,
            self.mean,
            self.offsets,
        )

    def store_samples(self) -> None:
        self.model.rows.write(self.cells, self.times, self.rows, self.is_refitted)
        self.model.blocks.write(self.cells, self.times, self.blocks, self.is_refitted)


def refit_cells(model: Model, cells: Array, now: float) -> None:
    """Fit `cells` to their stored samples, as of `now` or of a cell's own time if later."""
    batch = CellBatch(model, cells, now)
    batch.fit(batch.rows)
    batch.drop_provisional_rows()
    batch.store_samples()


@kernel
def _read_cells(
    incoming: Array,
    slot_times: Array,
    cells: Array,
    is_refitted: Array,
    now: float,
    half_life: float,
) -> tuple[Array, Array, Array, bool]:
    """Read the state of `cells` as of `now`.

    Returns each cell's time; its decayed evidence, or 0 if it is refitted; `cells` with SENTINEL
    for those that are not refitted; and whether any is.
    """
    times, evidence = np.empty(len(cells)), np.zeros((len(cells), incoming.shape[1]))
    refitted, is_any_refitted = cells.copy(), False
    for index in range(len(cells)):
        cell = cells[index]
        times[index] = max(slot_times[cell], now)
        if is_refitted[index]:
            is_any_refitted = True
        else:
            refitted[index] = SENTINEL
            copy_vector(evidence[index], incoming[cell])
            scale_weights(evidence[index], compute_decay(now - slot_times[cell], half_life))
    return times, evidence, refitted, is_any_refitted


@kernel
def _find_moved_cells(rows: Array, owners: Array, mean: Array, count: int) -> tuple[Array, bool]:
    """Which of `count` cells have a site that was fitted far from `mean`, and whether any has."""
    is_moved, has_moved = np.zeros(count, np.bool_), False
    for index in range(len(owners)):
        if abs(mean[index] - rows[index, CENTER]) > _SITE_TOLERANCE:
            is_moved[owners[index]] = has_moved = True
    return is_moved, has_moved
