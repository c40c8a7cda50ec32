"""From fetched bytes to validated events, each on the partition that owns it."""

import logging
import math
from collections.abc import Sequence
from itertools import compress, groupby
from operator import attrgetter, not_

from msgspec.structs import replace

from banditstream.kafka.corrupt_records import report_corrupt_record
from banditstream.kafka.migration_records import MigrationSlice, deserialize_slice
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.posteriors import (
    POSTERIORS_KEY,
    PosteriorQuery,
    decode_posterior_query,
)
from banditstream.kafka.queries import QUERY_KEY, Query, deserialize_query
from banditstream.kafka.records import (
    INTERNAL,
    SLICE_KEY,
    Checkpoint,
    PartitionRecords,
    Record,
    SourceRecord,
    deserialize_repartition_batch,
)
from banditstream.kafka.topics import TopicPartitionKey
from banditstream.operations.retry_copies import RetryCopy, deserialize_retry_copy
from banditstream.state.receipts import Receipts
from banditstream_agents.event_buffer import EventBuffer, RawEvents, list_sources, resolve_source
from banditstream_agents.roster import BanditRoster
from banditstream_schemas import InvalidEvent, Outcome
from banditstream_schemas.codec import Codec
from banditstream_schemas.local_decisions import (
    DECISIONS_KEY,
    decode_decision,
    decode_decision_record,
)
from banditstream_schemas.observations import COLUMNS_KEY
from banditstream_schemas.validation import (
    DecisionBatch,
    EventValidator,
    ObservationBatch,
    RequestBatch,
    RewardBatch,
)
from banditstream_schemas.versioned import CorruptRecordError

log = logging.getLogger(__name__)

_RESERVED_KEYS = frozenset({COLUMNS_KEY, DECISIONS_KEY, POSTERIORS_KEY})


def _build_source_record(topic: str, partition: int, record: Record) -> SourceRecord:
    return SourceRecord(
        topic, partition, record.offset, record.timestamp / 1000, record.value or b""
    )


