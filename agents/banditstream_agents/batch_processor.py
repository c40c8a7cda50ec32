"""One fetch, from bytes to outputs, for the partitions that a worker holds."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from banditstream.engine.emission import learn_outcomes
from banditstream.engine.local_decisions import open_local_decisions, withdraw_retried_decisions
from banditstream.engine.observation_processor import observe
from banditstream.engine.request_processor import decide
from banditstream.engine.reward_join import join
from banditstream.engine.state import State
from banditstream.engine.window_expiry import close_windows
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import (
    INTERNAL,
    Fetch,
    SourceRecord,
    build_checkpoint_key,
    load_checkpoint,
)
from banditstream.operations.retry_copies import store_retry_copy
from banditstream.operations.slice_processor import SliceProcessor
from banditstream.state.format_1_decisions import migrate_decisions
from banditstream.state.pending import PendingStore
from banditstream.state.receipts import Receipts
from banditstream.state.store import Shard
from banditstream_agents import metrics
from banditstream_agents.deferral import EventDeferral
from banditstream_agents.early_rewards import EarlyRewards
from banditstream_agents.event_buffer import EventBuffer
from banditstream_agents.input_router import InputRouter
from banditstream_agents.roster import BanditRoster
from banditstream_schemas.validation import DecisionBatch, EventValidator
from banditstream_schemas.versioned import serialize

_MIN_CLOSINGS_PER_BATCH = 200


class BatchProcessor:
    """The engine over restored partitions. Invalid after `WriterFencedError`."""

    def __init__(
        self, roster: BanditRoster, partition_map: PartitionMap, changelog: Changelog
    ) -> None:
        config, self._roster = roster.build_served_config(), roster
        store, partition_count = changelog.store, partition_map.partitions
        self.checkpoints = {p: load_checkpoint(store, p) for p in changelog.end_offsets}
        # Partitions beyond the map's count own no context, and only forward.
        owned = frozenset(p for p in self.checkpoints if p < partition_count)
        for _ in migrate_decisions(store, owned):
            changelog.commit()
        self._codec = get_codec(config.kafka)
        self._pending = PendingStore(store, owned)
        shard = Shard(store, owned, partition_count)
        self.state = State(
            config, shard, None, self._pending, self._codec.encode, roster.create_learner
        )
        self.slices = SliceProcessor(shard, self._pending, config.bandits)
        if roster.migration:
            self.slices.begin_migration(roster.migration, self.checkpoints)
        self._deferral = EventDeferral(roster, shard, self.checkpoints, self.slices)
        self.state.deferred_bandits = self._deferral.deferred_bandits
        self._receipts = Receipts(store, self.state.timers)
        self._early_rewards = EarlyRewards(self.state)
        self.has_more_to_close = False
        self._closing_budget = 0
        self._changelog = changelog
        self._validator = EventValidator(config.bandits, partition_count)
        self._topic_prefix = config.kafka.prefix
        self._topic_partition_count = changelog.partition_count

    def process_inputs(self, fetch: Fetch, now: float) -> InputRouter:
        """Decide, join and observe, and commit. `close_windows` awaits the outputs' delivery."""
        state, outbox = self.state, self._create_outbox()
        inputs = self._create_router(outbox, now)
        for key, fetched in fetch.items():
            inputs.read(key, fetched, self.checkpoints[key[1]])
        self._apply_migration(inputs, outbox, now)

        learn_outcomes(state, inputs.outcomes, now)  # Before any of this step's revisions.
        requests, rewards, observations = inputs.requests, inputs.rewards, inputs.observations
        outbox.add_actions(requests.batch, decide(state, requests.batch, now, requests.reject))
        if inputs.decisions.sources:
            self._accept_decisions(inputs.decisions, outbox, now)
        join(state, rewards.batch, now, partial(self._early_rewards.store_or_reject, rewards))
        observe(state, observations.batch, now, observations.reject)
        if state.outcomes or inputs.outcomes:
            self._flush_models()
        self._commit(outbox, [partition for _, partition in fetch], now, await_outputs=False)
        metrics.count_inputs(inputs)
        decision_count = len(requests.sources) + len(inputs.decisions.sources)
        self._closing_budget += 3 * decision_count // 2 + len(observations.sources)
        return inputs

    def close_windows(self, watermarks: dict[int, float], now: float) -> None:
        """Close windows, and commit their outcomes with every change to the models."""
        # Bounded, so that answers do not wait; and above the input rate, so that it keeps up.
        limit, self._closing_budget = _MIN_CLOSINGS_PER_BATCH + self._closing_budget, 0
        # Another worker's clock may be ahead.
        watermarks = {partition: min(time, now) for partition, time in watermarks.items()}
        outbox = self._create_outbox()
        self.has_more_to_close = self._early_rewards.reject_expired(watermarks, outbox)
        self.has_more_to_close |= bool(self._deferral.list_ready_queues())
        self.has_more_to_close |= close_windows(self.state, watermarks, now, limit)
        self._flush_models()
        self._commit(outbox, [], now, await_outputs=True)

    def _apply_migration(self, inputs: InputRouter, outbox: Outbox, now: float) -> None:
        """Defer the inputs that lack a model, apply the slices, and resume earlier inputs."""
        self._deferral.defer_inputs(inputs, now)
        for partition, copy in inputs.retry_copies:
            store_retry_copy(self._pending, partition, copy)
        for partition, migration_slice in inputs.slices:
            self.slices.apply_slice(partition, migration_slice, outbox)
        self._deferral.resume_events(inputs)
        self.state.deferred_bandits = self._deferral.deferred_bandits

    def _accept_decisions(
        self, decisions: EventBuffer[DecisionBatch], outbox: Outbox, now: float
    ) -> None:
        """Open local decisions, and join the rewards that arrived before them."""
        pages = open_local_decisions(self.state, decisions.batch, decisions.reject)
        early = self._create_router(outbox, now)
        for page in pages:
            early.route_sources(page.partition, self._early_rewards.pop(page))
        join(self.state, early.rewards.batch, now, early.rewards.reject)
        withdraw_retried_decisions(self.state, decisions.batch, now)

    def _create_router(self, outbox: Outbox, now: float) -> InputRouter:
        return InputRouter(self._codec, self._validator, self._roster, outbox, self._receipts, now)

    def _create_outbox(self) -> Outbox:
        return Outbox(self._codec, self._topic_prefix, self._topic_partition_count)

    def _flush_models(self) -> None:
        for learner in self.state.learners.values():
            learner.flush()
        metrics.count_outliers(self.state.learners)

    def _commit(
        self, outbox: Outbox, read_partitions: Iterable[int], now: float, *, await_outputs: bool
    ) -> None:
        state = self.state
        checkpoints = self.checkpoints
        count_changes = self._pending.count_changes
        for partition, batches in state.outcomes.items():
            outbox.add_outcomes(partition, checkpoints[partition], batches)
        for partition, owner, outcome in state.repartitioned_outcomes:
            source = SourceRecord("outcomes", partition, -1, now, INTERNAL.encode(outcome))
            outbox.forward(partition, owner, source)
        self._deferral.defer_outcomes(state.deferred_outcomes, now)
        for partition, change in count_changes.items():
            checkpoints[partition].pending += change
        outputs = outbox.seal(checkpoints)
        changed = {*read_partitions, *outputs, *count_changes}
        state.store.write({build_checkpoint_key(p): serialize(checkpoints[p]) for p in changed})
        self._changelog.commit(outputs, await_outputs=await_outputs)
        metrics.count_outputs(outbox, chain.from_iterable(state.outcomes.values()))
        state.outcomes.clear()
        state.repartitioned_outcomes.clear()
        state.deferred_outcomes.clear()
        count_changes.clear()
