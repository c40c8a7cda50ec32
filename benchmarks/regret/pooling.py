"""The regret of four partitions that pool a second late, over that of one."""

from collections import deque
from dataclasses import replace

import click
import numpy as np
from msgspec import structs
from threadpoolctl import threadpool_limits

from banditstream.engine.learner import Learner
from banditstream.simulation import SCENARIOS, Environment, Episode
from banditstream.simulation.environment import DAY
from banditstream.state.store import MemoryStore, Shard
from banditstream_schemas.constraints import build_constraints
from banditstream_schemas.samples import TrainingSample
from banditstream_schemas.values import Duration

from .tables import format_geometric_mean, format_table

NAME = "pooled"
SCENARIO_NAMES = ["pricing", "bidding", "dosing", "provisioning", "arms"]
DELAY_SECONDS = 1.0
IDLE_SECONDS = 3
FAST_WINDOW = Duration.parse("5s")


class PartitionedAgent:
    """A learner for each partition. The decisions of a round follow its learning by a delay."""

    def __init__(self, episode, count):
        self.environment = episode.environment
        self.has_short_rounds = episode.round_seconds < 2 * DELAY_SECONDS
        self.bandit = structs.replace(self.environment.bandit, explore_share=0.0)
        self.learners = [
            Learner(NAME, self.bandit, Shard(MemoryStore(), frozenset([index]), count), rng)
            for index, rng in enumerate(episode.build_agent_rng().spawn(count))
        ]
        self.pending = deque()

    def choose(self, batch, now):
        # With short rounds, aggregates reach the other partitions only after the decisions.
        if not self.has_short_rounds:
            self.run_maintenance(now)
        constraints = [
            build_constraints(self.bandit, request)
            for request in self.environment.build_requests(batch, NAME, "")
        ]
        actions = np.empty(len(constraints), object)
        for learner, rows in self.group_by_owner(constraints):
            actions[rows] = learner.choose([constraints[row] for row in rows], now)[0]
        if self.has_short_rounds:
            self.exchange_aggregates(now)
        self.pending.append((constraints, actions, now))
        return np.array(
            list(map(self.environment.arms.index if self.environment.arms else float, actions))
        )

    def learn(self, batch, actions, rewards, now):
        constraints, chosen, decision_time = self.pending.popleft()
        samples = [
            TrainingSample(
                request.path, request.key_hash, request.features, action, reward, 1.0, decision_time
            )
            for request, action, reward in zip(constraints, chosen, rewards.tolist(), strict=True)
        ]
        for learner, rows in self.group_by_owner(samples):
            learner.learn([samples[row] for row in rows], now)
            learner.maintain(now)

    def group_by_owner(self, events):
        partitions = np.array([event.key_hash % len(self.learners) for event in events])
        return [(self.learners[n], np.flatnonzero(partitions == n)) for n in np.unique(partitions)]

    def run_maintenance(self, now):
        """Between rounds that are hours apart, workers run maintenance and exchange updates."""
        for _ in range(IDLE_SECONDS):
            self.exchange_aggregates(now)
            for learner in self.learners:
                learner.maintain(now)
        self.exchange_aggregates(now)

    def exchange_aggregates(self, now):
        records = {
            address: record
            for learner in self.learners
            for address, record in learner.drain_global_updates(now).items()
        }
        for learner in self.learners:
            learner.merge_remote_updates(records)


def accelerate_scenario(scenario):
    """The same scenario at a round a second."""
    bandit = structs.replace(scenario.bandit, reward_window=FAST_WINDOW)
    return replace(scenario, bandit=bandit, days=scenario.rounds * DELAY_SECONDS / DAY)


def compute_regrets(scenario, seed_count):
    episodes = [Episode(Environment(scenario, seed), seed) for seed in range(seed_count)]
    return [
        [episode.run_agent(PartitionedAgent(episode, count)).loss_fraction for episode in episodes]
        for count in (4, 1)
    ]


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(2), default=20, show_default=True)
@click.option("--rush", is_flag=True, help="Run a round a second, with rewards five rounds late.")
def main(seeds, rush):
    scenarios = [
        accelerate_scenario(SCENARIOS[name]) if rush else SCENARIOS[name] for name in SCENARIO_NAMES
    ]
    with threadpool_limits(1):
        pairs = [compute_regrets(scenario, seeds) for scenario in scenarios]
    line = [*(format_geometric_mean([pair]) for pair in pairs), format_geometric_mean(pairs)]
    print(format_table([*SCENARIO_NAMES, "geometric mean"], [line]))


if __name__ == "__main__":
    main()
