import numpy as np
import polars as pl
import pytest
from logs import START, build_bandit

from banditstream.files import tables
from banditstream.files.column_mapping import ColumnMapping
from banditstream.files.events import BadRows
from banditstream.files.observations import History
from banditstream_schemas import Config, Kafka, Observation, UserError
from banditstream_schemas.codec import Codec
from banditstream_schemas.keys import hash_key

CONFIG = Config(bandits={"b": build_bandit(levels=["store"], arms=["a", "b"], half_life="1d")})
HEADER = "time,store,action,reward\n"
ROWS = [f"{START:.0f},s1,a,0\n"] * 3 + [f"{START - 86_400:.0f},,b,1\n"]


@pytest.fixture
def load_history(tmp_path):
    def load_history(*texts, bad_rows=None):
        paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode()) if isinstance(text, str) else text.write_parquet(path)
        history = History(CONFIG, "b", bad_rows or BadRows(print), START)
        history.read_files(paths, ColumnMapping(), lambda rows: None)
        return history

    return load_history


def decode_observations(history, encoding="msgpack"):
    records = [record for block in history.iterate_records(1) for record in block]
    tables = [Codec(encoding).observation_columns(record.value) for record in records]
    return [table.build_observation(row) for table in tables for row in range(len(table.ids))]


def list_partitions(history, partition_count):
    return sorted(r.partition for block in history.iterate_records(partition_count) for r in block)


def collect_ids(history):
    return {observation.id for observation in decode_observations(history)}


def test_rows_become_observations_and_decay_is_reported(load_history):
    history = load_history(HEADER + "".join(ROWS))
    results = [(o.time, o.context, o.action, o.reward) for o in decode_observations(history)]
    assert results == [(START, {"store": "s1"}, "a", 0)] * 3 + [(START - 86_400, {}, "b", 1)]
    assert list_partitions(load_history(HEADER + ROWS[0]), 2**16) == [hash_key(b"b/s1") % 2**16]
    assert history.summary.evidence == 3.5


def test_ids_survive_everything_but_a_change_of_values(load_history, monkeypatch):
    text = HEADER + "".join(ROWS)
    expected_ids = collect_ids(load_history(text))
    assert len(expected_ids) == 4
    assert collect_ids(load_history(HEADER + "".join(reversed(ROWS)))) == expected_ids
    assert collect_ids(load_history(text.replace(",", ";").replace("\n", ";x\n"))) == expected_ids
    assert collect_ids(load_history(pl.read_csv(text.encode()))) == expected_ids
    assert collect_ids(load_history(HEADER + ROWS[0], HEADER + "".join(ROWS[1:]))) == expected_ids
    assert len(collect_ids(load_history(text + ROWS[0])) - expected_ids) == 1
    assert len(collect_ids(load_history(text.replace("s1", "s2"))) - expected_ids) == 3
    monkeypatch.setattr(tables, "_BLOCK_CHARACTER_COUNT", 1)
    assert collect_ids(load_history(text)) == expected_ids


def test_ids_are_the_same_in_every_release(load_history):
    assert collect_ids(load_history(HEADER + ROWS[0])) == {"17300840429064325528-0"}


def test_an_id_column_distinguishes_identical_rows_of_separate_imports(load_history):
    first_ids, second_ids = (
        collect_ids(load_history(f"id,{HEADER}{order},{ROWS[0]}")) for order in (1, 2)
    )
    assert first_ids != second_ids


def test_bad_rows_are_reported_and_stop_the_import_unless_skipped(load_history):
    text = HEADER + ROWS[0] + "2099-01-01,s,a,1\n" + f"{START},s,c,1\n" + f"{START},s,a,2\n"
    messages = []
    with pytest.raises(UserError, match="3 of 4"):
        load_history(text, bad_rows=BadRows(messages.append))
    causes = ["line 3: `time`", "line 4: `action`: unknown arm", "line 5: `reward` must be 0 or 1"]
    assert all(cause in message for cause, message in zip(causes, messages, strict=True))
    assert len(collect_ids(load_history(text, bad_rows=BadRows(print, skip=True)))) == 1


@pytest.mark.parametrize(
    "row", ["2099-01-01,s,a,1", "{},s,c,1", "{},s,a,2", "{},s,a,-1", "{},s,a,0.5", "{},s,a,"]
)
def test_one_bad_row_among_many_is_found(load_history, row):
    with pytest.raises(UserError, match="1 of 81"):
        load_history(HEADER + "".join([*ROWS * 10, row.format(START), "\n", *ROWS * 10]))


def test_similar_names_are_reported(load_history):
    messages = []
    load_history(HEADER + ROWS[0] + ROWS[0].replace("s1", "S1"), bad_rows=BadRows(messages.append))
    assert messages == ["`store` has both 'S1' and 's1', which are two contexts"]


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_every_field_is_encoded_as_an_observation(tmp_path, encoding):
    bandit = build_bandit(
        levels=["region", "store"],
        action={"min": 0.5, "max": 2, "relative": True},
        features={"age": {"min": 0, "max": 99}, "colour": {"values": ["red", 'b"lue']}},
        reward_type="count",
    )
    path = tmp_path / "history.csv"
    path.write_text(
        "id,time,region,store,age,colour,action,reward,reference,exposure\n"
        f'x,{START},é,,0,"b""lue",9.5,0,10,\n'
        f"y,{START},é,s,7,red,9.5,3,10,2\n"
    )
    config = Config(kafka=Kafka(encoding=encoding), bandits={"b": bandit})
    history = History(config, "b", BadRows(print), START)
    history.read_files([path], ColumnMapping(), lambda row_count: None)
    first, second = decode_observations(history, encoding)
    assert first == Observation(
        bandit="b",
        id=first.id,
        time=START,
        context={"region": "é"},
        features={"age": 0, "colour": 'b"lue'},
        action=9.5,
        reward=0,
        reference=10,
    )
    assert (second.context, second.exposure) == ({"region": "é", "store": "s"}, 2)
    keys = [f"b/é/{first.id}".encode(), "b/é/s".encode()]
    assert list_partitions(history, 2**16) == sorted(hash_key(key) % 2**16 for key in keys)


def test_a_contexts_rows_are_sent_together_in_records_within_the_size_limit(load_history):
    stores = [f"{index % 1500:0>250}" for index in range(3000)]
    table = pl.DataFrame({"store": stores, "time": START - np.arange(3000.0)})
    history = load_history(table.with_columns(action=pl.lit("a"), reward=0))
    observations = decode_observations(history)
    assert [event.context["store"] for event in observations] == sorted(stores)
    assert [event.time for event in observations[:2]] == [START, START - 1500]
    history = load_history(table.head(1500).with_columns(action=pl.lit("a"), reward=0))
    assert [record.row_count for record in next(history.iterate_records(1))] == [500] * 3
