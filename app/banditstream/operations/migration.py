"""Rewrites the state of a running service.

It restores every partition to a temporary store, suspends the workers, and writes changelog
entries as a worker would. Its first entry on each partition fences any worker that is still
running. If it is killed, a second run resumes from the changelog. Until then the workers stay
suspended. A change of one bandit suspends no worker; see bandit_migration.py.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from banditstream.engine.state import State
from banditstream.engine.warm_up import compile_kernels
from banditstream.kafka.aggregate_sync import AggregateSync
from banditstream.kafka.changelog import Changelog, WriterFencedError
from banditstream.kafka.errors import UnfinishedCommandError
from banditstream.kafka.fingerprints import matches_fingerprint
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.migration_records import BanditMigration, find_incomplete_migration
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.records import load_checkpoint, save_checkpoint
from banditstream.kafka.restore import restore_store
from banditstream.kafka.topics import require_topics
from banditstream.state.format_1_decisions import migrate_decisions
from banditstream.state.pending import PendingStore
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import Shard
from banditstream.state.temporary_store import open_temporary_store
from banditstream_schemas import Bandit, Config

ProgressCallback = Callable[[str], None]
"""Shows a progress message."""

_GRACE_SECONDS = 0.3


class StateMigration:
    def __init__(self, config: Config, command: str, stack: ExitStack) -> None:
        self.config = config
        self.command = command
        self.admin = require_topics(config.kafka)
        producer = RecordProducer(config.kafka)
        self.global_store = stack.enter_context(closing(GlobalStore(self.admin, producer)))
        self.partition_map = self.global_store.require_partition_map()
        if (active_command := self.partition_map.active_migration) and active_command != command:
            raise UnfinishedCommandError(active_command)
        self._stack = stack
        self.store = self.create_temporary_store()
        self.changelog = Changelog(self.admin, self.store, producer)

    @property
    def partition_count(self) -> int:
        return self.admin.get_partition_counts(["changelog"])["changelog"]

    def copy_state(self) -> None:
        """Do most of the reading, and load the kernels, while the workers still answer."""
        compile_kernels()
        restore_store(
            self.admin, self.store, range(self.partition_count), should_continue=lambda: True
        )

    def update_partition_map(self, **changes: Any) -> None:
        """Raises if another command has changed it."""
        self.partition_map = self.global_store.update_partition_map(self.partition_map, **changes)

    def run_migration(self, partitions: int, rewrite: Callable[[], State]) -> float:
        """Run `rewrite` in a new epoch, with workers stopped. Returns for how long they were.

        `rewrite` may be interrupted at any commit and run again. It returns the state to publish.
        """
        epoch = self.partition_map.epoch + 1
        self.update_partition_map(epoch=epoch, partitions=partitions, active_migration=self.command)
        stopped_at = time.monotonic()
        time.sleep(_GRACE_SECONDS)
        while True:
            # A worker that was still running causes a retry: its fenced write takes an offset.
            with suppress(WriterFencedError):
                self.global_store.require_same_partition_map(self.partition_map)
                self._fence_workers()
                self._resume_workers(rewrite())
                return time.monotonic() - stopped_at

    def select_readable_bandits(self) -> dict[str, Bandit]:
        """Those of `config` whose stored model is complete, and has their fingerprint."""
        incomplete = self._find_incomplete_migration()
        return {
            name: bandit
            for name, bandit in self.config.bandits.items()
            if matches_fingerprint(self.global_store, name, bandit)
            and not (incomplete and incomplete.bandit == name)
        }

    def build_engine_state(self) -> State:
        """An engine's state over every partition, for the readable bandits."""
        partitions = self.partition_map.partitions
        shard = Shard(self.store, frozenset(range(partitions)), partitions)
        return State(Config(bandits=self.select_readable_bandits()), shard, seed=None)

    def recount_pending(self) -> None:
        pending = PendingStore(self.store, range(self.partition_map.partitions))
        for partition in range(self.partition_map.partitions):
            checkpoint = load_checkpoint(self.store, partition)
            checkpoint.pending = sum(page.open_row_count for page in pending.scan(partition))
            save_checkpoint(self.store, partition, checkpoint)
        self.changelog.commit()

    def create_temporary_store(self) -> RocksDbStateStore:
        """An empty store that is deleted when the command ends."""
        return self._stack.enter_context(open_temporary_store())

    def _find_incomplete_migration(self) -> BanditMigration | None:
        """The store has one only if the pool has lost it."""
        return find_incomplete_migration(self.store, range(self.partition_map.partitions))

    def _fence_workers(self) -> None:
        """On return the store is current, and no worker will change it."""
        self.changelog.restore(range(self.partition_count))
        for partition in self.changelog.end_offsets:  # Any write takes a worker's next offset.
            save_checkpoint(self.store, partition, load_checkpoint(self.store, partition))
        self.changelog.commit()
        for _ in migrate_decisions(self.store, self.changelog.end_offsets):
            self.changelog.commit()

    def _resume_workers(self, state: State) -> None:
        for learner in state.learners.values():
            learner.flush()
        self.changelog.commit()
        AggregateSync(self.global_store, state, self.partition_map).publish_local_aggregates(
            self.changelog.end_offsets, time.time()
        )
        incomplete = self._find_incomplete_migration()
        self.update_partition_map(
            active_migration=incomplete.command if incomplete else None, bandit_migration=incomplete
        )


@contextmanager
def open_migration(config: Config, command: str) -> Iterator[StateMigration]:
    with ExitStack() as stack:
        yield StateMigration(config, command, stack)
