"""The part of a bandit's migration that runs in the owner of a partition."""

from collections.abc import Mapping
from itertools import chain

from msgspec.structs import replace

from banditstream.kafka.migration_records import (
    BanditMigration,
    ConvertPages,
    DeleteRange,
    Finish,
    MigrationProgress,
    MigrationSlice,
    WriteRecords,
    load_progress,
    save_progress,
)
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import SLICE_EVENT_COUNT, Checkpoint
from banditstream.operations.new_levels import set_page_levels
from banditstream.operations.retry_copies import forward_retry_copies
from banditstream.state.pending import PendingStore, read_page
from banditstream.state.store import (
    PAGE,
    Shard,
    build_prefix,
    get_prefix_upper_bound,
    scan_pages,
)
from banditstream_schemas import Bandit

_PAGES_PER_SCAN = 64


class SliceProcessor:
    """Its caller commits the store, and must not have the bandit's model open."""

    def __init__(self, shard: Shard, pending: PendingStore, bandits: Mapping[str, Bandit]) -> None:
        self._shard, self._store = shard, shard.store
        self._pending, self._bandits = pending, bandits
        self.progress = {
            p: stored for p in shard.owned if (stored := load_progress(shard.store, p))
        }

    def begin_migration(
        self, migration: BanditMigration, checkpoints: Mapping[int, Checkpoint]
    ) -> None:
        """Skips the partitions that have begun it. All outputs must have been acknowledged."""
        for partition in self._shard.owned:
            if partition not in self.progress or self.progress[partition].migration != migration:
                self._save(partition, MigrationProgress(migration, checkpoints[partition].sequence))

    def find_migration(self, partition: int, bandit: str) -> BanditMigration | None:
        """The migration of `bandit` that `partition` has begun and not completed, if any."""
        progress = self.progress.get(partition)
        if progress and progress.migration.bandit == bandit and not progress.is_complete:
            return progress.migration
        return None

    def apply_slice(self, partition: int, migration_slice: MigrationSlice, outbox: Outbox) -> None:
        """A repeat is ignored, and so is a slice of an earlier migration."""
        progress = self.progress.get(partition)
        slice_id = migration_slice.migration_id, migration_slice.index
        if progress is None or slice_id != (progress.migration.id, progress.slice_count):
            return
        progress = replace(progress, slice_count=progress.slice_count + 1, cursor=b"")
        match migration_slice.operation:
            case DeleteRange(start, stop):
                progress.cursor = self._delete_range(start, stop)
            case WriteRecords(chunks):
                for key, value, is_continuation in chunks:
                    stored = self._store.get([key])[0] if is_continuation else None
                    self._store.write({key: (stored or b"") + value})
            case ConvertPages(start):
                progress.cursor = self._convert_pages(partition, start, progress.migration, outbox)
            case Finish():
                progress.is_complete = True
        self._save(partition, progress)

    def _save(self, partition: int, progress: MigrationProgress) -> None:
        self.progress[partition] = progress
        save_progress(self._store, partition, progress)

    def _delete_range(self, start: bytes, stop: bytes) -> bytes:
        """Returns the first key that remains."""
        keys = [key for key, _ in self._store.scan(start, stop, SLICE_EVENT_COUNT + 1)]
        self._store.write(dict.fromkeys(keys[:SLICE_EVENT_COUNT]))
        return keys[-1] if len(keys) > SLICE_EVENT_COUNT else b""

    def _convert_pages(
        self, partition: int, start: bytes, migration: BanditMigration, outbox: Outbox
    ) -> bytes:
        """Returns the first key that remains.

        A page that closes meanwhile moves to a later key, so the scan does not miss it.
        """
        budget, stop = SLICE_EVENT_COUNT, get_prefix_upper_bound(build_prefix(partition, PAGE))
        for key, _ in chain.from_iterable(scan_pages(self._store, start, _PAGES_PER_SCAN, stop)):
            if budget <= 0:
                return key
            budget -= 1
            page, bandit = read_page(self._store, key), self._bandits.get(migration.bandit)
            assert page is not None
            if (
                bandit
                and page.columns.bandit == migration.bandit
                and page.columns.config_version != migration.config_version
            ):
                budget -= page.row_count
                page = set_page_levels(self._pending, page, migration.new_levels)
                forward_retry_copies(page, bandit, self._shard.partitions, outbox)
        return b""
