"""A generalized linear model whose coefficients have Gaussian priors with learned variances.

The posterior is a variational Gaussian (Opper and Archambeau, 2009): Newton's method, with each
cell's score and information averaged over its predictor's uncertainty. Unlike a Laplace
approximation, its mean reward matches the log's even where rewards are rare. Each effect's variance
follows MacKay's fixed point, with an inverse-gamma prior that keeps it from collapsing to 0.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from banditstream.backtest.reward_model.families import Family, RewardSums
from banditstream.model.arrays import Array
from banditstream.model.compilation import kernel

_MAX_ITERATIONS = 40
_TOLERANCE = 0.03  # root mean square change of the predictors in one step, in their posterior sds
_MAX_STEP = 3.0  # of any cell's predictor
_PRIOR_DEGREES_OF_FREEDOM = 2.0
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


class DesignMatrix(NamedTuple):
    """A sparse matrix with m entries in each of n rows. Both arrays are (n, m)."""

    indices: Array
    values: Array
    column_count: int

    def to_sparse(self) -> sparse.csr_array:
        row_count, entry_count = self.indices.shape
        starts = np.arange(row_count + 1, dtype=np.int32) * entry_count
        entries = self.values.ravel(), self.indices.ravel(), starts
        return sparse.csr_array(entries, (row_count, self.column_count))

    def compute_gram_matrix(self, weights: Array) -> Array:
        """X' diag(`weights`) X."""
        half = np.zeros((self.column_count, self.column_count))
        _add_outer_products(self.indices, self.values, weights, half)
        return np.asarray(half + half.T)


class Regression:
    """`effect_indices` gives each coefficient's index in `prior_sds`.

    The posterior of the coefficients has `mean` and `precision`. For the rows of `design`,
    `cell_means` are the expected rewards, `cell_variances` those of the predictors, and
    `cell_scores` and `cell_information` the log likelihood's slope and curvature in them.
    """

    def __init__(
        self,
        design: DesignMatrix,
        sums: RewardSums,
        family: Family,
        effect_indices: Array,
        prior_sds: Array,
    ) -> None:
        matrix, variances = design.to_sparse(), prior_sds**2
        self.design, self.mean = design, np.zeros(design.column_count)
        predictors, self.cell_variances = np.zeros((2, len(design.indices)))
        for iteration in range(_MAX_ITERATIONS):
            self.cell_means, self.cell_scores, self.cell_information = self._compute_expectations(
                predictors, sums, family
            )
            prior_precisions = 1 / variances[effect_indices]
            self.precision = design.compute_gram_matrix(self.cell_information)
            self.precision[np.diag_indices(design.column_count)] += prior_precisions
            covariance = linalg.inv(self.precision, assume_a="pos", check_finite=False)
            step = covariance @ (matrix.T @ self.cell_scores - prior_precisions * self.mean)
            changes = matrix @ step
            fraction = _MAX_STEP / max(np.abs(changes).max(), _MAX_STEP)
            self.mean += fraction * step
            predictors += fraction * changes

            cell_variances = _compute_quadratic_forms(design.indices, design.values, covariance)
            # Undamped, the variances oscillate where all rewards are 0.
            self.cell_variances = (self.cell_variances + cell_variances) / 2
            determined = np.bincount(effect_indices, 1 - covariance.diagonal() * prior_precisions)
            squares = np.bincount(effect_indices, self.mean**2)
            variances = (squares + _PRIOR_DEGREES_OF_FREEDOM * prior_sds**2) / (
                determined + _PRIOR_DEGREES_OF_FREEDOM
            )
            family.update_dispersion(family.compute_means(predictors), sums, determined.sum())
            if iteration > 2 and np.mean(changes**2 / cell_variances) < _TOLERANCE**2:
                break

    def draw_coefficients(self, count: int, rng: np.random.Generator) -> Array:
        """(coefficients, `count`)."""
        upper = linalg.cholesky(self.precision, check_finite=False)
        noise = rng.standard_normal((count, len(self.mean))).T
        return np.asarray(self.mean[:, None] + linalg.solve_triangular(upper, noise))

    def _compute_expectations(self, predictors: Array, sums: RewardSums, family: Family) -> Array:
        """Each cell's mean reward, score and information, by Gauss-Hermite quadrature."""
        means = family.compute_means(predictors + _NODES[:, None] * np.sqrt(self.cell_variances))
        slopes = family.compute_slopes(means) * sums.exposure
        ratios = slopes / family.compute_variances(means, sums)
        terms = means, ratios * (sums.reward - means * sums.exposure), ratios * slopes
        return np.asarray(_WEIGHTS / _WEIGHTS.sum() @ np.array(terms))


@kernel
def _add_outer_products(indices: Array, values: Array, weights: Array, half: Array) -> None:
    """Add each pair of a row's entries once, so that `half` plus its transpose is the sum."""
    for row in range(len(indices)):
        for first in range(indices.shape[1]):
            index, factor = indices[row, first], weights[row] * values[row, first]
            half[index, index] += factor * values[row, first] / 2
            for second in range(first):
                half[index, indices[row, second]] += factor * values[row, second]


@kernel
def _compute_quadratic_forms(indices: Array, values: Array, matrix: Array) -> Array:
    forms = np.zeros(len(indices))
    for row in range(len(indices)):
        for first in range(indices.shape[1]):
            index = indices[row, first]
            total = matrix[index, index] * values[row, first] / 2
            for second in range(first):
                total += matrix[index, indices[row, second]] * values[row, second]
            forms[row] += 2 * total * values[row, first]
    return forms
