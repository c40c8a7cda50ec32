"""Removes samples permanently, where their sites are only approximations.

A negative weight cancels a site only if both are fitted at the same f. Stored sites may be frozen
elsewhere, and a difference of many large terms can even leave a negative precision. So the samples
of the cell and period are scaled down by the withdrawn fraction, which removes average samples.
Pairs with weights of 1 and -1, which add no precision, then turn those into the withdrawn ones.
"""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.evidence import REWARD_SUM, WEIGHT_SUM, compute_decays
from banditstream.model.fitting import refit_cells
from banditstream.model.learning import SampleColumns, learn_samples, locate_samples
from banditstream.model.model import Model
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.model.row_groups import label_distinct
from banditstream.model.samples import BLOCK_EVIDENCE, EXPOSURE, LABELS, MEAN, WEIGHT

_MIN_FRACTION = 1e-9  # that remains; less is a rounding error


def withdraw_samples(model: Model, samples: SampleColumns, now: float) -> None:
    """`samples` have negative weights."""
    if model.is_gaussian:  # Its sites are exact.
        learn_samples(model, samples, now)
        return
    cells, owners = np.unique(samples.cells, return_inverse=True)
    times, half_life = np.maximum(model.forest.nodes.time[cells], now), model.forest.half_life
    rows, blocks = (pool.read(cells, times, half_life) for pool in (model.rows, model.blocks))
    keys = [np.column_stack([part.owners, part.values[:, LABELS]]) for part in (rows, blocks)]
    keys.append(np.column_stack([owners, samples.times // PERIOD_SECONDS, samples.list_positions]))
    labels, label_count = label_distinct(np.vstack(keys))
    stored_labels, sample_labels = np.split(labels, [-len(owners)])

    def sum_stored(row_values: Array, column: int) -> Array:
        values = np.append(row_values, blocks.values[:, BLOCK_EVIDENCE][:, column])
        return np.bincount(stored_labels, values, label_count)

    weights = sum_stored(rows.values[:, WEIGHT], WEIGHT_SUM).clip(1e-100)
    means = sum_stored(rows.values[:, EXPOSURE] * rows.values[:, MEAN], REWARD_SUM) / weights
    decays = compute_decays(times[owners] - samples.times, half_life)
    changes = samples.weights * decays * locate_samples(model, samples)[1]
    fractions = 1 + np.bincount(sample_labels, changes, label_count) / weights
    fractions[fractions < _MIN_FRACTION] = 0
    factors = np.split(fractions[stored_labels], [len(rows.owners)])
    for pool, part, part_factors in zip(model.pools, (rows, blocks), factors, strict=False):
        pool.write(cells, times, pool.scale_weights(part, part_factors), np.ones(len(cells), bool))

    averages = samples._replace(
        targets=means[sample_labels].clip(0) / samples.exposures, weights=-samples.weights
    )
    is_paired = (fractions[sample_labels] > 0) & (averages.targets != samples.targets)
    refit_cells(model, cells, now)
    if is_paired.any():
        pairs = (
            np.concatenate([a[is_paired], b[is_paired]])
            for a, b in zip(samples, averages, strict=True)
        )
        learn_samples(model, SampleColumns(*pairs), now)
