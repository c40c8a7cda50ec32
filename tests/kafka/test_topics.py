"""The creation of topics, and the addresses of brokers."""

import select
import socket

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import NewTopic
from service import ONE_ARM

from banditstream.kafka.errors import ClusterError
from banditstream.kafka.topics import PARTITIONED, TopicAdmin
from banditstream_schemas import Kafka


def test_a_manually_created_pool_does_not_set_the_partition_count(service):
    config = service(ONE_ARM, partitions=3).config
    admin = TopicAdmin(config.kafka)
    for future in admin.admin.create_topics([NewTopic(config.kafka.topic("pool"), 1)]).values():
        future.result()
    admin.create_topics(config)
    assert set(admin.get_partition_counts(PARTITIONED).values()) == {3}


def test_the_max_partition_count_is_within_a_controllers_limit(service, monkeypatch):
    """A real controller validates each request, and creates nothing."""
    config = service(ONE_ARM, partitions=4096).config
    admin = TopicAdmin(config.kafka)
    create_topics, requested_counts = admin.admin.create_topics, []

    def validate_topics(topics, **options):
        requested_counts.extend(topic.num_partitions for topic in topics)
        return create_topics(topics, validate_only=True, **options)

    monkeypatch.setattr(admin.admin, "create_topics", validate_topics)
    monkeypatch.setattr(admin, "increase_partitions", lambda _: None)
    admin.create_topics(config)
    assert sum(requested_counts) == 7 * 4096 + 2


@pytest.mark.parametrize("code", [KafkaError.NOT_COORDINATOR, KafkaError.INVALID_GROUP_ID])
def test_a_group_request_is_retried_only_if_the_coordinator_has_moved(service, monkeypatch, code):
    admin = TopicAdmin(service(ONE_ARM).config.kafka)

    def fail_once(*_):
        monkeypatch.undo()
        raise KafkaException(KafkaError(code))

    monkeypatch.setattr(admin.admin, "describe_consumer_groups", fail_once)
    if code == KafkaError.NOT_COORDINATOR:
        assert not admin.has_workers()
    else:
        with pytest.raises(ClusterError, match="cannot look for workers"):
            admin.has_workers()


@pytest.mark.parametrize(
    ("brokers", "expected"),
    [
        ("a:1, b:2,", ["a:1", "b:2"]),
        ("SASL_SSL://a:9093", ["a:9093"]),
        ("a,[::1]", ["a:9092", "[::1]:9092"]),
    ],
)
def test_brokers_are_read_as_kafkas_clients_read_them(brokers, expected):
    assert Kafka(brokers=brokers).addresses == expected


def test_a_worker_connects_only_to_the_configured_brokers(service, brokers):
    deployment = service(ONE_ARM, partitions=1, brokers=f"PLAINTEXT://{brokers},")
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        deployment.environment["BROKER_URL"] = f"kafka://127.0.0.1:{decoy.getsockname()[1]}"
        with deployment.start().create_client() as client:
            assert client.decide("b").action == "a"
        assert not select.select([decoy], [], [], 0)[0]
