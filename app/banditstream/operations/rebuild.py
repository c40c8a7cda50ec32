"""Relearning a bandit from the outcomes topic."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import repeat

import numpy as np

from banditstream.engine.learner import Learner
from banditstream.engine.observation_processor import (
    build_deduplication_records,
    build_observation_keys,
    deduplicate,
)
from banditstream.kafka.aggregate_sync import publish_aggregates
from banditstream.kafka.erasures import Erasures
from banditstream.kafka.fingerprints import matches_fingerprint, publish_fingerprint
from banditstream.kafka.global_records import GlobalKey
from banditstream.kafka.migration_records import BanditMigration
from banditstream.kafka.outcomes import ReadPositions, get_retention_start, read_outcomes
from banditstream.operations.bandit_migration import MigrationCoordinator
from banditstream.operations.migration import ProgressCallback, StateMigration, open_migration
from banditstream.operations.new_levels import find_missing_top_level, set_outcome_levels
from banditstream.state.columns import gather
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import MODEL, NODE, Shard
from banditstream.state.temporary_store import WriteThroughStore
from banditstream.state.timers import Timers
from banditstream_schemas import Config, InvalidEvent, Outcome, UserError
from banditstream_schemas.samples import TrainingSample, build_sample_changes, build_sample_history
from banditstream_schemas.values import format_time

type _OutcomeSamples = list[tuple[Outcome, TrainingSample]]


class ModelRebuild:
    """A new model of one bandit, in a temporary store until it is ready."""

    def __init__(
        self,
        migration: StateMigration,
        name: str,
        new_levels: Mapping[str, str],
        should_exclude: Callable[[Outcome], bool],
        report_progress: ProgressCallback,
    ) -> None:
        """`new_levels` has a name for each level that earlier configurations lacked."""
        self.missing_top_levels: Counter[str] = Counter()
        self.name, self.bandit = name, migration.config.bandit(name)
        self.migration = BanditMigration(
            secrets.token_bytes(8), name, self.bandit.version, dict(new_levels), migration.command
        )
        self.learned_count = self.excluded_count = 0
        self.incompatible_counts: Counter[str] = Counter()
        self.store: RocksDbStateStore = migration.create_temporary_store()
        # An interrupted run may have published the new fingerprint already.
        self.has_new_fingerprint = (
            migration.partition_map.active_migration is not None
            or not matches_fingerprint(migration.global_store, name, self.bandit)
        )
        self.has_lost_ids = name in migration.global_store.bandits_with_lost_ids
        # Owners that have the observation ids already are not sent them, which saves slices.
        lacks_ids = self.has_new_fingerprint or self.has_lost_ids
        self._id_store = WriteThroughStore(
            self.store if lacks_ids else migration.create_temporary_store()
        )
        self._partitions = partitions = migration.partition_map.partitions
        shard = Shard(self.store, frozenset(range(partitions)), partitions)
        self.learner = Learner(name, self.bandit, shard, np.random.default_rng())
        self._kafka = migration.config.kafka
        self._should_exclude = should_exclude
        self._report_progress = report_progress
        self._positions: ReadPositions = {}

    def catch_up(self, max_sequences: Mapping[int, int] = {}) -> None:
        """Learn from the outcomes that have come since the last call, up to `max_sequences`.

        The first call gets only the highest revisions. Later ones retract what those replace.
        It shows no unit, so it reads erased ones too, which salt their samples' keys.
        """
        is_resumed = bool(self._positions)
        for batch in read_outcomes(
            self._kafka,
            positions=self._positions,
            all_revisions=is_resumed,
            max_sequences=max_sequences,
            erasures=Erasures(),
        ):
            outcomes = [outcome for outcome in batch if outcome.bandit == self.name]
            pairs = [(o, sample) for o in outcomes for sample in self._build_samples(o, is_resumed)]
            pairs = self._drop_repeated_observations(pairs)
            samples = [sample for outcome, sample in pairs if not self._should_exclude(outcome)]
            self.excluded_count += len(pairs) - len(samples)
            now = max((o.closed_at for o in batch if not o.revision), default=batch[-1].closed_at)
            self.learner.learn(samples, now)
            self.learner.catch_up(now)
            self.learned_count += round(sum(sample.weight for sample in samples))
            self.learner.flush()
            self._apply_changes()
            self._report_progress(f"Relearned {self.learned_count:,} outcomes")

    def save(self) -> None:
        """With no journal, which a worker would have to replay before its next step."""
        self.learner.state.cache.writer.write_snapshots()
        self._apply_changes()

    def _apply_changes(self) -> None:
        self.store.apply(self.store.drain_write_buffer().values())

    def _build_samples(self, outcome: Outcome, is_resumed: bool) -> list[TrainingSample]:
        missing_level = None
        set_outcome_levels(outcome, self.migration)
        if outcome.config_version != self.bandit.version:
            missing_level = find_missing_top_level(self.bandit, outcome.context)
        try:
            build = build_sample_changes if is_resumed else build_sample_history
            samples = build(self.bandit, outcome)
        except InvalidEvent as error:
            if not self._should_exclude(outcome):
                self.incompatible_counts[str(error).partition(", not ")[0]] += 1
            return []
        if samples and missing_level and not self._should_exclude(outcome):
            self.missing_top_levels[missing_level] += 1
        return samples

    def _drop_repeated_observations(self, pairs: _OutcomeSamples) -> _OutcomeSamples:
        """Record the others' ids on their owners. Repeats come from owners that lacked an id."""
        observed = [pair for pair in pairs if pair[0].status == "observed"]
        if not observed:
            return pairs
        samples = [sample for _, sample in observed]
        keys = build_observation_keys(
            [sample.key_hash % self._partitions for sample in samples],
            repeat(self.name),
            [outcome.id for outcome, _ in observed],
        )
        last_time = observed[-1][0].closed_at
        records = build_deduplication_records([self.bandit] * len(samples), samples, last_time)
        reused_ids: list[int] = []  # A worker accepted each, so it is another observation.
        indices, _ = deduplicate(
            self._id_store, keys, records, samples, lambda index, _: reused_ids.append(index)
        )
        indices += reused_ids
        Timers(self._id_store).put_with_expiry({keys[index]: records[index] for index in indices})
        return [pair for pair in pairs if pair[0].status != "observed"] + gather(observed, indices)


