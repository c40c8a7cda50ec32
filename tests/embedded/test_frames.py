"""The frame calls agree with the calls on events, for pandas and for Polars."""

import copy
import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from banditstream import Config, Engine, InvalidEvent
from banditstream.state import contexts, model_state

NOW = 1_800_000_000.0
SHELF = {
    "levels": ["region", "store"],
    "crossed": [["brand"]],
    "action": {"min": 0.6, "max": 1.6, "step": 0.025, "relative": True, "round_to": 0.05},
    "features": {
        "heat": {"min": 0, "max": 1, "default": 0.25},
        "day": {"values": ["week", "end"], "default": "week"},
    },
    "reward_type": "count",
    "payoff": "margin",
    "reward_window": "1h",
}
HEADLINE = {
    "levels": ["site"],
    "arms": "open",
    "arm_features": {"length": {"min": 0, "max": 10}},
    "reward_type": "binary",
    "reward_window": 30,
}
BID = {
    "action": {"min": 0.5, "max": 8.0, "scale": "log"},
    "reward_type": "binary",
    "payoff": "surplus",
    "reward_window": 30,
    "holdout": 0.3,
}
ARMS = {"a": 1, "bbbb": 4, "ccccccc": 7}
GROUPS = {"context": ("region", "store", "brand", "site"), "features": ("heat", "day")}

for_each_library = pytest.mark.parametrize("library", [pl, pd], ids=["polars", "pandas"])


def build_engine():
    bandits = {"shelf": SHELF, "headline": HEADLINE, "bid": BID}
    return Engine(Config.from_dict({"bandits": bandits}), seed=0)


def build_history(bandit, count=600):
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        store, arm, ratio = int(rng.integers(8)), str(rng.choice(list(ARMS))), rng.uniform(0.8, 1.2)
        if bandit == "shelf":
            exposure = int(rng.integers(1, 4))
            row = {"region": f"r{store % 2}", "store": store or None, "brand": index % 3}
            row |= {"heat": rng.random() if index % 5 else None, "day": ["end", None][index % 2]}
            row |= {"action": round(ratio * 4, 2), "reference": 4.0, "exposure": exposure}
            row["reward"] = int(rng.poisson(exposure * (20 + store) * ratio**-3))
        elif bandit == "headline":
            row = {"site": store, "action": arm, "length": ARMS[arm], "position": index % 2}
            row["reward"] = int(rng.random() < ARMS[arm] / 10 / (1 + index % 2))
        else:
            row = {"action": 2 * ratio**3, "reward": int(rng.random() < ratio - 0.5)}
        rows.append(row | {"time": NOW - 100 * index})
    return rows


def build_request_rows(bandit):
    if bandit == "shelf":
        shared = {"region": "r1", "reference": 4.0, "day": None, "allowed": None, "max": None}
        rows = [shared | {"store": i % 4 or None, "brand": 1, "cost": 2 + i % 3} for i in range(40)]
        rows[3] |= {"allowed": [4.45, 3.95], "day": "end"}
        rows[4] |= {"max": 3.5}
    elif bandit == "headline":
        features = json.dumps({arm: {"length": n} for arm, n in (ARMS | {"new": 9}).items()})
        shared = {"allowed": [*ARMS, "new"], "arm_features": features}
        rows = [shared | {"site": i % 3, "count": [None, 2, 3][i % 3]} for i in range(40)]
    else:
        rows = [{"value": 2.0 + i % 5, "baseline": 1.5, "unit": i % 30} for i in range(40)]
    return [row | {"id": f"q{index}"} for index, row in enumerate(rows)]


def build_event(bandit, row):
    event = {key: value for key, value in row.items() if value is not None}
    for group, names in GROUPS.items():
        event[group] = {name: event.pop(name) for name in names if name in event}
    if "length" in event:
        event["arm_features"] = {event["action"]: {"length": event.pop("length")}}
    elif "arm_features" in event:
        event["arm_features"] = json.loads(event["arm_features"])
    return event | {"bandit": bandit}


def build_frame(library, rows):
    return pl.DataFrame(rows, infer_schema_length=None) if library is pl else pd.DataFrame(rows)


def predict_row(engine, bandit, row):
    event = build_event(bandit, row)
    action = row["action"] / row["reference"] if "reference" in row else row["action"]
    arguments = event["context"], [action], event["features"], NOW, event.get("arm_features")
    return np.ravel(engine.predict(bandit, *arguments))


@pytest.fixture(scope="module")
def trained_engine():
    engine = build_engine()
    for bandit in engine.config.bandits:
        rows = build_history(bandit)
        engine.observe([build_event(bandit, r) | {"id": i} for i, r in enumerate(rows)], NOW)
    engine.advance(NOW)
    return engine


@pytest.fixture
def engine(trained_engine):
    return copy.copy(trained_engine)


