"""PendingStore against a dictionary, through restarts, hash collisions and the memory limit."""

import math
import zlib
from itertools import count

import numpy as np
import pytest

from banditstream.state import id_index, pending
from banditstream.state.hash_table import HashTable
from banditstream.state.pages import MAX_PAGE_ROWS, Columns, JoinState, Page
from banditstream.state.pending import PendingStore
from banditstream.state.store import MemoryStore
from banditstream_schemas import Request

PARTITIONS = [0, 1]
COLLIDING_IDS = ["plumless", "buckeroo"]


def build_page(partition, deadline, request_ids):
    size = len(request_ids)
    row_columns = ([value] * size for value in (partition, "a", 1.0, "policy", 0.0))
    columns = Columns("b", 0.0, deadline, "version", request_ids, *row_columns)
    return Page(partition, columns, decoded_requests=[Request("b", id) for id in request_ids])


def find_rows(store, partition, request_ids, bandit="b"):
    size = len(request_ids)
    matches = store.find([partition] * size, [bandit] * size, request_ids)
    return {request_ids[index]: rows[0] for index, rows in matches.items()}


@pytest.mark.parametrize("max_memory_entries", [0, 500, 10**6])
def test_the_store_agrees_with_a_dictionary(monkeypatch, max_memory_entries):
    monkeypatch.setattr(id_index, "MAX_MEMORY_ENTRIES", max_memory_entries)
    monkeypatch.setattr(pending, "_MAX_CACHED_BYTES", 5000)
    rng, memory = np.random.default_rng(0), MemoryStore()
    store, answer_counts = PendingStore(memory, PARTITIONS), count(2)
    expected = {partition: {} for partition in PARTITIONS}  # id: [deadline, answer count]
    for now in range(600):
        partition = int(rng.choice(PARTITIONS))
        rows = expected[partition]
        request_ids = [str(id) for id in rng.choice(3000, MAX_PAGE_ROWS, replace=False)]
        matches = find_rows(store, partition, request_ids)
        assert {
            page.requests[row].id: [page.columns.deadline, page.get_join_state(row).answer_count]
            for page, row in matches.values()
        } == {id: rows[id] for id in request_ids if id in rows}
        for id, (page, row) in list(matches.items())[:3]:
            rows[id][1] = next(answer_counts)
            page.join_states[row] = JoinState(answer_count=rows[id][1])
            store.save_join_states([page])

        deadline = float(now + rng.choice([1, 5, 100]))
        new_ids = [id for id in request_ids if id not in rows][: rng.integers(1, MAX_PAGE_ROWS)]
        store.append(build_page(partition, deadline, new_ids))
        rows |= {id: [deadline, 1] for id in new_ids}

        watermark, limit = now - int(rng.integers(10)), int(rng.integers(1, 200))
        closed_ids = [
            id
            for page in store.pop_expired(partition, watermark, limit)
            for id in page.columns.request_ids
        ]
        assert all(rows.pop(id)[0] <= watermark for id in closed_ids)
        assert len(closed_ids) >= limit or all(
            deadline > watermark for deadline, _ in rows.values()
        )
        if rng.random() < 0.02:
            store = PendingStore(memory, PARTITIONS)
    for partition, rows in expected.items():
        assert sum(page.row_count for page in store.pop_expired(partition, math.inf, 10**6)) == len(
            rows
        )
    assert memory._values == {}


@pytest.mark.parametrize("max_memory_entries", [0, 100])
def test_a_match_needs_the_same_id_and_bandit(monkeypatch, max_memory_entries):
    assert len({zlib.crc32(id.encode()) for id in COLLIDING_IDS}) == 1
    monkeypatch.setattr(id_index, "MAX_MEMORY_ENTRIES", max_memory_entries)
    store = PendingStore(MemoryStore(), [0])
    store.append(build_page(0, 1.0, COLLIDING_IDS[:1]))
    assert list(find_rows(store, 0, COLLIDING_IDS)) == COLLIDING_IDS[:1]
    assert find_rows(store, 0, COLLIDING_IDS, bandit="other") == {}
    store.append(build_page(0, 2.0, COLLIDING_IDS[1:]))
    store.pop_expired(0, 1.0, 10)
    assert list(find_rows(store, 0, COLLIDING_IDS)) == COLLIDING_IDS[1:]


def test_the_hash_table_grows_with_live_entries_only():
    table, rng = HashTable(), np.random.default_rng(0)
    for deadline in range(1, 2000):
        table.insert(rng.integers(2**32, size=64, dtype=np.uint32), deadline, 0, deadline - 99.0)
    assert 6400 < len(table._slots) < 3 * 6400
