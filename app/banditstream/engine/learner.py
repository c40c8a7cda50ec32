"""One bandit's model and policy on one shard: the engine's only interface to them."""

from collections.abc import Mapping, Sequence

import numpy as np

from banditstream.engine.model_reader import ModelReader
from banditstream.policies import POLICIES
from banditstream.state.exchange import Address, Updates
from banditstream.state.feed_report import FeedReport
from banditstream.state.format_1 import migrate_model
from banditstream.state.keys import HYPERPARAMETERS, PARTIAL_AGGREGATE, SCAN_REPORT
from banditstream.state.maintenance import ModelMaintenance
from banditstream.state.model_state import ModelState
from banditstream.state.sample_table import SampleTable
from banditstream.state.store import Shard
from banditstream_schemas import Bandit, ConfigError
from banditstream_schemas.samples import TrainingSample

_CATCH_UP_VISITS_PER_SAMPLE = 4
_MAX_CATCH_UP_DELAY_SECONDS = 60


class Learner(ModelReader):
    """Adds all that changes the model: learning, maintenance and the exchange between shards.

    It serves every partition that the shard owns.
    """

    def __init__(self, name: str, bandit: Bandit, shard: Shard, rng: np.random.Generator) -> None:
        try:
            policy = POLICIES[bandit.policy](bandit)
            state = ModelState(name, bandit, shard)
        except ConfigError as error:
            raise ConfigError(f"bandits.{name}: {error}") from None
        self._tombstones = migrate_model(state)
        super().__init__(bandit, state, policy, rng)
        self._owned, self._maintenance = shard.owned, ModelMaintenance(state)
        # A migrated `count` model still needs a scan, to fit its dispersion.
        if self._tombstones and bandit.reward_type != "count":
            self._maintenance.mark_scanned()
        self._catch_up_time, self._unmaintained_count = 0.0, 0

    def learn(self, samples: Sequence[TrainingSample], now: float) -> None:
        self.state.learn(samples, float(now))
        self._unmaintained_count += len(samples)

    def learn_table(self, table: SampleTable, now: float) -> None:
        self.state.learn_table(table, now)
        self._unmaintained_count += len(table.cell_indices)

    def set_feed_report(self, report: FeedReport) -> None:
        self.state.feed_report = report

    def take_outlier_counts(self) -> dict[str, int]:
        """By cause, the samples whose influence was bounded since the last call."""
        counts = dict(self.state.outlier_counts)
        self.state.outlier_counts.clear()
        return counts

    def fit_prior(self, now: float) -> None:
        self._maintenance.converge(float(now))

    def refit(self, now: float) -> None:
        """Fit every cell again under the present prior."""
        self._maintenance.scan_all(now)

    def finish_maintenance(self, now: float) -> None:
        self._maintenance.finish(now)

    def maintain(self, now: float) -> None:
        """One slice of maintenance, if any is due. It is short enough to run between batches."""
        self._maintenance.step(float(now), self._maintenance.slice_size)
        self.state.cache.writer.now = now

    def catch_up(self, now: float) -> None:
        """Maintenance in proportion to what was learned, for a caller that has no idle time."""
        visit_count = _CATCH_UP_VISITS_PER_SAMPLE * self._unmaintained_count
        is_recent = 0 <= now - self._catch_up_time < _MAX_CATCH_UP_DELAY_SECONDS
        if is_recent and 0 < visit_count < self._maintenance.min_visit_count:
            return  # Single samples would each pay for a whole slice.
        self._catch_up_time = now
        self._maintenance.step(float(now), self._maintenance.slice_size + visit_count)
        self._unmaintained_count = 0

    def flush(self) -> None:
        self.state.cache.writer.flush()

    def drain_global_updates(self, now: float) -> Updates:
        """The records that are due in the global table. None withdraws one."""
        tombstones, self._tombstones = self._tombstones, {}
        aggregates = self.state.exchange.drain_updates(self.state.cache, now)
        return tombstones | aggregates | self._maintenance.drain_updates()

    def merge_remote_updates(self, records: Mapping[Address, bytes | None]) -> None:
        """Merge other partitions' latest records."""

        def select_remote_records(*names: bytes) -> Updates:
            return {
                (partition, name): record
                for (partition, name), record in records.items()
                if partition not in self._owned and name.startswith(names)
            }

        self.state.merge_aggregates(select_remote_records(PARTIAL_AGGREGATE))
        self._maintenance.merge_updates(
            select_remote_records(SCAN_REPORT if self.state.is_leader else HYPERPARAMETERS)
        )

    def rebuild_aggregates(self) -> None:
        """Recompute the owned partitions' aggregates, after a rescale has moved cells."""
        self.state.rebuild_sums(self.state.model.target_offset, refit=False)