for_each_bandit = pytest.mark.parametrize("bandit", ["shelf", "headline", "bid"])


@for_each_library
@for_each_bandit
def test_observe_frame_learns_what_observe_does(library, bandit):
    rows, by_frame, by_event = build_history(bandit), build_engine(), build_engine()
    result = by_frame.observe_frame(bandit, build_frame(library, rows), now=NOW)
    by_event.observe([build_event(bandit, r) | {"id": i} for i, r in enumerate(rows)], NOW)
    assert (type(result), list(result["is_new"])) == (library.DataFrame, [True] * len(rows))
    for row in rows[:12]:
        expected = predict_row(by_event, bandit, row)
        np.testing.assert_allclose(predict_row(by_frame, bandit, row), expected, rtol=1e-5)


def test_chunks_keep_each_row_with_its_context(monkeypatch):
    monkeypatch.setattr(model_state, "_MAX_CHUNK_ELEMENTS", 5000)
    bandit = {"levels": ["site"], "arms": ["a", "b"], "reward_type": "real", "missing_reward": 0}
    engine = Engine(Config.from_dict({"bandits": {"b": bandit | {"reward_window": 1}}}))
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"site": rng.integers(20, size=2000), "action": ["a", "b"] * 1000})
    means = frame["site"] * 3 % 7 + (frame["action"] == "a").cast(pl.Float64)
    engine.observe_frame("b", frame.with_columns(reward=means + rng.normal(0, 0.1, 2000)), now=0)
    np.testing.assert_allclose(engine.predict_frame("b", frame, now=0)["mean"], means, atol=0.06)


@for_each_library
@for_each_bandit
def test_predict_frame_equals_predict(engine, library, bandit):
    rows = [row for row in build_history(bandit, 60) if not row.get("position")]
    rows[1] |= {"shelf": {"store": 99}, "headline": {"action": "new"}, "bid": {}}[bandit]
    rows[2] |= {"length": None} if bandit == "headline" else {}
    result = engine.predict_frame(bandit, build_frame(library, rows), now=NOW)
    expected = [predict_row(engine, bandit, row) for row in rows]
    assert list(result.columns) == ["mean", "sd"]
    np.testing.assert_allclose(result.to_numpy(), expected, rtol=1e-9)


def test_a_later_position_is_predicted_lower(engine):
    engine.fit_prior()
    frame = pl.DataFrame({"site": 1, "action": "ccccccc", "position": [0, 1]})
    first, second = engine.predict_frame("headline", frame, now=NOW)["mean"]
    assert 0.3 * first < second < 0.85 * first
    assert engine.predict_frame("headline", frame[1:], now=NOW)["mean"][0] == second


@for_each_library
@for_each_bandit
def test_decide_frame_equals_decide(engine, library, bandit):
    rows, engine_copy = build_request_rows(bandit), copy.copy(engine)
    for now in (NOW, NOW + 1):  # The second call retries the first.
        result = engine.decide_frame(bandit, build_frame(library, rows), now=now)
        expected = engine_copy.decide([build_event(bandit, row) for row in rows], now)
        assert {"action", "propensity", "decision_id", "id", "source"} <= set(result.columns)
        assert ("actions" in result.columns) == (bandit == "headline")
        for name in result.columns:
            assert result[name].to_list() == [getattr(action, name) for action in expected]
    for instance in (engine, engine_copy):
        instance.reward([{"decision_id": expected[0].decision_id, "reward": 1}], NOW + 2)
    assert engine.advance(NOW + 3600) == engine_copy.advance(NOW + 3600) != []


def test_rows_without_ids_are_new_decisions_also_after_loading(engine, tmp_path):
    frame = pl.DataFrame({"value": [3.0, 3.0], "baseline": 1.0})
    first = engine.decide_frame("bid", frame, now=NOW)
    engine.save(tmp_path / "model.bin")
    engine = Engine.load(tmp_path / "model.bin")
    second = engine.decide_frame("bid", frame, now=NOW)
    assert (
        len({*first["decision_id"], *second["decision_id"]}) == 4 == len(engine.advance(NOW + 30))
    )


