"""Watermarks: the time through which input has been read, and so reward windows may close.

A snapshot records the time and then the log end offset of every input. A partition that has reached
those offsets has processed all input published before that time, and publishes it in its heartbeat.
The minimum over all partitions is safe once the records forwarded until then have been read. So it
is attached to the next snapshot, and takes effect when a partition reaches that one.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from banditstream.kafka.records import Checkpoint
from banditstream.kafka.topics import INPUTS, TopicAdmin, TopicPartitionKey
from banditstream_schemas import UserError

_MAX_PENDING_SNAPSHOTS = 100

EndOffsetFetcher = Callable[[Iterable[TopicPartitionKey]], dict[TopicPartitionKey, int]]


class EndOffsetSnapshot(NamedTuple):
    time: float
    global_watermark: float
    partition_count: int
    end_offsets: Mapping[TopicPartitionKey, int]

    def compute_lag(self, partition: int, checkpoint: Checkpoint) -> int:
        positions = checkpoint.positions
        return sum(
            max(0, self.end_offsets[topic, partition] - positions.get(topic, 0)) for topic in INPUTS
        )


class Watermarks:
    """Takes snapshots on its own thread, so that a slow broker never delays an action."""

    def __init__(
        self,
        admin: TopicAdmin,
        fetch_end_offsets: EndOffsetFetcher,
        partitions: frozenset[int],
        interval: float,
    ) -> None:
        self.global_watermark = 0.0
        self.latest_snapshot: EndOffsetSnapshot | None = None
        self.reached_snapshots: dict[int, EndOffsetSnapshot] = {}
        self.error: UserError | None = None
        """Why the last snapshot failed, if it did."""
        self._admin, self._fetch_end_offsets = admin, fetch_end_offsets
        self._interval = interval
        self._pending_snapshots: dict[int, deque[EndOffsetSnapshot]] = {
            partition: deque() for partition in partitions
        }
        self._stopped = threading.Event()
        threading.Thread(target=self._take_snapshots, name="watermarks", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def advance(self, checkpoints: Mapping[int, Checkpoint]) -> list[int]:
        """Return the partitions that have reached another snapshot's end offsets."""
        advanced, latest = [], self.latest_snapshot
        for partition, snapshots in self._pending_snapshots.items():
            checkpoint, reached = checkpoints[partition], self.reached_snapshots.get(partition)
            # Earlier end offsets may never be reached, if their records were lost unacknowledged.
            if latest and not latest.compute_lag(partition, checkpoint):
                reached = latest
            while snapshots and (
                (reached and snapshots[0].time <= reached.time)
                or not snapshots[0].compute_lag(partition, checkpoint)
            ):
                snapshot = snapshots.popleft()
                reached = max(reached or snapshot, snapshot, key=attrgetter("time"))
            if reached and reached is not self.reached_snapshots.get(partition):
                self.reached_snapshots[partition] = reached
                advanced.append(partition)
        return advanced

    def _take_snapshots(self) -> None:
        topic_partitions = [
            (topic, partition) for topic in INPUTS for partition in self._pending_snapshots
        ]
        while True:
            watermark, now = self.global_watermark, time.time()
            try:
                partition_count = max(self._admin.get_partition_counts(INPUTS).values())
                self.latest_snapshot = EndOffsetSnapshot(
                    now, watermark, partition_count, self._fetch_end_offsets(topic_partitions)
                )
            except UserError as error:
                self.error = error
            else:
                self.error = None
                for snapshots in self._pending_snapshots.values():
                    if len(snapshots) < _MAX_PENDING_SNAPSHOTS:
                        snapshots.append(self.latest_snapshot)
            if self._stopped.wait(self._interval):
                return
