"""Tells workers that a migration of one bandit is still running."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from banditstream.kafka.global_records import MigrationLease
from banditstream.kafka.global_store import GlobalStore

_RENEWAL_INTERVAL_SECONDS = 1.0


@contextmanager
def hold_lease(global_store: GlobalStore, migration_id: bytes) -> Iterator[None]:
    """Renews it on a thread, which shares the producer of `global_store`."""
    stopped = threading.Event()

    def renew() -> None:
        while True:
            global_store.publish(MigrationLease(migration_id, time.time()))
            if stopped.wait(_RENEWAL_INTERVAL_SECONDS):
                return

    thread = threading.Thread(target=renew, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
