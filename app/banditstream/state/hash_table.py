"""An open-addressing multimap from a 32-bit hash to a deadline and a location.

Nothing is deleted: an entry whose deadline is below the caller's `min_deadline` is ignored, and its
slot is reused. A slot takes 16 bytes, and deadline 0 marks an empty one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditstream.model.compilation import kernel

Slots = NDArray[np.void]
Hashes = NDArray[np.uint32]

_SLOT = np.dtype((np.record, [("deadline", "f8"), ("hash", "u4"), ("location", "u4")]))
_MIN_CAPACITY = 1024
_MAX_LOAD = 0.7
_FIBONACCI_MULTIPLIER = 2_654_435_769


class HashTable:
    def __init__(self) -> None:
        self._slots = np.zeros(_MIN_CAPACITY, _SLOT)
        self._used_count = 0

    def insert(
        self, hashes: Hashes, deadline: float, first_location: int, min_deadline: float
    ) -> None:
        """Add an entry for each hash, at consecutive locations from `first_location`."""
        if self._used_count + len(hashes) > _MAX_LOAD * len(self._slots):
            live_count = _count_live_entries(self._slots, min_deadline)
            capacity = max(_MIN_CAPACITY, int(2 * (live_count + len(hashes)) / _MAX_LOAD))
            old_slots, self._slots = self._slots, np.zeros(capacity, _SLOT)
            _copy_live_entries(old_slots, self._slots, min_deadline)
            self._used_count = live_count
        self._used_count += _insert_run(self._slots, hashes, deadline, first_location, min_deadline)

    def find(self, hashes: Hashes, min_deadline: float) -> list[tuple[int, float, int]]:
        """For each match, the index in `hashes`, the deadline and the location."""
        return _find_matches(self._slots, hashes, min_deadline)


@kernel
def _get_home_index(slots: Any, hash_value: int) -> int:
    return int((hash_value * _FIBONACCI_MULTIPLIER & 0xFFFFFFFF) * len(slots) >> 32)


@kernel
def _is_live(slot: Any, min_deadline: float) -> bool:
    return bool(slot.deadline > 0 and slot.deadline >= min_deadline)


@kernel
def _insert_entry(
    slots: Any, hash_value: int, deadline: float, location: int, min_deadline: float
) -> bool:
    """True if the entry took an empty slot, and not an expired entry's."""
    index = _get_home_index(slots, hash_value)
    while _is_live(slots[index], min_deadline):
        index = index + 1 if index + 1 < len(slots) else 0
    slot = slots[index]
    was_empty = bool(slot.deadline == 0)
    slot.deadline, slot.hash, slot.location = deadline, hash_value, location
    return was_empty


@kernel
def _insert_run(
    slots: Any, hashes: Hashes, deadline: float, first_location: int, min_deadline: float
) -> int:
    used_count = 0
    for row in range(len(hashes)):
        location = first_location + row
        used_count += _insert_entry(slots, int(hashes[row]), deadline, location, min_deadline)
    return used_count


@kernel
def _count_live_entries(slots: Any, min_deadline: float) -> int:
    live_count = 0
    for slot in slots:
        live_count += _is_live(slot, min_deadline)
    return live_count


@kernel
def _copy_live_entries(source: Any, target: Any, min_deadline: float) -> None:
    for slot in source:
        if _is_live(slot, min_deadline):
            _insert_entry(target, int(slot.hash), slot.deadline, int(slot.location), min_deadline)


@kernel
def _find_matches(slots: Any, hashes: Hashes, min_deadline: float) -> list[tuple[int, float, int]]:
    matches = []
    for query_index in range(len(hashes)):
        index = _get_home_index(slots, int(hashes[query_index]))
        while slots[index].deadline > 0:
            slot = slots[index]
            if slot.hash == hashes[query_index] and slot.deadline >= min_deadline:
                matches.append((query_index, slot.deadline, int(slot.location)))
            index = index + 1 if index + 1 < len(slots) else 0
    return matches