@for_each_library
def test_recommend_maximizes_the_predicted_payoff(engine, library):
    rows = build_request_rows("shelf")[:12]
    result = engine.recommend("shelf", build_frame(library, rows), now=NOW, action_interval=True)
    for index, row in enumerate(rows):
        action, low, high = (result[f"action{suffix}"][index] for suffix in ("", "_low", "_high"))
        # Prices from 3.2 to 4.8 were tried, and extrapolation stops 0.4 to 0.55 beyond them.
        prices = row["allowed"] or np.arange(28, 54) / 10
        prices = [p for p in prices if row["cost"] <= p <= (row["max"] or np.inf)]
        payoffs = [
            (p - row["cost"]) * predict_row(engine, "shelf", row | {"action": p})[0] for p in prices
        ]
        assert action == pytest.approx(prices[np.argmax(payoffs)], abs=0.1001)
        assert low <= action <= high
        reward = predict_row(engine, "shelf", row | {"action": action})[0]
        assert result["reward"][index] == pytest.approx(reward)
        assert result["payoff"][index] == pytest.approx(reward * (action - row["cost"]))
        assert result["payoff_low"][index] < result["payoff"][index] < result["payoff_high"][index]
        if not 3.1 < action < 3.2 and not 4.8 < action < 4.9:
            assert result["is_extrapolated"][index] == (not 3.2 <= action <= 4.8)
    assert set(result["is_extrapolated"]) == {False, True}
    assert engine.advance(NOW + 3600) == []


def test_recommend_agrees_with_inspect(engine):
    frame = pl.DataFrame({"site": [1, 2]})
    result = engine.recommend("headline", frame, now=NOW, action_interval=True)
    for site, row in zip(frame["site"], result.iter_rows(named=True), strict=True):
        inspection = engine.learners["headline"].inspect((str(site),), {}, None, NOW)
        best_index = inspection.actions.index(inspection.best_action)
        reward = inspection.reward
        assert (row["action"], row["is_extrapolated"]) == (inspection.best_action, False)
        assert [row["reward_low"], row["reward"], row["reward_high"]] == pytest.approx(
            [reward.low[best_index], reward.mean[best_index], reward.high[best_index]]
        )
        assert row["probability_best"] == pytest.approx(
            inspection.probability_best[best_index], abs=0.1
        )


@for_each_library
def test_recommend_ranks_lists_and_new_arms(engine, library):
    rows = build_request_rows("headline")[:3]
    result = engine.recommend("headline", build_frame(library, rows), now=NOW)
    assert result["actions"].to_list() == [None, ["new", "ccccccc"], ["new", "ccccccc", "bbbb"]]
    assert (set(result["action"]), set(result["is_extrapolated"])) == ({"new"}, {True})
    expected = predict_row(engine, "headline", {"site": 0, "action": "new", "length": 9})
    assert result["reward"][0] == pytest.approx(expected[0])


@for_each_library
def test_arm_features_may_be_dictionaries(engine, library):
    rows = build_request_rows("headline")[:2]
    expected = engine.recommend("headline", build_frame(library, rows), now=NOW)
    rows = [row | {"arm_features": json.loads(row["arm_features"])} for row in rows]
    assert engine.recommend("headline", build_frame(library, rows), now=NOW).equals(expected)


def test_a_row_counts_once():
    engine = build_engine()

    def observe(**columns):
        frame = pl.DataFrame({"action": 2.0, "reward": 1, **columns})
        return engine.observe_frame("bid", frame, now=NOW)["is_new"].to_list()

    assert observe(time=[NOW, NOW]) == [True, True]
    assert observe(time=[NOW - 1, NOW, NOW, NOW]) == [True, False, False, True]
    assert observe(id=["x", "y", "x", None]) == [True, True, False, True]
    engine = copy.copy(engine)
    assert observe(id=["y", "é", None]) == [False, True, True]
    evidence = engine.learners["bid"].inspect((), {}, None, NOW).own_evidence
    assert evidence == pytest.approx(9, rel=1e-5)


def test_pandas_types_are_converted_and_the_index_is_kept(engine):
    polars_frame = pl.DataFrame(
        {"region": "r1", "store": ["1", None], "brand": "2", "heat": [1.0, None]}
    )
    polars_frame = polars_frame.with_columns(action=3.95, reference=4.0)
    index = pd.MultiIndex.from_tuples([("b", 1), ("b", 1)])
    pandas_frame = pd.DataFrame(
        {
            "Region": pd.Categorical(["r1", "r1"]),
            "store": pd.array([1, None], "Int64"),
            "brand": np.array([2, "2"], object),
            "heat": pd.array([True, None], "boolean"),
            "action": np.float32([3.95, 3.95]),
            "reference": [Decimal(4), Decimal("4.00")],
            0: [object(), object()],
        },
        index,
    )
    result, before = engine.predict_frame("shelf", pandas_frame, now=NOW), pandas_frame.copy()
    assert result.index.equals(index) and pandas_frame.equals(before)
    np.testing.assert_array_equal(result, engine.predict_frame("shelf", polars_frame, now=NOW))


@pytest.mark.parametrize(
    "times",
    [
        pd.to_datetime(["2020-01-02"]).as_unit("s"),
        pd.to_datetime(["2020-01-02 01:00"]).tz_localize("Europe/Paris"),
        [dt.date(2020, 1, 2)],
        ["2020-01-02T00:00Z"],
    ],
)
def test_a_time_is_the_same_in_any_type(times):
    engine, row = build_engine(), {"action": 2.0, "reward": True}
    engine.observe_frame("bid", pl.DataFrame(row | {"time": 1_577_923_200}), now=NOW)
    assert not engine.observe_frame("bid", pd.DataFrame(row | {"time": times}), NOW)["is_new"][0]


