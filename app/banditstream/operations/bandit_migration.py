"""Replaces one bandit's model while the workers serve the others.

The command writes no state itself. It sends bounded slices to the forwards topic, one at a time for
each partition, and the owners apply them within ordinary steps and report their progress in their
heartbeats. So no other bandit ever waits for the command, whether it is running or dead.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest

from msgspec.structs import replace

from banditstream.kafka.changelog import WriterFencedError
from banditstream.kafka.deferred_events import Queue
from banditstream.kafka.migration_records import (
    BanditMigration,
    ConvertPages,
    DeleteRange,
    Finish,
    MigrationProgress,
    MigrationSlice,
    Operation,
    WriteRecords,
    require_complete_models,
)
from banditstream.kafka.records import SLICE_EVENT_COUNT, SLICE_KEY
from banditstream.operations.lease import hold_lease
from banditstream.operations.migration import ProgressCallback, StateMigration
from banditstream.operations.offline_owner import OfflineOwner
from banditstream.operations.status import HEARTBEAT_TIMEOUT_SECONDS
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import (
    PAGE,
    build_bandit_prefix,
    build_prefix,
    get_prefix_upper_bound,
)
from banditstream_schemas import UserError
from banditstream_schemas.versioned import serialize

_MAX_SLICE_BYTES = 384 * 1024  # Twice this fits a Kafka record.
_POLL_SECONDS = 0.1
_RESEND_SECONDS = 10


class MigrationCoordinator:
    """Each method returns once every partition has committed its effect."""

    def __init__(
        self, service: StateMigration, migration: BanditMigration, report: ProgressCallback
    ) -> None:
        self.progress: dict[int, MigrationProgress] = {}
        self._service, self._global_store = service, service.global_store
        self._migration, self._report = migration, report
        self._partitions = range(service.partition_map.partitions)
        self._offline_owner: OfflineOwner | None = None

    @contextmanager
    def close_model(self, publish_settings: Callable[[], None]) -> Iterator[None]:
        """Owners close the model and defer the bandit's events. On exit they open the new one."""
        service, name = self._service, self._migration.bandit
        if not service.partition_map.active_migration:
            self._wait_for_heartbeats()
        if not self._has_workers():  # A lost changelog raises, before anything has changed.
            self._apply_offline({})
            require_complete_models(service.store, self._partitions, service.command)
        generations = service.partition_map.generations
        # A worker closes the model before it takes the new settings, and needs the lease to begin.
        service.update_partition_map(
            active_migration=service.command,
            bandit_migration=self._migration,
            generations=generations | {name: generations.get(name, 0) + 1},
        )
        publish_settings()
        with hold_lease(self._global_store, self._migration.id):
            self._apply_slices({})
            yield
            self._apply_operations(dict.fromkeys(self._partitions, Finish()))
            service.update_partition_map(active_migration=None, bandit_migration=None)
        self._wait_for_heartbeats()

    def erase_records(self, kinds: Iterable[bytes]) -> None:
        """Also deletes the outcomes deferred before this migration, which a rebuild has read."""
        name = self._migration.bandit
        queues = {p: Queue(p, name, "outcomes") for p in self._partitions}
        stops = {p: queue.build_key(self.progress[p].sequence + 1) for p, queue in queues.items()}
        self._apply_scans({p: DeleteRange(queues[p].prefix, stops[p]) for p in queues})
        for kind in kinds:
            starts = {p: build_bandit_prefix(p, kind, name) for p in self._partitions}
            self._apply_scans(
                {p: DeleteRange(key, get_prefix_upper_bound(key)) for p, key in starts.items()}
            )

    def write_records(self, source: RocksDbStateStore) -> None:
        streams = [_split_records(source.iterate_partition(p)) for p in self._partitions]
        for operations in zip_longest(*streams):
            self._apply_operations({p: item for p, item in enumerate(operations) if item})

    def convert_pages(self) -> None:
        self._apply_scans({p: ConvertPages(build_prefix(p, PAGE)) for p in self._partitions})

    def _apply_scans(self, scans: Mapping[int, DeleteRange | ConvertPages]) -> None:
        while scans:
            self._apply_operations(scans)
            cursors = {p: self.progress[p].cursor for p in scans}
            scans = {p: replace(scans[p], start=key) for p, key in cursors.items() if key}

    def _apply_operations(self, operations: Mapping[int, Operation]) -> None:
        self._apply_slices(
            {
                p: MigrationSlice(self._migration.id, self.progress[p].slice_count, operation)
                for p, operation in operations.items()
            }
        )

    def _apply_slices(self, slices: Mapping[int, MigrationSlice]) -> None:
        """Wait until every partition has begun the migration, and has applied its slice."""
        send_time, progress = None, self.progress
        while waiting := [
            p
            for p in self._partitions
            if p not in progress or (p in slices and progress[p].slice_count <= slices[p].index)
        ]:
            remaining = {p: slices[p] for p in waiting if p in slices}
            if not self._has_workers():
                self._apply_offline(remaining)
                continue
            self._offline_owner = None
            if send_time is None or time.monotonic() > send_time + _RESEND_SECONDS:
                if send_time is not None:
                    self._report(f"Waiting for the workers of partitions {waiting}")
                send_time = time.monotonic()
                self._send_slices(remaining)
            self._global_store.poll(_POLL_SECONDS)
            if self._global_store.partition_map != self._service.partition_map:
                self._global_store.require_same_partition_map(self._service.partition_map)
            for partition, heartbeat in self._global_store.heartbeats.items():
                if heartbeat.progress:
                    self._record_progress(partition, heartbeat.progress)

    def _send_slices(self, slices: Mapping[int, MigrationSlice]) -> None:
        producer = self._service.changelog.producer
        for partition, migration_slice in slices.items():
            producer.send(("forwards", partition), SLICE_KEY, serialize(migration_slice))
        producer.flush()

    def _apply_offline(self, slices: Mapping[int, MigrationSlice]) -> None:
        """The first call only restores, since a worker may have started by the end of that."""
        try:
            if self._offline_owner is None:
                self._offline_owner = OfflineOwner(self._service)
            else:
                for item in self._offline_owner.apply_slices(self._migration, slices).items():
                    self._record_progress(*item)
        except WriterFencedError:
            self._offline_owner = None
        self._global_store.require_same_partition_map(self._service.partition_map)

    def _record_progress(self, partition: int, progress: MigrationProgress) -> None:
        """A partition's previous owner may publish an earlier state late."""
        if progress.migration == self._migration:
            known = self.progress.setdefault(partition, progress)
            if progress.sequence != known.sequence:
                raise UserError(f"partition {partition} has lost this run's progress; try again")
            if progress.slice_count > known.slice_count:
                self.progress[partition] = progress

    def _has_workers(self) -> bool:
        """A worker that is restoring publishes reports, but no heartbeats."""
        global_store = self._global_store

        def has_recent_record() -> bool:
            times = [heartbeat.reported_at for heartbeat in global_store.heartbeats.values()]
            times += [report.reported_at for report in global_store.worker_reports.values()]
            return max(times, default=0.0) > time.time() - HEARTBEAT_TIMEOUT_SECONDS

        if not has_recent_record():
            global_store.catch_up()  # The command may have been busy for longer than the timeout.
        return has_recent_record()

    def _wait_for_heartbeats(self) -> None:
        """Wait until every partition is served without this migration, or no worker runs."""
        self._global_store.catch_up()
        heartbeats, report_time = self._global_store.heartbeats, time.monotonic() + _RESEND_SECONDS
        while self._has_workers() and (
            waiting := [
                p
                for p in self._partitions
                if (heartbeat := heartbeats.get(p)) is None
                or heartbeat.reported_at < time.time() - HEARTBEAT_TIMEOUT_SECONDS
                or (heartbeat.progress and heartbeat.progress.migration == self._migration)
            ]
        ):
            if time.monotonic() > report_time:
                report_time += _RESEND_SECONDS
                self._report(f"Waiting for the workers of partitions {waiting}")
            self._global_store.poll(_POLL_SECONDS)


def _split_records(entries: Iterable[tuple[bytes, bytes]]) -> Iterator[WriteRecords]:
    operation, size = WriteRecords([]), 0
    for key, value in entries:
        for start in range(0, len(value) or 1, _MAX_SLICE_BYTES):
            if size >= _MAX_SLICE_BYTES or len(operation.chunks) >= SLICE_EVENT_COUNT:
                yield operation
                operation, size = WriteRecords([]), 0
            chunk = value[start : start + _MAX_SLICE_BYTES]
            operation.chunks.append((key, chunk, start > 0))
            size += len(key) + len(chunk)
    if operation.chunks:
        yield operation
