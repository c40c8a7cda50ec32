"""The records by which a command changes one bandit's state through the partitions' owners."""

from collections.abc import Iterable

from msgspec import Struct

from banditstream.kafka.errors import UnfinishedCommandError
from banditstream.state.store import MIGRATION, Store, build_prefix
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize


class BanditMigration(VersionedRecord):
    """One run of `rebuild` or `retire`, with a random `id`.

    `new_levels` has names, by level, for the contexts of any other `config_version`. `command` is
    the command line that completes it.
    """

    id: bytes
    bandit: str
    config_version: str = ""
    new_levels: dict[str, str] = {}
    command: str = ""


class MigrationProgress(VersionedRecord):
    """How far one partition has applied its latest migration.

    The new model has the partition's outcomes up to `sequence`. `cursor` is the key at which the
    last operation must be continued, or empty if it has ended.
    """

    migration: BanditMigration
    sequence: int
    slice_count: int = 0
    cursor: bytes = b""
    is_complete: bool = False


class DeleteRange(Struct, array_like=True, tag="delete"):
    start: bytes
    stop: bytes


class WriteRecords(Struct, array_like=True, tag="write"):
    chunks: list[tuple[bytes, bytes, bool]]
    """A key, a value or a part of one, and whether it continues the stored value."""


class ConvertPages(Struct, array_like=True, tag="convert"):
    """Fit the pending decisions from the key `start` on to the new levels and Kafka key."""

    start: bytes


class Finish(Struct, array_like=True, tag="finish"):
    """It follows every forward that any partition has sent for the old model or for a slice."""


type Operation = DeleteRange | WriteRecords | ConvertPages | Finish


class MigrationSlice(VersionedRecord):
    """A bounded amount of work. It applies only if `index` is the partition's `slice_count`."""

    migration_id: bytes
    index: int
    operation: Operation


deserialize_slice = Deserializer(MigrationSlice)
_deserialize_progress = Deserializer(MigrationProgress)


def load_progress(store: Store, partition: int) -> MigrationProgress | None:
    (value,) = store.get([build_prefix(partition, MIGRATION)])
    return _deserialize_progress(value) if value else None


def find_incomplete_migration(store: Store, partitions: Iterable[int]) -> BanditMigration | None:
    """One that some of `partitions` have begun and not completed. Its model must stay closed."""
    stored = filter(None, (load_progress(store, partition) for partition in partitions))
    return next((progress.migration for progress in stored if not progress.is_complete), None)


def require_complete_models(store: Store, partitions: Iterable[int], command: str = "") -> None:
    """Raise if a command other than `command` is unfinished, even if the pool has lost its mark."""
    migration = find_incomplete_migration(store, partitions)
    if migration and migration.command != command:
        raise UnfinishedCommandError(migration.command)


def save_progress(store: Store, partition: int, progress: MigrationProgress) -> None:
    store.write({build_prefix(partition, MIGRATION): serialize(progress)})
