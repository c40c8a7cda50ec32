"""Copies a running service into a directory."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import chain, product, starmap
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from banditstream.engine.emission import build_compatible_changes
from banditstream.engine.feed.reward_feed import merge_feed_records
from banditstream.engine.learner import Learner
from banditstream.engine.sticky_assignment import parse_unit_key
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.erasures import Erasures
from banditstream.kafka.fingerprints import load_service_bandits
from banditstream.kafka.global_store import GlobalStore, open_global_store
from banditstream.kafka.migration_records import require_complete_models
from banditstream.kafka.outcomes import get_retention_start
from banditstream.kafka.state_loss import require_state_topics
from banditstream.kafka.topics import TopicAdmin, require_topics
from banditstream.operations.backup_format import (
    FORMAT,
    BackupWriter,
    DecisionBatch,
    InputBatch,
    Manifest,
    OutcomeBatch,
    Pause,
    StateBatch,
    create_backup,
)
from banditstream.operations.consistent_cut import ConsistentCut
from banditstream.operations.migration import ProgressCallback
from banditstream.operations.unread_input import list_unlearned_outcomes, read_unread_input
from banditstream.state.format_1_decisions import migrate_decisions
from banditstream.state.model_state import LEADER_PARTITION
from banditstream.state.pages import Columns, JoinState
from banditstream.state.pending import PendingStore
from banditstream.state.store import (
    FEED,
    MODEL,
    NODE,
    OBSERVATION,
    UNIT,
    Shard,
    build_prefix,
    scan_pages,
)
from banditstream.state.temporary_store import WriteThroughStore, open_temporary_store
from banditstream_schemas import Bandit, Config, Outcome, UserError
from banditstream_schemas.versioned import serialize

_ENTRIES_PER_SCAN = 500


def back_up(config: Config, directory: Path, report_progress: ProgressCallback) -> Manifest:
    require_state_topics(TopicAdmin(config.kafka))
    admin = require_topics(config.kafka)
    with (
        open_global_store(admin) as global_store,
        create_backup(directory) as writer,
        open_temporary_store() as rocksdb_store,
    ):
        partition_map, start_time = global_store.require_no_migration(), time.time()
        report_progress("Copying the state")
        cut = ConsistentCut(admin, rocksdb_store)
        global_store.require_same_partition_map(partition_map)
        bandits, erasures = _require_bandits(global_store, config), global_store.erasures
        count = partition_map.partitions
        shard = Shard(WriteThroughStore(rocksdb_store), frozenset(range(count)), count)
        require_complete_models(shard.store, shard.owned)
        inputs = read_unread_input(cut, shard, get_codec(config.kafka), erasures)
        input_count = writer.write_items(InputBatch, inputs)
        write_shard(writer, shard, bandits, erasures, list_unlearned_outcomes(cut, shard))
        report_progress("Copying the outcomes")
        outcome_count = writer.write_items(OutcomeBatch, cut.read_outcomes(erasures))
        manifest = Manifest(
            format=FORMAT,
            id=secrets.token_hex(4),
            time=start_time,
            bandits={name: bandit.to_table() for name, bandit in bandits.items()},
            pauses=list(starmap(Pause, global_store.pauses.list_rules())),
            retention_start=get_retention_start(config.kafka),
            pending_count=cut.pending_count,
            outcome_count=outcome_count,
            input_count=input_count,
            bandits_with_lost_ids=sorted(global_store.bandits_with_lost_ids),
        )
        writer.write_manifest(manifest)
        return manifest


def _require_bandits(global_store: GlobalStore, config: Config) -> dict[str, Bandit]:
    bandits = load_service_bandits(global_store, config)
    for name in global_store.fingerprints.keys() - bandits.keys():
        raise UserError(f"the file lacks the settings that bandit `{name}` has learned with")
    return bandits


def write_shard(
    writer: BackupWriter,
    shard: Shard,
    bandits: dict[str, Bandit],
    erasures: Erasures,
    unlearned_outcomes: Sequence[Outcome] = (),
) -> None:
    """It first migrates older formats in `shard`, replays the journals, and merges the feeds.

    It also learns `unlearned_outcomes`, since a restored service could get their revisions first.
    """
    for _ in migrate_decisions(shard.store, shard.owned):
        pass
    for name, bandit in bandits.items():
        learner = Learner(name, bandit, shard, np.random.default_rng())
        outcomes = [outcome for outcome in unlearned_outcomes if outcome.bandit == name]
        changes = [sample for o in outcomes for sample in build_compatible_changes(bandit, o)]
        learner.learn(changes, time.time())
        learner.flush()
        merge_feed_records(name, shard)
    writer.write_items(StateBatch, _scan_state(shard, erasures))
    writer.write_items(DecisionBatch, _scan_decisions(shard, erasures))


def _scan_state(shard: Shard, erasures: Erasures) -> Iterator[tuple[bytes, bytes]]:
    """Without what `restore` derives: aggregates of other partitions, indexes and timers."""
    prefixes = chain(
        product([LEADER_PARTITION], (MODEL, FEED)),
        product(sorted(shard.owned), (NODE, OBSERVATION, UNIT)),
    )
    for partition, kind in prefixes:
        for entries in scan_pages(shard.store, build_prefix(partition, kind), _ENTRIES_PER_SCAN):
            for key, value in entries:
                if not (kind == UNIT and erasures.find_pseudonym(parse_unit_key(key))):
                    yield key, value


def _scan_decisions(
    shard: Shard, erasures: Erasures
) -> Iterator[tuple[Columns, dict[int, JoinState]]]:
    pending = PendingStore(shard.store, shard.owned)
    for page in chain.from_iterable(map(pending.scan, sorted(shard.owned))):
        requests = serialize(list(map(erasures.anonymize, page.get_requests())))
        yield replace(page.columns, requests=requests), page.join_states
