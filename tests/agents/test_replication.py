"""A stalled follower and a frozen leader, on three brokers."""

import asyncio
import time

import pytest
from aiokafka import AIOKafkaClient, TopicPartition
from broker import Cluster
from confluent_kafka.admin import AdminClient, NewTopic
from service import ONE_ARM, wait_until

from banditstream.kafka.topic_settings import build_topic_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream_agents.offset_lookup import fetch_log_end_offsets

WINDOW_SECONDS = 2


@pytest.fixture(scope="module")
def shared_cluster(kafka_tools, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kafka")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """With all three brokers registered, since an earlier test may have had one fenced."""
    admin = AdminClient({"bootstrap.servers": shared_cluster.address})
    wait_until(lambda: len(admin.list_topics(timeout=60).brokers) == 3)
    return shared_cluster


def create_topics(deployment, replicas, **overrides):
    """One partition each. The first of `replicas` leads it."""
    config, admin = deployment.config, TopicAdmin(deployment.config.kafka)
    topics = [
        NewTopic(
            config.kafka.topic(name),
            1,
            replica_assignment=[overrides.get(name, replicas)],
            config=settings,
        )
        for name, settings in build_topic_settings(config).items()
    ]
    for future in admin.admin.create_topics(topics).values():
        future.result()


async def read_log_end_offset(cluster, kafka):
    """Of the rewards topic, which broker 1 leads. Broker 2 confirms that."""
    key = TopicPartition(kafka.topic("rewards"), 0)
    client = AIOKafkaClient(bootstrap_servers=cluster.brokers[1].address)
    get_brokers = client.cluster.brokers
    client.cluster.brokers = lambda: {broker for broker in get_brokers() if broker.nodeId != 3}
    try:
        await client.bootstrap()
        await client.add_topic(key.topic)
        return (await fetch_log_end_offsets(client, [key]))[key]
    finally:
        await client.close()


def test_a_reward_delayed_by_a_stalled_follower_is_counted(cluster, service):
    """Only the rewards topic has a replica on broker 3, so no other topic stalls."""
    toml = ONE_ARM.replace("= 1", f"= {WINDOW_SECONDS}")
    deployment = service(toml, partitions=1, brokers=cluster.address)
    create_topics(deployment, [1, 2], rewards=[1, 2, 3])
    with deployment.start().create_client() as client:
        client.reward(client.decide("b").decision_id, 1)  # Opens the connections.
        deployment.read("outcomes", min_count=1)
        decision = client.decide("b")
        with cluster.brokers[3].freeze():
            client.reward(decision.decision_id, 1)
            time.sleep(WINDOW_SECONDS)
            # The high watermark is still 1.
            assert asyncio.run(read_log_end_offset(cluster, deployment.config.kafka)) == 2
            time.sleep(2)
    assert [o.status for o in deployment.read("outcomes", min_count=2)] == ["rewarded"] * 2


def test_answers_resume_soon_after_a_frozen_leader_is_replaced(cluster, service):
    deployment = service(ONE_ARM, partitions=1, brokers=cluster.address)
    create_topics(deployment, [3, 1, 2])
    with deployment.start().create_client() as client:
        client.decide("b")
        with cluster.brokers[3].freeze():
            # Kafka moves the leader after 9 s. A client's default request timeout is 60 s.
            wait_until(lambda: not client.decide("b", timeout=2, fallback="a").is_fallback, 45)
            assert not client.decide("b", timeout=10, fallback="a").is_fallback
