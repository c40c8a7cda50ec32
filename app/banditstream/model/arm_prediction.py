"""The posterior of the arms of some contexts."""

from typing import NamedTuple

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, subroutine
from banditstream.model.context_statistics import (
    add_period_covariances,
    compute_slot_decay,
    find_ancestor,
    get_own_statistics,
)
from banditstream.model.design import Design
from banditstream.model.effects import ARM_GROUPING, MAIN_TREE
from banditstream.model.evidence import FAILURES, REWARD_SUM, SUCCESSES, WEIGHT_SUM
from banditstream.model.forest import Forest, Query
from banditstream.model.likelihoods import Likelihood
from banditstream.model.model import Model
from banditstream.model.nodes import SENTINEL
from banditstream.model.posterior import BetaPosterior, GaussianArmPosterior

_ARM_GROUPING = slice(ARM_GROUPING, ARM_GROUPING + 1)


class ArmMoments(NamedTuple):
    """The coefficients' moments and the scalar statistics, with a row for each context and arm."""

    statistics: Array
    means: Array
    covariances: Array
    own_covariances: Array
    exposed_variances: Array


def build_arm_posterior(
    model: Model, query: Query, arm_count: int, indices: Array, features: Array, now: float
) -> GaussianArmPosterior | BetaPosterior:
    """`query` has `arm_count` rows for each context, and `indices` (n,) has each row's context.

    `features` is (n, 1, columns), or (n, `arm_count`, columns) if they differ between arms.
    """
    if model.is_bernoulli:
        statistics = get_own_statistics(model, query, now)
        drift, fields = np.zeros((len(statistics), 1, 1)), np.empty((4, len(indices), arm_count))
        add_period_covariances(model, query, _ARM_GROUPING, drift)
        prior_a, prior_b = model.get_beta_prior()
        _fill_beta_fields(statistics, drift, float(prior_a), float(prior_b), indices, fields)
        return BetaPosterior(fields)

    likelihood = model.get_likelihood()
    moments = compute_arm_moments(model, query, arm_count, now)
    return build_gaussian_arms(model.design, likelihood, moments, arm_count, indices, features)


def compute_arm_moments(model: Model, query: Query, arm_count: int, now: float) -> ArmMoments:
    """Call `model.get_likelihood` first: it scales the prior mean."""
    statistics, forest = get_own_statistics(model, query, now), model.forest
    means, covariances = forest.compute_posteriors(query, now)
    own_covariances = forest.compute_arm_covariances(query, now)
    add_period_covariances(model, query, slice(None), covariances)
    add_period_covariances(model, query, _ARM_GROUPING, own_covariances)
    exposed = _compute_exposed_variances(forest, query, arm_count, now)
    return ArmMoments(statistics, means, covariances, own_covariances, exposed)


def build_gaussian_arms(
    design: Design,
    likelihood: Likelihood,
    moments: ArmMoments,
    arm_count: int,
    indices: Array,
    features: Array,
) -> GaussianArmPosterior:
    fields = np.empty((6, len(indices), arm_count))
    _fill_gaussian_fields(*moments, indices, features, fields)
    posterior = GaussianArmPosterior(likelihood, fields)
    if design.arm_encoder.width:
        # The coefficients of `arm_features` are shared, but their errors differ between arms and
        # can change the ranking. So only the smallest shared variance of a row counts as common.
        shared_variance = posterior.variance - posterior.own_variance
        posterior.own_variance[:] = posterior.variance - shared_variance.min(axis=1, keepdims=True)
    return posterior


def _compute_exposed_variances(forest: Forest, query: Query, arm_count: int, now: float) -> Array:
    """For each row of `query`, its `exposed_variance` over the nodes of the main tree.

    Those nodes must be solved for `now`.
    """
    nodes, exposed = forest.nodes, np.zeros(len(query.cells))
    _fill_exposed_variances(
        nodes.rank,
        nodes.parents,
        nodes.gain,
        nodes.covariance,
        nodes.incoming,
        nodes.time,
        forest.prior.cumulative,
        float(now),
        forest.half_life,
        query.anchors,
        query.depths,
        np.empty(arm_count),
        exposed,
    )
    return exposed


