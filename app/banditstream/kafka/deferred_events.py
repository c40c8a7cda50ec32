"""Queues in the store, for the events of a bandit whose model is being replaced."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from banditstream.kafka.outbox import split_into_bundles
from banditstream.kafka.records import Checkpoint, SourceRecord
from banditstream.state.store import (
    DEFERRED_EVENTS,
    PREFIX_BYTES,
    Store,
    build_bandit_prefix,
    build_prefix,
    get_prefix_upper_bound,
    scan_pages,
)
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize

_SEQUENCE_BYTES = 8
_RECORDS_PER_SCAN = 16


class DeferredBatch(VersionedRecord):
    sources: list[SourceRecord]


_deserialize_batch = Deserializer(DeferredBatch)


class Queue(NamedTuple):
    """`topic` is that of its `SourceRecord`s."""

    partition: int
    bandit: str
    topic: str

    @property
    def prefix(self) -> bytes:
        prefix = build_bandit_prefix(self.partition, DEFERRED_EVENTS, self.bandit)
        return prefix + self.topic.encode()

    def build_key(self, sequence: int) -> bytes:
        return self.prefix + sequence.to_bytes(_SEQUENCE_BYTES)


class DeferredEvents:
    def __init__(self, store: Store, partitions: Iterable[int]) -> None:
        self._store = store
        self.first_keys: dict[Queue, bytes] = {}
        """A lower bound for each queue that has events. A scan from there skips tombstones."""
        for partition in partitions:
            start = build_prefix(partition, DEFERRED_EVENTS)
            stop = get_prefix_upper_bound(start)
            while entries := store.scan(start, stop, 1):
                key = entries[0][0]
                queue = Queue(partition, *key[PREFIX_BYTES:-_SEQUENCE_BYTES].decode().split("\0"))
                self.first_keys[queue], start = key, get_prefix_upper_bound(queue.prefix)

    def append(self, queue: Queue, sources: Sequence[SourceRecord], checkpoint: Checkpoint) -> None:
        """Advances the `sequence` of `checkpoint`, which must be saved in the same commit."""
        for bundle in split_into_bundles(sources):
            checkpoint.sequence += 1
            key = queue.build_key(checkpoint.sequence)
            self.first_keys.setdefault(queue, key)
            self._store.write({key: serialize(DeferredBatch(bundle))})

    def pop(self, queue: Queue, limit: int) -> list[SourceRecord]:
        """Delete and return the oldest batches, until they hold `limit` events."""
        sources: list[SourceRecord] = []
        stop = get_prefix_upper_bound(queue.prefix)
        pages = scan_pages(self._store, self.first_keys.pop(queue), _RECORDS_PER_SCAN, stop)
        for key, value in chain.from_iterable(pages):
            if len(sources) >= limit:
                self.first_keys[queue] = key
                break
            sources += _deserialize_batch(value).sources
            self._store.write({key: None})
        return sources


def scan_deferred_events(store: Store, partition: int) -> Iterator[SourceRecord]:
    pages = scan_pages(store, build_prefix(partition, DEFERRED_EVENTS), _RECORDS_PER_SCAN)
    for _, value in chain.from_iterable(pages):
        yield from _deserialize_batch(value).sources
