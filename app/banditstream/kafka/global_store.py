"""The global store: one compacted topic that every worker replicates.

It holds each partition's partial aggregates and heartbeat, the workers' reports, the partition map,
the bandits' definitions and schema fingerprints, the pause commands and the erasures.
"""

from collections import defaultdict
from contextlib import closing
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from banditstream.kafka.consumer import RecordConsumer, RecordsByPartition
from banditstream.kafka.corrupt_records import report_corrupt_record
from banditstream.kafka.erasures import Erasure, Erasures
from banditstream.kafka.errors import UnfinishedCommandError
from banditstream.kafka.global_records import (
    RECORD_KINDS,
    BanditDefinition,
    GlobalKey,
    Heartbeat,
    LostObservationIds,
    MigrationLease,
    PartialAggregate,
    PartitionMap,
    PauseCommand,
    RetentionStart,
    SchemaFingerprint,
    WorkerReport,
    deserialize_global_record,
)
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.topics import TopicAdmin
from banditstream.state.pauses import Pauses
from banditstream_schemas import ConfigError, UserError
from banditstream_schemas.versioned import (
    CorruptRecordError,
    VersionedRecord,
    serialize,
)

_TOPIC_PARTITION = ("pool", 0)
_CONFLICT_MESSAGE = "another command changed the service meanwhile; try again"
_get_version = attrgetter("epoch", "version")

PartialAggregates = dict[tuple[int, bytes], bytes | None]


