"""From the hash of a request id to the rows that may hold it.

Pages are indexed in memory up to MAX_MEMORY_ENTRIES, and beyond it with one store key per row. A
location is `page.number * MAX_PAGE_ROWS + row`. Matches are candidates: callers compare the id.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np

from banditstream.state.hash_table import Hashes, HashTable
from banditstream.state.pages import MAX_PAGE_ROWS, Page, hash_request_ids
from banditstream.state.store import (
    ID_INDEX,
    PAGE_HASHES,
    Changes,
    Store,
    build_deadline_key,
    build_prefix,
    get_prefix_upper_bound,
    parse_deadline_key,
    scan_pages,
)
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize

MAX_MEMORY_ENTRIES = 2_000_000
_MIN_PAGE_WEIGHT = 8  # Bounds the count of pages, and so the time to load the index.
_HASH = np.dtype("<u4")


class PageHashes(VersionedRecord, tag=2):
    """The id hashes of a page that is indexed in memory, so that a restore need not read it."""

    hashes: bytes


class IndexEntries(VersionedRecord, tag=2):
    """The deadline and the location of each row whose id has one hash."""

    entries: list[tuple[float, int]]


_deserialize_hashes = Deserializer(PageHashes)
_deserialize_entries = Deserializer(IndexEntries)


class IdIndex:
    """`min_deadline`, in each method, is at most the deadline of every stored page."""

    def __init__(self, store: Store, partitions: Iterable[int]) -> None:
        self._store, self._table = store, HashTable()
        self._memory_weight, self._has_store_entries = 0, False
        for partition in partitions:
            start = build_prefix(partition, ID_INDEX)
            self._has_store_entries |= bool(store.scan(start, get_prefix_upper_bound(start), 1))
            records = scan_pages(store, build_prefix(partition, PAGE_HASHES))
            for key, value in chain.from_iterable(records):
                hashes = np.frombuffer(_deserialize_hashes(value).hashes, _HASH).copy()
                self._insert_in_memory(hashes, *parse_deadline_key(key), 0.0)

    def add(self, page: Page, min_deadline: float) -> None:
        columns = page.columns
        columns.is_indexed_in_store = self._memory_weight >= MAX_MEMORY_ENTRIES
        if columns.is_indexed_in_store:
            self._has_store_entries = True
            self._update_store_entries(page, is_present=True)
        else:
            hashes = np.array(_hash_page(page), _HASH)
            self._insert_in_memory(hashes, columns.deadline, page.number, min_deadline)
            self._store.write({_build_hashes_key(page): serialize(PageHashes(hashes.tobytes()))})

    def remove(self, page: Page) -> None:
        if page.columns.is_indexed_in_store:
            self._update_store_entries(page, is_present=False)
        else:
            self._memory_weight -= max(page.row_count, _MIN_PAGE_WEIGHT)
            self._store.write({_build_hashes_key(page): None})

    def find(
        self, request_ids: Sequence[str], partitions: Sequence[int], min_deadline: float
    ) -> list[tuple[int, float, int]]:
        """For each candidate, the index in `request_ids`, the deadline and the location."""
        hashes = hash_request_ids(request_ids, partitions)
        matches = self._table.find(np.array(hashes, _HASH), min_deadline)
        if self._has_store_entries:
            values = self._store.get(list(map(_build_entries_key, partitions, hashes, strict=True)))
            matches += [
                (index, *entry)
                for index, value in enumerate(values)
                if value
                for entry in _deserialize_entries(value).entries
            ]
        return matches

    def _insert_in_memory(
        self, hashes: Hashes, deadline: float, number: int, min_deadline: float
    ) -> None:
        self._memory_weight += max(len(hashes), _MIN_PAGE_WEIGHT)
        self._table.insert(hashes, deadline, number * MAX_PAGE_ROWS, min_deadline)

    def _update_store_entries(self, page: Page, *, is_present: bool) -> None:
        keys = list(map(_build_entries_key, repeat(page.partition), _hash_page(page)))
        changes: Changes = dict(zip(keys, self._store.get(keys), strict=True))
        for location, key in enumerate(keys, page.number * MAX_PAGE_ROWS):
            entries = _deserialize_entries(value).entries if (value := changes[key]) else []
            (entries.append if is_present else entries.remove)((page.columns.deadline, location))
            changes[key] = serialize(IndexEntries(entries)) if entries else None
        self._store.write(changes)


def _hash_page(page: Page) -> list[int]:
    return hash_request_ids(page.columns.request_ids, repeat(page.partition))


def _build_hashes_key(page: Page) -> bytes:
    return build_deadline_key(page.partition, PAGE_HASHES, page.columns.deadline, page.number)


def _build_entries_key(partition: int, id_hash: int) -> bytes:
    return build_prefix(partition, ID_INDEX) + id_hash.to_bytes(4)
