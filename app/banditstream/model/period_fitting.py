"""Fits the period effects of the root and of every grouping to the statistics of all cells."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from banditstream.model.arrays import Array
from banditstream.model.chains import LEVEL_SHOCK, LEVEL_STEP, SHAPE_STEP
from banditstream.model.defaults import DEFAULTS
from banditstream.model.effects import ARM_GROUPING
from banditstream.model.period_variances import PeriodPrior, smooth_grouping
from banditstream.model.periods import GroupingEffects, PeriodEffects, PeriodStatistics

_MAX_LINKED_CHANGE = 3.0  # of a logit or a logarithm in one fit, whose sites hold only nearby


class _GroupingFit(NamedTuple):
    effects: GroupingEffects
    change: Array  # of the offsets (groups, periods, m)
    penalty: float
    squared_jumps: Array  # by period, of the part of the later steps that the heavy tail explains


def fit_periods(
    statistics: list[PeriodStatistics | None], old: PeriodEffects | None, prior: PeriodPrior
) -> tuple[PeriodEffects | None, float]:
    """The new effects, and the rms change of the offsets in sds of the noise.

    With one period there are none, since its shock could not be told from the level.
    """
    root = statistics[0]
    if root is None or len(root.periods) < 2:
        return None, 0.0
    groupings = {
        index: part
        for index, part in enumerate(statistics)
        if index and part and len(part.identifiers)
    }
    fits = {0: _fit_grouping(0, _integrate_group_shocks(root, groupings, old), old, prior, 1.0)}
    precisions = root.rows[0, :, :, :-1][..., : root.rows.shape[2]]
    weights = np.abs(precisions[:, 0, 0]) + 1e-100
    root_change = fits[0].change[0] - np.average(fits[0].change[0], axis=0, weights=weights)
    for index, part in groupings.items():
        # Groupings are fitted in parallel, which converges for a step below 2 / their number.
        shifted = _subtract_root_change(part, root_change)
        fits[index] = _fit_grouping(index, shifted, old, prior, min(1.5 / len(groupings), 1.0))

    squares = np.einsum("ti,tij,tj->", fits[0].change[0], precisions, fits[0].change[0])
    for index, part in groupings.items():
        squares += (np.abs(part.rows[..., 0]) * fits[index].change ** 2).sum()
    counts = np.append(old.fit_counts, 0)[old.find_periods(root.periods)] if old else 0 * weights
    squared_jumps = sum(fit.squared_jumps for fit in fits.values()) * prior.information
    retention = 1 / (1 + squared_jumps / DEFAULTS.halving_jump**2)
    effects = PeriodEffects(
        root.periods,
        counts + 1,
        np.append(np.maximum(retention, DEFAULTS.min_retention), 1),
        [fits[index].effects if index in fits else None for index in range(len(statistics))],
        float(sum(fit.penalty for fit in fits.values())),
    )
    change = float(np.sqrt(abs(squares) / weights.sum() / prior.noise_variance))
    return effects, change


def _get_applied_effects(
    index: int, statistics: PeriodStatistics, old: PeriodEffects | None
) -> tuple[Array, Array, Array]:
    """The offsets and shocks that `statistics` is net of, and the grouping's variances."""
    if old and (effects := old.groupings[index]):
        groups = effects.find_groups(statistics.identifiers)
        cells = groups[:, None], old.find_periods(statistics.periods)
        return effects.offsets[cells], effects.shocks[cells], effects.variances
    variances = np.array(DEFAULTS.period_variances)
    variances[LEVEL_SHOCK] = DEFAULTS.first_shock_variance
    return np.zeros(statistics.rows.shape[:3]), np.zeros(statistics.rows.shape[:2]), variances


