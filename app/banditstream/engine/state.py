"""The learners, feeds, pending decisions and outputs that a shard's processors share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from banditstream.engine.feed import RewardFeed
from banditstream.engine.learner import Learner
from banditstream.engine.outcomes import Closing, OutcomeBatch
from banditstream.state.columns import gather, group_indices
from banditstream.state.exchange import Address, Updates
from banditstream.state.pages import Page
from banditstream.state.pauses import Pauses
from banditstream.state.pending import PendingDecisions, PendingStore
from banditstream.state.store import Shard
from banditstream.state.timers import Timers
from banditstream_schemas import Bandit, Config, InvalidEvent, Outcome
from banditstream_schemas.constraints import ActionConstraints
from banditstream_schemas.samples import TrainingSample

RejectCallback = Callable[[int, InvalidEvent], None]
"""Receives a rejected event's index and error. It is called before any change, so it may raise."""


class State:
    def __init__(
        self,
        config: Config,
        shard: Shard,
        seed: int | None,
        pending: PendingDecisions | None = None,
        encode_outcome: Callable[[Outcome], bytes] | None = None,
        create_learner: Callable[[str, Bandit, Shard, np.random.Generator], Learner] = Learner,
    ) -> None:
        """By default, `pending` is kept in the shard's store."""
        self.bandits = config.bandits
        self.shard = shard
        self._encode_outcome = encode_outcome
        self.store = shard.store
        generators = np.random.default_rng(seed).spawn(len(self.bandits))
        self.learners = {
            name: create_learner(name, bandit, shard, rng)
            for (name, bandit), rng in zip(self.bandits.items(), generators, strict=True)
            if shard.owned  # A spare worker, or one that only forwards, has no model.
        }
        self.pending = pending or PendingStore(shard.store, shard.owned)
        self.timers = Timers(shard.store)
        self.pauses = Pauses()
        is_persistent = isinstance(self.pending, PendingStore)
        self.feeds = {
            name: RewardFeed(name, self.bandits[name], shard, is_persistent=is_persistent)
            for name in self.learners
        }
        for name, feed in self.feeds.items():
            self.learners[name].set_feed_report(feed.report)
        self.provisional_samples: dict[str, list[TrainingSample]] = defaultdict(list)
        """By bandit, the changes of open decisions that its model has yet to receive."""
        self.outcomes: dict[int, list[OutcomeBatch]] = defaultdict(list)
        """By partition, the outcomes that the engine's owner has yet to collect."""
        self.repartitioned_outcomes: list[tuple[int, int, Outcome]] = []
        """Outcomes to forward, each after its source and its target partition."""
        self.deferred_bandits: frozenset[str] = frozenset()
        self.deferred_outcomes: list[tuple[int, Outcome]] = []
        """Those of `deferred_bandits`, each after its partition, which are to be learned later."""

    def build_outcome_batch(
        self, outcomes: list[Outcome], source: tuple[Page, Closing] | None = None
    ) -> OutcomeBatch:
        """With `encode_outcome` it holds bytes, so the objects are freed while in the CPU cache."""
        events = list(map(self._encode_outcome, outcomes)) if self._encode_outcome else outcomes
        return OutcomeBatch(outcomes[0].bandit, events, [o.status for o in outcomes], source)

    def admit_contexts(
        self,
        events: Sequence[ActionConstraints | TrainingSample],
        bandits: Sequence[str],
        new_indices: Sequence[int],
        repeats: Mapping[int, int],
        reject: RejectCallback,
    ) -> dict[str, list[int]]:
        """By bandit, the `new_indices` whose context its learner admits.

        The others are rejected, with their `repeats`, which map an index to that of its original.
        """
        errors: dict[int, InvalidEvent] = {}
        admitted = {}
        is_all_new = len(new_indices) == len(bandits)
        groups = group_indices(bandits if is_all_new else gather(bandits, new_indices))
        for name, positions in groups.items():
            indices = positions if is_all_new else gather(new_indices, positions)
            admitted[name] = indices
            selected = events if len(indices) == len(events) else gather(events, indices)
            if refusals := self.learners[name].admit_contexts(selected):
                errors |= {indices[position]: error for position, error in refusals.items()}
                admitted[name] = [index for index in indices if index not in errors]
        if errors:
            errors |= {index: errors[first] for index, first in repeats.items() if first in errors}
            for index in sorted(errors):
                reject(index, errors[index])
        return admitted

    def update_models(self, samples: Mapping[str, Sequence[TrainingSample]], now: float) -> None:
        """Give each bandit its samples, in one batch."""
        for name, bandit_samples in samples.items():
            if bandit_samples:
                self.learners[name].learn(bandit_samples, now)

    def update_feeds(self, watermark: float, now: float) -> None:
        """Step each feed monitor that is due, and give each model its provisional samples."""
        for name, feed in self.feeds.items():
            if feed.step(watermark, now):
                self.learners[name].set_feed_report(feed.report)
        self.update_models(self.provisional_samples, now)
        self.provisional_samples.clear()

    def drain_global_updates(self, name: str, now: float) -> Updates:
        return (
            self.learners[name].drain_global_updates(now) | self.feeds[name].drain_global_updates()
        )

    def merge_remote_updates(self, name: str, records: Mapping[Address, bytes | None]) -> None:
        if self.feeds[name].merge_remote_updates(records):
            self.learners[name].set_feed_report(self.feeds[name].report)
        self.learners[name].merge_remote_updates(records)
