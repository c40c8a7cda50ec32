"""The status of a running service."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from operator import attrgetter

from msgspec import Struct

from banditstream.kafka.consumer import RecordConsumer
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.global_records import Heartbeat, WorkerReport
from banditstream.kafka.global_store import open_global_store
from banditstream.kafka.state_loss import require_state_topics
from banditstream.kafka.topics import INPUTS, TopicAdmin, TopicPartitionKey, require_topics
from banditstream.state.model_state import LEADER_PARTITION
from banditstream_schemas import Config, InvalidEvent
from banditstream_schemas.inspection import BanditActivity, FeedAlarm

HEARTBEAT_TIMEOUT_SECONDS = 10
"""A partition whose last heartbeat is older than this counts as having no worker."""

_MAX_HEARTBEAT_AGE_SECONDS = 5  # A worker reports every second.
_REJECTION_PERIOD_SECONDS = 600


class PartitionStatus(Struct):
    partition: int
    worker: str | None
    lag: int
    pending: int
    requests_per_second: float


class SilentWorker(Struct):
    """The last to report on `partitions`, which it did at `since`."""

    worker: str
    since: float
    partitions: list[int]


class RecentRejections(Struct):
    """The records of the last `seconds` on the rejected topic, and on the two input topics."""

    seconds: int
    count: int
    input_count: int
    example_reason: str | None


class Status(Struct):
    time: float
    partitions: list[PartitionStatus]
    workers: list[str]
    silent_workers: list[SilentWorker]
    hot_keys: dict[str, float]
    """Requests per second, by record key."""
    closing_delay: float | None
    pool_records: int
    pool_bytes: int
    paused: list[list[str]]
    """Each item is a bandit's name followed by a context path."""
    resumed: list[list[str]]
    """The exceptions within `paused`, in the same form."""
    dead_feeds: list[str]
    unfinished: str | None
    problems: list[str]
    feed_alarms: list[FeedAlarm]
    bandits: dict[str, BanditActivity]
    rejections: RecentRejections


def read_status(config: Config) -> Status:
    with closing(StatusReader(config)) as reader:
        return reader.read_status()


class StatusReader:
    """Stays connected between reads. Not thread-safe."""

    def __init__(self, config: Config) -> None:
        require_state_topics(TopicAdmin(config.kafka))
        self._admin, self._codec = require_topics(config.kafka), get_codec(config.kafka)
        with ExitStack() as stack:
            self._global_store = stack.enter_context(open_global_store(self._admin))
            self._consumer = stack.enter_context(
                closing(RecordConsumer(config.kafka, {"auto.offset.reset": "latest"}))
            )
            self.close = stack.pop_all().close

    def read_status(self) -> Status:
        global_store, admin = self._global_store, self._admin
        partition_indices = range(min(admin.get_partition_counts(INPUTS).values()))
        lags = admin.get_lags(partition_indices)
        rejections = self._count_rejections(partition_indices)
        global_store.catch_up()
        partition_map, now = global_store.require_partition_map(), time.time()
        heartbeats = {p: heartbeat for p, heartbeat in global_store.heartbeats.items() if p in lags}
        live = {
            p: heartbeat
            for p, heartbeat in heartbeats.items()
            if now - heartbeat.reported_at < HEARTBEAT_TIMEOUT_SECONDS
        }
        partitions = [
            PartitionStatus(
                partition=p,
                worker=live[p].worker if p in live else None,
                lag=lag,
                pending=heartbeats[p].pending if p in heartbeats else 0,
                requests_per_second=live[p].requests_per_second if p in live else 0.0,
            )
            for p, lag in lags.items()
        ]
        key_rates = [item for heartbeat in live.values() for item in heartbeat.hot_keys.items()]
        watermark = global_store.get_global_watermark(partition_map.epoch)
        return Status(
            time=now,
            partitions=partitions,
            workers=sorted({heartbeat.worker for heartbeat in live.values()}),
            silent_workers=_list_silent_workers(heartbeats, now),
            hot_keys=dict(sorted(key_rates, key=lambda item: -item[1])[:5]),
            closing_delay=now - watermark if watermark else None,
            pool_records=len(global_store.aggregates),
            pool_bytes=sum(len(aggregate.value) for aggregate in global_store.aggregates.values()),
            paused=[[bandit, *path] for bandit, path in global_store.pauses.list_paused()],
            resumed=[[bandit, *path] for bandit, path in global_store.pauses.list_resumed()],
            dead_feeds=sorted(
                {name for heartbeat in live.values() for name in heartbeat.dead_feeds}
            ),
            unfinished=partition_map.blocking_migration,
            problems=_list_problems(global_store.worker_reports.values(), now),
            feed_alarms=[alarm for heartbeat in live.values() for alarm in heartbeat.feed_alarms],
            bandits=live[LEADER_PARTITION].activity if LEADER_PARTITION in live else {},
            rejections=rejections,
        )

    def _count_rejections(self, partitions: range) -> RecentRejections:
        """From the topics' offsets, so that the counts outlast any worker."""
        keys = [(topic, p) for topic in ("rejected", "requests", "rewards") for p in partitions]
        starts = self._admin.get_offsets_for_time(keys, time.time() - _REJECTION_PERIOD_SECONDS)
        ends = self._admin.get_end_offsets(starts)
        counts = {key: ends[key] - start for key, start in starts.items()}
        rejected = {key: count for key, count in counts.items() if key[0] == "rejected"}
        busiest = max(rejected, key=rejected.__getitem__, default=None)
        return RecentRejections(
            seconds=_REJECTION_PERIOD_SECONDS,
            count=sum(rejected.values()),
            input_count=sum(counts.values()) - sum(rejected.values()),
            example_reason=self._read_reason(busiest, ends[busiest] - 1) if busiest else None,
        )

    def _read_reason(self, key: TopicPartitionKey, offset: int) -> str | None:
        batches = self._consumer.read_ranges({key: range(offset, offset + 1)})
        values = [record.value() or b"" for batch in batches for record in batch.get(key, ())]
        try:
            return self._codec.rejection(values[0]).reason if values else None
        except InvalidEvent:  # A stray record.
            return None


def _list_silent_workers(heartbeats: Mapping[int, Heartbeat], now: float) -> list[SilentWorker]:
    by_worker: dict[str, list[int]] = defaultdict(list)
    for partition, heartbeat in sorted(heartbeats.items()):
        if now - heartbeat.reported_at > _MAX_HEARTBEAT_AGE_SECONDS:
            by_worker[heartbeat.worker].append(partition)
    return [
        SilentWorker(worker, max(heartbeats[p].reported_at for p in partitions), partitions)
        for worker, partitions in by_worker.items()
    ]


def _list_problems(all_reports: Iterable[WorkerReport], now: float) -> list[str]:
    """Those that live workers report, and the differences between their files."""
    reports = {
        report.worker: report
        for report in sorted(all_reports, key=attrgetter("reported_at"))
        if now - report.reported_at < HEARTBEAT_TIMEOUT_SECONDS
    }
    problems = [f"{name}: {problem}" for name, r in reports.items() for problem in r.problems]
    for bandit in sorted({bandit for r in reports.values() for bandit in r.bandit_versions}):
        versions = {name: r.bandit_versions.get(bandit, "none") for name, r in reports.items()}
        if len(set(versions.values())) > 1:
            listed = ", ".join(
                f"{name} has {version}" for name, version in sorted(versions.items())
            )
            problems.append(f"the workers' files differ in bandit `{bandit}`: {listed}")
    return problems
