"""A worker: it runs a stream task on its restored partitions, and replaces it after a fault."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from confluent_kafka import KafkaException

from banditstream.engine.warm_up import compile_kernels
from banditstream.kafka.changelog import Changelog, WriterFencedError
from banditstream.kafka.errors import ClusterError
from banditstream.kafka.global_records import WorkerReport
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.producer import PipelinedProducer
from banditstream.kafka.records import Fetch, Position
from banditstream.kafka.restore import ForeignStoreError, RestoreCancelledError
from banditstream.kafka.state_loss import require_state_topics
from banditstream.kafka.topics import TopicAdmin, TopicPartitionKey
from banditstream.state.rocksdb import RocksDbStateStore, is_corruption
from banditstream_agents import metrics
from banditstream_agents.assignment import Assignment
from banditstream_agents.logs import WORKER_NAME
from banditstream_agents.migration_monitor import MigrationMonitor
from banditstream_agents.registration import align_topics, register_service
from banditstream_agents.reporting import Backlog
from banditstream_agents.roster import BanditRoster, ModelError
from banditstream_agents.stream_task import MAINTENANCE_INTERVAL_SECONDS, StreamTask
from banditstream_schemas import Config

log = logging.getLogger(__name__)

_UNASSIGNED_STATE_TTL_SECONDS = 300
_RETRY_BACKOFF_SECONDS = 1.0
_REPORT_INTERVAL_SECONDS = 2.0


class GroupMember(Protocol):
    """The worker's membership of the consumer group."""

    @property
    def assignment(self) -> frozenset[int] | None:
        """None during a rebalance."""

    def fetch_end_offsets(
        self, keys: Iterable[TopicPartitionKey]
    ) -> dict[TopicPartitionKey, int]: ...


