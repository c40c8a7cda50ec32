"""What a release stored must open, whole, in every later one.

A fixture is never changed. To add one for a new format, start `make kafka` and run
`PYTHONPATH=tests .venv/bin/python tests/agents/test_stored.py format-N.msgpack.gz`.
"""

import gzip
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from confluent_kafka import Producer
from service import Service

from banditstream.kafka.restore import restore_store
from banditstream.kafka.settings import build_connection_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream.state.rocksdb import RocksDbStateStore

FIXTURES = Path(__file__).with_name("stored")
TOPICS = ("requests", "rewards", "forwards", "outcomes", "changelog", "pool")
NO_EXPIRY_SETTINGS = 'reward_window = "36500d"\nhalf_life = "never"\nmissing_reward = "skip"'
BANDITS = f"""
[bandits.price]
levels = ["region", "city", "store"]
action = {{ min = 5.0, max = 30.0, step = 2.5 }}
reward_type = "binary"
prior = {{ spread = {{ root = 1.5 }} }}  # so that a new default trend moves no curve
{NO_EXPIRY_SETTINGS}

[bandits.dose]
levels = ["region"]
arms = ["low", "high"]
reward_type = "real"
{NO_EXPIRY_SETTINGS}
"""
CONTEXTS = [("price",), ("price", "r0"), ("price", "r1", "c1", "s1"), ("dose",), ("dose", "r0")]


def build_requests():
    for number in range(60):
        store = {"region": f"r{number % 2}", "city": f"c{number % 3}", "store": f"s{number % 5}"}
        yield {"bandit": "price", "id": f"p{number}", "context": store, "unit": f"u{number}"}
        yield {"bandit": "dose", "id": f"d{number}", "context": {"region": store["region"]}}


def write_fixture(deployment, name):
    deployment.start()
    with deployment.create_client() as client:
        decisions = client.decide_many(build_requests())
        for number, decision in enumerate(decisions[4:]):
            client.reward(decision.decision_id, number % 3 == 0)
    deployment.run("pause", "price", "r1")
    deployment.read("outcomes", min_count=116)
    curves = [deployment.wait_for_stable_posterior(*context) for context in CONTEXTS]
    deployment.stop("a")
    records = [
        (topic, record.partition(), record.key(), record.value(), record.headers())
        for topic in TOPICS
        for record in deployment.read_records(topic)
    ]
    content = {"records": records, "curves": curves, "decisions": decisions}
    with (FIXTURES / name).open("xb") as file:
        file.write(gzip.compress(msgspec.msgpack.encode(content), mtime=0))


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*.gz")), ids=lambda path: path.name)
@pytest.mark.parametrize("has_state_directory", [False, True])
def test_stored_state_opens(service, fixture, has_state_directory):
    stored = msgspec.msgpack.decode(gzip.decompress(fixture.read_bytes()))
    deployment = service(BANDITS, partitions=2)
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    producer = Producer(
        build_connection_settings(deployment.config.kafka) | {"enable.idempotence": True}
    )
    for topic, partition, key, value, headers in stored["records"]:
        producer.produce(
            deployment.config.kafka.topic(topic), value, key, partition, headers=dict(headers or ())
        )
    assert producer.flush(30) == 0
    if has_state_directory:  # A restore copies the records as they are, and migrates nothing.
        with closing(RocksDbStateStore(deployment.directory / "a")) as store:
            restore_store(TopicAdmin(deployment.config.kafka), store, range(2), lambda: True)

    deployment.start()
    assert deployment.get_status().paused == [["price", "r1"]]
    for context, curve in zip(CONTEXTS, stored["curves"], strict=True):
        reward = deployment.inspect(*context).reward
        # Format 1 fitted the main effects of arms only to a fraction of an sd.
        tolerance = 0.01 if context[0] == "dose" else 1e-3
        assert [*reward.mean, *reward.low, *reward.high] == pytest.approx(curve, abs=tolerance)
    with deployment.create_client() as client:
        assert msgspec.to_builtins(client.decide_many(build_requests())) == stored["decisions"]
        client.reward_many(
            {"decision_id": d["decision_id"], "reward": 1} for d in stored["decisions"]
        )
    assert len(deployment.read("outcomes", min_count=120)) == 120
    assert "from 60 outcomes" in deployment.run("rebuild", "dose").stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        prefix = Path(directory).name
        with closing(Service(Path(directory), "localhost:9092", prefix, BANDITS, 2)) as deployment:
            write_fixture(deployment, sys.argv[1])
