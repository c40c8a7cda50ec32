"""Synchronizes a shard's learners with the partial aggregates in the global store."""

from collections.abc import Mapping

from banditstream.engine.state import State
from banditstream.kafka.global_records import GlobalKey, PartialAggregate, PartitionMap
from banditstream.kafka.global_store import GlobalStore
from banditstream.state.exchange import Updates


class AggregateSync:
    def __init__(
        self, global_store: GlobalStore, state: State, partition_map: PartitionMap
    ) -> None:
        self._global_store = global_store
        self._state = state
        self._partition_map = partition_map
        global_store.changed_keys |= global_store.aggregates.keys()
        for key, aggregate in global_store.aggregates.items():
            epoch = partition_map.get_model_epoch(key.bandit)
            if key.partition in state.shard.owned and aggregate.epoch < epoch:
                global_store.delete(key)

    def apply_remote_aggregates(self) -> None:
        """Merge the changed aggregates of other shards into the learners."""
        global_store, state = self._global_store, self._state
        changes = global_store.drain_changed_aggregates(self._partition_map, state.shard.owned)
        for bandit, aggregates in changes.items():
            if bandit in state.learners:
                state.merge_remote_updates(bandit, aggregates)

    def publish_local_aggregates(self, versions: Mapping[int, int], now: float) -> None:
        """Publish the aggregates that are due. The learners' state must be committed."""
        global_store = self._global_store
        for key in global_store.overwritten_keys & global_store.aggregates.keys():
            if key.partition in self._state.shard.owned:
                global_store.put(key, global_store.aggregates[key])
        global_store.overwritten_keys.clear()
        for bandit in self._state.learners:
            updates = self._state.drain_global_updates(bandit, now)
            epoch = self._partition_map.get_model_epoch(bandit)
            publish_aggregates(global_store, bandit, updates, epoch, versions)


def publish_aggregates(
    global_store: GlobalStore,
    bandit: str,
    updates: Updates,
    epoch: int,
    versions: Mapping[int, int],
) -> None:
    for (partition, name), value in updates.items():
        key = GlobalKey("Total", bandit, partition, name)
        if value is None:
            global_store.delete(key)
        else:
            global_store.put(key, PartialAggregate(epoch, versions[partition], value))
