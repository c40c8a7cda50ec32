"""The events that a consistent cut has not processed, one to a record and in MessagePack.

It omits requests, whose answers nobody would see, malformed events, and a client's model queries.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from banditstream.kafka.deferred_events import scan_deferred_events
from banditstream.kafka.erasures import Erasures
from banditstream.kafka.posteriors import POSTERIORS_KEY
from banditstream.kafka.records import INTERNAL, SourceRecord, deserialize_waiting_rewards
from banditstream.operations.consistent_cut import ConsistentCut
from banditstream.state.receipts import Receipts
from banditstream.state.store import EARLY_REWARDS, Shard, build_prefix, scan_pages
from banditstream.state.timers import Timers
from banditstream_schemas import InvalidEvent, Outcome
from banditstream_schemas.codec import Codec
from banditstream_schemas.local_decisions import (
    DECISIONS_KEY,
    decode_decision,
    decode_decision_record,
)
from banditstream_schemas.observations import COLUMNS_KEY

_KEYS_PER_SCAN = 100


def read_unread_input(
    cut: ConsistentCut, shard: Shard, codec: Codec, erasures: Erasures
) -> Iterator[SourceRecord]:
    """`shard` has the cut's state."""
    receipts = Receipts(shard.store, Timers(shard.store))
    sources = chain(_scan_stored_events(shard), cut.read_forwarded_events())
    for key, source in chain(((None, source) for source in sources), cut.read_feedback()):
        with suppress(InvalidEvent):
            if key == COLUMNS_KEY:
                columns = codec.observation_columns(source.value)
                for row in range(len(columns.ids)):
                    yield replace(source, value=INTERNAL.encode(columns.build_observation(row)))
            elif key == DECISIONS_KEY:
                record = decode_decision_record(source.value)
                if receipts.add(source.partition, record, source.time):
                    for value in record.decisions:
                        decision = replace(source, topic="decisions", value=value)
                        yield from _transcode_event(decision, codec, erasures)
            elif key != POSTERIORS_KEY:
                yield from _transcode_event(source, codec, erasures)


def list_unlearned_outcomes(cut: ConsistentCut, shard: Shard) -> list[Outcome]:
    """Those that a rebuild has deferred, or that are in transit to their context's owner."""
    sources = chain(_scan_stored_events(shard), cut.read_forwarded_events())
    return [INTERNAL.outcome(source.value) for source in sources if source.topic == "outcomes"]


def _scan_stored_events(shard: Shard) -> Iterator[SourceRecord]:
    for partition in sorted(shard.owned):
        pages = scan_pages(shard.store, build_prefix(partition, EARLY_REWARDS), _KEYS_PER_SCAN)
        for _, value in chain.from_iterable(pages):
            yield from deserialize_waiting_rewards(value).sources
        yield from scan_deferred_events(shard.store, partition)


def _transcode_event(source: SourceRecord, codec: Codec, erasures: Erasures) -> list[SourceRecord]:
    """Empty for an event that is omitted."""
    events: Iterable[object] = ()
    with suppress(InvalidEvent):
        if source.topic == "rewards":
            events = chain(*codec.decode_feedback([source.value])[1:])
        elif source.topic == "decisions":
            decision = decode_decision(source.value)
            request = erasures.anonymize(INTERNAL.request(decision.request))
            events = [replace(decision, request=INTERNAL.encode(request))]
    return [replace(source, value=INTERNAL.encode(event)) for event in events]
