"""Events to and from bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter, not_
from typing import Any, Literal

import msgspec

from banditstream_schemas.coercion import read_event_fields, read_name
from banditstream_schemas.errors import InvalidEvent
from banditstream_schemas.events import (
    Action,
    Event,
    Observation,
    Outcome,
    Rejection,
    Request,
    Reward,
    Tags,
)
from banditstream_schemas.observations import ObservationColumns

MAX_EVENT_BYTES = 256 * 1024
MAX_TAGS_BYTES = 16 * 1024
MAX_TAGS_DEPTH = 8

_CODEC_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)
REGISTRY_MAGIC = b"\0"  # Confluent's serializers put it and a 4-byte schema ID before an event.
_get_tags = attrgetter("tags")

Format = Literal["msgpack", "json"]
Transcoder = Callable[[bytes, bool], bytes]
"""From a record's value in another encoding, and whether it is an input, to a `Format`."""


class _Envelope(Event):
    """The fields that say what an event is and where its rejection goes."""

    id: Any = None
    reply: Any = None
    decision_id: Any = None
    bandit: Any = None


def convert_numpy(value: Any) -> object:
    """Lets callers pass NumPy's numbers and arrays."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be part of an event")


def _get_format(encoding: Format) -> Any:
    return msgspec.json if encoding == "json" else msgspec.msgpack


class EventDecoder[Decoded: Event]:
    """Decodes one event class. Every failure is an `InvalidEvent` that names the cause."""

    def __init__(
        self,
        encoding: Format,
        transcode: Transcoder | None,
        event_class: type[Decoded],
        *,
        is_input: bool,
    ) -> None:
        self._encoding, self._transcode, self._is_input = encoding, transcode, is_input
        self._decode_any = _get_format(encoding).Decoder().decode
        self._event_class = event_class
        self._decode: Callable[[bytes], Decoded] = _get_format(encoding).Decoder(event_class).decode
        self._max_bytes = MAX_EVENT_BYTES if is_input else math.inf
        self._has_tags = is_input and "tags" in event_class.__struct_fields__

    def __call__(self, value: bytes) -> Decoded:
        return self.decode_all((value,))[0]

    def decode_all(self, values: Sequence[bytes]) -> list[Decoded]:
        return self.decode_payloads(self.read_payloads(values))

    def read_payloads(self, values: Sequence[bytes]) -> Sequence[bytes]:
        """Check the sizes of records' values, and transcode them if necessary."""
        if values and (size := max(map(len, values))) > self._max_bytes:
            reason = f"the event has {size:,} bytes; the limit is {self._max_bytes:,}"
            raise InvalidEvent(reason, "too_large")
        if self._transcode is None:
            return values
        return [self._transcode(value, self._is_input) for value in values]

    def decode_payloads(self, values: Sequence[bytes]) -> list[Decoded]:
        try:
            events = list(map(self._decode, values))
        except _CODEC_ERRORS:
            events = list(map(self._decode_leniently, values))
        if self._has_tags:
            for tags in filter(None, map(_get_tags, events)):
                self._check_tags(tags)
        return events

    def _decode_leniently(self, value: bytes) -> Decoded:
        """Several times slower. It reads an input's values as `coercion` does."""
        has_prefix = self._is_input and value.startswith(REGISTRY_MAGIC) and len(value) > 5
        body = value[5:] if has_prefix else value
        try:
            try:
                return self._decode(body)
            except msgspec.ValidationError:
                if not self._is_input or not isinstance(fields := self._decode_any(body), dict):
                    raise
            return msgspec.convert(read_event_fields(fields), self._event_class)
        except InvalidEvent:
            raise
        except _CODEC_ERRORS as error:
            hint = "; it starts with a Schema Registry prefix" * has_prefix
            raise InvalidEvent(self._format_error(error) + hint, "malformed") from None

    def _check_tags(self, tags: Tags) -> None:
        _check_tag_value(tags)
        if (size := len(_get_format(self._encoding).encode(tags))) > MAX_TAGS_BYTES:
            reason = f"`tags` has {size:,} bytes; the limit is {MAX_TAGS_BYTES:,}"
            raise InvalidEvent(reason, "too_large")

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, RecursionError):
            return f"the event is nested too deeply; `tags` may have {MAX_TAGS_DEPTH} levels"
        problem, _, field = str(error).partition(" - at `$.")
        if field:
            if problem.startswith(("Expected `float` >= -1", "Expected `float` <=")):
                problem = "expected a finite number of at most 1e15 in size"
            return f"`{field}: {problem[:300]}"
        if problem.startswith("Object"):
            predicate = problem[:300].removeprefix("Object ")
            return f"the event {'is ' * predicate.startswith('missing')}{predicate}"
        return f"the event is not a map in {self._encoding}, the service's `encoding`: {problem}"


