"""A running service's models, as the records of an engine with one partition. It only reads.

Unlike a backup it needs no consistent cut: it replays no unread input, so no event can count twice.
"""

import time
from collections.abc import Iterator
from itertools import chain

from banditstream.engine.engine_records import EngineRecords
from banditstream.engine.feed import RewardFeed
from banditstream.engine.state import State
from banditstream.kafka.fingerprints import require_fingerprints
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.global_store import GlobalStore, open_global_store
from banditstream.kafka.restore import restore_store
from banditstream.kafka.topics import require_topics
from banditstream.state.feed_report import FeedReport
from banditstream.state.memory_pending import MemoryPendingStore
from banditstream.state.model_state import LEADER_PARTITION
from banditstream.state.store import (
    MODEL,
    NODE,
    MemoryStore,
    Shard,
    Store,
    build_bandit_prefix,
    build_prefix,
    scan_pages,
)
from banditstream.state.temporary_store import open_temporary_store
from banditstream_schemas import Config


def read_service(config: Config) -> tuple[EngineRecords, dict[str, FeedReport]]:
    """Also returns each bandit's feed report. The records' aggregates have to be rebuilt."""
    admin = require_topics(config.kafka)
    with (
        open_global_store(admin) as global_store,
        open_temporary_store() as service_store,
    ):
        partition_map = global_store.require_no_migration()
        require_fingerprints(global_store, config.bandits)
        partitions = range(partition_map.partitions)
        restore_store(admin, service_store, partitions, should_continue=lambda: True)
        global_store.require_same_partition_map(partition_map)
        (store := MemoryStore()).write(
            dict(_iterate_entries(service_store, config, partitions, partitions))
        )
        reports = _read_feed_reports(global_store, config, partition_map)

    # Opening the models replays their journals into the nodes.
    State(config, Shard(store, frozenset(partitions), len(partitions)), None, MemoryPendingStore())
    entries = _iterate_entries(store, config, partitions, range(LEADER_PARTITION + 1))
    moved = {build_prefix(0) + key[len(build_prefix(0)) :]: value for key, value in entries}
    return EngineRecords(moved, global_store.pauses.list_rules(), time.time()), reports


def _iterate_entries(
    store: Store, config: Config, node_partitions: range, model_partitions: range
) -> Iterator[tuple[bytes, bytes]]:
    for name in config.bandits:
        for kind, partitions in ((NODE, node_partitions), (MODEL, model_partitions)):
            for partition in partitions:
                prefix = build_bandit_prefix(partition, kind, name)
                yield from chain.from_iterable(scan_pages(store, prefix))


def _read_feed_reports(
    global_store: GlobalStore, config: Config, partition_map: PartitionMap
) -> dict[str, FeedReport]:
    """As a worker that is not the leader receives them."""
    follower = Shard(owned=frozenset({LEADER_PARTITION + 1}), partitions=LEADER_PARTITION + 2)
    updates = global_store.drain_changed_aggregates(partition_map, frozenset())
    reports = {}
    for name, bandit in config.bandits.items():
        feed = RewardFeed(name, bandit, follower, is_persistent=False)
        feed.merge_remote_updates(updates.get(name, {}))
        reports[name] = feed.report
    return reports
