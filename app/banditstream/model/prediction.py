"""The posterior of the curves of some contexts, on a range."""

import numpy as np
from msgspec.structs import replace

from banditstream.model import basis
from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, subroutine
from banditstream.model.context_statistics import add_period_covariances, measure_coverage
from banditstream.model.forest import Query
from banditstream.model.model import Model
from banditstream.model.posterior import Curves

_SIZE = basis.SIZE


def build_curves(model: Model, query: Query, indices: Array, features: Array, now: float) -> Curves:
    """`indices` (n,) has each row's context in `query`, and `features` its encoded features."""
    return apply_features(compute_curves(model, query, indices, now), features)


def compute_curves(model: Model, query: Query, indices: Array, now: float) -> Curves:
    """Curves with all `design.size` coefficients, which `apply_features` reduces to the basis'."""
    likelihood = model.get_likelihood()
    means, covariances = model.forest.compute_posteriors(query, now)
    add_period_covariances(model, query, slice(None), covariances)
    coverage = measure_coverage(model, query, indices, now)
    return Curves(likelihood, means, covariances, indices, *coverage)


def apply_features(curves: Curves, features: Array) -> Curves:
    """Each row's curve at its `features` (n, columns), with `basis.SIZE` coefficients."""
    if not features.shape[1]:
        return curves
    row_count = len(features)
    means, covariances = np.empty((row_count, _SIZE)), np.empty((row_count, _SIZE, _SIZE))
    workspace, indices = np.empty((_SIZE, curves.means.shape[1])), np.empty(row_count, np.intp)
    sources = curves.means, curves.covariances, curves.indices
    _apply_features(*sources, features, workspace, means, covariances, indices)
    return replace(curves, means=means, covariances=covariances, indices=indices)


@subroutine
def _project_coefficients(
    vector: Array, features: Array, interaction_size: int, curve: Array
) -> None:
    for index in range(_SIZE):
        curve[index] = vector[index]
    for feature in range(len(features)):
        start = _SIZE + feature * interaction_size
        for index in range(min(interaction_size, _SIZE) if features[feature] else 0):
            curve[index] += features[feature] * vector[start + index]


@in_place_kernel
def _apply_features(
    means: Array,
    covariances: Array,
    indices: Array,
    features: Array,
    half_projected: Array,
    curve_means: Array,
    curve_covariances: Array,
    curve_indices: Array,
) -> None:
    """P m and P C P', where P adds each feature times its interaction terms to the curve's."""
    size = half_projected.shape[1]
    interaction_size = (size - _SIZE) // features.shape[1]
    for row in range(len(indices)):
        curve_indices[row] = row
        values, covariance = features[row], covariances[indices[row]]
        _project_coefficients(means[indices[row]], values, interaction_size, curve_means[row])
        for index in range(_SIZE):
            target = half_projected[index]
            for column in range(size):
                target[column] = covariance[index, column]
            for feature in range(len(values) if index < interaction_size else 0):
                source = covariance[_SIZE + feature * interaction_size + index]
                for column in range(size if values[feature] else 0):
                    target[column] += values[feature] * source[column]
            _project_coefficients(target, values, interaction_size, curve_covariances[row, index])
