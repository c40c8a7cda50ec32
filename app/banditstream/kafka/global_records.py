"""The records of the global store, and their keys."""

from typing import Any

import msgspec
from msgspec import Struct

from banditstream.kafka.erasures import Erasure
from banditstream.kafka.migration_records import BanditMigration, MigrationProgress
from banditstream_schemas.inspection import BanditActivity, FeedAlarm
from banditstream_schemas.kafka_config import Encoding
from banditstream_schemas.keys import ContextPath
from banditstream_schemas.versioned import (
    CorruptRecordError,
    Deserializer,
    VersionedRecord,
)


class PartitionMap(VersionedRecord):
    """How many partitions own state. A migration of one bandit also sets `bandit_migration`."""

    epoch: int
    partitions: int
    encoding: Encoding
    active_migration: str | None = None  # The migration's command line, for error messages.
    bandit_migration: BanditMigration | None = None
    generations: dict[str, int] = {}
    """By bandit, how many of those migrations have started."""
    version: int = 0
    """Of two commands' maps with the same positive `version`, readers keep the first."""

    @property
    def blocking_migration(self) -> str | None:
        """`active_migration`, if workers must wait for it."""
        return None if self.bandit_migration else self.active_migration

    def get_model_epoch(self, bandit: str) -> int:
        """That of the bandit's valid aggregates. It grows with any migration of its model."""
        return self.epoch + self.generations.get(bandit, 0)


class MigrationLease(VersionedRecord):
    """Renewed while the command of a `BanditMigration` is running."""

    migration_id: bytes
    renewed_at: float


class LostObservationIds(VersionedRecord):
    """Partitions may lack the bandit's observation ids, so its next rebuild stores them again."""


class RetentionStart(VersionedRecord):
    """The backup that this service was restored from lacked outcomes before `time`."""

    time: float


class PartialAggregate(VersionedRecord):
    """One partition's additive statistics as of `version`, an offset in its changelog."""

    epoch: int
    version: int
    value: bytes


class Heartbeat(VersionedRecord):
    """A partition has processed or forwarded all input published before `watermark`.

    `partition_count` is the partition count of the input topics at that time. Only the leader's
    partition has `dead_feeds`, `feed_alarms` and `activity`. `progress` is set during a bandit's
    migration.
    """

    epoch: int
    watermark: float
    partition_count: int
    worker: str
    reported_at: float
    pending: int
    requests_per_second: float
    hot_keys: dict[str, float]
    dead_feeds: list[str]
    feed_alarms: list[FeedAlarm] = []
    activity: dict[str, BanditActivity] = {}
    progress: MigrationProgress | None = None


class PauseCommand(VersionedRecord):
    paused: bool


class SchemaFingerprint(VersionedRecord):
    """The settings of a bandit that cannot change without a rebuild of its stored statistics."""

    settings: dict[str, str]
    previous_settings: dict[str, str] = {}
    """Those before the last rebuild that changed them."""


class BanditDefinition(VersionedRecord):
    """A bandit's table of the configuration, for workers whose own file lacks it."""

    table: dict[str, Any]


class WorkerReport(VersionedRecord):
    """What holds a worker up, and its version of each bandit. The key is its lowest partition."""

    worker: str
    reported_at: float
    problems: list[str]
    bandit_versions: dict[str, str]


class GlobalKey(Struct, array_like=True, frozen=True, omit_defaults=True):
    kind: str
    bandit: str = ""
    partition: int = 0
    name: bytes = b""
    path: ContextPath = ()


_deserialize_key = msgspec.msgpack.Decoder(GlobalKey).decode
RECORD_KINDS: dict[type[VersionedRecord], str] = {
    PartitionMap: "Layout",
    PartialAggregate: "Total",
    Heartbeat: "Progress",
    PauseCommand: "Order",
    SchemaFingerprint: "Shape",
    BanditDefinition: "Definition",
    WorkerReport: "Worker",
    MigrationLease: "Lease",
    LostObservationIds: "LostIds",
    RetentionStart: "Retention",
    Erasure: "Erasure",
}
"""The tag of each record class. It is stored in the record's key, so it cannot change."""
_DESERIALIZERS: dict[str, Deserializer[Any]] = {
    kind: Deserializer(record_class) for record_class, kind in RECORD_KINDS.items()
}


def deserialize_global_record(
    key: bytes | None, value: bytes | None
) -> tuple[GlobalKey, VersionedRecord | None]:
    try:
        decoded_key = _deserialize_key(key or b"")
        deserialize = _DESERIALIZERS[decoded_key.kind]
    except (ValueError, KeyError, RecursionError) as error:
        raise CorruptRecordError("its key is not one of the service's") from error
    return decoded_key, deserialize(value) if value else None
