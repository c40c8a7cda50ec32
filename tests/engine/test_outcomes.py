import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream import InvalidEvent

ARMS = {"levels": None, "action": None, "arms": ["quick", "slow"]}
SKIP = {"reward_type": "real", "missing_reward": "skip"}
OBSERVATION = {"bandit": "b", "id": "o", "time": 50, "action": 10, "reward": 1}


def create_decisions(engine, count=1, now=0, **fields):
    requests = [{"bandit": "b", "id": f"{now}-{i}", **fields} for i in range(count)]
    return [action.decision_id for action in engine.decide(requests, now)]


def get_posterior(engine, now):
    curve = engine.predict("b", {}, [6, 10, 25], now=now)
    return [*curve.mean, *curve.sd]


def get_sample_count(engine, now):
    return engine.learners["b"].inspect((), {}, None, now).own_evidence


def test_an_outcome_records_its_request_and_result(build_engine):
    engine = build_engine(payoff="margin")
    request = {"bandit": "b", "id": "1", "context": {"region": "e"}, "cost": 4, "tags": {"k": [1]}}
    (action,) = engine.decide([request], now=10)
    engine.reward([{"decision_id": action.decision_id, "reward": 1, "action": 9.0}], now=20)
    assert engine.advance(609.9) == []
    (outcome,) = engine.advance(610)
    assert (outcome.id, outcome.context, outcome.tags) == ("1", {"region": "e"}, {"k": [1]})
    assert (outcome.action, outcome.propensity) == (action.action, action.propensity)
    assert (outcome.applied_action, outcome.reward, outcome.payoff) == (9, 1, 5)
    assert (outcome.time, outcome.closed_at, outcome.status) == (10, 610, "rewarded")
    assert outcome.config_version == engine.config.bandits["b"].version
    assert engine.advance(10_000) == []


@pytest.mark.parametrize(
    ("reward_type", "rewards", "expected"),
    [
        ("binary", [], ("defaulted", 0, None)),
        ("binary", [{"reward": 1, "id": "a"}, {"reward": 1, "id": "b"}], ("rewarded", 1, None)),
        ("binary", [{"reward": 0}, {"reward": 1}], ("rewarded", 1, None)),
        ("count", [{"reward": 2, "id": "a"}, {"reward": 3, "id": "b"}], ("rewarded", 5, None)),
        ("count", [{"reward": 2, "id": "a"}] * 2, ("rewarded", 2, None)),
        ("count", [{"reward": 2, "exposure": 7}] * 2, ("rewarded", 2, 7)),
        ("count", [{"reward": 1, "id": i, "exposure": 3} for i in "ab"], ("rewarded", 2, 6)),
        (
            "count",
            [{"reward": 1, "id": str(i), "exposure": 0.1} for i in range(10)],
            ("rewarded", 10, 1),
        ),
        ("count", [{"shown": False}], ("withdrawn", None, None)),
    ],
)
def test_rewards_are_aggregated_by_type_and_id(build_engine, reward_type, rewards, expected):
    engine = build_engine(reward_type=reward_type)
    (decision_id,) = create_decisions(engine)
    for reward in rewards:
        engine.reward([{"decision_id": decision_id, **reward}], now=1)
    (outcome,) = engine.advance(600)
    assert (outcome.status, outcome.reward, outcome.exposure) == expected


def test_with_skip_the_first_reward_is_learned_at_once_and_a_missing_one_never(build_engine):
    engine = build_engine(**SKIP, half_life="never")
    rewarded, _ = create_decisions(engine, 2)
    engine.reward([{"decision_id": rewarded, "reward": r, "id": str(r)} for r in (4, 9)], now=1)
    assert get_sample_count(engine, 1) == pytest.approx(1)
    assert [(o.status, o.reward) for o in engine.advance(1)] == [("rewarded", 4)]
    engine.reward([{"decision_id": rewarded, "reward": 7}], now=2)
    assert [(o.status, o.reward) for o in engine.advance(600)] == [("skipped", None)]
    assert get_sample_count(engine, 600) == pytest.approx(1)


@pytest.mark.parametrize(
    ("reward_type", "fields", "reason"),
    [
        ("binary", {"reward": 2}, "`reward` must be 0 or 1"),
        ("binary", {"reward": float("inf")}, "`reward`: expected a finite"),
        ("binary", {}, "`reward` is missing"),
        ("binary", {"reward": 1, "exposure": 2}, "`exposure` applies only"),
        ("binary", {"reward": 1, "action": "red"}, "`action` must be a number"),
        ("binary", {"reward": 1, "decision_id": "x"}, "`decision_id` is not one"),
        ("count", {"reward": 1.5}, "whole number"),
        ("positive", {"reward": 0}, "above 0"),
    ],
)
def test_a_bad_reward_is_refused_with_its_batch(build_engine, reward_type, fields, reason):
    engine = build_engine(reward_type=reward_type, missing_reward=1)
    valid_id, invalid_id = create_decisions(engine, 2)
    with pytest.raises(InvalidEvent, match=reason):
        engine.reward(
            [{"decision_id": valid_id, "reward": 1}, {"decision_id": invalid_id, **fields}], now=1
        )
    assert [outcome.status for outcome in engine.advance(600)] == ["defaulted"] * 2


def test_a_reward_counts_on_day_six_of_seven_but_not_on_day_eight(build_engine):
    engine = build_engine(reward_window="7d")
    timely, late = create_decisions(engine, 2)
    engine.reward([{"decision_id": timely, "reward": 1}], now=6 * 86_400)
    with pytest.raises(InvalidEvent, match="late by 86400"):
        engine.reward([{"decision_id": late, "reward": 1}], now=8 * 86_400)
    assert [outcome.reward for outcome in engine.advance(8 * 86_400)] == [1, 0]