def _integrate_group_shocks(
    root: PeriodStatistics, groupings: dict[int, PeriodStatistics], old: PeriodEffects | None
) -> PeriodStatistics:
    """The root's evidence with the shocks of the grouping that has the largest left unknown.

    Taken as known, they would be fitted as changes of the root's shape wherever groups differ in
    their actions. Each is eliminated as in `gaussian`, from the sums s of its samples' (x, y).
    """
    if not groupings:
        return root
    applied = {index: _get_applied_effects(index, part, old) for index, part in groupings.items()}
    index = max(applied, key=lambda index: applied[index][2][LEVEL_SHOCK])
    part, (_, shocks, variances) = groupings[index], applied[index]
    sums = part.rows[:, :, 0].copy()
    sums[..., -1] += sums[..., 0] * shocks - part.node_sums
    scaled = sums / (sums[..., :1].clip(0) + 1 / variances[LEVEL_SHOCK])
    changes = -sums.transpose(1, 2, 0) @ scaled.transpose(1, 0, 2)
    changes[..., -1] += np.einsum("gti,gt->ti", sums, shocks)
    totals = root.totals.copy()
    totals[0] += changes.sum(axis=0)
    return replace(root, rows=root.rows + changes[:, : root.rows.shape[2]], totals=totals)


def _subtract_root_change(statistics: PeriodStatistics, change: Array) -> PeriodStatistics:
    """Each group's samples of a period are taken to move by the mean of that `change` (T, m)."""
    rows, totals = statistics.rows.copy(), statistics.totals.copy()
    sums = rows[:, :, 0, :-1]
    shifts = np.vecdot(sums[..., : change.shape[1]], change)
    rows[:, :, 0, -1] -= shifts
    means = np.divide(shifts, sums[..., 0], np.zeros_like(shifts), where=sums[..., 0] > 0)
    totals[:-1, :-1, -1] -= np.einsum("gti,gt->gi", sums, means)
    return replace(statistics, rows=rows, totals=totals)


def _fit_grouping(
    index: int,
    statistics: PeriodStatistics,
    old: PeriodEffects | None,
    prior: PeriodPrior,
    step_size: float,
) -> _GroupingFit:
    """Move the offsets of grouping `index` by `step_size` of the way to the smoother's result."""
    rows, totals = statistics.rows.copy(), statistics.totals.copy()
    applied, shocks, variances = _get_applied_effects(index, statistics, old)
    restored = np.einsum("gtmi,gtm->gti", rows[..., :-1], applied)
    rows[..., -1] += restored[..., : rows.shape[2]]
    totals[:-1, :-1, -1] += restored.sum(axis=1)

    evidence = replace(statistics, rows=rows, totals=totals)
    offsets, scales, covariances, variances, penalty = smooth_grouping(
        index, evidence, variances, prior
    )
    fitted = offsets[:LEVEL_STEP].sum(axis=0) + _sum_later_steps(offsets[LEVEL_STEP:].sum(axis=0))
    change = step_size * (fitted - applied)
    if not prior.is_gaussian:
        change /= (np.linalg.norm(change, axis=2, keepdims=True) / _MAX_LINKED_CHANGE).clip(1)
    effects = GroupingEffects(
        statistics.identifiers,
        _append_zeros(applied + change, 2),
        _append_zeros(shocks + step_size * (offsets[LEVEL_SHOCK, ..., 0] - shocks), 2),
        _append_zeros(covariances, 1),
        variances,
    )
    moments = rows[..., : rows.shape[2]].sum(axis=1)
    moments /= np.abs(moments[:, :1, :1]) + 1e-100
    kind = LEVEL_STEP if prior.has_arms and index <= ARM_GROUPING else SHAPE_STEP
    jumps = _sum_later_steps(offsets[kind] * (1 - 1 / scales[kind, :, None]).clip(0))
    squared_jumps = np.abs(np.vecdot(jumps @ moments, jumps)).mean(axis=0)
    return _GroupingFit(effects, change, penalty, squared_jumps / prior.noise_variance)


def _append_zeros(array: Array, axis_count: int) -> Array:
    """One more entry along each of the first `axis_count` axes. `np.pad` is many times slower."""
    padded = np.zeros([size + (axis < axis_count) for axis, size in enumerate(array.shape)])
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _sum_later_steps(steps: Array) -> Array:
    """For each period of (groups, periods, m), the sum of the steps from today back to it."""
    return steps[:, ::-1].cumsum(axis=1)[:, ::-1]
