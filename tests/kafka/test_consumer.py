from contextlib import closing

import pytest
from confluent_kafka import Producer
from service import ONE_ARM, wait_until

from banditstream.kafka import consumer as consumer_module
from banditstream.kafka.consumer import OffsetOutOfRangeError, RecordConsumer
from banditstream.kafka.errors import ClusterError
from banditstream.kafka.settings import build_producer_settings
from banditstream.kafka.topics import TopicAdmin

FIRST, SECOND = ("rewards", 0), ("rewards", 1)


@pytest.fixture
def admin(service):
    """The admin client of a service whose two reward partitions each hold the values 0 to 9."""
    deployment = service(ONE_ARM, partitions=2)
    admin = TopicAdmin(deployment.config.kafka)
    admin.create_topics(deployment.config)
    for partition in range(2):
        deployment.publish("rewards", [b"%d" % value for value in range(10)], partition=partition)
    return admin


@pytest.fixture
def consumer(admin):
    with closing(RecordConsumer(admin.kafka)) as consumer:
        yield consumer


def read_values(consumer, ranges):
    values = {key: [] for key in ranges}
    for batch in consumer.read_ranges(ranges):
        for key, records in batch.items():
            values[key] += [int(record.value()) for record in records]
    return values


def test_read_ranges_returns_exactly_the_requested_offsets(consumer):
    ranges = {FIRST: range(2, 5), SECOND: range(8, 10)}
    assert read_values(consumer, ranges) == {FIRST: [2, 3, 4], SECOND: [8, 9]}
    assert read_values(consumer, {FIRST: range(1), SECOND: range(0)}) == {FIRST: [0], SECOND: []}


def test_a_range_can_end_in_an_aborted_transaction(admin, consumer):
    producer = Producer(
        build_producer_settings(admin.kafka) | {"transactional.id": admin.kafka.prefix}
    )
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(admin.kafka.topic("rewards"), b"10", partition=0)
    producer.flush(60)
    producer.abort_transaction(60)
    assert read_values(consumer, {FIRST: range(9, 12)}) == {FIRST: [9]}


def test_a_deleted_offset_raises(admin, consumer):
    admin.delete_records(SECOND, 5)
    wait_until(lambda: admin.get_beginning_offsets([SECOND])[SECOND])
    with pytest.raises(OffsetOutOfRangeError, match="partition 1 at offset 3") as raised:
        read_values(consumer, {FIRST: range(10), SECOND: range(3, 10)})
    assert raised.value.topic_partition == SECOND


def test_a_read_without_progress_times_out(consumer, monkeypatch):
    monkeypatch.setattr(consumer_module, "PROGRESS_TIMEOUT_SECONDS", 0.5)
    message = r"timed out after 0.5 s reading .*rewards partition 0 at offset 10 \(end offset 11\)"
    with pytest.raises(ClusterError, match=message):
        read_values(consumer, {FIRST: range(10, 11)})
