"""The regret of four `LocalClient`s over that of one `Client`, on real Kafka in real time.

PYTHONPATH=tests:deploy/kafka python -m benchmarks.local_regret
"""

import argparse
import json
import time
from contextlib import ExitStack
from itertools import batched, islice

import msgspec
import numpy as np

from banditstream import Client, LocalClient
from banditstream.simulation import SCENARIOS, Environment, Episode
from benchmarks.regret.tables import format_geometric_mean, format_percent, format_table
from benchmarks.speed.bench import open_brokers, open_service

SCENARIO_NAMES = ["pricing", "bidding", "arms"]
LOCAL_CLIENT_COUNT = 4
SEEDS_PER_SERVICE = 10
PARTITION_COUNT = 2
ROUND_SECONDS = 1.0


def format_toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    entries = (f"{key} = {format_toml(item)}" for key, item in value.items() if item is not None)
    return f"{{ {', '.join(entries)} }}"


def run_round(clients, episodes, index):
    """`episodes` is by bandit. Each client gets every n-th request. Returns expected payoffs."""
    requests = [
        request
        for name, episode in episodes.items()
        for request in episode.environment.build_requests(episode.rounds[index], name, str(index))
    ]
    decisions = [None] * len(requests)
    for start, client in enumerate(clients):
        indices = slice(start, None, len(clients))
        decisions[indices] = client.decide_many(requests[indices], timeout=60)
    remaining, payoffs, events = iter(decisions), [], []
    for episode in episodes.values():
        environment, batch = episode.environment, episode.rounds[index]
        own_decisions = list(islice(remaining, len(batch.leaves)))
        read_action = environment.arms.index if environment.arms else float
        actions = np.array([read_action(decision.action) for decision in own_decisions])
        payoffs.append(environment.compute_expected_payoffs(batch, actions).sum())
        events += [
            {"decision_id": decision.decision_id, "reward": reward}
            for decision, reward in zip(
                own_decisions, environment.draw_rewards(batch, actions).tolist(), strict=True
            )
            if reward != environment.bandit.default_reward
        ]
    for start, client in enumerate(clients):
        client.reward_many(events[start :: len(clients)])
    return payoffs


def measure_regrets(brokers, scenario, seeds, window):
    """(2, seeds): of the local clients and of `Client`, which play each episode side by side."""
    episodes = [Episode(Environment(scenario, seed), seed) for seed in seeds]
    by_side = [{f"{side}{e.seed}": e for e in episodes} for side in ("local", "remote")]
    table = msgspec.to_builtins(scenario.bandit, enc_hook=float) | {"reward_window": window}
    lines = [f"{name} = {format_toml(table)}" for side in by_side for name in side]
    settings, payoffs = "\n".join(["[bandits]", *lines]), np.zeros((2, len(episodes)))
    with (
        open_service(brokers, settings, partitions=PARTITION_COUNT) as service,
        ExitStack() as stack,
    ):
        config = service.start().config
        local_config = msgspec.structs.replace(
            config, bandits={name: config.bandits[name] for name in by_side[0]}
        )
        sides = (
            [stack.enter_context(LocalClient(local_config)) for _ in range(LOCAL_CLIENT_COUNT)],
            [stack.enter_context(Client(config))],
        )
        for index in range(len(episodes[0].rounds)):
            end_time = time.monotonic() + ROUND_SECONDS
            for side in (index % 2, 1 - index % 2):
                payoffs[side] += run_round(sides[side], by_side[side], index)
            time.sleep(max(end_time - time.monotonic(), 0))
        # On a busy machine, `Client`'s rewards can be late, which would bias the ratio down.
        assert not service.read("rejected"), "rewards were rejected; use a longer --window"
    return 1 - payoffs / [episode.best.sum() for episode in episodes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", choices=SCENARIO_NAMES, help="default: all")
    parser.add_argument("--brokers", help="default: a broker started for this run")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--window", type=float, default=4.0, help="the reward window, in seconds")
    options = parser.parse_args()
    lines, pairs = [], []
    with open_brokers(options.brokers) as brokers:
        for name in options.scenarios or SCENARIO_NAMES:
            parts = [
                measure_regrets(brokers, SCENARIOS[name], seeds, options.window)
                for seeds in batched(range(options.seeds), SEEDS_PER_SERVICE, strict=False)
            ]
            pairs.append(pair := np.hstack(parts))
            lines.append([name, *map(format_percent, pair), format_geometric_mean([pair])])
    lines.append(["geometric mean", "", "", format_geometric_mean(pairs)])
    print(format_table(["Market", "`LocalClient` (%)", "`Client` (%)", "Ratio"], lines))


if __name__ == "__main__":
    main()
