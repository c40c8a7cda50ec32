import time

import pytest
from confluent_kafka import Producer
from logs import START, build_bandit, build_outcome

from banditstream.kafka import outcomes
from banditstream.kafka.outcomes import get_retention_start, read_outcomes
from banditstream.kafka.settings import build_connection_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import Config, Kafka, UserError
from banditstream_schemas.codec import Codec


@pytest.fixture
def kafka(brokers, prefix):
    kafka = Kafka(brokers=brokers, prefix=prefix, partitions=4)
    TopicAdmin(kafka).create_topics(Config(kafka=kafka, bandits={"b": build_bandit(arms=["a"])}))
    return kafka


def publish_outcomes(kafka, ids, start=START):
    """Outcome n closes at start + n, on one of three partitions. The fourth stays empty."""
    producer = Producer(build_connection_settings(kafka))
    for n in ids:
        value = Codec().encode(build_outcome(n, "a", 1.0, closed_at=start + n))
        headers = {"sequence": n.to_bytes(8)}
        producer.produce(kafka.topic("outcomes"), value, None, n // 7 % 3, headers=headers)
    assert producer.flush(30) == 0


def read_ids(kafka, **options):
    return [int(o.id) for batch in read_outcomes(kafka, **options) for o in batch]


def test_partitions_merge_in_order_without_repeats_or_commits(kafka, monkeypatch):
    monkeypatch.setattr(outcomes, "_MAX_BUFFERED_RECORDS", 1)
    assert read_ids(kafka) == []
    start = time.time()
    publish_outcomes(
        kafka, [*range(600), *range(550, 900), *range(10, 20), *range(900, 1000)], start
    )
    assert read_ids(kafka) == list(range(1000))
    assert read_ids(kafka, start=start + 15, end=start + 40) == list(range(15, 40))
    assert read_ids(kafka, start=start + 86_400) == []
    groups = TopicAdmin(kafka).admin.list_consumer_groups().result().valid
    assert not [group for group in groups if group.group_id.startswith(kafka.prefix)]


def test_a_read_resumes_from_its_positions(kafka):
    positions = {}
    publish_outcomes(kafka, range(30))
    assert read_ids(kafka, positions=positions) == list(range(30))
    publish_outcomes(kafka, range(20, 50))
    assert read_ids(kafka, positions=positions) == list(range(30, 50))
    assert read_ids(kafka, positions=positions) == []


def test_deleted_outcomes_move_the_retention_start(kafka):
    publish_outcomes(kafka, range(21))
    assert get_retention_start(kafka) is None
    admin = TopicAdmin(kafka)
    for future in admin.admin.delete_records(
        [admin.to_topic_partition(("outcomes", 0), 5)]
    ).values():
        future.result()
    assert get_retention_start(kafka) == pytest.approx(time.time(), abs=120)
    assert read_ids(kafka) == list(range(5, 21))


def test_a_missing_topic_is_named(brokers, prefix):
    with pytest.raises(UserError, match=f"no topic {prefix}.outcomes"):
        read_ids(Kafka(brokers=brokers, prefix=prefix))
