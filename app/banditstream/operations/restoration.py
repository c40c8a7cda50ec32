"""Writes a backup into empty topics.

It runs as a migration, so workers that start early wait for it, and a second run recognizes the
topics as its own. That run writes the state anew, and numbers outcomes and forwards as the first.
"""

from contextlib import closing
from pathlib import Path

from banditstream.engine.fingerprint import compute_schema_fingerprint
from banditstream.engine.state import State
from banditstream.kafka.consumer import RecordConsumer
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.fingerprints import list_fingerprint_conflicts, publish_fingerprint
from banditstream.kafka.global_records import (
    LostObservationIds,
    PartitionMap,
    PauseCommand,
    RetentionStart,
)
from banditstream.kafka.global_store import GlobalStore, open_global_store
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.producer import RecordBatch
from banditstream.kafka.records import INTERNAL, Checkpoint, save_checkpoint
from banditstream.kafka.topics import TopicAdmin
from banditstream.operations.backup_format import (
    BackupReader,
    DecisionBatch,
    InputBatch,
    Manifest,
    OutcomeBatch,
    StateBatch,
    batch_by_size,
)
from banditstream.operations.migration import ProgressCallback, StateMigration, open_migration
from banditstream.operations.redistribution import (
    copy_to_owners,
    get_kind,
    group_rows_by_owner,
    rebuild_models,
)
from banditstream.state.columns import gather, group_indices
from banditstream.state.pages import Page
from banditstream.state.pending import PendingStore
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import CHECKPOINT, FEED, MODEL, Shard
from banditstream.state.temporary_store import WriteThroughStore
from banditstream_schemas import Bandit, Config, UserError
from banditstream_schemas.config import parse_bandit
from banditstream_schemas.keys import hash_key

_FORWARD_SOURCE = -1  # No partition has this number.


def restore(
    config: Config, directory: Path, report_progress: ProgressCallback
) -> tuple[Manifest, int]:
    """Also returns the partition count."""
    report_progress("Verifying the backup")
    backup = BackupReader(directory)
    manifest = backup.manifest
    config = _complete_config(config, manifest)
    get_codec(config.kafka).register_schemas()
    command = f"banditstream restore <backup {manifest.id}>"
    _claim_topics(config, command)
    with open_migration(config, command) as migration:
        partition_count = migration.partition_map.partitions
        report_progress("Distributing the state")
        store = migration.create_temporary_store()
        owned = frozenset(range(partition_count))
        load_shard(backup, config.bandits, Shard(WriteThroughStore(store), owned, partition_count))

        def rewrite() -> State:
            report_progress("Writing the state")
            _write_state(migration, store)
            report_progress("Writing the outcomes")
            _write_outcomes(migration, backup)
            _write_inputs(migration, backup)
            _publish_settings(migration.global_store, config, manifest)
            return migration.build_engine_state()

        migration.run_migration(partition_count, rewrite)
    return manifest, partition_count


def _complete_config(config: Config, manifest: Manifest) -> Config:
    """With the backup's bandits, each as `config` defines it if it does."""
    saved = {name: parse_bandit(name, table) for name, table in manifest.bandits.items()}
    fingerprints = {name: compute_schema_fingerprint(bandit) for name, bandit in saved.items()}
    for conflict in list_fingerprint_conflicts(fingerprints, config.bandits):
        raise UserError(f"restore with the backup's settings first: {conflict}")
    return Config(kafka=config.kafka, bandits=saved | config.bandits)


def _claim_topics(config: Config, command: str) -> None:
    """Create the topics and start the migration, unless an interrupted run has."""
    admin = TopicAdmin(config.kafka)
    counts = admin.get_partition_counts()
    if counts["pool"]:
        with open_global_store(admin) as global_store:
            if (
                global_store.partition_map
                and global_store.partition_map.active_migration == command
            ):
                return
    keys = [(name, partition) for name, count in counts.items() for partition in range(count)]
    if used := {name: None for (name, _), end in admin.get_end_offsets(keys).items() if end}:
        topics = ", ".join(map(config.kafka.topic, used))
        raise UserError(f"these topics hold data: {topics}; delete them, or use another `prefix`")
    admin.create_topics(config)
    partition_count = admin.get_partition_counts(["changelog"])["changelog"]
    with open_global_store(admin) as global_store:
        global_store.publish(PartitionMap(0, partition_count, config.kafka.encoding, command))
        global_store.catch_up()