def rebuild(
    config: Config,
    name: str,
    new_levels: Mapping[str, str],
    should_exclude: Callable[[Outcome], bool],
    partial: bool,
    report_progress: ProgressCallback,
) -> tuple[ModelRebuild, float]:
    """Returns what was learned, and for how many seconds the bandit's requests were deferred."""
    with open_migration(config, f"banditstream rebuild {name}") as migration:
        model_rebuild = ModelRebuild(migration, name, new_levels, should_exclude, report_progress)
        if not partial and (retention_start := get_retention_start(config.kafka)) is not None:
            start = format_time(retention_start)
            raise UserError(
                f"retention has removed outcomes before {start}; --partial accepts that"
            )
        model_rebuild.catch_up()
        for level, count in () if partial else model_rebuild.missing_top_levels.items():
            raise UserError(
                f"{count:,} outcomes lack the top level `{level}`, so their evidence would go to "
                f"the root; give them a name with --set {level}=NAME"
            )
        if model_rebuild.incompatible_counts and not partial:
            reason = model_rebuild.incompatible_counts.most_common(1)[0][0]
            count = model_rebuild.incompatible_counts.total()
            raise UserError(f"{count:,} outcomes do not fit ({reason}); --partial leaves them out")
        model_rebuild.learner.fit_prior(time.time())
        model_rebuild.catch_up()
        model_rebuild.save()
        report_progress("Replacing the model")
        return model_rebuild, _replace_model(migration, model_rebuild, report_progress)


def _replace_model(
    service: StateMigration, model_rebuild: ModelRebuild, report_progress: ProgressCallback
) -> float:
    name, global_store = model_rebuild.name, service.global_store
    coordinator = MigrationCoordinator(service, model_rebuild.migration, report_progress)
    with coordinator.close_model(
        lambda: publish_fingerprint(global_store, name, model_rebuild.bandit)
    ):
        start_time = time.monotonic()
        # The owners defer all later outcomes, and learn them themselves.
        model_rebuild.catch_up({p: item.sequence for p, item in coordinator.progress.items()})
        model_rebuild.save()
        coordinator.erase_records((NODE, MODEL))
        coordinator.write_records(model_rebuild.store)
        if model_rebuild.has_lost_ids:
            global_store.delete(GlobalKey("LostIds", name))
        if model_rebuild.has_new_fingerprint or model_rebuild.migration.new_levels:
            coordinator.convert_pages()
        # So that no owner answers without the other partitions' evidence.
        epoch, now = service.partition_map.get_model_epoch(name), time.time()
        versions = dict.fromkeys(coordinator.progress, 0)
        while updates := model_rebuild.learner.drain_global_updates(now):
            publish_aggregates(global_store, name, updates, epoch, versions)
    return time.monotonic() - start_time