def test_an_arm_is_not_favoured_for_converting_sooner(build_engine):
    """Until the slow arm's first reward, it is indistinguishable from one with no rewards."""
    engine = build_engine(**ARMS, reward_window="1h")
    ids_by_reward_time = {}
    for minute in range(130):
        now = minute * 60
        for arm, delay in (("quick", 0), ("slow", 3000)):
            request = {"bandit": "b", "allowed": [arm]}
            actions = engine.decide([request | {"id": f"{arm}{now}-{i}"} for i in range(10)], now)
            ids_by_reward_time.setdefault(now + delay, []).append(actions[0].decision_id)
        engine.reward(
            [{"decision_id": decision_id, "reward": 1} for decision_id in ids_by_reward_time[now]],
            now + 1,
        )
        engine.advance(now + 1)
        quick, slow = engine.predict("b", {}, ["quick", "slow"], now=now + 1).mean
        assert minute < 56 or quick == pytest.approx(slow, abs=0.015)
    assert quick == pytest.approx(0.1, abs=0.01)


def test_exposure_gives_the_same_rate_for_high_and_low_traffic(build_engine):
    engine, rng = build_engine(levels=["store"], reward_type="count"), np.random.default_rng(0)
    for round_index in range(10):
        for store, visitors in (("busy", 1000), ("quiet", 50)):
            now = round_index * 600 + visitors / 1000
            ids = create_decisions(engine, 20, now, context={"store": store}, allowed=[10])
            sales = zip(ids, rng.poisson(0.1 * visitors, 20), strict=True)
            engine.reward(
                [{"decision_id": d, "reward": n, "exposure": visitors} for d, n in sales], now
            )
        engine.advance(now + 600)
    for store in ("busy", "quiet"):
        rate = engine.predict("b", {"store": store}, [10], now=6001).mean
        assert rate == pytest.approx([0.1], rel=0.1)


def test_requests_sorted_by_context_are_no_outage(build_engine):
    engine = build_engine()
    for now in range(0, 3000, 600):
        hot = create_decisions(engine, 200, now, context={"region": "hot"})
        create_decisions(engine, 200, now + 1, context={"region": "cold"})
        engine.reward(
            [{"decision_id": decision_id, "reward": 1} for decision_id in hot[::2]], now + 500
        )
        assert "held" not in {outcome.status for outcome in engine.advance(now + 601)}


def test_an_observation_counts_once(build_engine):
    engine = build_engine(half_life="never")
    engine.observe([OBSERVATION, OBSERVATION], now=60)
    engine.observe([OBSERVATION], now=60)
    assert get_sample_count(engine, 60) == pytest.approx(1)
    assert [(o.status, o.time, o.propensity) for o in engine.advance(60)] == [
        ("observed", 50, None)
    ]
    with pytest.raises(InvalidEvent, match="`id` belongs to another observation"):
        engine.observe([OBSERVATION | {"reward": 0}], now=60)


@pytest.mark.parametrize(("time", "reason"), [(1.8e12, "milliseconds"), (4.07e9, "in the future")])
def test_an_observation_from_the_future_is_refused(build_engine, time, reason):
    engine = build_engine()
    before = get_posterior(engine, 1.8e9)
    with pytest.raises(InvalidEvent, match=reason):
        engine.observe([OBSERVATION, OBSERVATION | {"id": "p", "time": time}], now=1.8e9)
    assert get_posterior(engine, 1.8e9) == before


small = st.integers(0, 4)
amounts = st.sampled_from([0, 1, 1, 3, -2, 0.5, 1e-300, 1e15, -1e15])
contexts = st.sampled_from([{}, {"region": "a"}, {"region": "a", "city": "b", "store": "c"}])
steps = st.one_of(
    st.tuples(st.just("decide"), small, contexts, st.sampled_from([None, "u"]), st.booleans()),
    st.tuples(st.just("reward"), small, amounts, st.none() | amounts, st.booleans()),
    st.tuples(st.just("observe"), small, contexts, amounts, amounts),
    st.tuples(st.just("wait"), st.sampled_from([0, 1, 599, 600, 1e9])),
)


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["binary", "count", "real", "positive"]),
    missing=st.sampled_from([1, "skip"]),
    script=st.lists(steps, max_size=25),
)
def test_any_order_of_events_leaves_finite_state_and_one_outcome_each(
    build_engine, kind, missing, script
):
    engine = build_engine(reward_type=kind, missing_reward=missing)
    now, decision_ids, outcomes = 0, [], []
    for step in script:
        try:
            match step:
                case ("decide", id, context, unit, shadow):
                    fields = {"context": context, "unit": unit, "shadow": shadow}
                    (action,) = engine.decide([{"bandit": "b", "id": str(id), **fields}], now)
                    decision_ids.append(action.decision_id)
                case ("reward", index, reward, applied, shown) if decision_ids:
                    fields = {"reward": reward, "action": applied, "shown": shown}
                    engine.reward(
                        [{"decision_id": decision_ids[index % len(decision_ids)], **fields}], now
                    )
                case ("observe", id, context, action, reward):
                    fields = {"id": str(id), "context": context, "action": action, "reward": reward}
                    engine.observe([OBSERVATION | fields], now)
                case ("wait", seconds):
                    now += seconds
                    outcomes += engine.advance(now)
        except InvalidEvent:
            continue
    outcomes += engine.advance(now + 600)
    assert sorted(o.decision_id for o in outcomes if o.decision_id) == sorted(set(decision_ids))
    assert np.isfinite(get_posterior(engine, now + 600)).all()
    assert 5 <= engine.decide([{"bandit": "b", "id": "last"}], now + 600)[0].action <= 30
