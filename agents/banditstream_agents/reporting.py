"""Heartbeats and gauges for a worker's partitions."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import get_args

from banditstream.engine.state import State
from banditstream.kafka.errors import ClusterError
from banditstream.kafka.global_records import Heartbeat, PartitionMap
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.topics import TopicAdmin
from banditstream.state.model_state import LEADER_PARTITION
from banditstream_agents import metrics
from banditstream_agents.batch_processor import BatchProcessor
from banditstream_agents.logs import WORKER_NAME
from banditstream_agents.watermarks import Watermarks
from banditstream_schemas import UserError
from banditstream_schemas.inspection import AlarmCause, BanditActivity, FeedAlarm
from banditstream_schemas.validation import RequestBatch

_HEARTBEAT_SECONDS = 1.0
_TRAFFIC_SECONDS = 5.0
_HOT_KEY_COUNT = 3


class Traffic:
    """Requests a second on each partition, and its busiest keys, over the last few seconds."""

    def __init__(self, now: float) -> None:
        self.rates: dict[int, float] = {}
        self.hot_keys: dict[int, dict[str, float]] = {}
        self._counts: Counter[tuple[int, bytes]] = Counter()
        self._start_time, self._next_update_time = now, now + _HEARTBEAT_SECONDS

    def count(self, requests: RequestBatch, now: float) -> None:
        self._counts.update(zip(requests.partitions, requests.keys, strict=True))
        if now >= self._next_update_time:
            elapsed = now - self._start_time
            self.rates, self.hot_keys = defaultdict(float), defaultdict(dict)
            for (partition, key), count in self._counts.most_common():
                self.rates[partition] += count / elapsed
                if len(self.hot_keys[partition]) < _HOT_KEY_COUNT:
                    self.hot_keys[partition][key.decode()] = count / elapsed
            self._counts = Counter()
            self._start_time = now
            self._next_update_time = now + _TRAFFIC_SECONDS


class Backlog:
    """Updates the lag gauge, from the group's offsets, while a worker waits or restores."""

    def __init__(self, admin: TopicAdmin) -> None:
        self._admin = admin
        self._next_update_time = time.monotonic() + _HEARTBEAT_SECONDS

    def report(self, partitions: frozenset[int]) -> None:
        if time.monotonic() >= self._next_update_time:
            with suppress(ClusterError):
                metrics.LAG.set(sum(self._admin.get_lags(partitions).values()))
            self._next_update_time = time.monotonic() + _HEARTBEAT_SECONDS


def _measure_activity(
    state: State, name: str, previous: BanditActivity | None, now: float
) -> BanditActivity:
    """`state` must be the leader's."""
    totals = state.feeds[name].list_partition_totals()
    activity = BanditActivity(
        decision_count=sum(counts.decisions.get((), 0) for counts in totals),
        rewarded_count=sum(counts.rewards.get((), 0) for counts in totals),
        last_reward_time=max(
            (times.last for counts in totals if (times := counts.arrival_times.get(()))),
            default=None,
        ),
        evidence=None,
        last_learned_time=previous.last_learned_time if previous else None,
    )
    with suppress(UserError):  # The model has failed.
        activity.evidence = state.learners[name].measure_evidence(now)
        if previous and activity.evidence > (previous.evidence or 0):
            activity.last_learned_time = now
    return activity


class Reporter:
    def __init__(
        self,
        global_store: GlobalStore,
        processor: BatchProcessor,
        watermarks: Watermarks,
        partition_map: PartitionMap,
        now: float,
    ) -> None:
        self.traffic = Traffic(now)
        self._global_store = global_store
        self._processor = processor
        self._watermarks = watermarks
        self._partition_map = partition_map
        self._next_heartbeat = now
        last_heartbeat = global_store.heartbeats.get(LEADER_PARTITION)
        self._activity = last_heartbeat.activity if last_heartbeat else {}

    def report(self, advanced: Iterable[int], now: float) -> None:
        """Publish heartbeats for the partitions in `advanced`, and for all once a second."""
        latest, checkpoints = self._watermarks.latest_snapshot, self._processor.checkpoints
        if latest is None:
            return
        is_heartbeat = now >= self._next_heartbeat
        state = self._processor.state
        feeds = state.feeds if LEADER_PARTITION in checkpoints else {}
        alarms = [alarm for feed in feeds.values() for alarm in feed.report.alarms]
        if is_heartbeat:
            self._activity = {
                name: _measure_activity(state, name, self._activity.get(name), now)
                for name in feeds
            }
        for partition in checkpoints if is_heartbeat else advanced:
            snapshot = self._watermarks.reached_snapshots.get(partition)
            heartbeat = Heartbeat(
                epoch=self._partition_map.epoch,
                watermark=snapshot.time if snapshot else 0.0,
                partition_count=latest.partition_count,
                worker=WORKER_NAME,
                reported_at=now,
                pending=checkpoints[partition].pending,
                requests_per_second=self.traffic.rates.get(partition, 0.0),
                hot_keys=self.traffic.hot_keys.get(partition, {}),
                dead_feeds=[],
            )
            if self._partition_map.bandit_migration:
                heartbeat.progress = self._processor.slices.progress.get(partition)
            if partition == LEADER_PARTITION:
                heartbeat.dead_feeds = [alarm.bandit for alarm in alarms if alarm.is_outage]
                heartbeat.feed_alarms, heartbeat.activity = alarms, self._activity
            self._global_store.publish(heartbeat, partition=partition)
        if is_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            metrics.LAG.set(
                sum(latest.compute_lag(p, checkpoint) for p, checkpoint in checkpoints.items())
            )
            self._set_gauges(alarms, now)

    def _set_gauges(self, alarms: list[FeedAlarm], now: float) -> None:
        metrics.PENDING.set(
            sum(checkpoint.pending for checkpoint in self._processor.checkpoints.values())
        )
        reports = (heartbeat.reported_at for heartbeat in self._global_store.heartbeats.values())
        metrics.POOL_STALENESS.set(now - min(reports, default=now))
        watermark = self._watermarks.global_watermark
        metrics.CLOSING_DELAY.set(now - watermark if watermark else math.inf)
        for bandit in self._processor.state.bandits:
            own_alarms = [alarm for alarm in alarms if alarm.bandit == bandit]
            metrics.DEAD_FEEDS.labels(bandit).set(sum(alarm.is_outage for alarm in own_alarms))
            for cause in get_args(AlarmCause):
                metrics.FEED_ALARMS.labels(bandit, cause).set(
                    sum(alarm.cause == cause for alarm in own_alarms)
                )
