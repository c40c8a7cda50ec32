"""Applies the slices of a bandit's migration while no worker is running.

It commits as a worker does, so if one starts meanwhile, either is fenced and restores.
"""

from collections.abc import Mapping

from banditstream.kafka.migration_records import (
    BanditMigration,
    Finish,
    MigrationProgress,
    MigrationSlice,
)
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import INTERNAL, load_checkpoint, save_checkpoint
from banditstream.operations.consistent_cut import read_forwards
from banditstream.operations.migration import StateMigration
from banditstream.operations.retry_copies import deserialize_retry_copy, store_retry_copy
from banditstream.operations.slice_processor import SliceProcessor
from banditstream.state.format_1_decisions import migrate_decisions
from banditstream.state.pending import PendingStore
from banditstream.state.store import Shard


class OfflineOwner:
    """The constructor restores every partition. Invalid after `WriterFencedError`."""

    def __init__(self, service: StateMigration) -> None:
        self._admin, self._changelog = service.admin, service.changelog
        self._store, count = service.store, service.partition_map.partitions
        shard = Shard(self._store, frozenset(range(count)), count)
        self._changelog.restore(shard.owned)
        self._checkpoints = {p: load_checkpoint(self._store, p) for p in shard.owned}
        for _ in migrate_decisions(self._store, shard.owned):
            self._changelog.commit()
        self._pending = PendingStore(self._store, shard.owned)
        self._processor = SliceProcessor(shard, self._pending, service.config.bandits)

    def apply_slices(
        self, migration: BanditMigration, slices: Mapping[int, MigrationSlice]
    ) -> dict[int, MigrationProgress]:
        """Returns the committed progress of every partition."""
        self._processor.begin_migration(migration, self._checkpoints)
        outbox = Outbox(INTERNAL, self._admin.kafka.prefix, self._changelog.partition_count)
        for partition, migration_slice in slices.items():
            is_finish = isinstance(migration_slice.operation, Finish)
            if is_finish and self._processor.find_migration(partition, migration.bandit):
                self._consume_forwards(partition, migration.bandit, outbox)
            self._processor.apply_slice(partition, migration_slice, outbox)
        outputs = outbox.seal(self._checkpoints)
        for partition, checkpoint in self._checkpoints.items():
            checkpoint.pending += self._pending.count_changes.pop(partition, 0)
            save_checkpoint(self._store, partition, checkpoint)
        self._changelog.commit(outputs)
        return self._processor.progress

    def _consume_forwards(self, partition: int, bandit: str, outbox: Outbox) -> None:
        """Store the retry copies, drop the outcomes of `bandit`, and forward the rest again."""
        checkpoint, key = self._checkpoints[partition], ("forwards", partition)
        end_offset = self._admin.get_end_offsets([key])[key]
        for forward in read_forwards(self._admin, key, end_offset, checkpoint):
            for event in checkpoint.receive(forward):
                if event.topic == "copies":
                    store_retry_copy(self._pending, partition, deserialize_retry_copy(event.value))
                elif event.topic != "outcomes" or INTERNAL.outcome(event.value).bandit != bandit:
                    outbox.forward(partition, partition, event)
