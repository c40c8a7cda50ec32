"""Which of a worker's assigned partitions are restored, and so can be served."""

import time

from banditstream.kafka.topics import TopicAdmin
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream_agents.restorer import Restorer

_GRACE_SECONDS = 1.0


class Assignment:
    """`current` are partitions whose local state is up to date. The others restore at once."""

    def __init__(
        self,
        admin: TopicAdmin,
        store: RocksDbStateStore,
        partitions: frozenset[int],
        current: frozenset[int],
    ) -> None:
        self.partitions = partitions
        self._current = current & partitions
        self.restorer = Restorer(admin, store, partitions - current)

    def select_served(self, served: frozenset[int] | None) -> frozenset[int] | None:
        """The partitions to serve next, in place of `served`. None if there are none yet.

        A change rebuilds the stream task, so a restore gets a moment to finish first.
        """
        self.restorer.raise_error()
        ready = self._current | self.restorer.restored
        if ready == self.partitions:
            return ready
        if time.monotonic() < self.restorer.start_time + _GRACE_SECONDS:
            return served if served and served <= self.partitions else None
        return ready or None
