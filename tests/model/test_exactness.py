"""The tree against one joint regression on the stacked design."""

import bayesianbandits
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from learning import (
    NOW,
    build_bandit,
    build_learner,
    compute_marginals,
    make_constraints,
    make_sample,
)
from scipy import stats
from scipy.linalg import block_diag, solve

from banditstream.model import basis
from banditstream.state.queries import build_query

FEATURES = {"age": {"min": 0, "max": 1}, "device": {"values": ["phone", "desk"]}}


class Stacked:
    """A random hierarchy, its samples, and a column for every coefficient of every node."""

    def __init__(self, seed, depth, arms=False, features=False, kernel="rbf", count=40, **settings):
        rng = np.random.default_rng(seed)
        levels = list("abc"[:depth])
        prior = {"spread": {name: rng.uniform(0.2, 2) for name in ["root", *levels]}}
        if not arms:
            prior |= {"kernel": kernel, "length_scale": rng.uniform(0.15, 0.6)}
        self.arms = ["x", "y", "z"] if arms else [""]
        self.bandit = build_bandit(
            levels=levels,
            prior=prior,
            **settings,
            features=FEATURES if features else {},
            **({"arms": self.arms} if arms else {}),
        )
        self.samples = [
            make_sample(
                self.bandit,
                tuple(map(str, rng.integers(2, size=max(rng.integers(depth + 1, size=2))))),
                str(rng.choice(self.arms)) if arms else rng.random(),
                rng.normal(7, 4),
                features={"age": rng.random(), "device": rng.choice(["phone", "desk"])},
            )
            for _ in range(count)
        ]
        self.learner = build_learner(self.bandit)
        self.model = self.learner.state.model
        for batch in np.array_split(np.arange(count), rng.integers(1, 6)):
            self.learner.learn([self.samples[index] for index in batch], NOW)

        self.paths = {sample.path[:n] for sample in self.samples for n in range(depth + 1)}
        self.paths = sorted(self.paths | {(("new",) * depth)[:n] for n in range(depth + 1)})
        self.nodes = [None] * arms + [(path, arm) for path in self.paths for arm in self.arms]
        tiers = [len(node[0]) + arms if node else 0 for node in self.nodes]
        self.prior = block_diag(*self.model.tiers.covariances[tiers])
        self.design = np.array([self.build_row(t.path, t.action, t.features) for t in self.samples])
        self.rewards = np.array([sample.reward for sample in self.samples])

    def build_lineage_matrix(self, path, arm):
        """From all coefficients to those of a node."""
        ancestors = {None, *((path[:n], arm) for n in range(len(path) + 1))}
        return np.kron([node in ancestors for node in self.nodes], np.eye(self.model.design.size))

    def build_row(self, path, action, features):
        design, arm = self.model.design, action if isinstance(action, str) else ""
        row = design.build_rows(
            np.array([0.0 if arm else action]), design.encode_features([features])
        )
        return row[0] @ self.build_lineage_matrix(path, arm)

    def solve(self):
        """Generalised least squares for the flat constant, and kriging for the rest."""
        x, y, prior = self.design, self.rewards, self.prior
        weights = np.linalg.inv(x @ prior @ x.T + np.eye(len(y)))
        constant = weights.sum(axis=0) @ y / weights.sum()
        gain = prior @ x.T @ weights
        loading = np.eye(len(prior))[0] - gain.sum(axis=1)
        mean = gain @ y + loading * constant
        cov = prior - gain @ x @ prior + np.outer(loading, loading) / weights.sum()
        return mean, cov, (y - constant) @ weights @ (y - constant)


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.integers(0, 3),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["rbf", "matern"]),
)
def test_tree_equals_a_dense_solve(seed, depth, arms, features, kernel):
    case = Stacked(seed, depth, arms, features, kernel)
    mean, cov, squares = case.solve()
    model = case.model
    for path in case.paths:
        query = build_query(case.learner.state.cache, [(path, ())], [case.arms])
        actual = compute_marginals(model, query, NOW)
        actual.mean[:, 0] += model.target_offset
        for index, arm in enumerate(case.arms):
            lineage = case.build_lineage_matrix(path, arm)
            assert np.abs(actual.mean[index] - lineage @ mean).max() < 1e-9
            assert np.abs(actual.covariance[index] - lineage @ cov @ lineage.T).max() < 1e-9
    noise = model.get_likelihood().noise
    assert noise.degrees_of_freedom == pytest.approx(len(case.samples) - 1, abs=1e-9)
    assert noise.scale * noise.degrees_of_freedom == pytest.approx(squares, rel=1e-9)


def test_thompson_draws_from_the_dense_posterior():
    grid = {"min": 0, "max": 1, "step": 0.25}
    case = Stacked(3, 2, action=grid, exploration=1, explore_share=0)
    (mean, cov, squares), degrees_of_freedom, path = case.solve(), len(case.samples) - 1, ()
    actions = np.linspace(0, 1, 5)
    rows = np.array([case.build_row(path, action, {}) for action in actions])
    dense = stats.multivariate_t(
        rows @ mean, rows @ cov @ rows.T * squares / degrees_of_freedom, degrees_of_freedom
    )
    expected = np.bincount(dense.rvs(100_000, 0).argmax(axis=1), minlength=5) / 100_000
    chosen = np.array(case.learner.choose([make_constraints(case.bandit, path)] * 30_000, NOW)[0])
    assert expected.max() < 0.8
    assert (chosen[:, None] == actions).mean(axis=0) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("arms", [False, True])
