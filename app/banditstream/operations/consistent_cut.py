"""A service's state, outcomes and unread input as of one consistent cut. It only reads Kafka.

Each partition is cut after one changelog entry. Partitions depend on each other only through
forwards, so the cut is consistent once no partition has received one that its source has not sent.
"""

import heapq
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from operator import attrgetter

from banditstream.kafka.consumer import RecordConsumer
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.erasures import Erasures
from banditstream.kafka.outcomes import read_outcomes
from banditstream.kafka.producer import RecordBatch
from banditstream.kafka.queries import QUERY_KEY
from banditstream.kafka.records import (
    SLICE_KEY,
    Checkpoint,
    Position,
    RepartitionBatch,
    SourceRecord,
    deserialize_repartition_batch,
    load_checkpoint,
)
from banditstream.kafka.restore import derive_outputs, restore_store
from banditstream.kafka.topics import TopicAdmin, TopicPartitionKey
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream_schemas import Outcome
from banditstream_schemas.versioned import CorruptRecordError

log = logging.getLogger(__name__)


class ConsistentCut:
    """The constructor restores the empty `store`."""

    def __init__(self, admin: TopicAdmin, store: RocksDbStateStore) -> None:
        self._admin, self._store = admin, store
        self._partitions = range(admin.get_partition_counts(["changelog"])["changelog"])
        tails = restore_store(admin, store, self._partitions, lambda: True)
        while lagging := self._find_lagging_sources():
            sequences = [load_checkpoint(store, p).sequence for p in lagging]
            for partition, sequence in lagging.items():
                is_sufficient = partial(self._has_sent, partition, sequence)
                tails |= restore_store(admin, store, [partition], lambda: True, is_sufficient)
            if sequences == [load_checkpoint(store, p).sequence for p in lagging]:
                break  # The changelog has lost those entries.
        self._checkpoints = {p: load_checkpoint(store, p) for p in self._partitions}
        self.pending_count = sum(checkpoint.pending for checkpoint in self._checkpoints.values())
        # A worker may have died before it produced these.
        self._last_outputs = {p: derive_outputs(admin.kafka, store, tails[p]) for p in tails}
        store.apply(store.drain_write_buffer().values())

    def read_outcomes(self, erasures: Erasures) -> Iterator[Outcome]:
        """All that the state has emitted, each revision once, in order of `closed_at`."""
        kafka, max_sequences, last_outcomes = self._admin.kafka, {}, []
        for partition, outputs in self._last_outputs.items():
            batches = [batch for batch in outputs if batch.topic == "outcomes"]
            max_sequences[partition] = min(
                (batch.sequence - 1 for batch in batches if batch.sequence),
                default=self._checkpoints[partition].sequence,
            )
            outcomes = get_codec(kafka).outcome.decode_all(_list_values(batches))
            last_outcomes.append(map(erasures.anonymize, outcomes))
        earlier = read_outcomes(
            kafka, all_revisions=True, max_sequences=max_sequences, erasures=erasures
        )
        streams = chain.from_iterable(earlier), *last_outcomes
        return heapq.merge(*streams, key=attrgetter("closed_at"))

    def read_forwarded_events(self) -> Iterator[SourceRecord]:
        """Those that were sent before the cut, and not received."""
        end_offsets = self._admin.get_end_offsets(("forwards", p) for p in self._partitions)
        for key, end_offset in end_offsets.items():
            checkpoint = load_checkpoint(self._store, key[1])
            batches = [
                batch
                for batch in chain.from_iterable(self._last_outputs.values())
                if (batch.topic, batch.partition) == key
            ]
            forwards = chain(
                read_forwards(self._admin, key, end_offset, checkpoint),
                map(deserialize_repartition_batch, _list_values(batches)),
            )
            for forward in filter(self._is_before_cut, forwards):
                yield from checkpoint.receive(forward)

    def read_feedback(self) -> Iterator[tuple[bytes | None, SourceRecord]]:
        """The unread records of the rewards topic, each after its key."""
        admin = self._admin
        end_offsets = admin.get_end_offsets(("rewards", p) for p in self._partitions)
        ranges = {}
        for key, start_offset in admin.get_beginning_offsets(end_offsets).items():
            position = self._checkpoints[key[1]].get_position("rewards")
            ranges[key] = range(max(start_offset, position.offset), end_offsets[key])
        with closing(RecordConsumer(admin.kafka)) as consumer:
            for batch in consumer.read_ranges(ranges):
                for (topic, partition), records in batch.items():
                    for record in records:
                        offset, time = record.offset() or 0, record.timestamp()[1] / 1000
                        source = SourceRecord(topic, partition, offset, time, record.value() or b"")
                        yield record.key(), source

    def _find_lagging_sources(self) -> dict[int, int]:
        """By partition, the highest sequence that another has received and it has not sent."""
        checkpoints = {p: load_checkpoint(self._store, p) for p in self._partitions}
        lagging: dict[int, int] = {}
        for checkpoint in checkpoints.values():
            for source, sequence in checkpoint.forwards_received.items():
                if source in checkpoints and sequence > checkpoints[source].sequence:
                    lagging[source] = max(sequence, lagging.get(source, 0))
        return lagging

    def _has_sent(self, partition: int, sequence: int) -> bool:
        return load_checkpoint(self._store, partition).sequence >= sequence

    def _is_before_cut(self, forward: RepartitionBatch) -> bool:
        """A source that is no partition is an earlier `restore`."""
        checkpoint = self._checkpoints.get(forward.source)
        return checkpoint is None or forward.sequence <= checkpoint.sequence


def read_forwards(
    admin: TopicAdmin, topic_partition: TopicPartitionKey, end_offset: int, checkpoint: Checkpoint
) -> Iterator[RepartitionBatch]:
    """Yield the unread ones that have not expired, and advance the position."""
    topic = topic_partition[0]
    position = checkpoint.get_position(topic).offset
    start_offset = admin.get_beginning_offsets([topic_partition])[topic_partition]
    if position < start_offset:
        problem = "%s, partition %d: offsets %d to %d expired before they were read"
        log.error(problem, *topic_partition, position, start_offset - 1)
    with closing(RecordConsumer(admin.kafka)) as consumer:
        offsets = range(max(position, start_offset), end_offset)
        for batch in consumer.read_ranges({topic_partition: offsets}):
            for record in batch.get(topic_partition, ()):
                checkpoint.set_position(topic, Position((record.offset() or 0) + 1))
                if record.key() not in (QUERY_KEY, SLICE_KEY):
                    with suppress(CorruptRecordError):
                        yield deserialize_repartition_batch(record.value() or b"")


def _list_values(batches: list[RecordBatch]) -> list[bytes]:
    return [value for batch in batches for value in batch.values]
