"""The service's topics: their creation, partition counts and offsets."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from confluent_kafka import (
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewPartitions, NewTopic

from banditstream.kafka.errors import ClusterError
from banditstream.kafka.settings import (
    REQUEST_TIMEOUT_SECONDS,
    build_connection_settings,
    build_consumer_settings,
)
from banditstream.kafka.topic_settings import build_topic_settings
from banditstream_schemas import Config, Kafka, UserError

log = logging.getLogger(__name__)

INPUTS = ("forwards", "requests", "rewards")
OUTPUTS = ("changelog", "actions", "rejected", "outcomes")
PARTITIONED = (*OUTPUTS, *INPUTS)
SINGLE = ("pool", "answers")

TopicPartitionKey = tuple[str, int]
"""A topic, without the prefix, and a partition."""

_ALTER_TIMEOUT_SECONDS = 60
_REFUSED_SETTING_CODES = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
)
_COORDINATOR_CODES = (
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
)


def get_group_id(kafka: Kafka) -> str:
    return kafka.topic("workers")


class TopicAdmin:
    """Administration of one service's topics. Failures become UserErrors."""

    def __init__(self, kafka: Kafka) -> None:
        self.kafka = kafka
        self._errors: deque[KafkaError] = deque(maxlen=10)
        settings: dict[str, Any] = build_connection_settings(kafka) | {
            "error_cb": self._errors.append
        }
        with self.translate_errors("use the connection settings"):
            self.admin = AdminClient(settings)

    @contextmanager
    def translate_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            error = exception.args[0]
            cause = error.str()
            if error.code() in (KafkaError._TRANSPORT, KafkaError._TIMED_OUT):
                self.admin.poll(0)
                specific_errors = [
                    e for e in self._errors if e.code() != KafkaError._ALL_BROKERS_DOWN
                ]
                cause = specific_errors[-1].str() if specific_errors else "no response"
            cause = " ".join(self.kafka.mask_secrets(cause).split())
            raise ClusterError(
                f"cannot {operation} at {self.kafka.brokers}: {cause}"
            ) from exception

    def get_partition_counts(
        self, names: Iterable[str] = (*PARTITIONED, *SINGLE)
    ) -> dict[str, int]:
        """Return each topic's partition count; 0 if the topic is missing."""
        with self.translate_errors("reach Kafka"):
            return {name: count_partitions(self.admin, self.kafka.topic(name)) for name in names}

    def create_topics(self, config: Config) -> None:
        """Create the topics that are missing."""
        partition_counts, settings = self.get_partition_counts(), build_topic_settings(config)
        partition_count = max(map(partition_counts.__getitem__, PARTITIONED))
        partition_count = partition_count or config.kafka.partitions
        # One request for each topic: a controller refuses one for over 10,000 partitions.
        for name in partition_counts:
            if not partition_counts[name]:
                with self.translate_errors(f"create {self.kafka.topic(name)}"):
                    self._create_topic(
                        name, 1 if name in SINGLE else partition_count, settings[name]
                    )
        self.increase_partitions(partition_count)

    def _create_topic(self, name: str, partition_count: int, settings: dict[str, str]) -> None:
        """The `segment.` settings are optional: MSK Serverless, for one, does not allow them."""
        topic = NewTopic(
            self.kafka.topic(name),
            num_partitions=partition_count,
            replication_factor=self.kafka.replicas or -1,
            config=settings,
        )
        try:
            futures = self.admin.create_topics([topic], request_timeout=_ALTER_TIMEOUT_SECONDS)
            _wait_for_futures(futures, KafkaError.TOPIC_ALREADY_EXISTS)
        except KafkaException as exception:
            required = {k: v for k, v in settings.items() if not k.startswith("segment.")}
            if exception.args[0].code() not in _REFUSED_SETTING_CODES or required == settings:
                raise
            log.info("creating %s with the cluster's own segment settings", topic.topic)
            self._create_topic(name, partition_count, required)

    def increase_partitions(self, partition_count: int) -> None:
        """Give every partitioned topic at least `partition_count` partitions."""
        # Inputs last, so that a partition's outputs exist before it receives any input.
        for name, count in self.get_partition_counts((*OUTPUTS, *INPUTS)).items():
            if 0 < count < partition_count:
                request = [NewPartitions(self.kafka.topic(name), partition_count)]
                with self.translate_errors("add partitions"):
                    futures = self.admin.create_partitions(
                        request, request_timeout=_ALTER_TIMEOUT_SECONDS
                    )
                    _wait_for_futures(futures, KafkaError.INVALID_PARTITIONS)
        deadline = time.monotonic() + _ALTER_TIMEOUT_SECONDS
        while any(
            count < (1 if name in SINGLE else partition_count)
            for name, count in self.get_partition_counts().items()
        ):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"timed out after {_ALTER_TIMEOUT_SECONDS} s waiting for the partitions of "
                    f"the `{self.kafka.prefix}` topics"
                )
            time.sleep(0.1)

    def get_beginning_offsets(
        self, topic_partitions: Iterable[TopicPartitionKey]
    ) -> dict[TopicPartitionKey, int]:
        return self._list_offsets(topic_partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def get_end_offsets(
        self, topic_partitions: Iterable[TopicPartitionKey]
    ) -> dict[TopicPartitionKey, int]:
        """Return the high watermarks, which include open transactions."""
        return self._list_offsets(topic_partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def get_offsets_for_time(
        self, topic_partitions: Iterable[TopicPartitionKey], timestamp: float
    ) -> dict[TopicPartitionKey, int]:
        """Return the first offset at or after `timestamp` of each partition that has one."""
        milliseconds = max(round(timestamp * 1000), 0)
        spec = OffsetSpec.for_timestamp(milliseconds)
        return {
            key: offset
            for key, offset in self._list_offsets(topic_partitions, spec).items()
            if offset >= 0
        }

    def get_committed_offsets(
        self, topic_partitions: Iterable[TopicPartitionKey]
    ) -> dict[TopicPartitionKey, int]:
        """Return the offsets that the workers' consumer group has committed."""
        requested = {self.to_topic_partition(key): key for key in topic_partitions}
        with self.translate_errors("read the workers' offsets"):
            results = _call_coordinator(
                lambda: self._offset_consumer.committed(list(requested), REQUEST_TIMEOUT_SECONDS)
            )
        return {requested[result]: max(result.offset, 0) for result in results}

    def has_workers(self) -> bool:
        """Whether the workers' consumer group has any member."""
        group_id = get_group_id(self.kafka)
        with self.translate_errors("look for workers"):
            group = _call_coordinator(
                lambda: self.admin.describe_consumer_groups([group_id])[group_id].result()
            )
        return bool(group.members)

    def get_lags(self, partitions: Collection[int]) -> dict[int, int]:
        """Return each partition's consumer lag, summed over the input topics."""
        end_offsets = self.get_end_offsets((topic, p) for topic in INPUTS for p in partitions)
        committed = self.get_committed_offsets(end_offsets)
        return {
            p: sum(max(0, end_offsets[t, p] - committed[t, p]) for t in INPUTS) for p in partitions
        }

    @cached_property
    def _offset_consumer(self) -> Consumer:
        """Never joins the group. The admin call crashes librdkafka if the coordinator has moved."""
        return Consumer(
            build_consumer_settings(self.kafka) | {"group.id": get_group_id(self.kafka)}
        )

    def delete_records(self, key: TopicPartitionKey, before_offset: int) -> None:
        """Delete the records before `before_offset`, asynchronously."""

        def log_failure(future: Future[Any]) -> None:
            if error := future.exception():
                log.warning("cannot delete records of %s: %s", self.kafka.topic(key[0]), error)

        for future in self.admin.delete_records(
            [self.to_topic_partition(key, before_offset)]
        ).values():
            future.add_done_callback(log_failure)

    def to_topic_partition(
        self, key: TopicPartitionKey, offset: int = OFFSET_INVALID
    ) -> TopicPartition:
        return TopicPartition(self.kafka.topic(key[0]), key[1], offset)

    def _list_offsets(
        self, topic_partitions: Iterable[TopicPartitionKey], spec: OffsetSpec
    ) -> dict[TopicPartitionKey, int]:
        requested = {self.to_topic_partition(key): key for key in topic_partitions}
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while requested:
            futures = self.admin.list_offsets(
                dict.fromkeys(requested, spec),
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=REQUEST_TIMEOUT_SECONDS,
            )
            if time.monotonic() > deadline or not any(f.exception() for f in futures.values()):
                with self.translate_errors("read offsets"):
                    return {
                        requested[key]: future.result().offset for key, future in futures.items()
                    }
            # A partition that is new, or has a new leader, needs a metadata refresh.
            time.sleep(0.1)
            self.get_partition_counts({topic for topic, _ in requested.values()})
        return {}


def count_partitions(client: AdminClient | Producer, topic: str) -> int:
    """Refresh `client`'s metadata, and return the partition count; 0 if `topic` is missing."""
    metadata = client.list_topics(topic, REQUEST_TIMEOUT_SECONDS).topics[topic]
    if metadata.error and metadata.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
        raise UserError(f"this user has no access to {topic}")
    return len(metadata.partitions)


def _call_coordinator[Result](send_request: Callable[[], Result]) -> Result:
    """Retry while the group's coordinator loads or moves, as on a new cluster."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while True:
        try:
            return send_request()
        except KafkaException as exception:
            if exception.args[0].code() not in _COORDINATOR_CODES or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _wait_for_futures(futures: Mapping[str, Future[Any]], ignored_error_code: int) -> None:
    for future in futures.values():
        try:
            future.result()
        except KafkaException as exception:
            if exception.args[0].code() != ignored_error_code:
                raise


def format_missing_topic(kafka: Kafka, name: str) -> str:
    return f"there is no topic {kafka.topic(name)}; `banditstream run` creates it"


def require_topics(kafka: Kafka) -> TopicAdmin:
    admin = TopicAdmin(kafka)
    for name, partitions in admin.get_partition_counts().items():
        if not partitions:
            raise UserError(format_missing_topic(kafka, name))
    return admin


def wait_until_read(kafka: Kafka, topic: str, timeout: float) -> bool:
    """Wait until workers have consumed `topic` and then the forwards. False after `timeout`."""
    admin = TopicAdmin(kafka)
    deadline = time.monotonic() + timeout
    for name in (topic, "forwards"):
        end_offsets = admin.get_end_offsets(
            (name, p) for p in range(admin.get_partition_counts([name])[name])
        )
        while any(
            offset < end_offsets[key]
            for key, offset in admin.get_committed_offsets(end_offsets).items()
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True
