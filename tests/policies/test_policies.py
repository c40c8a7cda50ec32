import numpy as np
import pytest
from learning import (
    NOW,
    build_bandit,
    build_learner,
    compute_marginals,
    make_constraints,
    make_sample,
)
from scipy import integrate, stats

from banditstream.model import basis
from banditstream.policies import POLICIES
from banditstream.policies.gittins import Gittins, compute_gittins_indices
from banditstream.policies.thompson import Thompson
from banditstream.state.queries import build_query, query_curves
from banditstream_schemas import ConfigError

ARMS = ["a", "b", "c"]
STEPS = {"min": 1, "max": 5, "step": 1}
AGE = {"age": {"min": 0, "max": 1}}
MODELS = {
    "beta": {"arms": ARMS, "reward_type": "binary"},
    "arms": {"arms": ARMS, "levels": ["shop"]},
    "linear": {"arms": ARMS, "reward_type": "count", "features": AGE},
    "steps": {"action": STEPS, "reward_type": "binary", "payoff": "margin", "features": AGE},
    "fine steps": {"action": STEPS | {"step": 0.01}, "reward_type": "positive"},
    "continuous": {"action": {"min": 1, "max": 5}, "levels": ["shop"]},
    "log": {"action": {"min": 1, "max": 5, "scale": "log"}, "reward_type": "count"},
}
SUPPORTED_MODELS = {"gittins": {"beta"}, "ucb1": {"beta", "arms"}}


def build_trained_learner(count=30, **settings):
    bandit, rng = build_bandit(**settings), np.random.default_rng(0)
    learner, path = build_learner(bandit), ("here",) * len(bandit.levels)
    features = dict.fromkeys(bandit.features, 0.3)
    actions = rng.choice(ARMS, count).tolist() if bandit.arms else rng.uniform(1, 5, count)
    rewards = rng.integers(2, size=count) + (bandit.reward_type == "positive")
    pairs = zip(actions, rewards, strict=True)
    learner.learn([make_sample(bandit, path, *pair, features=features) for pair in pairs], NOW)
    return learner, make_constraints(bandit, path, features=features, cost=0.5)


def compute_arm_probabilities(policy, outcomes, **settings):
    """The probability of each arm, given its successes and failures."""
    bandit = build_bandit(arms=ARMS, reward_type="binary", policy=policy, **settings)
    learner = build_learner(bandit)
    for arm, (wins, losses) in zip(ARMS, outcomes, strict=True):
        learner.learn([make_sample(bandit, (), arm, y) for y in [1] * wins + [0] * losses], NOW)
    return learner.compute_distribution(
        [make_constraints(bandit)] * 20_000, NOW
    ).probabilities.mean(axis=0)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("policy", POLICIES)
def test_chosen_over_propensity_averages_one_or_the_policy_is_refused(policy, model):
    settings = MODELS[model] | {"policy": policy, "explore_share": 0.3}
    if model not in SUPPORTED_MODELS.get(policy, MODELS):
        with pytest.raises(ConfigError, match=policy):
            build_trained_learner(**settings)
        return
    learner, request = build_trained_learner(**settings)
    actions, propensities = learner.choose([request] * 6000, NOW)
    actions = np.array(actions)
    if model in ("continuous", "log"):  # each stretch of the range is one unit wide
        masks = [(actions >= low) & (actions < low + 1) for low in range(1, 5)]
    elif model == "fine steps":
        masks = [((actions > low) & (actions <= low + 1)) / 100 for low in range(1, 5)]
    else:
        masks = [actions == action for action in (range(1, 6) if model == "steps" else ARMS)]
    for weights in np.array(masks) / propensities:
        assert abs(weights.mean() - 1) < 4 * weights.std() / len(weights) ** 0.5 < 0.3


def test_thompson_matches_the_exact_probability_that_an_arm_is_best():
    outcomes = [(3, 5), (10, 12), (0, 1)]
    distributions = [stats.beta(1 + wins, 1 + losses) for wins, losses in outcomes]

    def compute_probability_best(distribution):
        others = [other for other in distributions if other is not distribution]
        return integrate.quad(
            lambda x: distribution.pdf(x) * others[0].cdf(x) * others[1].cdf(x), 0, 1
        )[0]

    actual = compute_arm_probabilities("thompson", outcomes, exploration=1, explore_share=0.1)
    assert actual == pytest.approx(
        [0.9 * compute_probability_best(distribution) + 0.1 / 3 for distribution in distributions],
        abs=0.01,
    )


