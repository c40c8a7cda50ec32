import pytest

BOSTON = {"region": "east", "city": "boston"}
CONTINUOUS = {"action": {"min": 5, "max": 30}}  # Two draws are never equal by chance.


def build_request(id, **fields):
    return {"bandit": "b", "id": str(id), "context": BOSTON, **fields}


def list_holdout_ids(build_engine, fraction):
    requests = [build_request(i, unit=f"u{i}", baseline=19.99) for i in range(2000)]
    actions = build_engine(holdout=fraction).decide(requests, now=0)
    assert all((action.action == 19.99) == (action.source == "holdout") for action in actions)
    return {action.id for action in actions if action.source == "holdout"}


def test_lowering_the_holdout_moves_units_one_way(build_engine):
    all_ids, most_ids, few_ids, no_ids = (
        list_holdout_ids(build_engine, fraction) for fraction in (1, 0.9, 0.1, 0)
    )
    assert no_ids < few_ids < most_ids < all_ids
    assert [len(most_ids), len(few_ids)] == pytest.approx([1800, 200], abs=45)


def test_holdout_outcomes_are_learned(build_engine):
    engine = build_engine(holdout=1)
    actions = engine.decide([build_request(i, baseline=12) for i in range(100)], now=0)
    engine.reward([{"decision_id": a.decision_id, "reward": 1} for a in actions], now=1)
    assert {(o.source, o.holdout) for o in engine.advance(600)} == {("holdout", 1)}
    assert engine.predict("b", BOSTON, [12], now=600).mean[0] > 0.9


def test_a_shadow_request_is_logged_and_not_learned(build_engine):
    engine = build_engine()
    before = engine.predict("b", BOSTON, [12], now=600)
    actions = engine.decide([build_request(i, shadow=True) for i in range(50)], now=0)
    engine.reward([{"decision_id": a.decision_id, "reward": 1} for a in actions[:9]], now=1)
    assert [outcome.status for outcome in engine.advance(600)] == ["shadow"] * 50
    after = engine.predict("b", BOSTON, [12], now=600)
    assert (after.mean[0], after.sd[0]) == (before.mean[0], before.sd[0])


def test_a_refresh_keeps_the_price_and_has_one_outcome(build_engine):
    engine = build_engine(**CONTINUOUS)
    first, second = engine.decide([build_request(1, unit="u"), build_request(2, unit="u")], now=0)
    (third,) = engine.decide([build_request(3, unit="u")], now=599)
    assert {(a.action, a.decision_id) for a in (second, third)} == {
        (first.action, first.decision_id)
    }
    assert third.id == "3"
    assert len(engine.advance(601)) == 1
    assert engine.decide([build_request(3, unit="u")], now=602) == [third]
    assert engine.decide([build_request(4, unit="u")], now=602)[0].action != first.action


@pytest.mark.parametrize(
    "change", [{"unit": "v"}, {"context": {"region": "east"}}, {"shadow": True}]
)
def test_a_refresh_is_by_unit_and_context(build_engine, change):
    requests = [build_request(1, unit="u"), build_request(2, unit="u") | change]
    first, other = build_engine(**CONTINUOUS).decide(requests, now=0)
    assert other.decision_id != first.decision_id


def test_new_limits_override_a_refresh(build_engine):
    engine = build_engine(**CONTINUOUS)
    (first,) = engine.decide([build_request(1, unit="u", max=10)], now=0)
    (second,) = engine.decide([build_request(2, unit="u", min=11)], now=1)
    (third,) = engine.decide([build_request(3, unit="u")], now=2)
    assert first.action <= 10 < second.action == third.action


def test_a_new_reference_overrides_a_refresh(build_engine):
    engine = build_engine(action={"min": 0.8, "max": 1.2, "relative": True})
    _, expensive = engine.decide(
        [build_request(n, unit="u", reference=n) for n in (2, 2000)], now=0
    )
    assert 1600 <= expensive.action <= 2400


@pytest.mark.parametrize(
    ("ids", "status"),
    [(["late:1"] * 2, "defaulted"), (["late:2", "late:1"], "withdrawn"), (["x"], "withdrawn")],
)
def test_a_decision_is_kept_if_one_of_its_answers_was_in_time(build_engine, ids, status):
    engine = build_engine()
    first, _ = engine.decide([build_request(1, unit="u"), build_request(2, unit="u")], now=0)
    engine.reward([{"decision_id": first.decision_id, "shown": False, "id": i} for i in ids], now=1)
    assert [outcome.status for outcome in engine.advance(600)] == [status]


def test_the_latest_pause_command_that_covers_a_context_applies(build_engine):
    engine = build_engine()
    contexts = [{}, {"region": "east"}, BOSTON, {"region": "west"}]

    def list_paused_flags(now):
        requests = [
            build_request(f"{now}-{i}", context=c, baseline=7) for i, c in enumerate(contexts)
        ]
        return [(a.source, a.action) == ("paused", 7) for a in engine.decide(requests, now)]

    engine.pause("b", {"region": "east"})
    assert list_paused_flags(0) == [False, True, True, False]
    engine.pause("b")
    engine.resume("b", BOSTON)
    assert list_paused_flags(1) == [True, True, False, True]
    engine.resume("b")
    assert list_paused_flags(2) == [False] * 4


def test_a_pause_ends_an_open_experiment_and_gives_the_best_known_action(build_engine):
    engine = build_engine(action=None, arms=["good", "bad"], explore_share=1)
    history = [("good", 1), ("bad", 0)] * 30
    engine.observe(
        [build_request(i, time=0, action=a, reward=r) for i, (a, r) in enumerate(history)], now=0
    )
    assert {
        a.action for a in engine.decide([build_request(i, unit=str(i)) for i in range(30)], 0)
    } == {
        "good",
        "bad",
    }
    engine.pause("b")
    refreshed = engine.decide([build_request(f"again{i}", unit=str(i)) for i in range(30)], now=1)
    assert {(a.action, a.source, a.propensity) for a in refreshed} == {("good", "paused", 1)}
