"""Keeps a client's posteriors and pauses in step with the service."""

import logging
import threading
import time
from concurrent.futures import Future

from confluent_kafka import Message

from banditstream.client.connection import count_required_partitions, report_first_attempt
from banditstream.client.process import call_blocking
from banditstream.client.publisher import FeedbackRecord, Publisher
from banditstream.kafka.consumer import RecordConsumer, RecordsByPartition
from banditstream.kafka.corrupt_records import report_corrupt_record
from banditstream.kafka.global_records import PartitionMap, PauseCommand, deserialize_global_record
from banditstream.kafka.posteriors import POSTERIORS_KEY, PosteriorResponse, ResponseAssembler
from banditstream.kafka.queries import ANSWERS_PARTITION
from banditstream.kafka.topics import TopicAdmin
from banditstream.local.model_copy import ModelCopy
from banditstream.local.refresh import ROUND_SECONDS, RefreshPlanner
from banditstream.state.pauses import Pauses
from banditstream_schemas import Config
from banditstream_schemas.versioned import CorruptRecordError, serialize

log = logging.getLogger(__name__)

_POOL_PARTITION = ("pool", 0)
_RETRY_SECONDS = 1.0
_CONSUMER_SETTINGS = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 500}


class Synchronizer:
    """One thread calls `step` repeatedly. `lock` guards the copy, the planner and the pauses."""

    def __init__(
        self, config: Config, publisher: Publisher, model_copy: ModelCopy, planner: RefreshPlanner
    ) -> None:
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.first_attempt: Future[None] = Future()
        self.pauses = Pauses()
        self.errors: dict[str, str] = {}
        """By bandit, why a worker refused the last query."""
        self.problem = "connecting to Kafka"
        self.has_read_pauses = False
        self._publisher, self._copy, self._planner = publisher, model_copy, planner
        self._admin = TopicAdmin(config.kafka)
        self._consumer = RecordConsumer(config.kafka, _CONSUMER_SETTINGS)
        self._assembler = ResponseAssembler()
        self._suspended: set[tuple[str, int]] = set()
        self._is_connected = False
        self._pool_position = self._partition_count = 0
        self._next_round_time = 0.0

    def inherit(self, parent: Synchronizer) -> None:
        """After a fork. Reading the pool from its start would undo later pauses for a moment."""
        self.pauses, self._suspended = parent.pauses, parent._suspended
        self.has_read_pauses = parent.has_read_pauses
        self._pool_position, self._partition_count = parent._pool_position, parent._partition_count

    def close(self) -> None:
        """After the last `step`."""
        call_blocking(self._consumer.close)

    def step(self) -> None:
        """Takes about ROUND_SECONDS, or longer while it connects."""
        failure = None
        try:
            self._synchronize()
        except Exception as error:  # If its thread ended, the copy would never be refreshed.
            failure = error
            if str(error) != self.problem:
                log.warning("cannot synchronize with the service: %s", error)
        self.problem = str(failure or "")
        report_first_attempt(self.first_attempt, failure)
        if failure:
            self._publisher.closed.wait(_RETRY_SECONDS)

    def _send_queries(self) -> None:
        with self.changed:
            queries = self._planner.plan_queries(time.monotonic())
        for query in queries:
            record = FeedbackRecord(serialize(query), POSTERIORS_KEY, query.partition)
            self._publisher.publish_query(record)

    def _synchronize(self) -> None:
        self._publisher.poll_delivery_reports()
        if not self._is_connected:
            self._connect()
        if self._partition_count != self._planner.partition_count:
            call_blocking(self._publisher.refresh_partition_count)
            with self.changed:
                self._planner.set_partition_count(self._partition_count)
        if time.monotonic() >= self._next_round_time:
            self._next_round_time = time.monotonic() + ROUND_SECONDS
            self._send_queries()
        timeout = max(self._next_round_time - time.monotonic(), 0)
        self._apply_records(call_blocking(self._consumer.poll, timeout))

    def _connect(self) -> None:
        self._publisher.codec.register_schemas()
        call_blocking(count_required_partitions, self._admin, ("rewards", "pool", "answers"))
        ends = call_blocking(self._admin.get_end_offsets, [_POOL_PARTITION, ANSWERS_PARTITION])
        self._consumer.assign(ends | {_POOL_PARTITION: self._pool_position})
        batches = self._consumer.poll_until({_POOL_PARTITION: ends[_POOL_PARTITION]})
        while (batch := call_blocking(next, batches, None)) is not None:
            self._apply_records(batch)
        self._is_connected = self.has_read_pauses = True

    def _apply_records(self, batch: RecordsByPartition) -> None:
        for (topic, partition), messages in batch.items():
            apply = self._apply_pool_record if topic == "pool" else self._apply_answer
            for message in messages:
                try:
                    apply(message)
                except CorruptRecordError as error:
                    report_corrupt_record(topic, partition, message.offset(), error)

    def _apply_pool_record(self, message: Message) -> None:
        key, record = deserialize_global_record(message.key(), message.value())
        if isinstance(record, PauseCommand):
            with self.changed:
                self.pauses.set_paused(key.bandit, key.path, paused=record.paused)
        elif isinstance(record, PartitionMap) and not record.blocking_migration:
            self._partition_count = record.partitions
        self._pool_position = (message.offset() or 0) + 1

    def _apply_answer(self, message: Message) -> None:
        response = self._assembler.add_record(message.key() or b"", message.value() or b"")
        # Another client may have other bandits, or other settings for one.
        if response and response.fingerprint == self._planner.fingerprints.get(response.bandit):
            with self.changed:
                self._apply_response(response, time.monotonic())
                self.changed.notify_all()

    def _apply_response(self, response: PosteriorResponse, now: float) -> None:
        name = response.bandit
        if response.block:
            self._copy.update(name, response.block, now)
        if response.client == self._planner.client:
            self._planner.record_response(response, now)
            if response.error and response.error != self.errors.get(name):
                log.warning("%s", response.error)
            self.errors[name] = response.error
        if response.is_suspended != ((name, response.partition) in self._suspended):
            self._suspended ^= {(name, response.partition)}
            self.pauses.suspended_bandits = {bandit for bandit, _ in self._suspended}