@pytest.mark.parametrize("reward_type", ["real", "binary"])
@pytest.mark.parametrize("actions", [{"arms": ARMS}, {"action": STEPS, "payoff": "margin"}])
def test_thompson_draws_from_the_models_marginals(actions, reward_type):
    """test_exactness.py checks the same draws against a dense solve."""
    settings = {"levels": ["shop"], "exploration": 1, "explore_share": 0.1}
    learner, request = build_trained_learner(12, reward_type=reward_type, **settings, **actions)
    model, rng, draw_count = learner.state.model, np.random.default_rng(1), 100_000
    choices = ARMS if "arms" in actions else [1.0, 2.0, 3.0, 4.0, 5.0]
    likelihood, cache = model.get_likelihood(), learner.state.cache
    query = build_query(cache, [(request.path, ())], [ARMS if "arms" in actions else [""]])
    mean, cov = compute_marginals(model, query, NOW)
    if "arms" in actions:
        own_variances = model.forest.compute_arm_covariances(query, NOW).ravel()
        shared_sds = np.sqrt(cov.ravel() - own_variances)
        rows, cov = np.eye(3), np.diag(own_variances) + np.outer(shared_sds, shared_sds)
    else:
        rows, [cov] = basis.evaluate(np.linspace(0, 1, 5)), cov
    noise_variance, degrees_of_freedom = likelihood.noise
    distribution = stats.multivariate_t(
        None, rows @ cov @ rows.T * noise_variance, degrees_of_freedom
    )
    rewards = likelihood.apply_inverse_link(distribution.rvs(draw_count, rng) + rows @ mean.ravel())
    payoffs = rewards * (1 if "arms" in actions else np.array(choices) - 0.5)
    best_probabilities = np.bincount(payoffs.argmax(axis=1), minlength=len(choices)) / draw_count

    chosen = np.array(learner.choose([request] * 30_000, NOW)[0])
    frequencies = [np.mean(chosen == choice) for choice in choices]
    assert frequencies == pytest.approx(0.9 * best_probabilities + 0.1 / len(choices), abs=0.015)
    inspection = learner.inspect(request.path, {}, 0.5, NOW)
    assert inspection.probability_best == pytest.approx(best_probabilities, abs=0.03)


def test_each_index_policy_chooses_its_highest_index():
    outcomes = [(60, 40), (3, 2), (0, 1)]
    assert compute_arm_probabilities("epsilon_greedy", outcomes, epsilon=0.3) == pytest.approx(
        [0.8, 0.1, 0.1]
    )
    assert compute_arm_probabilities("bayes_ucb", outcomes) == pytest.approx([0, 1, 0])
    assert compute_arm_probabilities("bayes_ucb", outcomes, quantile=0.5) == pytest.approx(
        [1, 0, 0]
    )
    assert compute_arm_probabilities("ucb1", outcomes) == pytest.approx([0, 0, 1])
    assert compute_arm_probabilities("gittins", outcomes) == pytest.approx([0, 1, 0])
    assert compute_arm_probabilities("gittins", outcomes, discount=0.1) == pytest.approx([1, 0, 0])
    assert compute_arm_probabilities("uniform", outcomes) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("policy", POLICIES)
def test_arms_with_no_or_one_observation_get_finite_scores(policy):
    """With NaN scores the first arm would always win."""
    first, winner, _ = compute_arm_probabilities(policy, [(0, 1), (1, 0), (0, 1)])
    assert winner == pytest.approx(first) if policy == "uniform" else winner > first + 0.3
    first, _, last = compute_arm_probabilities(policy, [(0, 0), (0, 1), (0, 0)])
    assert first == pytest.approx(last, abs=0.03)
    assert last > 0.3


def test_gittins_indices_equal_the_published_ones():
    """From the test suite of GittinsIndices.jl."""
    a, b = np.array([[1.0, 2, 1, 2, 1], [1, 1, 2, 2, 3]])
    policy = Gittins(build_bandit(arms=ARMS, reward_type="binary", policy="gittins", discount=0.9))
    assert policy.lookup_indices(a, b) == pytest.approx(
        [0.7029, 0.8001, 0.5001, 0.6346, 0.3796], abs=1e-4
    )


def test_the_gittins_table_is_close_between_its_entries():
    a, b = np.exp(np.random.default_rng(0).uniform(0, 7, (2, 200)))
    policy = Gittins(build_bandit(arms=ARMS, reward_type="binary"))
    assert policy.lookup_indices(a, b) == pytest.approx(
        compute_gittins_indices(a, b, 0.99), abs=0.003
    )


@pytest.mark.parametrize("actions", [{}, {"arms": ["a", "b", "c", "d"]}], ids=["range", "arms"])
def test_positive_rewards_of_unknown_size_are_explored(actions):
    bandit = build_bandit(reward_type="positive", **actions)
    probabilities = (
        build_learner(bandit)
        .compute_distribution([make_constraints(bandit)] * 800, NOW)
        .probabilities
    )
    assert probabilities.mean(axis=0).max() < 0.35


@pytest.mark.parametrize("unit", [1, 1000])
def test_an_optimistic_curve_is_higher_by_the_given_sds_at_each_action(unit):
    bandit, rng = build_bandit(), np.random.default_rng(0)
    learner, points = build_learner(bandit), np.linspace(0, 1, 41)
    tried = rng.uniform(0.2, 0.5, 300)
    learner.learn([make_sample(bandit, (), x, unit * rng.normal(x)) for x in tried], NOW)
    curves = query_curves(learner.state.cache, [((), ())], [{}], basis.evaluate(points[None]), NOW)
    mean_curve, optimistic_curve = (
        basis.evaluate(points) @ Thompson(bandit).factorize_curves(curves, sds)[0, -1]
        for sds in (0, 2)
    )
    assert optimistic_curve - mean_curve == pytest.approx(
        2 * learner.predict((), points, {}, NOW).sd, rel=0.15
    )


def test_thompson_prefers_the_more_uncertain_of_two_equal_arms():
    outcomes = [(400, 400), (10, 10), (0, 100)]
    assert compute_arm_probabilities("thompson", outcomes, exploration=1)[1] == pytest.approx(
        0.5, abs=0.02
    )
    assert compute_arm_probabilities("thompson", outcomes)[1] > 0.6
