"""The events of one step, with the records that they were read from."""

from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from typing import NamedTuple, Self

from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import SourceRecord
from banditstream.state.columns import gather
from banditstream_schemas import InvalidEvent
from banditstream_schemas.validation import (
    DecisionBatch,
    ObservationBatch,
    RequestBatch,
    RewardBatch,
)

type Source = tuple[Callable[[int], SourceRecord], int]
"""A function and an index that give an event's record. Few records are ever built."""


class RawEvents(NamedTuple):
    """Encoded events, and when each was published."""

    values: list[bytes]
    times: list[float]
    sources: list[Source]

    @classmethod
    def from_records(cls, records: Sequence[SourceRecord]) -> Self:
        values, times = [r.value for r in records], [r.time for r in records]
        return cls(values, times, list_sources(records.__getitem__, len(records)))


class EventBuffer[Batch: (RequestBatch, DecisionBatch, RewardBatch, ObservationBatch)]:
    """Events of one kind, with the records that a rejection would quote."""

    def __init__(self, batch: Batch, outbox: Outbox) -> None:
        self.batch: Batch = batch
        self.sources: list[Source] = []
        self._outbox = outbox

    def extend(self, partition: int, batch: Batch, sources: Sequence[Source]) -> None:
        """Add the events that `partition` owns, and forward the others."""
        owners = batch.partitions
        if owners.count(partition) < len(owners):
            for owner, source in zip(owners, sources, strict=True):
                if owner != partition:
                    self._outbox.forward(partition, owner, resolve_source(source))
            indices = [index for index, owner in enumerate(owners) if owner == partition]
            batch, sources = batch.select(indices), gather(sources, indices)
        self.batch.extend(batch)
        self.sources += sources

    def remove_bandits(
        self, names: Sequence[str], removed: Collection[str]
    ) -> list[tuple[int, str, SourceRecord]]:
        """`names` has each event's bandit. Returns the partition, bandit and record of those."""
        events = [
            (self.batch.partitions[index], name, self.get_source(index))
            for index, name in enumerate(names)
            if name in removed
        ]
        if events:
            indices = [index for index, name in enumerate(names) if name not in removed]
            self.batch, self.sources = self.batch.select(indices), gather(self.sources, indices)
        return events

    def get_source(self, index: int) -> SourceRecord:
        return resolve_source(self.sources[index])

    def reject(self, index: int, error: InvalidEvent) -> None:
        self._outbox.reject(self.batch.partitions[index], self.get_source(index), error)


def list_sources(build_record: Callable[[int], SourceRecord], count: int) -> list[Source]:
    return list(zip(repeat(build_record), range(count)))


def resolve_source(source: Source) -> SourceRecord:
    return source[0](source[1])