class GlobalStore:
    def __init__(self, admin: TopicAdmin, producer: RecordProducer) -> None:
        self.partition_map: PartitionMap | None = None
        self.migration_lease: MigrationLease | None = None
        self.retention_start: float | None = None
        self.heartbeats: dict[int, Heartbeat] = {}
        self.fingerprints: dict[str, dict[str, str]] = {}
        self.previous_fingerprints: dict[str, dict[str, str]] = {}
        self.definitions: dict[str, dict[str, Any]] = {}
        self.bandits_with_lost_ids: set[str] = set()
        self.worker_reports: dict[int, WorkerReport] = {}
        self.aggregates: dict[GlobalKey, PartialAggregate] = {}
        self.pauses = Pauses()
        self.erasures = Erasures()
        self.changed_keys: set[GlobalKey] = set()
        self.overwritten_keys: set[GlobalKey] = set()
        """Keys whose latest record is an older version, as written by a fenced worker."""
        self.admin = admin
        self._producer = producer
        # The assignment never changes, so a long poll delays nothing.
        settings = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 500}
        self._consumer = RecordConsumer(admin.kafka, settings)
        self._consumer.assign({_TOPIC_PARTITION: 0})
        self.catch_up()

    def close(self) -> None:
        self._consumer.close()

    def poll(self, timeout: float = 0) -> None:
        """Apply the records that have been fetched, waiting up to `timeout` seconds for one."""
        self._apply_batch(self._consumer.poll(timeout))

    def catch_up(self) -> None:
        """Flush the producer, and read the topic up to its current end offset."""
        self._producer.flush()
        for batch in self._consumer.poll_until(self.admin.get_end_offsets([_TOPIC_PARTITION])):
            self._apply_batch(batch)

    def publish(self, record: VersionedRecord, **key: Any) -> None:
        self.put(GlobalKey(RECORD_KINDS[type(record)], **key), record)

    def put(self, key: GlobalKey, record: VersionedRecord) -> None:
        self._producer.send(_TOPIC_PARTITION, serialize(key), serialize(record))

    def delete(self, key: GlobalKey) -> None:
        self._producer.send(_TOPIC_PARTITION, serialize(key), None)

    def drain_changed_aggregates(
        self, partition_map: PartitionMap, excluded_partitions: frozenset[int]
    ) -> dict[str, PartialAggregates]:
        """Return, by bandit, the aggregates that changed since the last call."""
        changes: dict[str, PartialAggregates] = defaultdict(dict)
        for key in self.changed_keys:
            if key.partition not in excluded_partitions:
                aggregate = self.aggregates.get(key)
                epoch = partition_map.get_model_epoch(key.bandit)
                # An earlier epoch's aggregates include contexts that were reassigned or erased.
                current = aggregate.value if aggregate and aggregate.epoch == epoch else None
                changes[key.bandit][key.partition, key.name] = current
        self.changed_keys.clear()
        return changes

    def get_global_watermark(self, epoch: int) -> float:
        """Return the minimum `watermark` of all partitions, or 0 if one has no heartbeat."""
        current = {
            p: heartbeat for p, heartbeat in self.heartbeats.items() if heartbeat.epoch == epoch
        }
        partition_count = max(
            (heartbeat.partition_count for heartbeat in current.values()), default=1
        )
        return min(current[p].watermark if p in current else 0.0 for p in range(partition_count))

    def require_partition_map(self) -> PartitionMap:
        if self.partition_map is None:
            raise UserError("the service has never run; start it with `banditstream run`")
        if self.partition_map.encoding != self.admin.kafka.encoding:
            cause = f'the topics hold events with `encoding = "{self.partition_map.encoding}"`'
            raise ConfigError(f"{cause}; put that back, or use another `prefix`")
        return self.partition_map

    def require_no_migration(self) -> PartitionMap:
        partition_map = self.require_partition_map()
        if command := partition_map.active_migration:
            raise UnfinishedCommandError(command)
        return partition_map

    def require_same_partition_map(self, expected: PartitionMap) -> None:
        self.catch_up()
        if self.partition_map != expected:
            raise UserError(_CONFLICT_MESSAGE)

    def update_partition_map(self, expected: PartitionMap, **changes: Any) -> PartitionMap:
        """Compare and set: raises unless the returned map directly succeeds `expected`."""
        self.require_same_partition_map(expected)
        self.publish(updated := replace(expected, version=expected.version + 1, **changes))
        self.catch_up()
        if (current := self.require_partition_map()) != updated:
            self.publish(current)  # Otherwise compaction would keep `updated`.
            self._producer.flush()
            raise UserError(_CONFLICT_MESSAGE)
        return updated

    def _apply_batch(self, batch: RecordsByPartition) -> None:
        for message in batch.get(_TOPIC_PARTITION, ()):
            try:
                self._apply_record(*deserialize_global_record(message.key(), message.value()))
            except CorruptRecordError as error:
                report_corrupt_record("pool", 0, message.offset(), error)

    def _apply_record(self, key: GlobalKey, record: VersionedRecord | None) -> None:
        match record:
            case PartialAggregate() as aggregate:
                previous = self.aggregates.get(key)
                if previous and _get_version(aggregate) < _get_version(previous):
                    self.overwritten_keys.add(key)
                else:
                    self.aggregates[key] = aggregate
                    self.changed_keys.add(key)
            case None if key.kind == "Shape":
                self.fingerprints.pop(key.bandit, None)
                self.previous_fingerprints.pop(key.bandit, None)
            case None if key.kind == "Definition":
                self.definitions.pop(key.bandit, None)
            case None if key.kind == "Total":
                self.aggregates.pop(key, None)
                self.changed_keys.add(key)
            case None if key.kind == "LostIds":
                self.bandits_with_lost_ids.discard(key.bandit)
            case LostObservationIds():
                self.bandits_with_lost_ids.add(key.bandit)
            case Heartbeat() as heartbeat:
                heartbeat.hot_keys = self.erasures.filter_hot_keys(heartbeat.hot_keys)
                self.heartbeats[key.partition] = heartbeat
            case Erasure() as erasure:
                self.erasures.add(erasure)
                for heartbeat in self.heartbeats.values():
                    heartbeat.hot_keys = self.erasures.filter_hot_keys(heartbeat.hot_keys)
            case MigrationLease() as lease:
                self.migration_lease = lease
            case RetentionStart(start_time):
                self.retention_start = start_time
            case PartitionMap(version=version) as partition_map:
                if not (version and self.partition_map and self.partition_map.version == version):
                    self.partition_map = partition_map
            case SchemaFingerprint(settings, previous_settings):
                self.previous_fingerprints[key.bandit] = previous_settings
                self.fingerprints[key.bandit] = settings
            case BanditDefinition(table):
                self.definitions[key.bandit] = table
            case WorkerReport() as report:
                self.worker_reports[key.partition] = report
            case PauseCommand(paused):
                self.pauses.set_paused(key.bandit, key.path, paused=paused)


def open_global_store(admin: TopicAdmin) -> closing[GlobalStore]:
    """With a producer of its own."""
    return closing(GlobalStore(admin, RecordProducer(admin.kafka)))
