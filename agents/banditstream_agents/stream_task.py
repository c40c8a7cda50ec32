"""The processing of one partition assignment under one partition map."""

import time

from banditstream.kafka.aggregate_sync import AggregateSync
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.records import Fetch, Position
from banditstream.kafka.topics import INPUTS, TopicPartitionKey
from banditstream_agents.batch_processor import BatchProcessor
from banditstream_agents.query_handler import handle_query
from banditstream_agents.reporting import Reporter
from banditstream_agents.roster import BanditRoster
from banditstream_agents.watermarks import EndOffsetFetcher, Watermarks

MAINTENANCE_INTERVAL_SECONDS = 0.1
_MAX_ROUND_SECONDS = 10
_BUSY_PENDING_COUNT = 10_000
_BULK_OBSERVATION_COUNT = 1000
_MAX_MAINTENANCE_DELAY_SECONDS = 1.0


class StreamTask:
    def __init__(
        self,
        roster: BanditRoster,
        changelog: Changelog,
        global_store: GlobalStore,
        fetch_end_offsets: EndOffsetFetcher,
    ) -> None:
        self.start_time = time.time()
        self.partition_map = global_store.require_partition_map()
        self.partitions = frozenset(changelog.end_offsets)
        self.partition_count = changelog.partition_count
        self.processor = BatchProcessor(roster, self.partition_map, changelog)
        # Windows close up to two snapshot periods late, which must be small beside `min_window`.
        windows = (bandit.reward_window for bandit in self.processor.state.bandits.values())
        min_window = min(windows, default=_MAX_ROUND_SECONDS)
        period = min(max(min_window / 10, MAINTENANCE_INTERVAL_SECONDS), 1.0)
        self.watermarks = Watermarks(changelog.admin, fetch_end_offsets, self.partitions, period)
        self._round_seconds = min(min_window / 10, _MAX_ROUND_SECONDS)
        self.processor.state.pauses = global_store.pauses
        global_store.pauses.suspended_bandits = frozenset(roster.failures)
        self._changelog = changelog
        self._global_store = global_store
        self._aggregate_sync = AggregateSync(global_store, self.processor.state, self.partition_map)
        self._reporter = Reporter(
            global_store, self.processor, self.watermarks, self.partition_map, self.start_time
        )
        self._now = self._next_maintenance_time = self._model_maintenance_time = self.start_time
        self._closing_watermarks: dict[int, float] = {}

    def get_positions(self) -> dict[TopicPartitionKey, Position]:
        """The offsets at which the next fetch must begin."""
        return {
            (topic, partition): checkpoint.get_position(topic)
            for partition, checkpoint in self.processor.checkpoints.items()
            for topic in INPUTS
        }

    def process_fetch(self, fetch: Fetch) -> None:
        now = self._now = max(self._now, time.time())
        state, watermarks = self.processor.state, self.watermarks
        # The answers leave first, so that they do not wait for maintenance and learning.
        inputs = self.processor.process_inputs(fetch, now)
        if is_maintenance_due := now >= self._next_maintenance_time:
            self._next_maintenance_time = now + MAINTENANCE_INTERVAL_SECONDS
            self._global_store.poll()
            self._aggregate_sync.apply_remote_aggregates()
            # A restarted worker reports 0, which does not undo what its partitions had read.
            reported = self._global_store.get_global_watermark(self.partition_map.epoch)
            watermarks.global_watermark = max(watermarks.global_watermark, reported)
            self._maintain_models(now, len(inputs.observations.sources))
        self.processor.close_windows(self._get_closing_watermarks(), now)

        self._reporter.traffic.count(inputs.requests.batch, now)
        self._reporter.traffic.count(inputs.decisions.batch, now)
        for query in inputs.queries:
            handle_query(query, state, self._changelog.producer, now)
        if is_maintenance_due:
            self._aggregate_sync.publish_local_aggregates(self._changelog.end_offsets, now)
            self._reporter.report(watermarks.advance(self.processor.checkpoints), now)
        if inputs.slices:  # The command waits for these heartbeats.
            self._reporter.report({partition for partition, _ in inputs.slices}, now)
            self._changelog.producer.flush()

    def _maintain_models(self, now: float, observation_count: int) -> None:
        """Less often while samples wait to be learned, since they would outdate the result."""
        has_backlog = (
            self.processor.has_more_to_close or observation_count >= _BULK_OBSERVATION_COUNT
        )
        if not has_backlog or now >= self._model_maintenance_time + _MAX_MAINTENANCE_DELAY_SECONDS:
            self._model_maintenance_time = now
            for learner in self.processor.state.learners.values():
                learner.maintain(now)

    def _get_closing_watermarks(self) -> dict[int, float]:
        """Each partition's watermark for closing windows, which never decreases.

        A busy partition's is rounded down, with a staggered phase, to learn in larger batches.
        """
        watermarks = self._closing_watermarks
        for index, (partition, snapshot) in enumerate(self.watermarks.reached_snapshots.items()):
            watermark = snapshot.global_watermark
            if self.processor.checkpoints[partition].pending > _BUSY_PENDING_COUNT:
                offset = self._round_seconds * index / len(self.partitions)
                watermark -= (watermark + offset) % self._round_seconds
            watermarks[partition] = max(watermarks.get(partition, 0.0), watermark)
        return dict(watermarks)