def load_shard(backup: BackupReader, bandits: dict[str, Bandit], shard: Shard) -> None:
    """`shard` is empty, and owns every partition."""
    store, partition_count = shard.store, shard.partitions
    for batch in backup.read_batches(StateBatch):
        groups = group_indices([get_kind(key) in (MODEL, FEED) for key, _ in batch.items])
        store.write(dict(gather(batch.items, groups.get(True, ()))))  # They stay with the leader.
        copy_to_owners(store, gather(batch.items, groups.get(False, ())), partition_count)
    pending = PendingStore(store, shard.owned)
    for decisions in backup.read_batches(DecisionBatch):
        for columns, join_states in decisions.items:
            page = Page(0, columns, join_states)
            for owner, rows in group_rows_by_owner(page, partition_count).items():
                pending.append(page.select_rows(rows, owner))
    for name, bandit in bandits.items():  # One at a time, since each has its own cache.
        state = State(Config(bandits={name: bandit}), shard, None, pending)
        rebuild_models(state, backup.manifest.time)
        state.learners[name].flush()


def _write_state(migration: StateMigration, source: RocksDbStateStore) -> None:
    """After it has deleted what an interrupted run wrote."""
    for partition in range(migration.partition_map.partitions):
        keys = (key for key, _ in migration.store.iterate_partition(partition))
        for stale_keys in batch_by_size((k for k in keys if get_kind(k) != CHECKPOINT), len):
            migration.store.write(dict.fromkeys(stale_keys))
            migration.changelog.commit()
        for entries in batch_by_size(source.iterate_partition(partition), _get_entry_size):
            migration.store.write(dict(entries))
            migration.changelog.commit()


def _get_entry_size(entry: tuple[bytes, bytes]) -> int:
    return len(entry[0]) + len(entry[1])


def _write_outcomes(migration: StateMigration, backup: BackupReader) -> None:
    """And the checkpoints, from whose `sequence` the workers continue."""
    producer, encode = migration.changelog.producer, get_codec(migration.config.kafka).encode
    partition_count = migration.partition_map.partitions
    checkpoints = [Checkpoint() for _ in range(partition_count)]
    written_counts = _read_last_sequences(migration.admin, partition_count)
    for batch in backup.read_batches(OutcomeBatch):
        owners = [hash_key(outcome.id.encode()) % partition_count for outcome in batch.items]
        for partition, indices in group_indices(owners).items():
            checkpoint = checkpoints[partition]
            unwritten = indices[max(written_counts.get(partition, 0) - checkpoint.sequence, 0) :]
            checkpoint.sequence += len(indices)
            values = list(map(encode, gather(batch.items, unwritten)))
            first_sequence = checkpoint.sequence - len(values) + 1
            producer.send_batches([RecordBatch("outcomes", partition, values, [], first_sequence)])
        producer.flush()
    for partition, checkpoint in enumerate(checkpoints):
        save_checkpoint(migration.store, partition, checkpoint)
    migration.recount_pending()


def _read_last_sequences(admin: TopicAdmin, partition_count: int) -> dict[int, int]:
    """By partition, the `sequence` header of the last outcome."""
    end_offsets = admin.get_end_offsets(("outcomes", p) for p in range(partition_count))
    ranges = {key: range(end - 1, end) for key, end in end_offsets.items() if end}
    sequences = {}
    with closing(RecordConsumer(admin.kafka)) as consumer:
        for batch in consumer.read_ranges(ranges):
            for (_, partition), records in batch.items():
                for record in records:
                    if isinstance(header := dict(record.headers() or ()).get("sequence"), bytes):
                        sequences[partition] = int.from_bytes(header)
    return sequences


def _write_inputs(migration: StateMigration, backup: BackupReader) -> None:
    """As forwards, which keep their original times. A worker passes each on to its owner."""
    kafka, producer = migration.config.kafka, migration.changelog.producer
    codec, partition_count = get_codec(kafka), migration.partition_map.partitions
    checkpoints = {_FORWARD_SOURCE: Checkpoint()}
    for batch in backup.read_batches(InputBatch):
        outbox = Outbox(codec, kafka.prefix, partition_count)
        for source in batch.items:
            if source.topic == "rewards":
                _, rewards, observations = INTERNAL.decode_feedback([source.value])
                source.value = codec.encode((rewards or observations)[0])
            outbox.forward(_FORWARD_SOURCE, source.partition % partition_count, source)
        producer.send_batches(outbox.seal(checkpoints)[_FORWARD_SOURCE])
        producer.flush()


def _publish_settings(global_store: GlobalStore, config: Config, manifest: Manifest) -> None:
    for name, bandit in config.bandits.items():
        publish_fingerprint(global_store, name, bandit)
    for pause in manifest.pauses:
        global_store.publish(PauseCommand(pause.paused), bandit=pause.bandit, path=pause.path)
    for name in manifest.bandits_with_lost_ids:
        global_store.publish(LostObservationIds(), bandit=name)
    if manifest.retention_start is not None:
        global_store.publish(RetentionStart(manifest.retention_start))
    global_store.catch_up()