@in_place_kernel
def _fill_beta_fields(
    statistics: Array, drift: Array, prior_a: float, prior_b: float, indices: Array, fields: Array
) -> None:
    """Write the `fields` (4, n, arms) of a `BetaPosterior`.

    The variance of the log odds is about 1 / a + 1 / b. Dividing a and b by 1 + d a b / (a + b)
    adds the variance d of the `drift` to it.
    """
    for row in range(len(indices)):
        for arm in range(fields.shape[2]):
            entry = indices[row] * fields.shape[2] + arm
            a = max(statistics[entry, SUCCESSES], 0.0) + prior_a
            b = max(statistics[entry, FAILURES], 0.0) + prior_b
            shrinkage = 1 / (1 + max(drift[entry, 0, 0], 0.0) * a * b / (a + b))
            fields[0, row, arm] = statistics[entry, WEIGHT_SUM]
            fields[1, row, arm] = statistics[entry, REWARD_SUM]
            fields[2, row, arm], fields[3, row, arm] = a * shrinkage, b * shrinkage


@subroutine
def _compute_variance(covariance: Array, features: Array) -> float:
    """x'Cx for the regressors x = (1, features), and at least 0."""
    total = covariance[0, 0]
    for index in range(len(features)):
        half_row = covariance[index + 1, 0] + covariance[index + 1, index + 1] / 2 * features[index]
        for column in range(index):
            half_row += covariance[index + 1, column + 1] * features[column]
        total += 2 * half_row * features[index]
    return float(max(total, 0.0))


@in_place_kernel
def _fill_gaussian_fields(
    statistics: Array,
    means: Array,
    covariances: Array,
    own_covariances: Array,
    exposed: Array,
    indices: Array,
    features: Array,
    fields: Array,
) -> None:
    """Write the `fields` (6, n, arms) of a `GaussianArmPosterior`: x'm and x'C x for each arm."""
    arm_count = fields.shape[2]
    for row in range(len(indices)):
        start, total_weight = indices[row] * arm_count, 0.0
        for arm in range(arm_count):
            total_weight += statistics[start + arm, WEIGHT_SUM]
        for arm in range(arm_count):
            entry = start + arm
            mean, columns = means[entry, 0], features[row, min(arm, features.shape[1] - 1)]
            for index in range(len(columns)):
                mean += means[entry, index + 1] * columns[index]
            variance = _compute_variance(covariances[entry], columns)
            own_variance = _compute_variance(own_covariances[entry], columns)
            fields[0, row, arm] = statistics[entry, WEIGHT_SUM]
            fields[1, row, arm] = statistics[entry, REWARD_SUM]
            fields[2, row, arm], fields[3, row, arm] = mean, variance
            fields[4, row, arm] = min(own_variance, variance)
            fields[5, row, arm] = max(exposed[entry], total_weight * own_variance)


@in_place_kernel
def _fill_exposed_variances(
    ranks: Array,
    parents: Array,
    gains: Array,
    covariances: Array,
    incoming: Array,
    times: Array,
    cumulative: Array,
    now: float,
    half_life: float,
    anchors: Array,
    depths: Array,
    variances: Array,
    exposed: Array,
) -> None:
    """`exposed` = the maximum over depths of v times the weight of all arms' samples there.

    v is the variance of the arm's constant, without features: its conditional variance, plus the
    squared gain times the parent's v.
    """
    arm_count, prior_variances = len(variances), cumulative[MAIN_TREE, :, 0, 0]
    for start in range(0, len(exposed), arm_count):
        for depth in range(1, depths[start, MAIN_TREE] + 1):
            weight = 0.0
            for arm in range(arm_count):
                node = find_ancestor(ranks, parents, anchors[start + arm, MAIN_TREE], depth)
                variance = variances[arm] if depth > 1 else 0.0
                if node == SENTINEL:
                    variances[arm] = variance + prior_variances[depth] - prior_variances[depth - 1]
                else:
                    variances[arm] = covariances[node, 0, 0] + gains[node, 0, 0] ** 2 * variance
                    weight += incoming[node, WEIGHT_SUM] * compute_slot_decay(
                        times, node, now, half_life
                    )
            for arm in range(arm_count):
                exposed[start + arm] = max(exposed[start + arm], weight * variances[arm])