class InputRouter:
    """Decodes and validates one fetch.

    An event on another partition than its owner is forwarded, even if this worker has both: only
    one partition's changes are atomic.
    """

    def __init__(
        self,
        codec: Codec,
        validator: EventValidator,
        roster: BanditRoster,
        outbox: Outbox,
        receipts: Receipts,
        now: float,
    ) -> None:
        self.requests = EventBuffer(RequestBatch(), outbox)
        self.decisions = EventBuffer(DecisionBatch(), outbox)
        self.rewards = EventBuffer(RewardBatch(), outbox)
        self.observations = EventBuffer(ObservationBatch(), outbox)
        self.outcomes: list[tuple[int, list[Outcome]]] = []
        self.slices: list[tuple[int, MigrationSlice]] = []
        self.retry_copies: list[tuple[int, RetryCopy]] = []
        self.queries: list[Query | PosteriorQuery] = []
        self.min_request_time = math.inf
        """When the oldest valid request was published."""
        self._codec = codec
        self._validator = validator
        self._roster = roster
        self._outbox = outbox
        self._receipts = receipts
        self._now = now

    def read(
        self, key: TopicPartitionKey, fetched: PartitionRecords, checkpoint: Checkpoint
    ) -> None:
        topic, partition = key
        if fetched.after_loss:
            self._report_loss(key, checkpoint.positions.get(topic, 0), fetched.position.offset)
        elif topic == "forwards":
            for record in fetched.records:
                try:
                    self._read_forward(partition, record, checkpoint)
                except CorruptRecordError as error:
                    report_corrupt_record(topic, partition, record.offset, error)
        else:
            self._read_records(topic, partition, fetched.records)
        checkpoint.set_position(topic, fetched.position)

    def route_sources(self, partition: int, sources: Sequence[SourceRecord]) -> None:
        """Events that were first read elsewhere or earlier."""
        for topic, run in groupby(sources, attrgetter("topic")):
            self._route(topic, partition, RawEvents.from_records(list(run)))

    def _read_records(self, topic: str, partition: int, records: Sequence[Record]) -> None:
        if topic == "rewards":
            for record in records:
                if record.key in _RESERVED_KEYS:
                    self._read_reserved(record.key, _build_source_record(topic, partition, record))
            records = [record for record in records if record.key not in _RESERVED_KEYS]
        events = RawEvents(
            [record.value or b"" for record in records],
            [record.timestamp / 1000 for record in records],
            list_sources(
                lambda i: _build_source_record(topic, partition, records[i]), len(records)
            ),
        )
        self._route(topic, partition, events)

    def _read_forward(self, partition: int, record: Record, checkpoint: Checkpoint) -> None:
        if record.key == QUERY_KEY:
            self.queries.append(deserialize_query(record.value or b""))
        elif record.key == SLICE_KEY:
            self.slices.append((partition, deserialize_slice(record.value or b"")))
        else:
            forward = deserialize_repartition_batch(record.value or b"")
            self.route_sources(partition, checkpoint.receive(forward))

    def _read_reserved(self, key: bytes | None, source: SourceRecord) -> None:
        """A record of the rewards topic that is not a single event."""
        try:
            if key == COLUMNS_KEY:
                self._route_columns(source.partition, source)
            elif key == DECISIONS_KEY:
                self._read_decisions(source)
            else:
                self.queries.append(decode_posterior_query(source.value))
        except InvalidEvent as error:
            self._outbox.reject(source.partition, source, error)

    def _read_decisions(self, source: SourceRecord) -> None:
        record = decode_decision_record(source.value)
        if self._receipts.add(source.partition, record, source.time):
            sources = [replace(source, topic="decisions", value=v) for v in record.decisions]
            self.route_sources(source.partition, sources)

    def _route(self, topic: str, partition: int, events: RawEvents) -> None:
        """Process the events together or, if one is invalid, each alone."""
        if not events.values:
            return
        try:
            if topic == "requests":
                self._route_requests(partition, events)
            elif topic == "rewards":
                self._route_feedback(partition, events)
            elif topic == "decisions":
                self._route_decisions(partition, events)
            elif topic == "copies":
                self.retry_copies += [(partition, deserialize_retry_copy(v)) for v in events.values]
            else:
                self.outcomes.append((partition, INTERNAL.outcome.decode_all(events.values)))
        except InvalidEvent as error:
            if len(events.values) == 1:
                self._outbox.reject(partition, resolve_source(events.sources[0]), error)
            else:
                for value, time, source in zip(*events, strict=True):
                    self._route(topic, partition, RawEvents([value], [time], [source]))

    def _route_requests(self, partition: int, events: RawEvents) -> None:
        requests = self._codec.request.decode_all(events.values)
        partition_count = self._outbox.partition_count
        if max([request.reply or 0 for request in requests]) >= partition_count:
            raise InvalidEvent(f"`reply` must be below {partition_count}, the partition count")
        self._roster.check_requests(requests)
        self.requests.extend(partition, self._validator.validate_requests(requests), events.sources)
        self.min_request_time = min(self.min_request_time, *events.times)

    def _route_decisions(self, partition: int, events: RawEvents) -> None:
        decisions = list(map(decode_decision, events.values))
        requests = INTERNAL.request.decode_all([decision.request for decision in decisions])
        batch = self._validator.validate_decisions(requests, decisions, events.times)
        self.decisions.extend(partition, batch, events.sources)

    def _route_feedback(self, partition: int, events: RawEvents) -> None:
        is_observation, rewards, observations = self._codec.decode_feedback(events.values)
        is_reward = list(map(not_, is_observation))
        times = list(compress(events.times, is_reward))
        reward_batch = self._validator.validate_rewards(rewards, times)
        observation_batch = self._validator.validate_observations(observations, self._now)
        self.rewards.extend(partition, reward_batch, list(compress(events.sources, is_reward)))
        if observations:
            sources = list(compress(events.sources, is_observation))
            self.observations.extend(partition, observation_batch, sources)

    def _route_columns(self, partition: int, source: SourceRecord) -> None:
        """A row that is rejected or forwarded becomes an ordinary observation."""
        columns = self._codec.observation_columns(source.value)

        def encode_row(row: int) -> SourceRecord:
            return replace(source, value=self._codec.encode(columns.build_observation(row)))

        rows = range(len(columns.ids))
        try:
            batch = self._validator.validate_columns(columns, self._now)
        except InvalidEvent:
            self._route("rewards", partition, RawEvents.from_records(list(map(encode_row, rows))))
        else:
            self.observations.extend(partition, batch, list_sources(encode_row, len(rows)))

    def _report_loss(self, key: TopicPartitionKey, position: int, start: int) -> None:
        topic, partition = key
        reason = f"offsets {position} to {start - 1} expired before they were read"
        if start < position:
            reason = f"Kafka lost offsets {start} to {position - 1} after they were read"
        log.error("%s, partition %d: %s", topic, partition, reason)
        first_lost = SourceRecord(topic, partition, min(position, start), self._now, b"")
        self._outbox.reject(partition, first_lost, InvalidEvent(reason, "expired"))
