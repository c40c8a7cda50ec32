"""The covariance of each tier's offsets: a weighted sum of components, then fitted in shape.

The gradient of the log marginal likelihood in a tier's covariance S is (A - B) / 2. A sums the
outer products of the nodes' scores, and B is its expectation under S. MacKay's fixed point
(Bayesian Interpolation, 1992) multiplies a component's weight by tr(A K) / tr(B K).
"""

from functools import lru_cache

import numpy as np
from msgspec import Struct
from scipy.linalg import block_diag, solve_continuous_lyapunov

from banditstream.model import basis
from banditstream.model.arrays import Array
from banditstream.model.defaults import DEFAULTS
from banditstream.model.design import Design
from banditstream.model.effects import Effects, Tier
from banditstream_schemas import Bandit, Prior, Range

# The components are the kinds of curve, the features' effects, and the deformations.
_STRETCH = -1
_DEFORMATION_COUNT = len(DEFAULTS.deformations)

_MAX_RESHAPED_SIZE = 40  # coefficients; larger shapes take too much to learn and to store
_MIN_FACTOR, _MAX_DEFORMATION_FACTOR, _MAX_FACTOR = 1e-4, 100.0, 1e6  # times a default
# Of a logit or a logarithm. With certain outcomes, as below a floor, the sds would diverge.
_MAX_ROOT_SD, _MAX_LEVEL_SD = 20.0, 5.0


class TierPriors(Struct, array_like=True):
    """By tier. Contexts tend to be deformed copies of `reference_curve`, the root's."""

    weights: Array
    covariances: Array
    reference_curve: Array


class TierStatistics(Struct, array_like=True):
    """By tier, A and B. They add up over nodes that have the same prior."""

    scores: Array
    expected: Array

    def merge(self, other: TierStatistics) -> TierStatistics:
        return TierStatistics(self.scores + other.scores, self.expected + other.expected)


