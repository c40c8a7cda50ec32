"""Inputs of the kinds that have broken other bandit libraries."""

from dataclasses import replace

import numpy as np
import pytest
from learning import NOW, Workers, build_bandit, build_learner, make_constraints, make_sample

from banditstream.simulation import SCENARIOS, Environment, Episode
from banditstream.simulation.engine_agent import EngineAgent

REWARD_TYPES = ["real", "positive", "binary", "count"]


def simulate_rounds(bandit, get_reward, round_count, size=10, learner=None, start=NOW, **fields):
    """The actions of each round, a minute apart."""
    learner, chosen = learner or build_learner(bandit), []
    for now in start + 60 * np.arange(round_count):
        actions, _ = learner.choose([make_constraints(bandit, **fields)] * size, now)
        learner.learn([make_sample(bandit, (), x, get_reward(x), time=now) for x in actions], now)
        learner.maintain(now)
        chosen.append(actions)
    return np.array(chosen)


@pytest.mark.parametrize("reward_type", REWARD_TYPES)
def test_a_thousand_half_lives_leave_the_prior(reward_type):
    prior = {"beta": [1, 1]} if reward_type == "binary" else {"spread": {"root": 1}}
    bandit = build_bandit(arms=["a", "b"], reward_type=reward_type, half_life="1h", prior=prior)
    later = NOW + 1000 * 3600
    trained, fresh = build_learner(bandit), build_learner(bandit)
    trained.learn([make_sample(bandit, (), "a", 1)] * 50, NOW)
    for learner in (trained, fresh):
        learner.learn([make_sample(bandit, (), "b", 1, time=later)], later)
    curves = [np.array(model.predict((), ["a", "b"], {}, later)) for model in (trained, fresh)]
    assert curves[0] == pytest.approx(curves[1], rel=1e-6)


def test_evidence_halves_with_each_half_life_in_any_order():
    bandit = build_bandit(arms=["a"], reward_type="binary", half_life="1h")
    learner = build_learner(bandit)
    for hours, reward in [(0, 1), (-2, 1), (-1, 0)]:
        learner.learn([make_sample(bandit, (), "a", reward, time=NOW + 3600 * hours)], NOW)
    mean = learner.predict((), ["a"], {}, NOW + 3600).mean[0]
    assert mean == pytest.approx((1 + 1.25 / 2) / (2 + 1.75 / 2))


@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_a_cached_posterior_equals_a_fresh_one(reward_type):
    bandit = build_bandit(levels=["shop"], half_life="1h", reward_type=reward_type)
    queried, unqueried = build_learner(bandit), build_learner(bandit)
    for hour, shop in enumerate("aab"):
        now = NOW + 3600 * hour
        for learner in (queried, unqueried):
            learner.learn(
                [make_sample(bandit, (shop,), x / 9, x % 2, time=now) for x in range(9)], now
            )
        queried.predict(("a",), [0.5], {}, now)
        queried.choose([make_constraints(bandit, ("a",))], now + 1000)
    early, late, fresh = (
        np.array(learner.predict(("a",), [0.5], {}, now + delay))
        for learner, delay in [(queried, 0), (queried, 7200), (unqueried, 7200)]
    )
    assert late == pytest.approx(fresh, rel=1e-12)
    assert late[1] > 1.1 * early[1]


@pytest.mark.parametrize("peak", [0, 0.5, 1])
def test_actions_converge_to_the_peak(peak):
    actions = simulate_rounds(build_bandit(half_life="30d"), lambda x: -((x - peak) ** 2), 30)
    assert np.abs(actions[-5:] - peak).max() < 0.05
    assert 0 <= actions.min() <= actions.max() <= 1


