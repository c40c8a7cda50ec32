import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditstream import InvalidEvent
from banditstream_schemas import Request

STORE = {"region": "east", "city": "boston", "store": "s17"}
ARMS = {"action": None, "arms": ["red", "green"]}


def build_request(id, **fields):
    return {"bandit": "b", "id": str(id), "context": STORE, **fields}


def test_answers_dicts_and_structs_in_order(build_engine):
    requests = [
        build_request(1),
        Request("b", "2"),
        build_request(3, context={"region": "west"}, min=np.float32(9)),
    ]
    actions = build_engine().decide(requests, now=100)
    assert [(a.id, a.context) for a in actions] == [
        ("1", STORE),
        ("2", {}),
        ("3", {"region": "west"}),
    ]
    assert all(a.source == "policy" and a.time == 100 and 0 < a.propensity <= 1 for a in actions)
    assert len({action.decision_id for action in actions}) == 3


def test_the_same_seed_gives_the_same_actions(build_engine):
    first, second = (build_engine().decide(map(build_request, range(50)), now=0) for _ in range(2))
    assert first == second
    assert len({action.action for action in first}) > 3


def test_a_retry_gets_the_same_action_and_has_one_outcome(build_engine):
    engine = build_engine()
    first, duplicate = engine.decide([build_request(1, answer_by=5), build_request(1)], now=0)
    (late_retry,) = engine.decide([build_request(1, answer_by=5, reply=3)], now=599)
    assert first == duplicate == late_retry
    assert len(engine.advance(600)) == 1


def test_an_id_used_again_after_its_window_is_a_new_decision(build_engine):
    engine = build_engine()
    (first,) = engine.decide([build_request(1)], now=0)
    engine.advance(600)
    (second,) = engine.decide([build_request(1)], now=600)
    assert second.decision_id != first.decision_id
    with pytest.raises(InvalidEvent, match="late by 1"):
        engine.reward([{"decision_id": first.decision_id, "reward": 1}], now=601)


@pytest.mark.parametrize("change", [{"max": 20}, {"context": {"region": "west"}}])
def test_the_same_id_with_other_content_is_refused(build_engine, change):
    engine = build_engine()
    engine.decide([build_request(1)], now=0)
    with pytest.raises(InvalidEvent, match="`id` belongs to another request"):
        engine.decide([build_request(1, **change)], now=1)


