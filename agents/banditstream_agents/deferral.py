"""Defers the events that need a model while `rebuild` or `retire` replaces it.

Those are requests, observations and outcomes. Rewards still join, and windows still close.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from banditstream.kafka.deferred_events import DeferredEvents, Queue
from banditstream.kafka.records import INTERNAL, Checkpoint, SourceRecord
from banditstream.operations.new_levels import set_outcome_levels
from banditstream.operations.slice_processor import SliceProcessor
from banditstream.state.store import Shard
from banditstream_agents.input_router import InputRouter
from banditstream_agents.roster import BanditRoster
from banditstream_schemas import Outcome

_MIN_RESUMED_PER_STEP = 1000


class EventDeferral:
    def __init__(
        self,
        roster: BanditRoster,
        shard: Shard,
        checkpoints: Mapping[int, Checkpoint],
        slices: SliceProcessor,
    ) -> None:
        self._checkpoints, self._slices = checkpoints, slices
        self._events = DeferredEvents(shard.store, shard.owned)
        self._migrating_bandits = roster.migrating_bandits
        # If the command has died, requests are answered without a model.
        self._unanswered_bandits = roster.migrating_bandits - roster.failures.keys()
        self._new_event_count = 0

    @property
    def deferred_bandits(self) -> frozenset[str]:
        """Those whose outcomes join a queue, so that a revision is learned after its original."""
        queued = (queue.bandit for queue in self._events.first_keys if queue.topic == "outcomes")
        return self._migrating_bandits.union(queued)

    def defer_inputs(self, inputs: InputRouter, now: float) -> None:
        """Move the events that must wait from `inputs` to the store."""
        if not (bandits := self.deferred_bandits):
            return
        names = [request.bandit for request in inputs.requests.batch.requests]
        self._append(inputs.requests.remove_bandits(names, self._unanswered_bandits))
        names = inputs.observations.batch.bandits
        self._append(inputs.observations.remove_bandits(names, self._migrating_bandits))
        # Until a migration is complete, a forwarded outcome is one that the rebuild has read.
        self.defer_outcomes(
            (
                (partition, outcome)
                for partition, outcomes in inputs.outcomes
                for outcome in outcomes
                if outcome.bandit in bandits
                and not self._slices.find_migration(partition, outcome.bandit)
            ),
            now,
        )
        inputs.outcomes = [
            (partition, [outcome for outcome in outcomes if outcome.bandit not in bandits])
            for partition, outcomes in inputs.outcomes
        ]

    def defer_outcomes(self, outcomes: Iterable[tuple[int, Outcome]], now: float) -> None:
        """`outcomes` has (partition, outcome) pairs."""
        events = []
        for partition, outcome in outcomes:
            if migration := self._slices.find_migration(partition, outcome.bandit):
                set_outcome_levels(outcome, migration)  # Its page may not have been converted.
            source = SourceRecord("outcomes", partition, -1, now, INTERNAL.encode(outcome))
            events.append((partition, outcome.bandit, source))
        self._append(events)

    def resume_events(self, inputs: InputRouter) -> None:
        """Move events to `inputs`: more than the last step deferred, so that the queues drain."""
        limit, self._new_event_count = _MIN_RESUMED_PER_STEP + self._new_event_count, 0
        for queue in self.list_ready_queues():
            if limit > 0:
                inputs.route_sources(queue.partition, sources := self._events.pop(queue, limit))
                limit -= len(sources)

    def list_ready_queues(self) -> list[Queue]:
        """The queues that may be resumed, with those of requests first."""
        ready = filter(self._is_ready, self._events.first_keys)
        return sorted(ready, key=lambda queue: queue.topic != "requests")

    def _is_ready(self, queue: Queue) -> bool:
        blocked = self._unanswered_bandits if queue.topic == "requests" else self._migrating_bandits
        return queue.bandit not in blocked

    def _append(self, events: Sequence[tuple[int, str, SourceRecord]]) -> None:
        """`events` has (partition, bandit, source) triples."""
        groups = defaultdict(list)
        for partition, bandit, source in events:
            groups[Queue(partition, bandit, source.topic)].append(source)
        for queue, sources in groups.items():
            self._events.append(queue, sources, self._checkpoints[queue.partition])
        self._new_event_count += len(events)
