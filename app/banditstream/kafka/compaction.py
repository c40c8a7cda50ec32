"""Bounds a changelog's size in proportion to its state.

Kafka's compaction keeps each key's last record, even one from a fenced writer. So the owner
compacts: once the log is several times the size of the state, it copies the state into its next
entries, one slice each, and then deletes the records before the first slice. That also repairs a
log whose start was deleted.
"""

import os

from msgspec.structs import replace

from banditstream.kafka.entries import LogRange
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import CHANGELOG_POSITION, Changes, build_prefix

MIN_COMPACTION_BYTES = int(os.environ.get("BANDITSTREAM_SMALLEST_LOG_BYTES", 32 * 2**20))
_MAX_LOG_TO_STATE_RATIO = 6
_MIN_SLICE_BYTES = 16 * 1024


class Compaction:
    def __init__(
        self, store: RocksDbStateStore, partition: int, log_range: LogRange, start_offset: int
    ) -> None:
        """`start_offset` is the first that the log retains."""
        self._start_offset = start_offset
        self.log_range = log_range
        self._store = store
        self._partition = partition
        self._next_range: LogRange | None = None
        self._cursor = b""

    def get_next_slice(self, offset: int, changes: Changes) -> dict[bytes, bytes]:
        """Return the state to copy into the entry at `offset`: more bytes than it changes."""
        if self._next_range is None:
            threshold = _MAX_LOG_TO_STATE_RATIO * self.log_range.live_size + MIN_COMPACTION_BYTES
            is_complete = self.log_range.base_offset >= self._start_offset
            if is_complete and self.log_range.log_size < threshold:
                return {}
            self._next_range = LogRange(base_offset=offset)
            # Skip the changelog position, which sorts first and is local to this store.
            self._cursor = build_prefix(self._partition, CHANGELOG_POSITION) + b"\0"
        change_size = sum([len(key) + len(value or b"") for key, value in changes.items()])
        remaining_bytes = _MIN_SLICE_BYTES + 2 * change_size
        copies: dict[bytes, bytes] = {}
        for key, value in self._store.iterate_applied(
            self._cursor, build_prefix(self._partition + 1)
        ):
            if remaining_bytes <= 0:
                self._cursor = key
                break
            copies[key] = value
            remaining_bytes -= len(key) + len(value)
            self._next_range.live_size += len(key) + len(value)
        else:
            self.log_range, self._next_range = self._next_range, None
        return copies

    def add_log_size(self, byte_count: int) -> None:
        self.log_range = replace(self.log_range, log_size=self.log_range.log_size + byte_count)
        if self._next_range is not None:
            self._next_range.log_size += byte_count
