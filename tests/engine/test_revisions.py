"""Refunds and corrections."""

from collections import defaultdict

import numpy as np
import pytest

from banditstream import Config, Engine, InvalidEvent

REVENUE = {
    "reward_type": "real",
    "missing_reward": 0,
    "revision_window": "1h",
    "half_life": "never",
}
FIXED_PRIOR = {"length_scale": 0.3, "spread": {"root": 2, "region": 1, "city": 1, "store": 1}}


def create_decision(engine, now=0, id="r"):
    return engine.decide([{"bandit": "b", "id": id}], now)[0].decision_id


def send_reward(engine, decision_id, reward, now, **fields):
    engine.reward([{"decision_id": decision_id, "reward": reward, **fields}], now)
    return [(o.revision, o.status, o.reward) for o in engine.advance(now)]


def test_a_replacement_within_the_window_changes_the_one_outcome(build_engine):
    engine = build_engine(**REVENUE)
    decision_id = create_decision(engine)
    for reward, fields in [(30, {"id": "a"}), (5, {"id": "b"}), (10, {"id": "a", "replace": True})]:
        assert send_reward(engine, decision_id, reward, 1, **fields) == []
    assert send_reward(engine, decision_id, 30, 600, id="a") == [(0, "rewarded", 15)]


def test_the_last_published_replacement_wins(build_engine):
    engine = build_engine(**REVENUE)
    decision_id = create_decision(engine)
    send_reward(engine, decision_id, 10, 3, replace=True)
    send_reward(engine, decision_id, 20, 2, replace=True)
    assert send_reward(engine, decision_id, 30, 600) == [(0, "rewarded", 10)]


def test_a_refund_that_arrives_before_its_sale_wins(build_engine):
    engine = build_engine()
    decision_id = create_decision(engine)
    send_reward(engine, decision_id, 0, 1, id="order", replace=True)
    assert send_reward(engine, decision_id, 1, 600, id="order") == [(0, "rewarded", 0)]


@pytest.mark.parametrize("missing_reward", [0, "skip"])
def test_each_change_after_the_window_is_one_revision(build_engine, missing_reward):
    engine = build_engine(**REVENUE | {"missing_reward": missing_reward})
    decision_id = create_decision(engine)
    assert send_reward(engine, decision_id, 30, 600, id="a") == [(0, "rewarded", 30)]
    assert create_decision(engine, 700) != decision_id
    engine.reward([{"decision_id": decision_id, "reward": 10, "id": "a", "replace": True}], 800)
    (outcome,) = engine.advance(800)
    assert (outcome.decision_id, outcome.revision, outcome.reward) == (decision_id, 1, 10)
    assert (outcome.time, outcome.closed_at, outcome.previous.reward) == (0, 800, 30)
    assert send_reward(engine, decision_id, 10, 900, id="a", replace=True) == []
    assert send_reward(engine, decision_id, 0, 1000, id="a", replace=True) == [(2, "rewarded", 0)]
    with pytest.raises(InvalidEvent, match="late by 400"):
        send_reward(engine, decision_id, 7, 1000, id="b")
    with pytest.raises(InvalidEvent, match="late by 1"):
        send_reward(engine, decision_id, 30, 4201, id="a", replace=True)


def test_without_a_revision_window_a_closed_decision_is_final(build_engine):
    engine = build_engine()
    decision_id = create_decision(engine)
    assert send_reward(engine, decision_id, 1, 600) == [(0, "rewarded", 1)]
    with pytest.raises(InvalidEvent, match="`revision_window` may have closed"):
        send_reward(engine, decision_id, 0, 601, replace=True)


def test_the_model_learns_only_the_highest_revision(build_engine):
    engine, rng = build_engine(**REVENUE, prior=FIXED_PRIOR), np.random.default_rng(0)
    requests = [
        {"bandit": "b", "id": str(i), "context": {"region": "ab"[i % 2]}} for i in range(300)
    ]
    ids = [action.decision_id for action in engine.decide(requests, 0)]
    engine.reward([{"decision_id": id, "reward": rng.normal(5)} for id in ids[:200]], 1)
    outcomes = engine.advance(600)
    for now in (700, 800):
        changes = [
            {"decision_id": id, "reward": rng.normal(2), "replace": True} for id in ids[100:250]
        ]
        engine.reward(changes + changes, now)
    outcomes += engine.advance(800)
    assert len(outcomes) == 300 + 2 * 150

    reference = Engine(engine.config)
    fields = ("bandit", "id", "time", "context", "action", "reward")
    latest = {outcome.id: outcome for outcome in outcomes}.values()
    reference.observe([{name: getattr(o, name) for name in fields} for o in latest], 800)
    actual, expected = (
        e.predict("b", {"region": "a"}, [6, 15, 29], now=800) for e in (engine, reference)
    )
    assert np.array(actual) == pytest.approx(np.array(expected), rel=1e-6)


@pytest.mark.parametrize("features", [{}, {"age": {"min": 0, "max": 1}}], ids=["plain", "features"])
def test_refunds_that_take_days_change_the_policy_permanently(features):
    """Gross margins are 1.8, 2.2 and 1.2. Refunds of 30% leave the second 1.54."""
    settings = {"action": {"min": 10, "max": 20, "step": 5}, "payoff": "margin"}
    settings |= {"reward_type": "binary", "reward_window": "1m", "revision_window": "30d"}
    engine = Engine(Config.from_dict({"bandits": {"b": settings | {"features": features}}}), 0)
    rates, rng, refunds = {10: 0.3, 15: 0.2, 20: 0.075}, np.random.default_rng(0), defaultdict(list)
    prices = []
    for day in range(45):
        engine.reward(refunds.pop(day, []), now := (20_000 + day) * 86_400)
        engine.advance(now)
        requests = [
            {
                "bandit": "b",
                "id": str(i),
                "cost": 4,
                "features": dict.fromkeys(features, rng.random()),
            }
            for i in range(1000)
        ]
        actions = engine.decide(requests, now)
        prices += [action.action for action in actions]
        sales = [action for action in actions if rng.random() < rates[action.action]]
        engine.reward([{"decision_id": sale.decision_id, "reward": 1} for sale in sales], now)
        for sale in sales:
            if sale.action == 15 and rng.random() < 0.3:
                refund = {"decision_id": sale.decision_id, "reward": 0, "replace": True}
                refunds[day + rng.integers(2, 10)].append(refund)
    assert prices[-15_000:].count(10) > 0.8 * 15_000
