"""The state of a shard: one ordered map of bytes, and the layout of its keys."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Protocol

from sortedcontainers import SortedSet

Changes = dict[bytes, bytes | None]
"""New values by key. None deletes."""

# A key is its partition (two bytes), one of these kinds, and a name.
CHANGELOG_POSITION = b"b"
CHECKPOINT = b"c"
EARLY_REWARDS = b"e"
FEED = b"f"
MIGRATION = b"g"
PAGE_HASHES = b"h"
ID_INDEX = b"i"
JOIN_STATES = b"j"
MODEL = b"m"
NODE = b"n"
OBSERVATION = b"o"
PAGE = b"p"
DEFERRED_EVENTS = b"q"
RECEIPTS = b"r"
TIMER = b"t"
UNIT = b"u"
PREFIX_BYTES = 3

_DEADLINE_KEY = struct.Struct(">HcdI")  # Big-endian doubles from zero up sort as bytes.


class Store(Protocol):
    def get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def write(self, changes: Mapping[bytes, bytes | None]) -> None: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first entries from `start` up to `stop`, two keys of one partition and kind."""
        ...


def build_prefix(partition: int, kind: bytes = b"") -> bytes:
    return partition.to_bytes(2) + kind


def build_deadline_key(partition: int, kind: bytes, deadline: float, number: int) -> bytes:
    """A key that sorts by `deadline`, and then by `number`."""
    return _DEADLINE_KEY.pack(partition, kind, deadline, number)


def parse_deadline_key(key: bytes) -> tuple[float, int]:
    """The deadline and the number."""
    return _DEADLINE_KEY.unpack_from(key)[2:]


def get_key_partition(key: bytes) -> int:
    return int.from_bytes(key[:2])


def get_prefix_upper_bound(start: bytes) -> bytes:
    """The first key after all those that begin with `start`."""
    stem = start.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        # A kind is sorted only once it has been scanned.
        self._sorted_keys: dict[bytes, SortedSet[bytes]] = {}

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self._values.get, keys))

    def copy_entries(self) -> dict[bytes, bytes]:
        return self._values.copy()

    def write(self, changes: Mapping[bytes, bytes | None]) -> None:
        for key, value in changes.items():
            sorted_keys = self._sorted_keys.get(key[:PREFIX_BYTES])
            if value is None:
                self._values.pop(key, None)
                if sorted_keys is not None:
                    sorted_keys.discard(key)
            else:
                self._values[key] = value
                if sorted_keys is not None:
                    sorted_keys.add(key)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        kind = start[:PREFIX_BYTES]
        if kind not in self._sorted_keys:
            self._sorted_keys[kind] = SortedSet(key for key in self._values if key.startswith(kind))
        keys = self._sorted_keys[kind].irange(start, stop, inclusive=(True, False))
        return [(key, self._values[key]) for key in islice(keys, limit)]


@dataclass(frozen=True)
class Shard:
    """The partitions that one engine owns, out of how many, and the store that holds them."""

    store: Store = field(default_factory=MemoryStore)
    owned: frozenset[int] = frozenset({0})
    partitions: int = 1

    def build_node_key(self, bandit: str, key_hash: int, name: bytes) -> bytes:
        """The key of model state that follows its key hash to a new partition on a rescale."""
        return (
            build_bandit_prefix(key_hash % self.partitions, NODE, bandit)
            + key_hash.to_bytes(4)
            + name
        )


@lru_cache(4096)
def build_bandit_prefix(partition: int, kind: bytes, bandit: str) -> bytes:
    return build_prefix(partition, kind) + bandit.encode() + b"\0"


def get_node_key_hash(key: bytes) -> int:
    start = key.index(b"\0", PREFIX_BYTES) + 1
    return int.from_bytes(key[start : start + 4])


def scan_pages(
    store: Store, start: bytes, size: int = 20_000, stop: bytes | None = None
) -> Iterator[list[tuple[bytes, bytes]]]:
    """The entries that begin with `start`, or from it up to `stop`, a bounded number at a time."""
    stop = stop or get_prefix_upper_bound(start)
    while entries := store.scan(start, stop, size):
        yield entries
        if len(entries) < size:
            return
        start = entries[-1][0] + b"\0"