@pytest.mark.parametrize("features", [False, True])
def test_predictions_equal_bayesianbandits(arms, features):
    case = Stacked(1, 2, arms, features)
    values, vectors = np.linalg.eigh(case.prior)
    whitening = np.column_stack([1e5 * np.eye(len(values))[0], vectors * np.sqrt(values.clip(0))])
    peer = bayesianbandits.NormalInverseGammaRegressor(lam=1.0, a=1e-12, b=1e-12)
    peer.fit(case.design @ whitening, case.rewards)
    # A flat constant costs the noise one degree of freedom; the peer's wide one does not.
    degrees_of_freedom = 2 * peer.a_ - 1
    learner = build_learner(case.bandit)
    learner.learn(case.samples, NOW)
    query_features = {"age": 0.3, "device": "desk"}
    actions = case.arms if arms else [0.0, 0.37, 1.0]
    for path in case.paths:
        rows = (
            np.array([case.build_row(path, action, query_features) for action in actions])
            @ whitening
        )
        variance = np.diag(rows @ solve(peer.cov_inv_, rows.T, assume_a="pos"))
        curve = learner.predict(path, actions, query_features, NOW)
        assert curve.mean == pytest.approx(peer.predict(rows), abs=1e-8)
        assert curve.sd**2 == pytest.approx(
            variance * 2 * peer.b_ / (degrees_of_freedom - 2), rel=1e-8
        )

        scale = np.sqrt((1 + variance) * 2 * peer.b_ / degrees_of_freedom)
        test_samples = [
            make_sample(case.bandit, path, action, 9, features=query_features) for action in actions
        ]
        expected = stats.t.logpdf(9, degrees_of_freedom, curve.mean, scale)
        assert learner.compute_log_likelihoods(test_samples, NOW) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "length_scale", "error"),
    [("rbf", 0.3, 1e-3), ("rbf", 0.15, 0.01), ("matern", 0.3, 0.02)],
)
def test_the_basis_follows_the_kernels(family, length_scale, error):
    from sklearn.gaussian_process.kernels import RBF, Matern

    points = np.linspace(0, 1, 41)
    exact = RBF(length_scale) if family == "rbf" else Matern(length_scale, nu=1.5)
    features = basis.evaluate(points)
    approximation = features @ basis.build_covariance(family, length_scale) @ features.T
    assert np.abs(approximation - exact(points[:, None])).max() < error


def test_bernoulli_arms_are_exactly_beta():
    bandit = build_bandit(arms=["a", "b"], reward_type="binary", prior={"beta": [2, 5]})
    learner = build_learner(bandit)
    learner.learn([make_sample(bandit, (), "a", reward) for reward in (1, 1, 1, 0)], NOW)
    inspection = learner.inspect((), {}, None, NOW)
    exact = stats.beta([5, 2], [6, 5])
    assert learner.predict((), ["a", "b"], {}, NOW).sd == pytest.approx(exact.std())
    assert inspection.reward.mean == pytest.approx(exact.mean())
    assert inspection.reward.low == pytest.approx(exact.ppf(0.05))


@pytest.mark.parametrize("reward_type", ["binary", "count"])
def test_pseudo_observations_are_close_to_the_true_posterior(reward_type):
    """One arm in one context has one unknown, whose posterior can be integrated."""
    prior = {"spread": {"root": 1, "a": 1}}
    bandit = build_bandit(arms=["x"], levels=["a"], reward_type=reward_type, prior=prior)
    learner = build_learner(bandit)
    rewards = [0] * 20 + [1] + [0] * 9 + [1] * 3 + [0] * 27
    for reward in rewards:
        learner.learn([make_sample(bandit, ("here",), "x", reward, exposure=2.0)], NOW)
        learner.maintain(NOW)
    values = np.linspace(-12, 6, 4000)
    rates = 1 / (1 + np.exp(-values)) if reward_type == "binary" else np.exp(values)
    distribution = stats.bernoulli(rates) if reward_type == "binary" else stats.poisson(2 * rates)
    density = stats.norm.pdf(values, 0, 5**0.5) * distribution.pmf(np.array(rewards)[:, None]).prod(
        axis=0
    )
    mean = np.average(rates, weights=density)
    curve = learner.predict(("here",), ["x"], {}, NOW)
    assert curve.mean[0] == pytest.approx(mean, rel=0.02)
    assert curve.sd[0] == pytest.approx(np.cov(rates, aweights=density, ddof=0) ** 0.5, rel=0.1)
    test_samples = [make_sample(bandit, ("here",), "x", 1, exposure=2.0)]
    probability = np.average(distribution.pmf(1), weights=density)
    assert np.exp(learner.compute_log_likelihoods(test_samples, NOW)[0]) == pytest.approx(
        probability, rel=0.02
    )
