"""One step toward the hyperparameters that make the samples of all cells most likely."""

import numpy as np
from msgspec.structs import replace

from banditstream.model.arrays import Array
from banditstream.model.beta import fit_beta_prior
from banditstream.model.evidence import DEGREES_OF_FREEDOM, FAILURES, SUCCESSES
from banditstream.model.hyperparameters import Hyperparameters, ScanStatistics
from banditstream.model.list_positions import update_position_effects
from banditstream.model.model import MIN_DEGREES_OF_FREEDOM, Model
from banditstream.model.period_fitting import fit_periods
from banditstream.model.period_variances import PeriodPrior
from banditstream.model.periods import PeriodEffects
from banditstream.model.prior import TierPriors
from banditstream.model.tier_statistics import compute_tier_statistics

_MAX_OFFSET_CHANGE = 0.1  # rms, in f
_MIN_RELATIVE_SIZE = 0.25  # of a variance, so half of an sd
_MAX_SIGNAL_TO_NOISE = 1e3  # rewards with no noise at all must not overflow the prior
# These scale changes that are in sds, or matter less, to compare with a relative change of a prior.
_OFFSET_SCALE, _BACKFIT_SCALE, _NOISE_SCALE = 3.0, 0.3, 0.2


def update_hyperparameters(
    model: Model, statistics: ScanStatistics, unscanned: Array, now: float, is_large: bool
) -> tuple[Hyperparameters, float]:
    """The next version, and how far it has moved. `unscanned` are nodes that `statistics` lacks."""
    old, likelihood = model.hyperparameters, model.get_likelihood()
    new = replace(old, version=old.version + 1, settings=model.family.settings, tiers=model.tiers)
    new.periods, offset_change = _update_periods(model, statistics, likelihood.noise.scale, now)
    changes = [_BACKFIT_SCALE * statistics.backfit_change, _OFFSET_SCALE * offset_change]
    if _list_periods(model.periods) != _list_periods(new.periods):
        changes.append(1.0)
    # Shocks that are not yet taken out of the samples would inflate the tiers' variances.
    if not model.family.is_fixed and offset_change < _MAX_OFFSET_CHANGE:
        tier_statistics = statistics.tiers.merge(compute_tier_statistics(model, unscanned, now))
        new.tiers = model.family.update(model.tiers, tier_statistics, _get_root_curve(model, now))
        changes.append(_measure_change(model.tiers, new.tiers, is_large))
    if model.is_bernoulli:
        arms = unscanned[model.forest.nodes.parents[unscanned, 0] == model.root]
        totals = model.forest.get_statistics(arms, now)
        new.beta = fit_beta_prior(totals[:, SUCCESSES], totals[:, FAILURES])
        changes.append(float(np.abs(np.log(np.divide(new.beta, old.beta))).max()))
    if statistics.positions:
        new.position_effects, change = update_position_effects(
            model.position_effects, statistics.positions
        )
        changes.append(change / likelihood.noise.scale**0.5)
    if statistics.likelihood:
        new.likelihood = likelihood.estimate_parameters(statistics.likelihood)
        changes.append(likelihood.measure_change(new.likelihood))
    if model.is_gaussian and likelihood.noise.degrees_of_freedom > MIN_DEGREES_OF_FREEDOM:
        new.noise = likelihood.noise.scale
        changes.append(_NOISE_SCALE * abs((old.noise or 0) / new.noise - 1))
    return new, max(changes)


def _list_periods(effects: PeriodEffects | None) -> list[float]:
    return list(effects.periods) if effects else []


def _get_root_curve(model: Model, now: float) -> Array:
    if not model.design.range:
        return np.empty(0)
    noise_sd = model.get_likelihood().noise.scale ** 0.5
    root = model.forest.compute_node_marginals(
        np.array([model.root]), model.forest.quantize_time(now)
    )
    curve = root.mean[0, : model.design.curve_size]
    return np.asarray(curve / max(noise_sd, np.linalg.norm(curve) / _MAX_SIGNAL_TO_NOISE))


def _update_periods(
    model: Model, statistics: ScanStatistics, noise_variance: float, now: float
) -> tuple[PeriodEffects | None, float]:
    tiers = [0, *(model.effects.get_tier(*grouping) for grouping in model.effects.groupings)]
    prior = PeriodPrior(
        list(map(model.forest.get_factor, tiers)),
        model.family.build_drift_covariance(model.tiers),
        model.has_drift,
        model.effects.has_arms,
        model.is_gaussian,
        noise_variance,
        _compute_information(model, statistics, now),
        model.forest.half_life,
    )
    return fit_periods(statistics.periods or [None], model.periods, prior)


def _compute_information(model: Model, statistics: ScanStatistics, now: float) -> float:
    """The precision of a typical sample, up to 1."""
    if model.is_gaussian or not (statistics.periods and statistics.periods[0]):
        return 1.0
    weight = model.forest.get_statistics([model.root], now)[0, DEGREES_OF_FREEDOM]
    return float(min(abs(statistics.periods[0].totals[0, 0, 0]) / max(weight, 1), 1))


def _measure_change(old: TierPriors, new: TierPriors, is_large: bool) -> float:
    """The largest change of a tier's covariance or weights, relative to their size.

    A tier whose variance tends to 0 changes by the same fraction in every round, with ever less
    effect. So in a large tree, where a round is costly, no size counts as less than a fraction of
    the largest below the first tier.
    """
    pairs = (old.covariances, new.covariances), (old.weights[..., None], new.weights[..., None])
    changes = []
    for before, after in pairs:
        sizes = np.linalg.matrix_norm(before)
        sizes = sizes.clip(is_large * _MIN_RELATIVE_SIZE * sizes[1:].max(initial=0) + 1e-100)
        changes.append(float((np.linalg.matrix_norm(after - before) / sizes).max()))
    return max(changes)