class Worker:
    """Its methods block, and must be called from one thread. Any thread may read attributes."""

    def __init__(self, config: Config, state_directory: Path) -> None:
        self.config = config
        self.task: StreamTask | None = None
        self.assignment: Assignment | None = None
        self.roster = BanditRoster(config)
        self.cluster_error: Exception | None = None
        """Why the last task ended or did not start, until a task has processed a batch."""
        self.step_time: float | None = None
        """When the last step began. None while a task starts, which has no time limit."""
        self.problem_messages: list[str] = []
        """Set by the health monitor, for `status`."""
        self._store = RocksDbStateStore(state_directory, replace_corrupt=True)
        compile_kernels()
        self._admin = TopicAdmin(config.kafka)
        require_state_topics(self._admin)
        self._admin.create_topics(config)
        producer = PipelinedProducer(config.kafka)
        self._changelog = Changelog(self._admin, self._store, producer)
        self._global_store = GlobalStore(self._admin, producer)
        register_service(self._global_store, config)
        self._migrations = MigrationMonitor(self._global_store, self.roster)
        self._next_start_time = self._next_report_time = self._next_cleanup_time = 0.0
        self._backlog = Backlog(self._admin)
        metrics.reset_gauges()

    @property
    def poll_timeout(self) -> float:
        """The next fetch's timeout, in seconds."""
        is_busy = self.task is not None and self.task.processor.has_more_to_close
        return 0 if is_busy else MAINTENANCE_INTERVAL_SECONDS

    def get_positions(self) -> dict[TopicPartitionKey, Position]:
        return self.task.get_positions() if self.task else {}

    def process_fetch(self, fetch: Fetch, member: GroupMember) -> None:
        """Process a fetch that began at `get_positions()`."""
        self.step_time = time.monotonic()
        try:
            self._run_step(fetch, member)
        except BaseException as error:
            self._close_assignment()  # A partly processed batch must never be committed.
            if not self._recover(error):
                raise
        finally:
            self.step_time = time.monotonic()

    def close(self) -> None:
        try:
            with suppress(WriterFencedError):  # The next owner has already written.
                self._confirm_outputs()
        finally:
            self._close_assignment()
            self._global_store.close()
            self._store.close()

    def _run_step(self, fetch: Fetch, member: GroupMember) -> None:
        if (partitions := member.assignment) is None:
            self._confirm_outputs()
            return
        self._publish_report(partitions)
        if time.monotonic() < self._next_start_time:
            return
        task = self.task
        if self.assignment is None or self.assignment.partitions != partitions:
            if self.assignment:
                self.assignment.restorer.stop()
            align_topics(self._admin)
            current = task.partitions if task else frozenset()
            self.assignment = Assignment(self._admin, self._store, partitions, current)
        served = self.assignment.select_served(task.partitions if task else None)
        if task and task.partitions == served and self._is_current(task):
            task.process_fetch(fetch)
            self.cluster_error = None
            self._delete_unassigned_state(task, partitions)
            return
        self._confirm_outputs()
        self._close_task()
        self._backlog.report(partitions)
        if served is not None:
            self._start_task(served, member, self.assignment.restorer.start_time)

    def _recover(self, error: BaseException) -> bool:
        """Prepare for a restore from the changelog. False if that would not help."""
        if isinstance(error, RestoreCancelledError):
            log.info("the assignment changed during the restore")
        elif isinstance(error, WriterFencedError):
            log.warning("%s; restoring from the changelog", error)
            metrics.FENCED_COMMITS.inc()
        elif isinstance(error, ModelError):
            log.error("the model of `%s` failed", error.bandit, exc_info=error)
            self.roster.record_failure(error)
        elif isinstance(error, ForeignStoreError) or is_corruption(error):
            self._store.reset(str(error))
        elif isinstance(error, ClusterError | KafkaException):
            self.cluster_error = error
            self._changelog.reconnect()
            self._next_start_time = time.monotonic() + _RETRY_BACKOFF_SECONDS
        else:
            return False
        return True

    def _is_current(self, task: StreamTask) -> bool:
        snapshot = task.watermarks.latest_snapshot
        has_grown = snapshot is not None and snapshot.partition_count > task.partition_count
        return not (has_grown or self._migrations.has_changes() or self.roster.is_retry_due())

    def _start_task(
        self, partitions: frozenset[int], member: GroupMember, start_time: float
    ) -> None:
        global_store, assignment = self._global_store, member.assignment
        global_store.catch_up()
        if not self._migrations.update_roster():
            return
        align_topics(self._admin)

        self.step_time = None
        self._changelog.restore(partitions, lambda: member.assignment == assignment)
        global_store.catch_up()
        if self._migrations.has_changes():
            return  # A migration has started or ended during the restore.
        self._migrations.check_models(self._store, partitions)
        self.task = StreamTask(self.roster, self._changelog, global_store, member.fetch_end_offsets)
        self._next_cleanup_time = time.monotonic() + _UNASSIGNED_STATE_TTL_SECONDS
        metrics.PARTITIONS.set(len(partitions))
        log.info(
            "serving %s, restored in %.1f s", sorted(partitions), time.monotonic() - start_time
        )

    def _publish_report(self, partitions: frozenset[int]) -> None:
        if partitions and time.monotonic() >= self._next_report_time:
            self._next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
            versions = {name: bandit.version for name, bandit in self.config.bandits.items()}
            problems = [*self.problem_messages, *self.roster.list_outdated_settings()]
            report = WorkerReport(WORKER_NAME, time.time(), problems, versions)
            self._global_store.publish(report, partition=min(partitions))

    def _confirm_outputs(self) -> None:
        if self.task:
            self._changelog.confirm()

    def _close_task(self) -> None:
        if self.task:
            self.task.watermarks.stop()
            self.task, self._backlog = None, Backlog(self._admin)
            metrics.reset_gauges()

    def _close_assignment(self) -> None:
        self._close_task()
        if self.assignment:
            self.assignment.restorer.stop()
            self.assignment = None

    def _delete_unassigned_state(self, task: StreamTask, assigned: frozenset[int]) -> None:
        """Now and then, delete the local state of partitions that another worker now serves."""
        if time.monotonic() > self._next_cleanup_time:
            self._next_cleanup_time = time.monotonic() + _UNASSIGNED_STATE_TTL_SECONDS
            for partition, heartbeat in self._global_store.heartbeats.items():
                if partition not in assigned and heartbeat.reported_at > task.start_time:
                    self._store.drop(partition)
