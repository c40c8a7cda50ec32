"""Adding partitions, and moving state to its new owners."""

import time
from collections.abc import Collection
from itertools import batched, product
from operator import attrgetter

from banditstream.engine.state import State
from banditstream.kafka.deferred_events import DeferredEvents
from banditstream.kafka.fingerprints import require_fingerprints
from banditstream.operations.migration import (
    ProgressCallback,
    StateMigration,
    open_migration,
)
from banditstream.operations.redistribution import (
    copy_to_owners,
    find_owner,
    group_rows_by_owner,
    rebuild_models,
)
from banditstream.operations.retirement import RETIRED_KINDS, delete_settings, require_known_bandit
from banditstream.state.format_1 import copy_prior_records
from banditstream.state.model_state import fold_journals
from banditstream.state.pages import Page
from banditstream.state.pending import PendingStore
from banditstream.state.store import (
    EARLY_REWARDS,
    NODE,
    OBSERVATION,
    UNIT,
    build_bandit_prefix,
    build_prefix,
    scan_pages,
)
from banditstream_schemas import Config, UserError

_PAGES_PER_COMMIT = 500
_get_identity = attrgetter("deadline", "time", "issuer", "request_ids", "key_hashes")


def format_rescale_command(partitions: int) -> str:
    return f"banditstream rescale --partitions {partitions}"


def rescale(
    config: Config, partitions: int, retired: Collection[str], report_progress: ProgressCallback
) -> float | None:
    """Returns for how many seconds workers were stopped; None if there was nothing to do."""
    with open_migration(config, format_rescale_command(partitions)) as migration:
        if migration.partition_map.active_migration is None:
            if migration.partition_map.partitions == partitions and not retired:
                return None
            if partitions < (max_count := max(migration.admin.get_partition_counts().values())):
                raise UserError(
                    f"the topics have {max_count} partitions, and Kafka cannot remove any"
                )
        require_fingerprints(migration.global_store, config.bandits)
        for name in retired:
            require_known_bandit(migration, name)
        missing_bandits = migration.global_store.fingerprints.keys() - config.bandits.keys()
        for name in missing_bandits.difference(retired):
            remedy = f"add it, or drop its model with --retire {name}"
            raise UserError(f"the service has a bandit `{name}` that the file lacks; {remedy}")

        report_progress("Copying the state")
        migration.copy_state()
        if migration.partition_map.active_migration is None:
            _require_no_deferred_outcomes(migration)
        report_progress("Adding partitions")
        migration.admin.increase_partitions(partitions)
        return migration.run_migration(
            partitions, lambda: _redistribute(migration, retired, report_progress)
        )


def _require_no_deferred_outcomes(migration: StateMigration) -> None:
    """They would stay on their partitions, and a new owner could learn their revisions first."""
    queues = DeferredEvents(migration.store, range(migration.partition_map.partitions)).first_keys
    if bandits := sorted({queue.bandit for queue in queues if queue.topic == "outcomes"}):
        raise UserError(
            f"workers have yet to learn the outcomes that were deferred for `{bandits[0]}`; "
            "let them run, and try again"
        )


def _redistribute(
    migration: StateMigration, retired: Collection[str], report_progress: ProgressCallback
) -> State:
    for name in retired:
        _drop_bandit(migration, name)
    for name, bandit in migration.select_readable_bandits().items():
        fold_journals(migration.store, name, bandit, migration.partition_map.partitions)
        copy_prior_records(migration.store, name, migration.partition_map.partitions)
    migration.changelog.commit()
    report_progress("Moving contexts and pending decisions")
    pending = PendingStore(migration.store, range(migration.partition_map.partitions))
    for source in range(migration.partition_map.partitions):
        _move_pages(migration, pending, source)
        for kind in (NODE, UNIT, OBSERVATION, EARLY_REWARDS):
            _move_records(migration, source, kind)
    migration.recount_pending()
    report_progress("Pooling")
    state = migration.build_engine_state()
    rebuild_models(state, time.time())
    return state


def _drop_bandit(migration: StateMigration, name: str) -> None:
    for partition, kind in product(range(migration.partition_map.partitions), RETIRED_KINDS):
        for entries in scan_pages(migration.store, build_bandit_prefix(partition, kind, name)):
            migration.store.write({key: None for key, _ in entries})
            migration.changelog.commit()
    delete_settings(migration.global_store, name)


def _move_pages(migration: StateMigration, pending: PendingStore, source: int) -> None:
    """Split each page by owner: copy the other owners' rows, and then replace it by the rest."""
    partition_count = migration.partition_map.partitions
    for pages in batched(pending.scan(source), _PAGES_PER_COMMIT, strict=False):
        remainders = {}
        for page in pages:
            groups = group_rows_by_owner(page, partition_count)
            remaining_rows = groups.pop(source, [])
            for owner, rows in groups.items():
                remainders[page] = remaining_rows
                if not _is_stored(pending, copy := page.select_rows(rows, owner)):
                    pending.append(copy)
        migration.changelog.commit()
        for page, rows in remainders.items():
            pending.delete(page)
            if rows:
                pending.append(page.select_rows(rows, source))
        migration.changelog.commit()


def _is_stored(pending: PendingStore, copy: Page) -> bool:
    """Whether an interrupted run has already made this copy."""
    columns = copy.columns
    matches = pending.find([copy.partition], [columns.bandit], columns.request_ids[:1])
    return any(
        _get_identity(page.columns) == _get_identity(columns) for page, _ in matches.get(0, ())
    )


def _move_records(migration: StateMigration, source: int, kind: bytes) -> None:
    count = migration.partition_map.partitions
    for entries in scan_pages(migration.store, build_prefix(source, kind)):
        # Copy, then delete: if this is killed in between, the next run makes the same copy again.
        if moved := [entry for entry in entries if find_owner(*entry, count) != source]:
            copy_to_owners(migration.store, moved, count)
            migration.changelog.commit()
            migration.store.write({key: None for key, _ in moved})
            migration.changelog.commit()
