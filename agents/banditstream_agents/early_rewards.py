"""Rewards that wait in the store for a local decision that may not have arrived yet.

A decision must reach Kafka within MAX_DELAY_SECONDS of the time in its id. Once the watermark has
passed that limit, the decision has been read or will be refused, so its rewards are unmatched.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from banditstream.engine.state import State
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import SourceRecord, WaitingRewards, deserialize_waiting_rewards
from banditstream.state.pages import Page
from banditstream.state.store import EARLY_REWARDS, build_deadline_key, parse_deadline_key
from banditstream.state.timers import load_records
from banditstream_agents.event_buffer import EventBuffer
from banditstream_schemas import InvalidEvent
from banditstream_schemas.keys import parse_decision_id
from banditstream_schemas.local_decisions import MAX_DELAY_SECONDS
from banditstream_schemas.validation import RewardBatch
from banditstream_schemas.versioned import serialize

_MAX_RECORD_BYTES = 256 * 1024
_KEYS_PER_SCAN = 1000


class EarlyRewards:
    def __init__(self, state: State) -> None:
        self._state, self._store = state, state.store
        # Lower bounds. A scan that starts there skips RocksDB's tombstones.
        self._min_deadlines: dict[int, float] = defaultdict(float)

    def store_or_reject(
        self, rewards: EventBuffer[RewardBatch], index: int, error: InvalidEvent
    ) -> None:
        """For a reward that the join has refused with `error`."""
        batch = rewards.batch
        if error.cause != "unmatched" or not batch.issuers[index]:
            rewards.reject(index, error)
            return
        partition, decision_id = batch.partitions[index], batch.rewards[index].decision_id
        deadline = _compute_deadline(batch.decision_times_ms[index])
        key = build_deadline_key(partition, EARLY_REWARDS, deadline, 0) + decision_id.encode()
        stored = self._store.get([key])[0] or b""
        if len(stored) > _MAX_RECORD_BYTES:
            rewards.reject(index, error)
            return
        sources = [
            *(deserialize_waiting_rewards(stored).sources if stored else ()),
            rewards.get_source(index),
        ]
        record = WaitingRewards(batch.key_hashes[index], deadline, decision_id, sources)
        self._store.write({key: serialize(record)})
        self._min_deadlines[partition] = min(self._min_deadlines[partition], deadline)

    def pop(self, page: Page) -> list[SourceRecord]:
        """Delete and return the rewards of a new page's decisions."""
        deadline = _compute_deadline(int(page.columns.time * 1000))
        prefix = build_deadline_key(page.partition, EARLY_REWARDS, deadline, 0)
        keys = [prefix + decision_id.encode() for decision_id in page.columns.format_decision_ids()]
        records = load_records(self._store, keys, deserialize_waiting_rewards)
        self._store.write(dict.fromkeys(records))
        return [source for record in records.values() for source in record.sources]

    def reject_expired(self, watermarks: Mapping[int, float], outbox: Outbox) -> bool:
        """Reject some of those that expire by their partition's watermark. True if more may."""
        has_more = False
        for partition in watermarks.keys() & self._state.shard.owned:
            if self._min_deadlines[partition] <= (watermark := watermarks[partition]):
                self._reject_first_page(partition, watermark, outbox)
                has_more |= self._min_deadlines[partition] <= watermark
        return has_more

    def _reject_first_page(self, partition: int, watermark: float, outbox: Outbox) -> None:
        start = build_deadline_key(partition, EARLY_REWARDS, self._min_deadlines[partition], 0)
        stop = build_deadline_key(partition, EARLY_REWARDS, math.inf, 0)
        entries = self._store.scan(start, stop, _KEYS_PER_SCAN)
        for key, value in entries:
            self._min_deadlines[partition] = deadline = parse_deadline_key(key)[0]
            if deadline > watermark:
                return
            self._store.write({key: None})
            self._reject_rewards(partition, deserialize_waiting_rewards(value), outbox)
        if len(entries) < _KEYS_PER_SCAN:
            self._min_deadlines[partition] = math.inf

    def _reject_rewards(self, partition: int, record: WaitingRewards, outbox: Outbox) -> None:
        _, time_ms, _, name, _ = parse_decision_id(record.decision_id)
        reason = "`decision_id` matches no open decision; it was lost, or its window had closed"
        feed = self._state.feeds.get(name)
        for source in record.sources:
            outbox.reject(partition, source, InvalidEvent(reason, "unmatched"))
            if feed and source.time > time_ms / 1000 + feed.report.window:
                feed.count_late_reward()


def _compute_deadline(decision_time_ms: int) -> float:
    """In whole seconds, rounded up."""
    return float(decision_time_ms // 1000 + 1 + MAX_DELAY_SECONDS)
