"""What the model needs of a likelihood."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import subroutine
from banditstream.model.samples import TERM_COUNT, Rows
from banditstream.model.trimming import TrimmedSum

MAX_EXPONENT = 60.0  # exp of this, times any price, still fits a 32-bit float
MAX_VARIANCE = 4.0  # of f under a site; the quadrature is too coarse for more
_MAX_TARGET_DISTANCE = 20.0
_MAX_STEP = 1.5  # of the f at which a site is fitted


class Noise(NamedTuple):
    """The Inverse-Gamma posterior of the noise variance, which is the unit of all covariances."""

    scale: float = 1.0
    degrees_of_freedom: float = math.inf

    @property
    def variance(self) -> float:
        return self.scale / (1 - 2 / self.degrees_of_freedom)


class Sites(NamedTuple):
    """For each row, the Gaussian observation of f that approximates its samples' likelihood.

    `influence` is below 1 for an outlier. `deviations` ranks the rows that could be outliers, and
    is NaN for others.
    """

    precisions: Array
    targets: Array
    influence: Array
    deviations: Array | None = None

    def select(self, rows: Array) -> Sites:
        deviations = None if self.deviations is None else self.deviations[rows]
        return Sites(self.precisions[rows], self.targets[rows], self.influence[rows], deviations)


@dataclass(frozen=True)
class Likelihood:
    """Means and variances in the arguments are those of f, which is measured from `target_offset`.

    `parameters` is what `estimate_parameters` last returned.
    """

    is_gaussian: ClassVar[bool] = False

    parameters: tuple[float, float] | None = None
    noise: Noise = Noise()  # noqa: RUF009
    target_offset: float = 0.0

    @staticmethod
    def compute_targets(rewards: Array, exposures: Array) -> Array:
        return rewards

    def apply_inverse_link(self, values: Array) -> Array:
        """The expected reward, given f."""
        raise NotImplementedError

    def compute_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The mean and sd of the expected reward."""
        raise NotImplementedError

    def compute_means(self, mean: Array, variance: Array) -> Array:
        """The same means, perhaps faster and a little less exactly."""
        return self.compute_moments(mean, variance)[0]

    def compute_log_density(
        self, rewards: Array, exposures: Array, mean: Array, variance: Array
    ) -> Array:
        """The log density of `rewards` under the posterior predictive distribution."""
        raise NotImplementedError

    def compute_information(self, values: Array) -> Array | float:
        """The precision that one sample adds, given f."""
        return 1.0

    def fit_sites(self, rows: Rows, mean: Array, variance: Array) -> Sites:
        """A site for each row, from the `mean` and `variance` (n,) of its f. Sets its CENTER."""
        raise NotImplementedError

    def compute_terms(
        self, rows: Array, sites: Sites, mean: Array, variance: Array
    ) -> tuple[list[Array], Array]:
        """Each row's scores, and its TERM_COUNT terms of the sums for `estimate_parameters`.

        There is one `TrimmedSum` of the terms for each list of scores.
        """
        return [], np.zeros((len(rows), TERM_COUNT))

    def estimate_parameters(self, statistics: list[TrimmedSum]) -> tuple[float, float] | None:
        return None

    def measure_change(self, parameters: tuple[float, float] | None) -> float:
        """How far new `parameters` are from the present ones, as a fraction."""
        return 0.0


@subroutine
def move_center(center: float, mean: float, first_center: float) -> float:
    """A row's next CENTER: a bounded step toward `mean`, for a stable Newton's method."""
    moved = center + min(max(mean - center, -_MAX_STEP), _MAX_STEP)
    return clip_exponent(first_center if math.isnan(center) else moved)


@subroutine
def clip_exponent(value: float) -> float:
    return min(max(value, -MAX_EXPONENT), MAX_EXPONENT)


@subroutine
def build_newton_site(center: float, score: float, information: float) -> tuple[float, float]:
    """The precision p and the target `center` + `score` / p of a Newton step.

    p is `information`, raised where the step would exceed _MAX_TARGET_DISTANCE.
    """
    precision = max(information, abs(score) / _MAX_TARGET_DISTANCE + 1e-100)
    return precision, center + score / precision


def compute_exp(values: Array) -> Array:
    return np.asarray(np.exp(values.clip(-MAX_EXPONENT, MAX_EXPONENT)))


def compute_lognormal_moments(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The mean m = exp(`mean` + `variance` / 2) of exp(f), and its sd m sqrt(e^`variance` - 1)."""
    average = compute_exp(mean + variance / 2)
    return average, average * np.sqrt(np.expm1(np.minimum(variance, MAX_EXPONENT)))
