"""One outlier has a bounded influence, and rare large rewards keep theirs."""

import numpy as np
import pytest
from learning import (
    NOW,
    Workers,
    build_bandit,
    build_learner,
    make_constraints,
    make_sample,
    run_maintenance,
)
from scipy.special import expit

from banditstream.model.periods import PERIOD_SECONDS


def learn_in_batches(learner, samples, batch_size):
    for start in range(0, len(samples), batch_size):
        learner.learn(samples[start : start + batch_size], NOW)
        learner.catch_up(NOW)


def build_rare_orders(bandit, sale=0.99):
    rng = np.random.default_rng(0)
    rewards = sale * (rng.random(20_000) < 0.04)
    rewards[rng.choice(20_000, 20, replace=False)] = 5000
    paths = [(str(index % 9),)[: len(bandit.levels)] for index in range(20_000)]
    return [make_sample(bandit, path, "a", y) for path, y in zip(paths, rewards, strict=True)]


@pytest.mark.parametrize("batch_size", [20, 1000, 20_000])
@pytest.mark.parametrize(("reward_type", "sale"), [("real", 0.99), ("count", 1)])
def test_rare_large_orders_give_the_true_mean_whatever_the_batching(reward_type, sale, batch_size):
    bandit = build_bandit(arms=["a"], reward_type=reward_type)
    learner, samples = build_learner(bandit), build_rare_orders(bandit, sale)
    learn_in_batches(learner, samples, batch_size)
    run_maintenance(learner)
    expected = np.mean([sample.reward for sample in samples])
    tolerance = 1e-9 if reward_type == "real" else 0.1
    assert learner.predict((), ["a"], {}, NOW).mean[0] == pytest.approx(expected, rel=tolerance)


def test_rare_large_orders_count_when_no_worker_sees_more_than_a_few():
    bandit = build_bandit(arms=["a"], levels=["store"], prior={"spread": {"root": 1, "store": 0}})
    workers, samples = Workers(bandit, 8, 8), build_rare_orders(bandit)
    workers.learn(samples)
    for second in range(10):
        workers.exchange(NOW + second)
    mean = workers.learners[3].predict((), ["a"], {}, NOW).mean[0]
    assert mean == pytest.approx(np.mean([sample.reward for sample in samples]))


def test_one_large_reward_among_zeros_erases_nothing():
    bandit = build_bandit(arms=["a"])
    learner = build_learner(bandit)
    for rewards in ([0] * 20_000, [5000], *np.linspace(0.9, 1.1, 8)[:, None]):
        learner.learn([make_sample(bandit, (), "a", reward) for reward in rewards], NOW)
        run_maintenance(learner)
    assert learner.inspect((), {}, None, NOW).own_evidence == 20_009
    assert 0 < learner.predict((), ["a"], {}, NOW).mean[0] < 0.26


@pytest.mark.parametrize("reward_type", ["real", "positive"])
def test_one_large_order_does_not_displace_the_best_arm(reward_type):
    bandit = build_bandit(arms=["a", "b", "c"], reward_type=reward_type)
    rng = np.random.default_rng(0)
    learner, means, best_arm_fractions = build_learner(bandit), {"a": 45, "b": 40, "c": 38}, []
    for index in range(40):
        arms, _ = learner.choose([make_constraints(bandit)] * 100, NOW)
        samples = [
            make_sample(bandit, (), arm, means[arm] * rng.lognormal(0, 0.25)) for arm in arms
        ]
        learner.learn(samples + [make_sample(bandit, (), "b", 4500)] * (index == 20), NOW)
        learner.catch_up(NOW)
        best_arm_fractions.append(arms.count("a") / 100)
    assert min(best_arm_fractions[15:]) > 0.9


@pytest.mark.parametrize("batch_size", [10, 2000])
@pytest.mark.parametrize("first_reward", [1e9, NOW * 1000])
def test_a_wrong_first_reward_leaves_the_noise_estimate_right(first_reward, batch_size):
    bandit, rng = build_bandit(), np.random.default_rng(0)
    learner = build_learner(bandit)
    learn_in_batches(learner, [make_sample(bandit, (), 0.5, first_reward)], 1)
    rows = zip(rng.random(2000).tolist(), rng.normal(47, 3, 2000), strict=True)
    learn_in_batches(learner, [make_sample(bandit, (), *row) for row in rows], batch_size)
    run_maintenance(learner)
    assert learner.predict((), [0.5], {}, NOW).mean[0] == pytest.approx(47, abs=0.5)
    assert learner.inspect((), {}, None, NOW).noise == pytest.approx(3, rel=0.1)


