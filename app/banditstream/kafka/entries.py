"""The changelog's format: one entry per batch and partition, split into chunks.

Each chunk's key states the offset that its writer expected. An entry is valid only if every chunk
has that offset, which requires that the writer had read all earlier records. This makes a commit
atomic, and fences a stale or frozen writer.
"""

import os
import time
from collections.abc import Iterator

from banditstream.kafka.producer import RecordBatch
from banditstream.state.store import Changes
from banditstream_schemas import UserError
from banditstream_schemas.versioned import (
    CorruptRecordError,
    Deserializer,
    VersionedRecord,
    serialize,
)

_MAX_CHUNK_BYTES = 768 * 1024


class LogRange(VersionedRecord):
    """The entries from `base_offset` on hold the whole state. The byte sizes trigger compaction."""

    base_offset: int = 0
    live_size: int = 0
    log_size: int = 0


class Entry(VersionedRecord):
    changes: Changes
    outputs: list[RecordBatch]
    """Produced once the entry is acknowledged, and again by a restore that ends at this entry."""
    copies: dict[bytes, bytes]
    """Unchanged state, repeated so that older entries can be deleted."""
    log_range: LogRange
    deferred_deletions: list[bytes] = []
    """Pages that `outputs` derive from. They count as deleted, and the next entry deletes them."""


class EntryId(VersionedRecord):
    """The expected offset of an entry's first chunk, and a random token.

    `log_id` is drawn by a partition's first entry, and repeated by all later ones.
    """

    offset: int
    token: bytes
    log_id: bytes = b""
    time: float = 0.0


class ChunkHeader(VersionedRecord):
    entry_id: EntryId
    index: int
    count: int


_deserialize_header = Deserializer(ChunkHeader)
_deserialize_entry = Deserializer(Entry)


def create_entry_id(offset: int, log_id: bytes = b"") -> EntryId:
    return EntryId(offset, os.urandom(8), log_id or os.urandom(8), time.time())


def split_entry(entry: Entry, entry_id: EntryId) -> Iterator[tuple[bytes, bytes]]:
    """Yield the record key and value of each chunk."""
    data = serialize(entry)
    starts = range(0, len(data), _MAX_CHUNK_BYTES)
    for index, start in enumerate(starts):
        header = ChunkHeader(entry_id, index, len(starts))
        yield serialize(header), data[start : start + _MAX_CHUNK_BYTES]


class EntryAssembler:
    """Reassembles the valid entries from one partition's records, given in offset order."""

    def __init__(self) -> None:
        self._entry_id: EntryId | None = None
        self._chunks: list[bytes] = []

    def add_chunk(self, offset: int, key: bytes, value: bytes) -> tuple[EntryId, Entry, int] | None:
        """Return the ID, content and size in bytes of the entry that this record completes."""
        header = _deserialize_header(key)
        if header.index == 0:
            self._entry_id, self._chunks = header.entry_id, []
        if header.entry_id != self._entry_id or offset != header.entry_id.offset + header.index:
            self._entry_id = None
            return None
        self._chunks.append(value)
        if len(self._chunks) < header.count:
            return None
        data, self._chunks = b"".join(self._chunks), []
        try:
            return header.entry_id, _deserialize_entry(data), len(data)
        except CorruptRecordError as error:  # Its writer counted it, so it cannot be skipped.
            raise UserError(
                f"the changelog entry at offset {offset} is corrupt: {error}"
            ) from error
