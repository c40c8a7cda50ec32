"""One bandit's additive model: its trees, the samples of its cells, and its hyperparameters."""

import math

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.design import Design
from banditstream.model.effects import MAIN_TREE, Effects
from banditstream.model.evidence import SAMPLE_COUNT, EvidenceLayout
from banditstream.model.forest import Forest
from banditstream.model.hyperparameters import Hyperparameters
from banditstream.model.likelihoods import LIKELIHOODS, Likelihood, Noise
from banditstream.model.periods import PeriodEffects, build_offset_table, find_period_offsets
from banditstream.model.prior import PriorFamily
from banditstream.model.provisional import ProvisionalSamples
from banditstream.model.row_pool import RowPool
from banditstream.model.samples import (
    BLOCK_WEIGHTS,
    WEIGHT,
    Rows,
    list_block_exponents,
    list_row_exponents,
)
from banditstream_schemas import Bandit, ConfigError, Prior
from banditstream_schemas.values import MAX_POSITIONS

MIN_DEGREES_OF_FREEDOM = 4.0  # below this, the last estimate of the noise makes up the difference


def is_bernoulli(bandit: Bandit) -> bool:
    """Whether the bandit's arms have Beta posteriors."""
    is_plain = not (bandit.action or bandit.all_levels or bandit.features or bandit.arm_features)
    return is_plain and bandit.reward_type == "binary"


class Model:
    """`rows`, `blocks` and `provisional` have the samples of each cell in `forest`, by slot.

    Gaussian targets are measured from `target_offset`, a typical one, so that rounding does not
    hide their noise.
    """

    def __init__(
        self, bandit: Bandit, hyperparameters: Hyperparameters, target_offset: float
    ) -> None:
        _validate_prior(bandit)
        self.bandit, self.design, self.effects = bandit, Design(bandit), Effects(bandit)
        self.likelihood_type = LIKELIHOODS[bandit.reward_type]
        self.is_gaussian, self.is_bernoulli = self.likelihood_type.is_gaussian, is_bernoulli(bandit)
        self.family = PriorFamily(bandit, self.design, self.effects, is_flat=self.is_gaussian)
        self.has_drift = bandit.detect_changes and bandit.half_life < math.inf
        is_fixed = bool(bandit.prior.beta) if self.is_bernoulli else self.family.is_fixed
        self.has_periods = self.has_drift or not is_fixed
        self.layout = EvidenceLayout(self.design.size, has_range=bandit.action is not None)
        self.forest = Forest(self.effects, self.layout, bandit.half_life)
        self.root = self.forest.roots[MAIN_TREE]
        self.target_offset = target_offset
        self.rows = RowPool(list_row_exponents(self.design.column_count), [WEIGHT])
        self.blocks = RowPool(list_block_exponents(self.layout.width), BLOCK_WEIGHTS)
        default = np.array([bandit.default_reward or 0.0])
        self.provisional = ProvisionalSamples(
            self.design.column_count,
            bandit.reward_window,
            self.likelihood_type.compute_targets(default, np.ones(1)).item(),
        )
        self.pools = self.rows, self.blocks, self.provisional.pool
        self.set_hyperparameters(hyperparameters)

    @property
    def has_samples(self) -> bool:
        return bool(self.forest.nodes.incoming[self.root, SAMPLE_COUNT])

    def set_hyperparameters(self, hyperparameters: Hyperparameters) -> None:
        """A node's message uses the new prior from the next time that it is propagated."""
        self.hyperparameters = hyperparameters
        is_current = hyperparameters.settings == self.family.settings
        self.tiers = (is_current and hyperparameters.tiers) or self.family.default
        self.periods: PeriodEffects | None = hyperparameters.periods if self.has_periods else None
        fitted_effects = hyperparameters.position_effects
        self.position_effects = np.pad(
            [0.0, *fitted_effects], (0, MAX_POSITIONS - 1 - len(fitted_effects)), "edge"
        )
        self._offset_table = build_offset_table(self.periods)
        self._likelihood = self.likelihood_type(hyperparameters.likelihood)
        self.forest.set_prior(self.tiers.covariances, self.family.mean.copy(), self.family.is_flat)

    def get_likelihood(self) -> Likelihood:
        """The likelihood with the current noise estimate. It also rescales the prior mean to it."""
        if not self.is_gaussian:
            return self._likelihood
        noise = self._estimate_noise()
        np.multiply(self.family.mean, noise.scale**0.5, out=self.forest.prior.mean)
        return self.likelihood_type(self.hyperparameters.likelihood, noise, self.target_offset)

    def get_beta_prior(self) -> tuple[float, float]:
        return self.bandit.prior.beta or self.hyperparameters.beta

    def describe_prior(self) -> Prior:
        if self.is_bernoulli:
            return Prior(beta=self.get_beta_prior())
        return self.family.describe(self.tiers)

    def find_groups(self, anchors: Array) -> Array:
        """(groupings, n): the root, and each grouping's node above `anchors` or else SENTINEL."""
        groups = [np.full(len(anchors), self.root)]
        for tree, path_length in self.effects.groupings:
            depth = path_length + self.effects.trees[tree].has_arms
            groups.append(self.forest.find_ancestors(anchors[:, tree], depth))
        return np.array(groups)

    def get_period_offsets(self, cells: Array, rows: Rows) -> tuple[Array, Array]:
        """For each row or block of `cells`, its offset's coefficients and its retention.

        The offset is that of its period, plus the effect of its position in a list.
        """
        nodes = self.forest.nodes
        offsets, retention = find_period_offsets(
            *self._offset_table, nodes.parents, nodes.identifier, cells, *rows
        )
        if self.hyperparameters.position_effects:
            offsets[:, 0] += self.position_effects[rows.get_list_positions()]
        return offsets, retention

    def _estimate_noise(self) -> Noise:
        """scale = S / d, for the penalized sum of squared residuals S and its degrees of freedom d.

        The flat prior of the constant takes one from d. A prior guess fills d up to
        MIN_DEGREES_OF_FREEDOM.
        """
        squares, freedom = self.forest.get_residual_squares()
        squares += self.periods.penalty if self.periods else 0
        freedom = max(freedom - 1, 0)
        if (missing := MIN_DEGREES_OF_FREEDOM - freedom) > 0:
            measured = squares / freedom if freedom >= 0.5 else 0
            unit = abs(self.target_offset) if self.bandit.reward_type == "real" else 1
            squares += missing * (self.hyperparameters.noise or measured or unit**2 or 1)
            freedom = MIN_DEGREES_OF_FREEDOM
        return Noise(max(squares / freedom, (1e-12 * self.target_offset) ** 2 + 1e-60), freedom)


def _validate_prior(bandit: Bandit) -> None:
    prior = bandit.prior
    if prior.beta and not is_bernoulli(bandit):
        raise ConfigError("`prior.beta` needs arms, a `binary` reward, no levels and no features")
    if prior.spread and is_bernoulli(bandit):
        raise ConfigError("`prior.spread` does not apply to plain `binary` arms; use `prior.beta`")
    if (prior.kernel or prior.length_scale) and not bandit.action:
        raise ConfigError("`prior.kernel` and `prior.length_scale` need an `action` range")
