import pytest

from banditstream.state.store import TIMER, UNIT, MemoryStore, build_prefix, scan_pages
from banditstream.state.timers import ExpiringRecord, Timers

KEYS = [build_prefix(0, UNIT) + b"%04d" % number for number in range(1000)]


@pytest.fixture
def store():
    """Ten records expire each second."""
    store = MemoryStore()
    Timers(store).put_with_expiry({key: ExpiringRecord(0, i // 10) for i, key in enumerate(KEYS)})
    return store


def list_keys(store, kind=UNIT):
    return [key for entries in scan_pages(store, build_prefix(0, kind)) for key, _ in entries]


def test_records_are_deleted_in_order_of_deadline_up_to_the_limit(store):
    timers = Timers(store)
    assert timers.delete_expired(0, 49, 70) == 70
    assert list_keys(store) == KEYS[70:]
    assert timers.delete_expired(0, 49, 1000) == 430
    assert list_keys(store) == KEYS[500:]


def test_neither_a_restart_nor_a_lower_watermark_loses_a_timer(store):
    Timers(store).delete_expired(0, 99, 300)
    timers = Timers(store)
    assert timers.delete_expired(0, 10, 1000) == 0
    assert timers.delete_expired(0, 99, 1000) == 700
    assert list_keys(store) == list_keys(store, TIMER) == []


def test_a_record_that_was_replaced_keeps_its_later_deadline(store):
    timers = Timers(store)
    timers.put_with_expiry({KEYS[0]: ExpiringRecord(0, 500)})
    timers.delete_expired(0, 499, 2000)
    assert list_keys(store) == KEYS[:1]
