"""Writes a lost changelog or pool again, from the workers' state directories."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from banditstream.kafka.fingerprints import publish_fingerprint
from banditstream.kafka.global_records import LostObservationIds, PartitionMap
from banditstream.kafka.global_store import open_global_store
from banditstream.kafka.records import Checkpoint, build_checkpoint_key, load_checkpoint
from banditstream.kafka.restore import read_tail
from banditstream.kafka.state_loss import find_used_partitions
from banditstream.kafka.store_position import load_position
from banditstream.kafka.topics import INPUTS, TopicAdmin
from banditstream.kafka.write_back import write_back
from banditstream.operations.migration import ProgressCallback
from banditstream.operations.rescale import format_rescale_command, rescale
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.temporary_store import open_temporary_store
from banditstream_schemas import Config, UserError
from banditstream_schemas.versioned import serialize


def recover(
    config: Config, directories: Sequence[Path], report: ProgressCallback, *, accept_loss: bool
) -> None:
    """It changes only what is lost, so it can be run again with further directories."""
    for directory in directories:
        if not (directory / "CURRENT").is_file():
            raise UserError(f"{directory} is not a worker's state directory")
    admin, unrecovered = TopicAdmin(config.kafka), []
    with ExitStack() as stack:
        stores = [stack.enter_context(closing(RocksDbStateStore(d))) for d in directories]
        admin.create_topics(config)
        partitions = range(admin.get_partition_counts(["changelog"])["changelog"])
        used = find_used_partitions(admin, partitions)
        for partition in partitions:
            tail = read_tail(admin, partition, lambda: True)
            if tail.is_complete:
                continue
            committed = admin.get_committed_offsets((topic, partition) for topic in INPUTS)
            offsets = {topic: offset for (topic, _), offset in committed.items()}
            if store := _find_current_store(stores, partition, offsets):
                write_back(admin, store, partition)
                report(f"Partition {partition}: recovered from {store.directory}")
            elif partition not in used and not tail.retained.start:
                continue
            elif accept_loss:
                _publish_lost_ids(config, admin)
                _restart_partition(admin, partition, offsets)
                report(f"Partition {partition}: started empty; now run `banditstream rebuild`")
            else:
                unrecovered.append(partition)
    if unrecovered:
        raise UserError(
            f"no directory has the latest state of partitions {unrecovered}; run this again on"
            " the other workers' directories, or give those partitions up with --accept-loss"
        )
    _recover_pool(config, admin, len(partitions), report)


def _find_current_store(
    stores: Sequence[RocksDbStateStore], partition: int, committed_offsets: dict[str, int]
) -> RocksDbStateStore | None:
    """The newest that is complete, and has read all that the consumer group has."""
    times = {}
    for store in stores:
        position, checkpoint = load_position(store, partition), load_checkpoint(store, partition)
        has_read = all(checkpoint.positions.get(t, 0) >= o for t, o in committed_offsets.items())
        if position and not position.first_offset and has_read:
            times[store] = position.time, position.offset
    return max(times, key=times.__getitem__, default=None)


def _publish_lost_ids(config: Config, admin: TopicAdmin) -> None:
    with open_global_store(admin) as global_store:
        for name in global_store.fingerprints.keys() | config.bandits.keys():
            global_store.publish(LostObservationIds(), bandit=name)
        global_store.catch_up()


def _restart_partition(
    admin: TopicAdmin, partition: int, committed_offsets: dict[str, int]
) -> None:
    """Give it no state, and positions after all input that it may have answered."""
    end_offsets = admin.get_end_offsets((topic, partition) for topic in INPUTS)
    # Readers ignore a `sequence` that they have seen, and none grows a million times a second.
    checkpoint = Checkpoint(sequence=time.time_ns() // 1000)
    checkpoint.positions = {topic: offset for (topic, _), offset in end_offsets.items()}
    if any(committed_offsets.values()):  # Observations that are still unread are kept.
        checkpoint.positions["rewards"] = committed_offsets["rewards"]
    with open_temporary_store() as store:
        store.apply([{build_checkpoint_key(partition): serialize(checkpoint)}])
        write_back(admin, store, partition)


def _recover_pool(config: Config, admin: TopicAdmin, count: int, report: ProgressCallback) -> None:
    """A rescale to the present `count` publishes every partition's aggregates."""
    with open_global_store(admin) as global_store:
        if global_store.partition_map is not None:
            return
        for name, bandit in config.bandits.items():
            publish_fingerprint(global_store, name, bandit)
            global_store.publish(LostObservationIds(), bandit=name)  # The pool may have had one.
        command = format_rescale_command(count)
        global_store.publish(PartitionMap(0, count, config.kafka.encoding, command))
        global_store.catch_up()
    rescale(config, count, (), report)
    report("Recovered the pool. Its pauses and erasures are lost: order them again")