@for_each_library
@pytest.mark.parametrize("call", ["observe_frame", "predict_frame", "decide_frame", "recommend"])
def test_an_empty_frame_gives_the_same_columns(engine, library, call):
    frame = build_frame(library, [{"action": 2.0, "reward": 1, "value": 3.0, "baseline": 1.0}])
    full, empty = (getattr(engine, call)("bid", rows, now=NOW) for rows in (frame, frame[:0]))
    assert (len(empty), list(empty.columns)) == (0, list(full.columns))


@for_each_library
@pytest.mark.parametrize(
    ("call", "bandit", "change", "message"),
    [
        ("observe_frame", "shelf", {"reward": 2.5}, "whole number"),
        ("observe_frame", "shelf", {"reward": None}, "`reward` is empty"),
        ("observe_frame", "shelf", {"time": NOW + 1e6}, "future"),
        ("observe_frame", "shelf", {"region": None}, "lacks `region`"),
        ("observe_frame", "headline", {"position": 50}, "position below 50"),
        ("predict_frame", "shelf", {"day": "moon"}, "unknown value `moon`"),
        ("predict_frame", "shelf", {"reference": 0.0}, "above 0"),
        ("predict_frame", "bid", {"action": np.inf}, "finite"),
        ("decide_frame", "shelf", {"cost": 99}, "no action from"),
        ("decide_frame", "shelf", {"id": "q0"}, "another request"),
        ("decide_frame", "headline", {"count": 0}, "`count`"),
        ("decide_frame", "headline", {"arm_features": "{"}, "`arm_features`"),
        ("recommend", "shelf", {"cost": 99}, "no action from"),
        ("recommend", "headline", {"count": 1.5}, "`count`"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(engine, library, call, bandit, change, message):
    is_request = call in ("decide_frame", "recommend")
    rows = build_request_rows(bandit) if is_request else build_history(bandit, 40)
    rows[7] |= change
    before = predict_row(engine, bandit, build_history(bandit, 1)[0])
    with pytest.raises(InvalidEvent, match=f"row 7: .*{message}"):
        getattr(engine, call)(bandit, build_frame(library, rows), now=NOW)
    assert (predict_row(engine, bandit, build_history(bandit, 1)[0]) == before).all()
    assert engine.advance(NOW + 3600) == []


def test_invalid_frame_calls_are_refused(engine, monkeypatch):
    with pytest.raises(InvalidEvent, match="no column for `value`; its columns are 'worth'"):
        engine.recommend("bid", pl.DataFrame({"worth": [1]}))
    with pytest.raises(InvalidEvent, match="unknown bandit `bids`"):
        engine.decide_frame("bids", pl.DataFrame({"value": [1]}))
    with pytest.raises(TypeError):
        engine.recommend("bid", [{"value": 1}])
    monkeypatch.setattr(contexts, "MAX_REPLICATED_CONTEXTS", 5)
    rows = build_history("shelf", 3)
    rows[2]["brand"] = 77
    with pytest.raises(InvalidEvent, match=r"row 2: .*a new `brand`"):
        engine.observe_frame("shelf", pl.DataFrame(rows), now=NOW)


def test_polars_needs_no_pandas_and_events_need_no_polars():
    script = f"""
import sys
sys.modules["pandas"] = sys.modules["pyarrow"] = None
from banditstream import Config, Engine
engine = Engine(Config.from_dict({{"bandits": {{"bid": {BID}}}}}))
assert not {{"polars", "rocksdict", "narwhals"}} & sys.modules.keys()
import polars
assert len(engine.recommend("bid", polars.DataFrame({{"value": [2.0]}}))) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("max_cost", [4.9, 20], ids=["below_the_range", "inside_it"])
def test_rows_that_differ_only_in_cost_are_decided_as_requests_are(max_cost):
    settings = {"action": {"min": 5, "max": 30, "step": 0.5}, "payoff": "margin"}
    config = Config.from_dict(
        {"bandits": {"b": settings | {"reward_type": "binary", "reward_window": 1}}}
    )
    costs = np.random.default_rng(0).uniform(1, max_cost, 4000).tolist()
    by_frame, by_event = Engine(config, seed=0), Engine(config, seed=0)
    frame = by_frame.decide_frame("b", pl.DataFrame({"cost": costs}), now=0)
    actions = by_event.decide([{"bandit": "b", "id": str(cost), "cost": cost} for cost in costs], 0)
    assert frame["action"].to_list() == [action.action for action in actions]
    assert [outcome.cost for outcome in by_frame.advance(1)] == costs
