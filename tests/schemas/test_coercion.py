"""Values are coerced in the same way in events, Python calls, CSV and Parquet."""

from decimal import Decimal

import msgspec
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditstream import Config, Engine, InvalidEvent
from banditstream.files.column_mapping import ColumnMapping, Field
from banditstream.files.rows import Rows
from banditstream_schemas.codec import Codec
from banditstream_schemas.coercion import read_amount, read_event_fields

NOW = 1.8e9
COMMON = {"reward_type": "count", "reward_window": 1, "policy": "uniform", "levels": ["store"]}
BANDITS = {
    "price": COMMON | {"action": {"min": 8.99, "max": 10.99, "step": 1}},
    "markup": COMMON | {"action": {"min": 0.7, "max": 1.3, "step": 0.05, "relative": True}},
    "arm": COMMON | {"arms": [1, 2, 3]},
    "floor": COMMON | {"arms": ["a"], "features": {"floor": {"values": ["1", "true"]}}},
}


@pytest.fixture
def engine():
    return Engine(Config.from_dict({"bandits": BANDITS}), seed=0)


def collect_actions(engine, bandit, **fields):
    requests = [{"bandit": bandit, "id": index, **fields} for index in range(300)]
    return {action.action for action in engine.decide(requests, NOW)}


@pytest.mark.parametrize("reference", ["100", "4.99", "0.07", "12345.67"])
def test_a_relative_price_is_the_decimal_product(engine, reference):
    expected = {float(Decimal(reference) * percent / 100) for percent in range(70, 131, 5)}
    assert collect_actions(engine, "markup", reference=float(reference)) == expected


@pytest.mark.parametrize("convert", [np.float32, Decimal, str, lambda x: float(np.float32(x))])
def test_a_price_of_any_type_is_the_decimal_that_was_written(engine, convert):
    assert collect_actions(engine, "price", min=convert("9.99"), max=convert("9.99")) == {9.99}
    engine.advance(NOW + 2)
    allowed = [convert("9.99"), convert("10.99")]
    assert collect_actions(engine, "price", allowed=allowed) == {9.99, 10.99}
    assert {tuple(outcome.allowed) for outcome in engine.advance(NOW + 4)} == {(9.99, 10.99)}


@given(st.decimals("0.01", "99999.99", places=2))
def test_a_price_survives_float32(price):
    assert read_amount(float(np.float32(price))) == float(price)


@pytest.mark.parametrize("amount", [1048576.25, 0.1 + 0.2, 1 / 3, 2.0**40, 1e-30])
def test_other_floats_are_unchanged(amount):
    assert read_amount(amount) == amount


def test_integers_are_names(engine):
    request = {"bandit": "arm", "id": 5, "context": {"store": np.int64(17)}, "unit": 42}
    [action] = engine.decide([request | {"allowed": [2], "baseline": 1}], NOW)
    assert (action.id, action.context, action.action) == ("5", {"store": "17"}, "2")
    engine.reward([{"decision_id": action.decision_id, "reward": Decimal(3), "action": 3}], NOW)
    observation = {"bandit": "arm", "id": 1, "time": NOW, "action": 1, "reward": 1}
    engine.observe([observation], NOW)
    outcomes = {(o.unit, o.applied_action, o.reward) for o in engine.advance(NOW + 2)}
    assert outcomes == {("42", "3", 3), (None, "1", 1)}
    assert len(engine.predict("arm", {"store": 17}, [1, 2]).mean) == 2
    engine.pause("arm", {"store": 17})
    assert engine.decide([request], NOW + 3)[0].source == "paused"


@pytest.mark.parametrize("value", [1, True])
def test_a_features_value_may_be_an_integer_or_a_boolean(engine, value):
    assert collect_actions(engine, "floor", features={"floor": value}) == {"a"}


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_null_equals_an_omitted_field(encoding):
    codec, request = Codec(encoding), {"bandit": "b", "id": "1"}
    nulls = dict.fromkeys(["context", "features", "tags", "shadow", "cost"])
    assert codec.request(codec.encode(request | nulls)) == codec.request(codec.encode(request))
    assert codec.request(codec.encode(request | {"context": {"store": None}})).context == {}
    with pytest.raises(InvalidEvent, match="unknown field `maximum`"):
        codec.request(codec.encode(request | {"maximum": None}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"context": {"store": ["a"]}}, r"`context.store` is \['a'\], which is not a name"),
        ({"context": {"store": ""}}, "`context.store` is ''"),
        ({"features": {"floor": float("nan")}}, "`features.floor` is nan"),
        ({"answer_by": NOW * 1000}, "seconds, not milliseconds"),
        ({"max": "nan"}, "`max`"),
    ],
)
def test_a_bad_value_is_named(engine, fields, message):
    with pytest.raises(InvalidEvent, match=message):
        collect_actions(engine, "price", **fields)


def test_a_schema_registry_prefix_is_skipped_or_named():
    prefix, codec = b"\0\0\0\0\7", Codec("json")
    assert codec.request(prefix + msgspec.json.encode({"bandit": "b", "id": 1})).id == "1"
    with pytest.raises(InvalidEvent, match="Schema Registry prefix"):
        codec.request(prefix + b"\2b\2a")


def test_an_observation_with_another_time_or_exposure_has_a_taken_id(engine):
    observation = {"bandit": "arm", "id": "1", "time": NOW, "action": "1", "reward": 1}
    engine.observe([observation] * 2, NOW)
    for change in ({"time": NOW - 1}, {"exposure": 2}):
        with pytest.raises(InvalidEvent) as raised:
            engine.observe([observation | change], NOW)
        assert raised.value.cause == "id_taken"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_reads_as_an_event_does(tmp_path, suffix):
    table = pl.DataFrame(
        {
            "id": [17],
            "unit": [True],
            "min": pl.Series([9.99], dtype=pl.Float32),
            "cost": [Decimal("4.10")],
            "reward": ["yes"],
        }
    )
    fields = dict.fromkeys(table.columns, Field("number")) | dict.fromkeys(
        ["id", "unit"], Field("text")
    )
    if suffix == "parquet":
        table = table.with_columns(pl.col("id").cast(pl.Float64), allowed=pl.concat_list("min"))
        fields["allowed"] = Field("numbers")
    getattr(table, f"write_{suffix}")(path := tmp_path / f"table.{suffix}")
    [block] = Rows(path, ColumnMapping(), fields)
    row = block.drop("line", "problem").row(0, named=True)
    assert row.pop("allowed", None) == ([9.99] if suffix == "parquet" else None)
    event = msgspec.to_builtins(table.drop("allowed", strict=False).row(0, named=True))
    assert row == read_event_fields(event)