class Codec:
    """The encoder and the decoders of one encoding."""

    def __init__(self, encoding: Format = "msgpack", transcode: Transcoder | None = None) -> None:
        encoder = _get_format(encoding).Encoder(enc_hook=convert_numpy)
        self.encode: Callable[[object], bytes] = encoder.encode
        self.offline = self
        """A codec for the same events that never needs a server."""
        self.request = EventDecoder(encoding, transcode, Request, is_input=True)
        self.reward = EventDecoder(encoding, transcode, Reward, is_input=True)
        self.observation = EventDecoder(encoding, transcode, Observation, is_input=True)
        self.observation_columns = EventDecoder(
            encoding, transcode, ObservationColumns, is_input=True
        )
        self.action = EventDecoder(encoding, transcode, Action, is_input=False)
        self.outcome = EventDecoder(encoding, transcode, Outcome, is_input=False)
        self.rejection = EventDecoder(encoding, transcode, Rejection, is_input=False)
        self._envelope = EventDecoder(encoding, transcode, _Envelope, is_input=True)

    def register_schemas(self) -> None:
        """Afterwards, the service's own events need no server. Only Avro has schemas."""

    def list_schema_conflicts(self) -> list[str]:
        """Why `register_schemas` would be refused. It registers nothing."""
        return []

    def encode_inputs(self, events: Iterable[object]) -> list[bytes]:
        """Encode a caller's dicts or structs. Decoding the results validates them."""
        events = list(events)
        try:
            return list(map(self.encode, events))
        except _CODEC_ERRORS as error:
            raise InvalidEvent(f"cannot encode the event: {error}") from None

    def encode_input(self, event: object) -> bytes:
        return self.encode_inputs((event,))[0]

    def decode_feedback(
        self, values: Sequence[bytes]
    ) -> tuple[list[bool], list[Reward], list[Observation]]:
        """Values of the rewards topic: whether each is an observation, and the decoded events."""
        values = self._envelope.read_payloads(values)
        # No value is valid as both, so values of one kind need no pass to classify them.
        with suppress(InvalidEvent):
            return [False] * len(values), self.reward.decode_payloads(values), []
        with suppress(InvalidEvent):
            return [True] * len(values), [], self.observation.decode_payloads(values)
        envelopes = self._envelope.decode_payloads(values)
        mask = [event.decision_id is None and event.bandit is not None for event in envelopes]
        rewards = self.reward.decode_payloads(list(compress(values, map(not_, mask))))
        return mask, rewards, self.observation.decode_payloads(list(compress(values, mask)))

    def read_id_and_reply(self, value: bytes) -> tuple[str | None, int | None]:
        """Those two fields of an invalid event, as far as they can be read."""
        try:
            envelope = self._envelope(value)
        except InvalidEvent:
            return None, None
        event_id = read_name(envelope.id)
        return (
            event_id[:256] if isinstance(event_id, str) else None,
            envelope.reply if type(envelope.reply) is int else None,
        )


def _check_tag_value(value: object, depth: int = 1) -> None:
    """Tags must survive both encodings, since they are stored in one and may leave in the other."""
    if isinstance(value, dict | list):
        if depth > MAX_TAGS_DEPTH:
            raise InvalidEvent(f"`tags` is nested more than {MAX_TAGS_DEPTH} levels deep")
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise InvalidEvent("`tags` has a key that is not text")
        for item in value.values() if isinstance(value, dict) else value:
            _check_tag_value(item, depth + 1)
    elif not (
        isinstance(value, str | None)
        or (isinstance(value, int) and -(2**63) <= value < 2**64)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        raise InvalidEvent("`tags` may hold text, finite 64-bit numbers, lists and maps only")