class PriorFamily:
    """The priors that a bandit's settings allow. `mean` is the root's, in sds of the noise."""

    def __init__(self, bandit: Bandit, design: Design, effects: Effects, is_flat: bool) -> None:
        self._given, self._design, self._tiers = bandit.prior, design, effects.tiers
        self.is_flat = is_flat
        scale = self._given.length_scale
        self._scales = () if not design.range else (scale,) if scale else DEFAULTS.length_scales
        self._curves = slice(2 + len(self._scales) if design.range else 1)
        log_sd_trend = (0, 0) if scale else DEFAULTS.log_sd_trends[bandit.payoff]
        self._fixed_components = self._build_fixed_components(log_sd_trend)
        spreads = list(map(self.get_given_spread, self._tiers))
        self.settings = repr((self._given.kernel, scale, spreads))
        self._default_weights = np.array(
            list(map(self._build_weights, self._tiers, spreads, strict=True))
        )
        self._is_given = np.array([spread is not None for spread in spreads])
        self._is_learned = ~self._is_given | (len(self._scales) > 1)
        self.is_fixed = not self._is_learned.any()
        self.mean = np.zeros(design.size)
        if design.range and not self._is_given[0]:
            self.mean[: design.curve_size] = _build_trend(bandit, design.range)
        self.default = self.build_priors(self._default_weights, np.empty(0))

    def build_priors(self, weights: Array, reference_curve: Array) -> TierPriors:
        covariances = np.tensordot(weights, self._build_components(reference_curve), 1)
        return TierPriors(weights, covariances, reference_curve)

    def build_drift_covariance(self, priors: TierPriors) -> Array:
        """A curve is taken to change over time in the ways that it differs between contexts."""
        weights = self._build_weights(Tier("level", None), None)
        default = np.tensordot(weights, self._build_components(priors.reference_curve), 1)
        curve = slice(self._design.curve_size)
        return np.asarray(default + priors.covariances[1:].sum(axis=0))[curve, curve]

    def update(self, old: TierPriors, statistics: TierStatistics, curve: Array) -> TierPriors:
        """One step of the fixed point, shrunk toward the defaults. `curve` is the root's."""
        weights = self._update_weights(old, statistics)
        covariances = self.build_priors(weights, curve).covariances
        if 1 < self._design.size <= _MAX_RESHAPED_SIZE:
            squares = old.covariances @ statistics.scores @ old.covariances
            counts = statistics.expected @ old.covariances
            # With no more nodes than coefficients, the sample covariance would be singular.
            effective_node_counts = np.linalg.eigvals(counts).real.max(axis=1)
            is_reshaped = ~self._is_given & (effective_node_counts > self._design.size)
            for tier in np.flatnonzero(is_reshaped):
                covariances[tier] = _fit_shape(covariances[tier], squares[tier], counts[tier])
        if self.is_flat:
            return TierPriors(weights, covariances, curve)
        limits = np.where(np.arange(len(weights)), _MAX_LEVEL_SD, _MAX_ROOT_SD) ** 2
        excess = (np.einsum("tii->t", covariances) / limits * ~self._is_given).clip(1)
        return TierPriors(weights / excess[:, None], covariances / excess[:, None, None], curve)

    def describe(self, priors: TierPriors) -> Prior:
        """The closest approximation of `priors` by the configuration's `prior` table."""
        curve = slice(self._design.curve_size)
        variances: dict[str, float] = {}
        for tier, covariance in zip(self._tiers, priors.covariances, strict=True):
            if tier.name:  # a level's spread covers its main effect too
                variances[tier.name] = (
                    variances.get(tier.name, 0) + covariance[curve, curve].trace()
                )
        spread = {name: float(value) ** 0.5 for name, value in variances.items()}
        spread |= self._given.spread
        if not self._scales:
            return Prior(spread=spread)
        fractions = priors.weights[:, self._curves][:, 2:].sum(axis=0) + 1e-100
        length_scale = float(np.exp(np.average(np.log(self._scales), weights=fractions)))
        length_scale = self._given.length_scale or length_scale
        return Prior(kernel=self._given.kernel or "rbf", length_scale=length_scale, spread=spread)

    def _update_weights(self, old: TierPriors, statistics: TierStatistics) -> Array:
        """(tiers, components): each weight w becomes w^2 tr(A K) / (w tr(B K)), with shrinkage.

        Relative to its default, a weight is shrunk toward its tier's average, and that toward 1.
        """
        components, is_used = self._build_components(old.reference_curve), self._default_weights > 0
        defaults = np.maximum(self._default_weights, 1e-100)
        squares = old.weights**2 * np.einsum("cij,tij->tc", components, statistics.scores)
        counts = old.weights * np.einsum("cij,tij->tc", components, statistics.expected)
        squares, counts = squares.clip(0) * is_used / defaults, counts.clip(0) * is_used
        strength = DEFAULTS.size_strength
        sizes = (squares.sum(axis=1) + strength) / (counts.sum(axis=1) + strength)
        strength = DEFAULTS.component_strength
        factors = (squares + strength * sizes[:, None]) / (counts + strength)
        deformations = factors[:, -_DEFORMATION_COUNT:]
        np.minimum(deformations, _MAX_DEFORMATION_FACTOR, out=deformations)
        # Without noise the factors grow without bound. Scaling keeps the ratios between tiers.
        factors /= max(factors.max() / _MAX_FACTOR, 1)
        weights: Array = self._default_weights * factors.clip(_MIN_FACTOR)
        growth = weights[:, self._curves].sum(axis=1) / defaults[:, self._curves].sum(axis=1)
        weights[self._is_given] /= np.maximum(growth[self._is_given, None], 1e-100)
        weights[~self._is_learned] = self._default_weights[~self._is_learned]
        if self._design.range and not self._is_given[0]:
            # Otherwise a level with few nodes may take over the shape that they all share.
            weights[0, self._curves] = weights[:, self._curves].max(axis=0)
            weights[0, _STRETCH] = DEFAULTS.root_stretch_ratio * weights[1:, _STRETCH].sum()
        return weights

    def get_given_spread(self, tier: Tier) -> float | None:
        given = self._given.spread
        if tier.role == "all_arms":
            return float(DEFAULTS.arm_tiers[tier.role][0] ** 0.5) if "root" in given else None
        if tier.role == "main_effect":
            return 0.0 if tier.name in given else None
        return given.get(tier.name or "")

    def _build_components(self, reference_curve: Array) -> Array:
        deformations = np.zeros((_DEFORMATION_COUNT, *self._fixed_components.shape[1:]))
        if len(reference_curve):
            covariances = _get_deformation_covariances(*reference_curve.tolist())
            deformations[:, : basis.SIZE, : basis.SIZE] = covariances
        return np.concatenate([self._fixed_components, deformations])

    def _build_fixed_components(self, log_sd_trend: tuple[float, float]) -> Array:
        """Each has a variance of 1: the kinds of curve, then the effect of each feature."""
        design, family = self._design, self._given.kernel or "rbf"
        size, interaction = design.curve_size, slice(design.interaction_size)
        curves = [np.diag(unit) for unit in np.eye(size)[:2]]
        curves += [basis.build_covariance(family, scale, log_sd_trend) for scale in self._scales]
        components = np.zeros((len(curves), design.size, design.size))
        components[:, :size, :size] = curves
        effects = [np.diag(np.eye(design.interaction_size)[0])]
        if design.range:
            effects.append(basis.build_covariance("rbf", 0.3)[interaction, interaction])
        features = np.repeat(np.eye(len(design.column_counts)), design.column_counts, axis=1)
        feature_components = [
            block_diag(np.zeros((size, size)), np.kron(np.diag(columns), effect))
            for columns in features
            for effect in effects
        ]
        return np.array([*components, *feature_components])

    def _build_weights(self, tier: Tier, spread: float | None) -> Array:
        """The default weights of the components in `tier`, scaled to `spread` if that is given."""
        if not self._scales:
            constant_variance, feature_variance = DEFAULTS.arm_tiers[tier.role]
            curve = np.array([constant_variance])
        else:
            curve = np.array(DEFAULTS.root_curve if tier.role == "root" else DEFAULTS.level_curve)
            if len(self._scales) == 1:
                line = curve[:2] if spread is None else [0, 0]
                curve = np.array([*line, curve[2:].sum()])
            feature_variance = DEFAULTS.feature_ratio * min(curve.sum(), 1)
        if spread is not None:
            curve *= spread**2 / curve.sum()
            feature_variance = DEFAULTS.feature_ratio * spread**2
        design = self._design
        arm_count = len(design.column_counts) - len(design.request_encoder.column_counts)
        effect_count = len(self._fixed_components) - len(curve) - arm_count
        # An arm's features are constant within its own nodes, so only shared tiers have them.
        arm_variance = DEFAULTS.arm_feature_variances.get(tier.role, 0) * (spread != 0)
        features = np.repeat(
            [feature_variance / max(effect_count, 1), arm_variance / max(arm_count, 1)],
            [effect_count, arm_count],
        )
        is_deformed = len(self._scales) > 1 and spread is None and tier.role != "root"
        weights = np.concatenate([curve, features, np.multiply(DEFAULTS.deformations, is_deformed)])
        is_reduced = tier.role == "interaction" and spread is None
        return weights * DEFAULTS.interaction_ratio if is_reduced else weights