@pytest.mark.parametrize(
    ("settings", "fields", "reason"),
    [
        ({}, {"mxa": 3}, "unknown field `mxa`"),
        ({}, {"bandit": "c"}, "unknown bandit `c`"),
        ({}, {"max": float("nan")}, "`max`: expected a finite number"),
        ({}, {"min": "nine"}, "`min`: Expected `float"),
        ({}, {"min": 20, "max": 10}, "`min` is above `max`"),
        ({}, {"min": 10.1, "max": 10.4}, "no action from 5 to 30 is allowed by `min`, `max`"),
        ({}, {"allowed": []}, "`allowed` is empty"),
        ({}, {"allowed": ["red"]}, "`allowed` must be a number"),
        ({}, {"context": {"region": "east", "store": "s1"}}, "lacks `city`"),
        (
            {},
            {"context": {"regoin": "east"}},
            "unknown level `regoin`; the nearest known is `region`",
        ),
        ({}, {"features": {"age": 3}}, "unknown feature `age`"),
        ({}, {"answer_by": 99}, "`answer_by` passed"),
        ({}, {"tags": {"a": [[[[[[[[1]]]]]]]]}}, "`tags` is nested"),
        ({}, {"tags": {"a": "x" * 20_000}}, "`tags` has 20,006 bytes"),
        ({}, {"tags": {"a": object()}}, "cannot encode"),
        ({"payoff": "margin"}, {}, "`cost` is needed"),
        ({"payoff": "margin"}, {"cost": 31}, "allowed by `cost`"),
        ({"payoff": "surplus"}, {}, "`value` is needed"),
        ({"holdout": 0.5}, {}, "`baseline` is needed"),
        ({"action": {"min": 1, "max": 2, "relative": True}}, {}, "`reference` is needed"),
        ({"features": {"age": {"min": 0, "max": 9}}}, {}, "`features` lacks `age`"),
        ({"features": {"os": {"values": ["a"]}}}, {"features": {"os": "b"}}, "`features.os`"),
        (ARMS, {"allowed": ["blue"]}, "unknown arm `blue`"),
        (ARMS, {"max": 3}, "do not apply to arms"),
        (ARMS | {"arms": "open"}, {}, "`allowed` is needed"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(build_engine, settings, fields, reason):
    with pytest.raises(InvalidEvent, match=reason):
        build_engine(**settings).decide([build_request(1, **fields)], now=100)


def test_a_refused_batch_changes_nothing(build_engine):
    engine, reference = build_engine(), build_engine()
    with pytest.raises(InvalidEvent):
        engine.decide([build_request(1), build_request(2), build_request(2, max=9)], now=0)
    assert engine.decide([build_request(1, max=20)], now=1) == reference.decide(
        [build_request(1, max=20)], now=1
    )
    assert len(engine.advance(1000)) == 1


@pytest.mark.parametrize(
    ("settings", "fields", "expected_action"),
    [
        ({}, {"min": 12, "max": 12}, 12),
        ({}, {"allowed": [9.99, 9.99, 50]}, 9.99),
        ({"action": {"min": 5, "max": 30}}, {"min": 7.25, "max": 7.25}, 7.25),
        (ARMS, {"allowed": ["green"]}, "green"),
        (
            {"action": {"min": 0.8, "max": 1.3, "step": 0.1, "relative": True}},
            {"reference": 100, "min": 110, "max": 110},
            110,
        ),
    ],
)
def test_the_only_allowed_action_has_propensity_one(
    build_engine, settings, fields, expected_action
):
    (action,) = build_engine(**settings).decide([build_request(1, **fields)], now=0)
    assert (action.action, action.propensity) == (expected_action, pytest.approx(1))


multiples = st.none() | st.floats(0.4, 1.7)


@given(
    step=st.sampled_from([{}, {"step": 0.05}]),
    scale=st.sampled_from(["linear", "log"]),
    payoff=st.sampled_from(["margin", "surplus"]),
    stage=st.sampled_from(["policy", "holdout", "paused"]),
    reference=st.floats(2, 2000),
    cost_or_value=st.floats(0.4, 1.7),
    baseline=st.floats(0.4, 1.7),
    limits=st.lists(st.tuples(multiples, multiples), min_size=1, max_size=3),
    allowed=st.none() | st.lists(st.floats(0.4, 1.7), min_size=1, max_size=4),
)
def test_no_action_breaks_its_limits(
    build_engine, step, scale, payoff, stage, reference, cost_or_value, baseline, limits, allowed
):
    span = {"min": 0.5, "max": 1.5, "relative": True, "scale": scale, **step}
    engine = build_engine(action=span, payoff=payoff, holdout=float(stage == "holdout"))
    if stage == "paused":
        engine.pause("b")
    cost_or_value *= reference
    prices = allowed and [multiple * reference for multiple in allowed]
    for index, (low, high) in enumerate(limits):
        low, high = low and low * reference, high and high * reference
        fields = {
            "min": low,
            "max": high,
            "allowed": prices,
            "cost": cost_or_value,
            "value": cost_or_value,
        }
        request = build_request(
            index, unit="u", reference=reference, baseline=baseline * reference, **fields
        )
        try:
            (answer,) = engine.decide([request], now=0)
        except InvalidEvent as error:
            assert "is allowed by" in str(error) or "above `max`" in str(error)
            continue
        assert (low or 0) <= answer.action <= (high or np.inf)
        assert (
            answer.action >= cost_or_value if payoff == "margin" else answer.action <= cost_or_value
        )
        assert prices is None or answer.action in prices


def test_a_catalogue_from_2_to_2000_learns_one_curve(build_engine):
    action_range = {"min": 0.6, "max": 1.6, "step": 0.05, "relative": True}
    engine = build_engine(levels=["item"], action=action_range, payoff="margin", explore_share=0.05)
    rng, references = np.random.default_rng(0), np.geomspace(2, 2000, 40)

    def compute_demand(multiple):
        return 1 / (1 + np.exp(8 * (multiple - 1.2)))

    for round_index in range(40):
        now, items = round_index * 600, rng.integers(40, size=200)
        requests = [
            build_request(
                f"{round_index}-{i}", context={"item": f"i{item}"}, reference=price, cost=price / 2
            )
            for i, (item, price) in enumerate(zip(items, references[items], strict=True))
        ]
        actions = engine.decide(requests, now)
        chosen_multiples = np.array([action.action for action in actions]) / references[items]
        sold = rng.random(200) < compute_demand(chosen_multiples)
        rewards = zip(actions, sold, strict=True)
        engine.reward([{"decision_id": a.decision_id, "reward": s} for a, s in rewards], now)
        outcomes = engine.advance(now + 600)

    grid = np.arange(0.6, 1.61, 0.05)
    best_multiple = grid[np.argmax((grid - 0.5) * compute_demand(grid))]
    assert abs(np.median(chosen_multiples[items < 20]) - best_multiple) < 0.11
    assert abs(np.median(chosen_multiples[items >= 20]) - best_multiple) < 0.11
    unseen = engine.predict("b", {"item": "new"}, [0.9, 1.0, 1.1, 1.2], now=now)
    assert (unseen.sd < 0.08).all()
    assert (abs(unseen.mean - compute_demand(np.array([0.9, 1.0, 1.1, 1.2]))) < 3 * unseen.sd).all()
    assert all(o.payoff == pytest.approx((o.action - o.cost) * o.reward) for o in outcomes)


@pytest.mark.parametrize("now", [float("nan"), float("inf"), -1, "2026-11-01"])
def test_fit_prior_names_an_invalid_now(build_engine, now):
    with pytest.raises(ValueError, match="`now` must be Unix seconds"):
        build_engine().fit_prior(now)


@pytest.mark.parametrize("build_engine", ["stored"], indirect=True)
def test_large_requests_make_pages_with_fewer_rows(build_engine):
    engine = build_engine()
    requests = [build_request(index, tags={"text": "x" * 5000}) for index in range(101)]
    actions = engine.decide(requests, now=0)
    assert [page.row_count for page in engine._state.pending.scan(0)] == [2] * 50 + [1]
    assert engine.decide(requests, now=1) == actions