def predict_after_report(**wrong_report):
    """Each store's demand, 10 days after one report of store 0 that differs by these fields."""
    bandit = build_bandit(levels=["store"], reward_type="count", half_life="30d")
    rng, learner = np.random.default_rng(0), build_learner(bandit)
    for day in range(30):
        now, prices = NOW + day * PERIOD_SECONDS, rng.random(12)
        sales = rng.poisson(60 * np.exp(-prices))
        rows = zip(map(str, range(12)), prices.tolist(), sales, strict=True)
        samples = [
            make_sample(bandit, (store,), price, units, time=now) for store, price, units in rows
        ]
        if day == 20:
            samples.append(
                make_sample(bandit, ("0",), 0.5, time=now, **{"reward": 36} | wrong_report)
            )
        learner.learn(samples, now)
        learner.catch_up(now)
    curves = [learner.predict((str(store),), [0.1, 0.5, 0.9], {}, now).mean for store in range(12)]
    return np.array(curves), learner.take_outlier_counts()


@pytest.mark.parametrize("wrong_report", [{"exposure": 100}, {"exposure": NOW}, {"reward": 4000}])
def test_one_wrong_report_has_little_effect_and_is_counted(wrong_report):
    (expected, no_outliers) = predict_after_report()
    (curves, outliers) = predict_after_report(**wrong_report)
    assert curves[0] == pytest.approx(expected[0], rel=0.03)
    assert curves[1:] == pytest.approx(expected[1:], rel=0.01)
    assert (no_outliers, outliers) == ({}, {"reward": 1})


def test_a_persistent_shift_of_one_store_is_tracked():
    bandit = build_bandit(levels=["store"], arms=["a"], reward_type="count", half_life="5d")
    rng, learner = np.random.default_rng(0), build_learner(bandit)
    for day in range(50):
        now, rates = NOW + day * PERIOD_SECONDS, [400 if day < 20 else 4000] + [400] * 30
        samples = [
            make_sample(bandit, (str(s),), "a", y, time=now)
            for s, y in enumerate(rng.poisson(rates))
        ]
        learner.learn(samples, now)
        learner.catch_up(now)
    assert learner.predict(("0",), ["a"], {}, now).mean[0] == pytest.approx(4000, rel=0.15)


def test_a_placeholder_in_a_feature_leaves_the_rate_unchanged():
    features = {"age": {"min": 0, "max": 100}}
    bandit = build_bandit(arms=["a"], reward_type="binary", features=features)
    rng, learner = np.random.default_rng(0), build_learner(bandit)
    ages = rng.uniform(0, 100, 20_000)
    clicks = rng.random(20_000) < expit(-0.7 + (ages - 50) / 40)
    ages[::500] = 9999
    rows = zip(ages.tolist(), clicks, strict=True)
    learn_in_batches(
        learner, [make_sample(bandit, (), "a", y, features={"age": x}) for x, y in rows], 100
    )
    rates = [learner.predict((), ["a"], {"age": age}, NOW).mean[0] for age in (10, 50, 90)]
    assert rates == pytest.approx(expit([-1.7, -0.7, 0.3]), abs=0.025)
    assert learner.take_outlier_counts() == {"feature": 40}


@pytest.mark.parametrize("reward_type", ["real", "positive", "binary", "count"])
def test_a_negative_weight_retracts_a_sample(reward_type):
    prior = {"spread": {"root": 1, "store": 0.5}, "length_scale": 0.3}
    bandit = build_bandit(levels=["store"], reward_type=reward_type, prior=prior)
    rng, min_reward = np.random.default_rng(0), reward_type == "positive"
    unrefunded = [
        make_sample(bandit, (str(n % 3),), rng.random(), min_reward + rng.integers(2))
        for n in range(300)
    ]
    refunded = [(("0",), rng.random(), min_reward + 1) for _ in range(60)]
    plain, corrected = build_learner(bandit), build_learner(bandit)
    plain.learn(unrefunded, NOW)
    corrected.learn(unrefunded + [make_sample(bandit, *fields) for fields in refunded], NOW)
    inflated = corrected.predict(("0",), [0.2, 0.8], {}, NOW).mean
    corrected.learn([make_sample(bandit, *fields, weight=-1) for fields in refunded], NOW)
    expected, curve = (
        np.array(model.predict(("0",), [0.2, 0.8], {}, NOW)) for model in (plain, corrected)
    )
    assert curve == pytest.approx(expected, rel=0.02)
    assert inflated.mean() > expected[0].mean() + 0.1