def _build_trend(bandit: Bandit, span: Range) -> Array:
    """The coefficients of the root's prior mean.

    For a margin or a surplus it scales with the relative width of `span`: demand falls less between
    prices of 90 and 110 than between 10 and 30.
    """
    width = (span.max - span.min) / (abs(span.max) + abs(span.min) or 1)
    scale = DEFAULTS.trend_scales[bandit.reward_type] * (1 if bandit.payoff == "reward" else width)
    return scale * basis.build_parabola(*DEFAULTS.mean_trends[bandit.payoff])


def _fit_shape(target: Array, squares: Array, counts: Array) -> Array:
    """The S with S B S + v S = S A S + v `target`, where v is the strength of `target`."""
    strength = DEFAULTS.shape_strength
    shrunk_counts = counts + strength * np.eye(len(target))
    solution = solve_continuous_lyapunov(shrunk_counts.T, 2 * (squares + strength * target))
    values, vectors = np.linalg.eigh((solution + solution.T) / 2)
    return np.asarray(vectors * values.clip(0, _MAX_FACTOR) @ vectors.T)


@lru_cache(16)
def _get_deformation_covariances(*curve: float) -> Array:
    """Cached, since each round of learning needs them several times for one `curve`."""
    return basis.build_deformation_covariances(np.array(curve))
