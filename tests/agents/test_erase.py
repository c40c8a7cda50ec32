"""`erase`, and each claim of docs/erasing.md about where the bytes remain."""

import shutil
from compression import zstd
from contextlib import closing, suppress

import polars as pl
import pytest
from broker import Broker
from service import wait_until

from banditstream.kafka.erasures import Erasures
from banditstream.kafka.topics import PARTITIONED, SINGLE, wait_until_read
from banditstream.state.rocksdb import RocksDbStateStore

# With no levels, the unit is part of each record key too.
BANDIT = """
[bandits.b]
arms = ["x", "y"]
reward_type = "binary"
missing_reward = "skip"
reward_window = "1h"
revision_window = "1h"
holdout = 0.5
"""
UNIT, TAG = "zq/7Kv93xWm", "p4Hj8Rn2Lc@example.com"


@pytest.fixture
def broker(kafka_tools, tmp_path):
    with Broker(tmp_path / "kafka", settings={"log.segment.delete.delay.ms": 100}) as broker:
        yield broker


def has_personal_data(data):
    return UNIT.encode() in data or TAG.encode() in data


def list_files_with_personal_data(directory):
    paths = []
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            if has_personal_data(path.read_bytes()):
                paths.append(path)
    return paths


def test_an_erased_unit_is_in_no_output_and_its_bytes_can_be_purged(service, broker, tmp_path):
    options = {"brokers": broker.address, "partitions": 2, "kafka": 'compression = "none"'}
    deployment = service(BANDIT, **options).start()
    request = {"bandit": "b", "baseline": "x", "unit": UNIT, "tags": {"email": TAG}}
    other_requests = [request | {"unit": f"u{n}", "tags": {"kept": n}} for n in range(60)]
    with deployment.create_client() as client:
        for n, decision in enumerate(client.decide_many(other_requests)):
            client.reward(decision.decision_id, n % 2)
        for outcome_count in (61, 62, 63):
            client.reward(client.decide_many([request])[0].decision_id, 1)
            deployment.read("outcomes", min_count=outcome_count)
        lift = deployment.read_lift("b")
        assert lift["overall"]["policy_units"] + lift["overall"]["holdout_units"] == 61

        def get_hot_keys():
            client.decide_many([request] * 50)
            return deployment.get_status().hot_keys

        wait_until(lambda: f"b/{UNIT}" in get_hot_keys())
        (pending,) = client.decide_many([request])
        deployment.publish("requests", [request | {"id": "invalid", "bandit": "c"}])
        deployment.publish("requests", [request | {"id": "forwarded"}], partition=0)
        deployment.publish("requests", [request | {"id": "forwarded"}], partition=1)

    pool_size = len(list(deployment.read_records("pool")))
    assert UNIT not in deployment.invoke("erase", "--unit", UNIT)
    assert UNIT not in deployment.invoke("status", "--json")
    deployment.invoke("erase", "--unit", UNIT)
    (record,) = [
        r for r in list(deployment.read_records("pool"))[pool_size:] if b"Erasure" in r.key()
    ]
    assert not has_personal_data(record.key() + record.value())
    assert deployment.read_lift("b") == lift

    def check_export(expected_count):
        deployment.invoke("export", tmp_path / "log.parquet")
        rows = pl.read_parquet(tmp_path / "log.parquet")
        assert not has_personal_data(repr(rows.rows()).encode())
        erased = rows.filter(pl.col("unit").str.starts_with("erased-"))
        assert (len(erased), erased["unit"].n_unique()) == (expected_count, 1)
        assert sum("kept" in (tags or "") for tags in rows["tags"]) == 60

    check_export(3)
    assert wait_until_read(deployment.config.kafka, "requests", 30)
    deployment.stop("a")
    deployment.invoke("backup", tmp_path / "copy")
    for path in (tmp_path / "copy").iterdir():
        data = zstd.decompress(path.read_bytes()) if path.suffix == ".zst" else path.read_bytes()
        assert not has_personal_data(data)

    topics = (*PARTITIONED, *SINGLE)
    assert {
        topic
        for topic in topics
        for record in deployment.read_records(topic)
        if has_personal_data((record.key() or b"") + (record.value() or b""))
    } == set(topics) - {"rewards", "answers"}
    with closing(RocksDbStateStore(tmp_path / "a")) as store:
        assert any(has_personal_data(v) for p in (0, 1) for _, v in store.iterate_partition(p))
    assert list_files_with_personal_data(broker.log_directory)

    for topic in topics:
        deployment.delete_topic(topic)
    shutil.rmtree(tmp_path / "a")
    deployment.invoke("restore", tmp_path / "copy")
    assert deployment.read_lift("b") == lift
    with deployment.start().create_client() as client:
        client.reward(pending.decision_id, 1)
    deployment.read("outcomes", min_count=64)
    check_export(4)
    deployment.stop("a")
    with closing(RocksDbStateStore(tmp_path / "a")) as store:
        assert not any(
            has_personal_data(k + v) for p in (0, 1) for k, v in store.iterate_partition(p)
        )
    wait_until(lambda: not list_files_with_personal_data(tmp_path), 30)


def test_an_erasure_cannot_be_looked_up_by_an_unsalted_hash():
    first, second = (Erasures().build_erasure(UNIT) for _ in range(2))
    assert first.digest != second.digest and first.pseudonym != second.pseudonym
    erasures = Erasures()
    erasures.add(first)
    assert [erasures.find_pseudonym(unit) for unit in (UNIT, "u1", None)] == [
        first.pseudonym,
        None,
        None,
    ]
