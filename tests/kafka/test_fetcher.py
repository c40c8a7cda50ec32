"""The worker's fetcher, against real Kafka."""

import asyncio
import time

import pytest
from aiokafka import AIOKafkaClient, TopicPartition
from confluent_kafka import Producer
from service import ONE_ARM, wait_until

from banditstream.kafka.records import Position
from banditstream.kafka.settings import build_producer_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream_agents.fetcher import MAX_FETCH_RECORDS, RecordFetcher
from banditstream_schemas.observations import COLUMNS_KEY, MAX_RECORD_ROWS


class FetcherFixture:
    """A fetcher of two empty reward partitions, with blocking methods keyed by partition."""

    def __init__(self, service, runner):
        self.service, self._runner = service, runner
        self.admin = TopicAdmin(service.config.kafka)
        self.admin.create_topics(service.config)
        self.topic = service.config.kafka.topic("rewards")
        runner.run(self._connect())

    def close(self):
        self._fetcher.close()
        self._runner.run(self._client.close())

    def publish(self, partition, values, compression="none"):
        encoded = [b"%d" % value for value in values]
        self.service.publish("rewards", encoded, compression, partition=partition)

    def fetch(self, positions, timeout=30, append_time=0):
        offsets = {
            TopicPartition(self.topic, p): Position(o, append_time) for p, o in positions.items()
        }
        fetched = self._runner.run(self._fetcher.fetch_records(offsets, timeout))
        return {key.partition: records for key, records in fetched.items()}

    def read_values(self, offset, end_offset):
        """Fetch partition 0 until its position reaches `end_offset`."""
        values = []
        while offset < end_offset:
            fetched = self.fetch({0: offset})[0]
            values += [int(record.value) for record in fetched.records]
            offset = fetched.position.offset
        return values

    async def _connect(self):
        self._client = AIOKafkaClient(bootstrap_servers=self.service.config.kafka.brokers)
        await self._client.bootstrap()
        self._fetcher = RecordFetcher(self._client)


@pytest.fixture
def fetcher(service):
    with asyncio.Runner() as runner:
        fetcher = FetcherFixture(service(ONE_ARM, partitions=2), runner)
        yield fetcher
        fetcher.close()


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_a_backlog_is_read_in_order_in_bounded_fetches(fetcher, compression):
    record_count = MAX_FETCH_RECORDS + 1000
    positions, values = {0: 7, 1: 0}, {0: [], 1: []}
    for partition in positions:
        fetcher.publish(partition, range(record_count), compression)
    while min(positions.values()) < record_count:
        fetched = fetcher.fetch(positions)
        assert 0 < sum(len(result.records) for result in fetched.values()) <= MAX_FETCH_RECORDS
        for partition, result in fetched.items():
            values[partition] += [int(record.value) for record in result.records]
            positions[partition] = result.position.offset
    assert values == {0: list(range(7, record_count)), 1: list(range(record_count))}


def test_a_discarded_fetch_is_fetched_again(fetcher):
    fetcher.publish(0, range(MAX_FETCH_RECORDS + 10))
    assert [fetcher.fetch({0: offset})[0].records[0].offset for offset in (0, 0, 5)] == [0, 0, 5]


def test_a_pending_long_poll_for_another_offset_is_ignored(fetcher):
    fetcher.publish(0, range(3))
    assert fetcher.fetch({0: 3}, timeout=0.05) == {}
    fetcher.publish(0, [3])
    assert fetcher.read_values(1, 4) == [1, 2, 3]


def test_aborted_records_and_markers_only_advance_the_position(fetcher):
    settings = build_producer_settings(fetcher.admin.kafka) | {"transactional.id": fetcher.topic}
    producer = Producer(settings)
    producer.init_transactions(60)
    for value in range(4):
        producer.begin_transaction()
        producer.produce(fetcher.topic, b"%d" % value, partition=0)
        producer.flush(60)
        fetcher.publish(0, [10 + value])
        (producer.abort_transaction if value % 2 else producer.commit_transaction)(60)
    assert fetcher.read_values(0, 12) == [0, 10, 11, 2, 12, 13]
    assert fetcher.read_values(4, 12) == [11, 2, 12, 13]


@pytest.mark.parametrize(("offset", "expected_offset"), [(2, 5), (99, 10)])
def test_an_offset_out_of_range_resumes_at_the_nearer_end(fetcher, offset, expected_offset):
    fetcher.publish(0, range(10))
    fetcher.admin.delete_records(("rewards", 0), 5)
    wait_until(lambda: fetcher.admin.get_beginning_offsets([("rewards", 0)])["rewards", 0])
    assert fetcher.fetch({0: offset, 1: 0}) == {0: ((), Position(expected_offset), True)}
    assert fetcher.read_values(5, 10) == [5, 6, 7, 8, 9]


def test_a_record_of_columns_counts_as_its_rows(fetcher):
    producer = Producer(build_producer_settings(fetcher.service.config.kafka))
    for value in range(10):
        producer.produce(fetcher.topic, b"%d" % value, COLUMNS_KEY, 0)
    producer.flush()
    assert len(fetcher.fetch({0: 0})[0].records) == MAX_FETCH_RECORDS // MAX_RECORD_ROWS
    assert fetcher.read_values(0, 10) == list(range(10))


@pytest.mark.parametrize("lost_count", [2, 50])
def test_a_log_that_reused_offsets_resumes_at_its_first_later_record(fetcher, lost_count):
    """The position is inside the log with 2 records lost, and beyond its end with 50."""
    fetcher.publish(0, range(5))
    append_time = max(r.timestamp()[1] for r in fetcher.service.read_records("rewards"))
    time.sleep(0.01)
    fetcher.publish(0, range(5, 10))
    fetched = fetcher.fetch({0: 5 + lost_count}, append_time=append_time)
    assert fetched == {0: ((), Position(5, append_time), True)}
