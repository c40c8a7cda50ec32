"""The posterior of the expected rewards of k actions in each of n rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
from msgspec import Struct
from scipy.special import betaincinv, ndtri, stdtrit

from banditstream.model.arrays import Array, compute_quadratic_forms
from banditstream.model.likelihoods import Likelihood


class Posterior(Protocol):
    def compute_moments(self) -> tuple[Array, Array]:
        """The mean and sd of each expected reward, (n, k)."""
        ...

    def compute_means(self) -> Array:
        """The same means, faster and a little less exactly."""
        ...

    def compute_quantiles(self, level: float) -> Array: ...

    def compute_log_density(self, rewards: Array, exposures: Array) -> Array: ...


class GaussianPosterior:
    """The values of f are jointly Gaussian. `variance` is in units of the noise variance."""

    likelihood: Likelihood
    mean: Array
    variance: Array

    def compute_moments(self) -> tuple[Array, Array]:
        return self.likelihood.compute_moments(self.mean, self.variance)

    def compute_means(self) -> Array:
        return self.likelihood.compute_means(self.mean, self.variance)

    def compute_quantiles(self, level: float) -> Array:
        scale, freedom = self.likelihood.noise
        score = stdtrit(freedom, level) if self.likelihood.is_gaussian else ndtri(level)
        values = self.mean + score * np.sqrt(self.variance * scale)
        return self.likelihood.apply_inverse_link(values)

    def compute_log_density(self, rewards: Array, exposures: Array) -> Array:
        return self.likelihood.compute_log_density(rewards, exposures, self.mean, self.variance)


class Curves(Struct, gc=False):
    """The posterior of m distinct curves, and what the data of n rows covers."""

    likelihood: Likelihood
    means: Array  # (m, basis.SIZE), of the coefficients
    covariances: Array
    indices: Array  # (n,): each row's curve
    sample_weights: Array  # (n,): of the context's own samples
    tried_intervals: Array  # (n, 2), as positions
    total_weight: float  # of all the bandit's samples


class CurvePosterior(GaussianPosterior):
    """Along a range. `get_basis` gives the basis at the actions: (n, k, size) or (1, k, size)."""

    def __init__(self, curves: Curves, get_basis: Callable[[], Array]) -> None:
        self.likelihood, self.curves, self._get_basis = curves.likelihood, curves, get_basis

    @cached_property
    def mean(self) -> Array:  # type: ignore[override]
        return np.asarray(np.matvec(self._basis, self.curves.means[self.curves.indices]))

    @cached_property
    def variance(self) -> Array:  # type: ignore[override]
        covariances, indices = self.curves.covariances, self.curves.indices
        if len(self._basis) == len(indices):
            return compute_quadratic_forms(self._basis, covariances[indices])
        # With the same actions in all rows, one matrix product serves all curves.
        [rows], width = self._basis, covariances[0].size
        products = (rows[:, :, None] * rows[:, None]).reshape(-1, width)
        return np.asarray(np.maximum(covariances.reshape(-1, width) @ products.T, 0)[indices])

    @cached_property
    def _basis(self) -> Array:
        return self._get_basis()


class ArmCounts:
    """(n, k): the decayed number of each context's own samples of an arm, and their rewards."""

    sample_weights: Array
    reward_sums: Array


class GaussianArmPosterior(GaussianPosterior, ArmCounts):
    """Each arm has `own_variance` of its `variance`, and shares the rest with the other arms.

    `exposed_variance` is the largest product, over the nodes from the root to the context, of a
    node's samples of all arms and this arm's own variance there. `fields` (6, n, k) stacks them.
    """

    def __init__(self, likelihood: Likelihood, fields: Array) -> None:
        self.likelihood, self.sample_weights, self.reward_sums = likelihood, fields[0], fields[1]
        self.mean, self.variance = fields[2], fields[3]
        self.own_variance, self.exposed_variance = fields[4], fields[5]

    def add_offsets(self, offsets: Array) -> None:
        """Add to f in each row."""
        self.mean = self.mean + offsets[:, None]


class BetaPosterior(ArmCounts):
    """Bernoulli arms, each Beta(`a`, `b`)."""

    def __init__(self, fields: Array) -> None:
        self.sample_weights, self.reward_sums = fields[0], fields[1]
        self.a, self.b = fields[2], fields[3]

    def add_offsets(self, offsets: Array) -> None:
        """Add to the log odds in each row."""
        self.a = self.a * np.exp(offsets)[:, None]

    def compute_moments(self) -> tuple[Array, Array]:
        size = self.a + self.b
        return self.a / size, np.sqrt(self.a * self.b / (size + 1)) / size

    def compute_means(self) -> Array:
        return np.asarray(self.a / (self.a + self.b))

    def compute_quantiles(self, level: float) -> Array:
        return np.asarray(betaincinv(self.a, self.b, level))

    def compute_log_density(self, rewards: Array, exposures: Array) -> Array:
        return np.asarray(np.log(np.where(rewards, self.a, self.b) / (self.a + self.b)))
