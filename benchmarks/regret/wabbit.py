"""Vowpal Wabbit: CATS on a range, `cb_explore_adf` on arms. Each node of a context is a feature."""

from collections import deque
from functools import cache
from itertools import chain

import numpy as np
from vowpalwabbit import Workspace


def build_grid(scenario):
    """The values of each setting. The first is the library's default, where it has one."""
    learning = {
        "rate": ["", "-l 0.005", "-l 0.03", "-l 0.1", "-l 2", "--coin"],
        "schedule": ["", "--power_t 0"],
    }
    if scenario.bandit.action is None:
        explorers = ["", "--epsilon 0.15", "--bag 4", "--softmax --lambda 30"]
        explorers += [f"--squarecb --gamma_scale {scale}" for scale in (1, 10, 100)]
        interactions = ["-q sa"]
        if scenario.bandit.arm_features:
            interactions = ["-q sa -q sf", "-q sf", "-q sf --ignore a"]
        elif scenario.list_length:
            interactions.append("")
        return {"explorer": explorers, **learning, "interactions": interactions}
    return {
        "explorer": ["", "--epsilon 0.02", "--epsilon 0.2", "--epsilon 0.4"],
        "leaves": [16, 4, 8, 32],
        "bandwidth": [1, 0.5, 2],  # in leaves
        **learning,
        "centred": [False, True],
    }


def build_agent(episode, **settings):
    return (ArmsAgent if episode.environment.arms else CatsAgent)(episode, **settings)


def build_workspace(episode, *options):
    return Workspace(" ".join([*options, f"--quiet --random_seed {episode.seed}"]))


def format_columns(row):
    return "".join(f" f{index}:{value:.3f}" for index, value in enumerate(row) if value)


def format_features(environment, batch):
    nodes = [" ".join(f"node{node}" for node in lineage) for lineage in environment.lineage]
    return [
        nodes[leaf] + format_columns(row)
        for leaf, row in zip(batch.leaves.tolist(), batch.features.tolist(), strict=True)
    ]


class CatsAgent:
    """CATS knows no steps or limits, so its action is moved to the nearest allowed one."""

    def __init__(self, episode, explorer, leaves, bandwidth, rate, schedule, centred):
        self.environment, self.centred = episode.environment, centred
        tree = f"--cats {leaves} --bandwidth {bandwidth / leaves} --min_value 0 --max_value 1"
        self.model = build_workspace(episode, tree, explorer, rate, schedule)
        self.pending = deque()
        self.standardization = None

    def choose(self, batch, now):
        environment = self.environment
        low, high = environment.scenario.costs_or_values
        costs_or_values = (batch.costs_or_values - (low + high) / 2) / (high - low or 1)
        texts = [
            f"| {text} cost_or_value:{cost_or_value:.3f}"
            for text, cost_or_value in zip(
                format_features(environment, batch), costs_or_values.tolist(), strict=True
            )
        ]
        draws = [self.model.predict(text) for text in texts]
        self.pending.append((texts, draws))
        positions = np.array([position for position, _ in draws])
        distances = np.abs(positions[:, None] - environment.to_positions(environment.actions))
        allowed = (
            environment.compute_unit_payoffs(batch.costs_or_values[:, None], environment.actions)
            >= 0
        )
        return environment.actions[np.where(allowed, distances, np.inf).argmin(axis=1)]

    def learn(self, batch, actions, rewards, now):
        payoffs = self.environment.compute_unit_payoffs(batch.costs_or_values, actions) * rewards
        self.standardization = self.standardization or (payoffs.mean(), np.abs(payoffs).max() or 1)
        costs = (self.centred * self.standardization[0] - payoffs) / self.standardization[1]
        for text, (position, density), cost in zip(*self.pending.popleft(), costs, strict=True):
            self.model.learn(f"ca {position}:{cost}:{density} {text}")


class ArmsAgent:
    """A list is drawn one position after another, from the arms that remain.

    The namespaces are `s` for the context, `p` for the position, `a` for the arm's name and `f` for
    its features.
    """

    def __init__(self, episode, explorer, rate, schedule, interactions):
        self.environment, self.rng = episode.environment, episode.build_agent_rng()
        options = interactions, explorer, rate, schedule
        self.model = build_workspace(episode, "--cb_explore_adf", *options)
        self.arms = [
            f"|a {arm}" + (f" |f{format_columns(row)}" if row else "")
            for arm, row in zip(
                self.environment.arms, self.environment.arm_columns.tolist(), strict=True
            )
        ]
        self.pending = deque()

    def choose(self, batch, now):
        length, predict = self.environment.scenario.list_length, cache(self.predict)
        texts = [f"shared |s {text}" for text in format_features(self.environment, batch)]
        remaining = list(map(tuple, batch.allowed_arms.tolist()))
        draws = [[] for _ in texts]
        for position in range(length or 1):
            suffix = f" |p position{position}" if length else ""
            examples = [(text + suffix, arms) for text, arms in zip(texts, remaining, strict=True)]
            probabilities = np.array([predict(*example) for example in examples])
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            indices = self.rng.multinomial(1, probabilities).argmax(axis=1).tolist()
            for row, (index, (text, arms)) in enumerate(zip(indices, examples, strict=True)):
                draws[row].append((text, arms, index, probabilities[row, index]))
                remaining[row] = arms[:index] + arms[index + 1 :]
        self.pending.append(draws := list(chain(*draws)))
        chosen = [arms[index] for _, arms, index, _ in draws]
        return np.reshape(chosen, batch.reward_quantiles.shape)

    def predict(self, text, arms):
        return self.model.predict([text, *(self.arms[arm] for arm in arms)])

    def learn(self, batch, actions, rewards, now):
        for (text, arms, index, probability), reward in zip(
            self.pending.popleft(), rewards.flat, strict=True
        ):
            lines = [self.arms[arm] for arm in arms]
            lines[index] = f"0:{-reward}:{probability} {lines[index]}"
            self.model.learn([text, *lines])