@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_cents_and_dollars_give_the_same_actions(reward_type):
    def simulate_prices(unit):
        action_range, rng = {"min": 5 * unit, "max": 30 * unit}, np.random.default_rng(0)
        if reward_type == "binary":
            bandit = build_bandit(action=action_range, reward_type="binary", payoff="margin")
            return (
                simulate_rounds(bandit, lambda x: 30 * rng.random() > x / unit, 15, cost=4 * unit)
                / unit
            )

        def draw_revenue(price):
            return unit * rng.normal(price / unit * (30 - price / unit), 20)

        return simulate_rounds(build_bandit(action=action_range), draw_revenue, 15) / unit

    assert simulate_prices(100) == pytest.approx(simulate_prices(1))


def test_a_variance_of_16_is_an_sd_of_4():
    bandit, rng = build_bandit(arms=["a"], half_life="1h"), np.random.default_rng(0)
    learner = build_learner(bandit)
    learner.learn([make_sample(bandit, (), "a", y) for y in rng.normal(1e9, 4, 2500)], NOW)
    assert learner.predict((), ["a"], {}, NOW).sd[0] == pytest.approx(4 / 50, rel=0.05)
    learner.maintain(NOW)
    later = NOW + 1e7
    learner.learn([make_sample(bandit, (), "a", 1e9, time=later)], later)
    assert learner.inspect((), {}, None, later).noise == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("reward_type", ["real", "positive", "count"])
@pytest.mark.parametrize("outlier_index", [0, 3, 150])
@pytest.mark.parametrize("batch_size", [1, 50])
def test_an_extreme_reward_has_no_lasting_effect(reward_type, outlier_index, batch_size):
    bandit, rng = build_bandit(levels=["shop"], reward_type=reward_type), np.random.default_rng(0)
    positions = rng.random(200)
    rewards = 1 + rng.poisson(4 + 4 * positions)
    rewards[outlier_index] = 1e15
    samples = [
        make_sample(bandit, (str(index % 5),), position, reward)
        for index, (position, reward) in enumerate(zip(positions, rewards, strict=True))
    ]
    workers = Workers(bandit, 2, 4)
    for start in range(0, 200, batch_size):
        workers.learn(samples[start : start + batch_size])
        if start < 30 or start % 10 == 0:
            workers.exchange(NOW + start)
    workers.exchange(NOW + 200)
    for shop in "01234":
        curve = workers.get_owner((shop,)).predict((shop,), [0.25, 0.75], {}, NOW)
        assert curve.mean == pytest.approx([6, 8], abs=1.2)
        assert curve.sd.max() < 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 1.5, 400),
        lambda rng: (rng.random(400) < 0.03) * rng.uniform(10, 500, 400),
        lambda rng: np.append(rng.normal(0, 0.01, 200), rng.normal(0, 1, 200)),
    ],
)
def test_ordinary_rewards_are_all_kept(draw):
    bandit, rewards = build_bandit(arms=["a"]), draw(np.random.default_rng(0))
    learner = build_learner(bandit)
    for reward in rewards:
        learner.learn([make_sample(bandit, (), "a", reward)], NOW)
    assert learner.predict((), ["a"], {}, NOW).mean[0] == pytest.approx(rewards.mean())


def test_actions_far_outside_the_range_are_not_learned():
    bandit = build_bandit(action={"min": 1, "max": 100, "scale": "log"}, reward_type="binary")
    learner = build_learner(bandit)
    before = np.array(learner.predict((), [1, 100], {}, NOW))
    learner.learn([make_sample(bandit, (), action, 1) for action in (-5.0, 0.0, 1e4)] * 100, NOW)
    assert np.array(learner.predict((), [1, 100], {}, NOW)) == pytest.approx(before)


def test_a_hard_floor_does_not_make_the_prior_diverge():
    episode = Episode(
        Environment(replace(SCENARIOS["bidding-floor"], change="sudden", days=84), 0), 0
    )
    agent = EngineAgent(episode)
    assert episode.run_agent(agent).loss_fraction < 0.15
    assert max(agent.engine.learners["simulated"].describe_prior().spread.values()) < 21
