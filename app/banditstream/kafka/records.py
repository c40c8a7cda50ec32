"""Input records, and the checkpoint of how far they were read."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from banditstream.kafka.topics import TopicPartitionKey
from banditstream.state.store import CHECKPOINT, Store, build_prefix
from banditstream.state.timers import ExpiringRecord
from banditstream_schemas.codec import Codec
from banditstream_schemas.local_decisions import DECISIONS_KEY, MIN_DECISION_BYTES
from banditstream_schemas.observations import COLUMNS_KEY, MAX_RECORD_ROWS
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize

INTERNAL = Codec("msgpack")
"""Encodes repartitioned outcomes, whatever the public topics' encoding."""
SLICE_KEY = b"slice"
"""Marks a `MigrationSlice` in the forwards topic."""
SLICE_EVENT_COUNT = 1000
"""A slice changes about this many records or decisions, and counts as that many events."""


class Record(Protocol):
    """The part of a Kafka record that the worker reads."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class Position(NamedTuple):
    """Where the next fetch begins.

    `append_time` is the latest that a broker gave a record before `offset`, in milliseconds, or 0
    if unknown. It finds the first unread record in a log that has lost its end and reused offsets.
    """

    offset: int
    append_time: int = 0


class PartitionRecords(NamedTuple):
    """Consecutive records of one partition, and the position after them."""

    records: Sequence[Record]
    position: Position
    after_loss: bool = False


def count_events(records: Sequence[Record]) -> int:
    """An upper bound on the events in `records`, without decoding them."""
    keys = [record.key for record in records]
    count = len(keys) + keys.count(COLUMNS_KEY) * (MAX_RECORD_ROWS - 1)
    count += keys.count(SLICE_KEY) * (SLICE_EVENT_COUNT - 1)
    if DECISIONS_KEY in keys:
        sizes = (len(record.value or b"") for record in records if record.key == DECISIONS_KEY)
        count += sum(sizes) // MIN_DECISION_BYTES
    return count


Fetch = dict[TopicPartitionKey, PartitionRecords]


class SourceRecord(Struct, array_like=True, gc=False):
    """An event's bytes, and where and when it was first published.

    Besides requests and rewards, it can be an outcome whose context a rebuild gave a new owner, one
    decision of a `DecisionRecord`, or a `RetryCopy`. Then `topic` is `outcomes`, `decisions` or
    `copies`.
    """

    topic: str
    partition: int
    offset: int
    time: float
    value: bytes


class RepartitionBatch(VersionedRecord):
    """Records that partition `source` forwards to their owner. A repeated `sequence` is ignored."""

    source: int
    sequence: int
    inputs: list[SourceRecord]


class WaitingRewards(ExpiringRecord):
    """The rewards that arrived before one local decision, by deadline and `decision_id`."""

    decision_id: str
    sources: list[SourceRecord]


class Checkpoint(VersionedRecord):
    """Committed with each batch, so that a partition's offsets and state change atomically."""

    unused_epoch: int = 0
    """Format 1 stores a value at this array index."""
    positions: dict[str, int] = {}
    forwards_received: dict[int, int] = {}
    sequence: int = 0
    """The last number given to a forward, an outcome or a batch of deferred events."""
    pending: int = 0
    append_times: dict[str, int] = {}

    def get_position(self, topic: str) -> Position:
        return Position(self.positions.get(topic, 0), self.append_times.get(topic, 0))

    def set_position(self, topic: str, position: Position) -> None:
        self.positions[topic], self.append_times[topic] = position

    def receive(self, forward: RepartitionBatch) -> list[SourceRecord]:
        """The forward's events; none if it is a repeat."""
        if forward.sequence <= self.forwards_received.get(forward.source, 0):
            return []
        self.forwards_received[forward.source] = forward.sequence
        return forward.inputs


deserialize_repartition_batch = Deserializer(RepartitionBatch)
deserialize_waiting_rewards = Deserializer(WaitingRewards)
_deserialize_checkpoint = Deserializer(Checkpoint)


def build_checkpoint_key(partition: int) -> bytes:
    return build_prefix(partition, CHECKPOINT)


def load_checkpoint(store: Store, partition: int) -> Checkpoint:
    (value,) = store.get([build_checkpoint_key(partition)])
    return _deserialize_checkpoint(value) if value else Checkpoint()


def save_checkpoint(store: Store, partition: int, checkpoint: Checkpoint) -> None:
    store.write({build_checkpoint_key(partition): serialize(checkpoint)})
