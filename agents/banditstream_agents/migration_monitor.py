"""Applies to a worker's roster what commands such as `rebuild` record in the global store."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from banditstream.kafka.fingerprints import load_service_bandits
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.migration_records import find_incomplete_migration
from banditstream.state.store import Store
from banditstream_agents.roster import BanditRoster
from banditstream_schemas import UserError

log = logging.getLogger(__name__)

_LEASE_TIMEOUT_SECONDS = 5


class _MigrationStatus(NamedTuple):
    """`has_lease` is true once the map's `bandit_migration` has had one, even if it expired."""

    has_lease: bool
    is_lease_expired: bool
    partition_map: PartitionMap | None
    fingerprints: dict[str, dict[str, str]]


class MigrationMonitor:
    def __init__(self, global_store: GlobalStore, roster: BanditRoster) -> None:
        self._global_store, self._roster = global_store, roster
        self._renewal: tuple[object, ...] = ()
        self._renewal_time = 0.0
        self._status = self._get_status()
        self._awaited_command: str | None = None

    def has_changes(self) -> bool:
        """Since the last `update_roster`."""
        return self._get_status() != self._status

    def update_roster(self) -> bool:
        """Returns whether a task may start."""
        global_store, roster = self._global_store, self._roster
        status = self._get_status()
        if status != self._status or roster.is_retry_due():
            self._status, roster.failures = status, {}
        partition_map = global_store.require_partition_map()
        command = partition_map.blocking_migration
        if command and command != self._awaited_command:
            log.warning("waiting for `%s`; if it was interrupted, run it again", command)
        self._awaited_command = command
        if command:
            return False
        migration = partition_map.bandit_migration
        roster.migration = migration if status.has_lease else None
        roster.migrating_bandits = frozenset([migration.bandit] if migration else [])
        if migration and status.is_lease_expired:
            roster.record_interruption(migration)
        roster.set_bandits(load_service_bandits(global_store, roster.config))
        for message in roster.list_outdated_settings():
            log.warning("%s", message)
        return True

    def check_models(self, store: Store, partitions: Iterable[int]) -> None:
        """Keep a half-written model closed, and mark it again if the pool has lost the mark."""
        migration = find_incomplete_migration(store, partitions)
        if migration and migration.bandit not in self._roster.migrating_bandits:
            self._roster.record_interruption(migration)
            partition_map = self._global_store.require_partition_map()
            if partition_map.active_migration is None:
                with suppress(UserError):  # Another worker has been first.
                    self._global_store.update_partition_map(
                        partition_map,
                        active_migration=migration.command,
                        bandit_migration=migration,
                    )

    def _get_status(self) -> _MigrationStatus:
        global_store, now = self._global_store, time.monotonic()
        partition_map, lease = global_store.partition_map, global_store.migration_lease
        migration = partition_map.bandit_migration if partition_map else None
        if (migration, lease) != self._renewal:
            self._renewal, self._renewal_time = (migration, lease), now
        has_lease = bool(migration and lease and lease.migration_id == migration.id)
        is_expired = bool(migration) and now > self._renewal_time + _LEASE_TIMEOUT_SECONDS
        fingerprints = dict(global_store.fingerprints)
        return _MigrationStatus(has_lease, is_expired, partition_map, fingerprints)
