"""Learning from decisions whose window is still open."""

import numpy as np
import pytest
from delayed_shop import DAY, START, DelayedShop

from banditstream import Config, Engine
from banditstream.engine.engine_records import drain_records

PRICE = {
    "levels": ["region"],
    "action": {"min": 5.0, "max": 30.0, "step": 0.5},
    "reward_type": "binary",
    "payoff": "margin",
    "reward_window": "7d",
}
GRID = np.arange(5, 30.1, 0.5)
FIXED_PRIOR = {"length_scale": 0.3, "spread": {"root": 2.0, "region": 0.5}}


def draw_delay(rng, action):
    return rng.exponential(1.5 * DAY)


@pytest.mark.parametrize("midpoint_price", [8, 14, 18])
def test_the_margin_is_near_the_best_from_the_third_day(midpoint_price):
    def get_rate(price, time):
        return 0.3 / (1 + np.exp((price - midpoint_price) / 3))

    shop = DelayedShop(PRICE, get_rate, draw_delay, hourly_count=100, cost=4).run(9)
    prices = np.array([action.action for action in shop.actions]).reshape(9, -1)
    daily_margins = ((prices - 4) * get_rate(prices, 0)).mean(axis=1)
    assert daily_margins[2:].min() > 0.9 * ((GRID - 4) * get_rate(GRID, 0)).max()

    delay = shop.engine.learners["b"].inspect((), {}, 4, shop.now).delay
    expected = -np.expm1(-np.array(delay.seconds) / (1.5 * DAY))
    assert delay.fractions == pytest.approx(expected / expected[-1], abs=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_an_arm_that_converts_better_but_a_hundred_times_more_slowly_wins(seed):
    rates, delays = {"quick": 0.05, "slow": 0.07}, {"quick": 0.015 * DAY, "slow": 1.5 * DAY}
    shop = DelayedShop(
        {"arms": list(rates), "reward_type": "binary", "reward_window": "7d"},
        lambda arm, _: rates[arm],
        lambda rng, arm: rng.exponential(delays[arm]),
        hourly_count=100,
        seed=seed,
    ).run(14)
    assert np.mean([action.action == "slow" for action in shop.actions[-2400:]]) > 0.9
    assert shop.predict_mean("slow") == pytest.approx(0.07, rel=0.15)


@pytest.mark.parametrize(("reward_type", "tolerance"), [("real", 1e-9), ("binary", 5e-3)])
def test_closed_windows_leave_the_posterior_of_the_final_outcomes(reward_type, tolerance):
    """Binary samples are merged and approximated in a way that depends on their batches."""
    settings = PRICE | {"reward_type": reward_type, "missing_reward": 0, "prior": FIXED_PRIOR}
    settings |= {"half_life": "never"}
    shop = DelayedShop(settings, lambda price, _: 1 - price / 32, draw_delay, 20, cost=4).run(4)
    assert not shop.outcomes
    assert shop.predict_mean(12) == pytest.approx(1 - 12 / 32, abs=0.15)
    shop.run(7, hourly_count=0)

    reference = Engine(shop.engine.config)
    fields = ("bandit", "id", "time", "context", "action", "reward")
    reference.observe(
        [{name: getattr(o, name) for name in fields} for o in shop.outcomes], shop.now
    )
    for context in ({}, {"region": "west"}):
        actual, expected = (
            e.predict("b", context, GRID, now=shop.now) for e in (shop.engine, reference)
        )
        assert np.array(actual) == pytest.approx(np.array(expected), abs=tolerance)


def test_a_reward_with_a_fixed_delay_is_not_missed_before_it_is_due():
    settings = {"arms": ["a"], "reward_type": "binary", "reward_window": "2d"}
    shop = DelayedShop(settings | {"detect_changes": False}, lambda *_: 0.2, lambda *_: 1.9 * DAY)
    shop.run(1 / 24, hourly_count=1000).run(2, hourly_count=0)
    shop.run(1 / 24, hourly_count=3000).run(1.8, hourly_count=0).engine.fit_prior()
    assert shop.engine.learners["b"].inspect((), {}, None, shop.now).own_evidence < 1000


def test_the_rewards_of_shadow_decisions_are_not_learned():
    settings = {"arms": ["a"], "reward_type": "binary", "reward_window": "7d"}
    shop = DelayedShop(settings, lambda *_: 0.1, lambda *_: DAY / 2)
    for _ in range(24):
        shop.fields["shadow"] = False
        shop.run(1 / 24).fields["shadow"] = True
        shop.run(3 / 24)
    assert shop.predict_mean("a") == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("window", ["2d", "7d"])
def test_a_change_of_the_window_leaves_the_rate_unchanged(window):
    settings = {"arms": ["a"], "reward_type": "binary", "reward_window": "3d"}
    shop = DelayedShop(settings, lambda *_: 0.1, lambda rng, _: rng.uniform(0, 2 * DAY), 60).run(6)
    config = Config.from_dict({"bandits": {"b": settings | {"reward_window": window}}})
    shop.engine = Engine._from_records(config, drain_records(shop.engine._state, shop.now), 0)
    rates = [shop.run(0.5).predict_mean("a") for _ in range(6)]
    assert rates == pytest.approx([0.1] * 6, abs=0.025)
    assert not shop.alarms


def test_a_withdrawal_and_a_refund_are_removed_from_the_provisional_samples(build_engine):
    engine = build_engine(action=None, levels=None, arms=["a"], reward_window="1d")
    actions = engine.decide([{"bandit": "b", "id": str(i)} for i in range(1000)], START)
    ids = [action.decision_id for action in actions]
    engine.reward([{"decision_id": id, "reward": 1} for id in ids[:200]], START + 1)
    estimates = []
    for step, rewards in enumerate(
        (
            [],
            [{"decision_id": id, "reward": 0, "replace": True} for id in ids[:100]],
            [{"decision_id": id, "shown": False} for id in ids[500:]],
        )
    ):
        engine.reward(rewards, now := START + 25_000 * step + 1000)
        assert engine.advance(now) == []
        engine.fit_prior()
        estimates += [*engine.predict("b", {}, ["a"], now=now).mean]
    assert estimates == pytest.approx([0.2, 0.1, 0.2], abs=0.01)
