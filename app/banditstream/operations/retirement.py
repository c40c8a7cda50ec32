"""Drops a bandit from the service."""

import secrets
from functools import partial

from banditstream.kafka.global_records import GlobalKey, LostObservationIds, PauseCommand
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.migration_records import BanditMigration
from banditstream.operations.bandit_migration import MigrationCoordinator
from banditstream.operations.migration import ProgressCallback, StateMigration, open_migration
from banditstream.state.store import FEED, MODEL, NODE, OBSERVATION
from banditstream_schemas import Config, UserError
from banditstream_schemas.errors import format_unknown_name

RETIRED_KINDS = (NODE, MODEL, FEED, OBSERVATION)


def retire(config: Config, name: str, report_progress: ProgressCallback) -> None:
    with open_migration(config, f"banditstream retire {name}") as service:
        require_known_bandit(service, name)
        report_progress("Dropping the model")
        migration = BanditMigration(secrets.token_bytes(8), name, command=service.command)
        coordinator = MigrationCoordinator(service, migration, report_progress)
        with coordinator.close_model(partial(delete_settings, service.global_store, name)):
            coordinator.erase_records(RETIRED_KINDS)


def require_known_bandit(migration: StateMigration, name: str) -> None:
    """An interrupted run may have dropped it already."""
    known = migration.global_store.fingerprints
    if name not in known and not migration.partition_map.active_migration:
        raise UserError(format_unknown_name("bandit", name, known))


def delete_settings(global_store: GlobalStore, name: str) -> None:
    """The bandit's aggregates in the pool expire with their epoch."""
    if global_store.pauses.has_rules(name):
        global_store.publish(PauseCommand(paused=False), bandit=name)
    global_store.publish(LostObservationIds(), bandit=name)
    global_store.delete(GlobalKey("Definition", name))
    global_store.delete(GlobalKey("Shape", name))
    global_store.catch_up()
