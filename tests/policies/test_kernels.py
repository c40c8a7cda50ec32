"""The kernels that decide, against NumPy and SciPy."""

import numpy as np
import pytest
from learning import (
    NOW,
    build_bandit,
    build_learner,
    compute_marginals,
    make_constraints,
    make_sample,
    sum_period_covariances,
)
from scipy import stats

from banditstream.model import basis
from banditstream.model.compilation import in_place_kernel
from banditstream.model.lanes import LANE_COUNT, compute_exp, load_lanes, store_lanes
from banditstream.policies import draws
from banditstream.policies.variates import draw_gammas, draw_normals, seed_state
from banditstream.state.queries import build_query, query_arms, query_coefficients

DAY = 86_400
ARMS = ("a", "b", "c")
FEATURES = {"age": {"min": 0, "max": 1}, "device": {"values": ["phone", "desk"]}}
CONTEXTS = [
    (path, (brand,))
    for path in [("0", "1"), ("0", "new"), ("new", "new"), ("1",), ()]
    for brand in [("0",), ("new",), ()]
]


@in_place_kernel
def apply_exp(values):
    for offset in range(0, len(values), LANE_COUNT):
        store_lanes(values, offset, compute_exp(load_lanes(values, offset)))


@in_place_kernel
def fill_variates(shape, state, values):
    for offset in range(0, len(values), LANE_COUNT):
        store_lanes(values, offset, draw_gammas(shape, state) if shape else draw_normals(state))


def test_exp_of_lanes_is_accurate_and_clipped():
    arguments = np.linspace(-80, 80, 1600, dtype=np.float32)
    apply_exp(values := arguments.copy())
    assert values == pytest.approx(np.exp(arguments.clip(-60, 60).astype(float)), rel=1e-5, abs=0)


@pytest.mark.parametrize("shape", [0, 0.3, 1, 7.5, 8, 1e6])
def test_variates_have_their_distribution(shape):
    values = np.empty(320_000, np.float32)
    fill_variates(float(shape), seed_state(np.random.default_rng(0)), values)
    expected = stats.gamma(shape) if shape else stats.norm()
    assert stats.kstest(values, expected.cdf).statistic < 0.005


@pytest.mark.parametrize("min_eigenvalue", [0.1, 0, -1e-6])
def test_the_factor_reproduces_a_covariance_that_is_nearly_definite(min_eigenvalue):
    size, rng = basis.SIZE, np.random.default_rng(0)
    vectors = stats.ortho_group.rvs(size, random_state=rng)
    covariance = vectors * np.maximum(np.linspace(1, -1, size), min_eigenvalue) @ vectors.T
    factors, scratch = np.empty((1, size + 1, size), np.float32), np.empty((size, size))
    means, workspace = np.zeros((1, size)), draws.allocate_workspace()
    draws.factorize_curves(means, covariance[None], 2.0, 0.0, scratch, workspace, factors)
    lower = np.tril(factors[0, :size]) / 2
    assert lower @ lower.T == pytest.approx(covariance, abs=1e-3)


def build_trained_learner(**settings):
    """Crossed hierarchies with features, period effects, and nodes that are due for decay."""
    bandit = build_bandit(levels=["city", "store"], crossed=[["brand"]], half_life="9d", **settings)
    learner, rng = build_learner(bandit), np.random.default_rng(0)
    for now in NOW + DAY * np.arange(4):
        samples, shock = [], rng.normal()
        for city, store, brand, arm in rng.integers(2, size=(60, 4)).tolist():
            path, action = (str(city), str(store)), ARMS[arm] if bandit.arms else rng.random()
            fields = {"features": draw_features(bandit, rng), "crossed": ((str(brand),),)}
            reward = shock + city * arm + store - brand + rng.normal()
            samples.append(make_sample(bandit, path, action, reward, time=now, **fields))
        learner.learn(samples, now)
        learner.fit_prior(now)
    return learner, [draw_features(bandit, rng) for _ in CONTEXTS], now + DAY


def draw_features(bandit, rng):
    values = {"age": rng.random(), "device": str(rng.choice(["phone", "desk"]))}
    return values if bandit.features else {}


@pytest.mark.parametrize("features", [{}, FEATURES])
def test_arm_moments_equal_those_of_the_full_covariances(features):
    learner, values, now = build_trained_learner(arms=ARMS, features=features)
    cache, model = learner.state.cache, learner.state.model
    posterior = query_arms(cache, CONTEXTS, values, [ARMS] * len(CONTEXTS), now)
    query = build_query(cache, CONTEXTS, [ARMS] * len(CONTEXTS))
    means, covariances = compute_marginals(model, query, now)
    own_covariances = model.forest.compute_arm_covariances(query, now)
    own_covariances += sum_period_covariances(model, query, slice(1, 2))
    rows = model.design.build_rows(np.empty(0), model.design.encode_features(values)).repeat(3, 0)
    variances, own_variances = (
        np.vecdot(rows, np.matvec(c, rows)) for c in (covariances, own_covariances)
    )
    assert posterior.mean.ravel() == pytest.approx(np.vecdot(rows, means))
    assert posterior.variance.ravel() == pytest.approx(variances)
    assert posterior.own_variance.ravel() == pytest.approx(np.minimum(own_variances, variances))


def test_curves_equal_the_projected_marginals():
    learner, values, now = build_trained_learner(features=FEATURES)
    cache, model = learner.state.cache, learner.state.model
    curves = query_coefficients(cache, CONTEXTS, values, now)
    query = build_query(cache, CONTEXTS, [[""]] * len(CONTEXTS))
    means, covariances = compute_marginals(model, query, now)
    positions = np.full(len(CONTEXTS), 0.3)
    rows = model.design.build_rows(positions, model.design.encode_features(values))
    point = basis.evaluate(positions[:1])[0]
    assert curves.means @ point == pytest.approx(np.vecdot(rows, means))
    expected = np.vecdot(rows, np.matvec(covariances, rows))
    assert curves.covariances @ point @ point == pytest.approx(expected)


def test_eight_equal_requests_share_their_draws():
    bandit = build_bandit(reward_type="binary")
    table = (
        build_learner(bandit)
        .compute_distribution([make_constraints(bandit)] * 9, NOW)
        .probabilities
    )
    assert (table[:8] == table[0]).all()
    assert (table[8] != table[0]).any()
