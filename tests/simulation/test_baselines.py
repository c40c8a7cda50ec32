from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

from banditstream.simulation import SCENARIOS, Environment, Episode
from banditstream.simulation.baselines import BASELINES
from banditstream.simulation.optimal import BayesOptimal, solve_backward
from banditstream.simulation.stacked import LENGTH_SCALE, build_exact_gp_agent
from banditstream.simulation.zooming import Doubling, Zooming

SMALL = replace(SCENARIOS["provisioning"], child_counts=(2, 2), decisions=1_200, rounds=20)


@pytest.mark.parametrize("name", ["no-pooling", "full-pooling", "fourier", "exact-gp"])
def test_a_baseline_learns(name):
    episode = Episode(Environment(SMALL, 0), 0)
    learned, uniform = (
        episode.run_agent(BASELINES[baseline](episode)) for baseline in (name, "uniform")
    )
    assert learned.loss[-5:].sum() < 0.4 * uniform.loss[-5:].sum()


def test_the_exact_gp_has_the_mean_of_the_kernel_formula():
    episode = Episode(Environment(SMALL, 0), 0)
    environment = episode.environment
    agent = build_exact_gp_agent(episode)
    batch = episode.rounds[0]
    actions = agent.choose(batch, 0)
    rewards = environment.draw_rewards(batch, actions)
    agent.learn(batch, actions, rewards, 0)
    curves = agent.design.compute_curves(
        batch, np.tile(agent.compute_posterior()[0], (len(batch), 1))
    )

    positions, lineage = environment.to_positions(actions), environment.lineage[batch.leaves]
    shared_nodes = (lineage[:, None] == lineage[None]).sum(axis=2)
    rbf = np.exp(-0.5 * (np.subtract.outer(positions, positions) / LENGTH_SCALE) ** 2)
    kernel = shared_nodes * (1 + rbf)
    expected = kernel @ np.linalg.solve(kernel + np.eye(len(batch)), rewards)
    action_indices = np.searchsorted(agent.design.actions, actions)
    assert curves[np.arange(len(batch)), action_indices] == pytest.approx(expected, abs=1e-6)


def test_zooming_concentrates_its_actions_around_the_peak():
    environment = Environment(replace(SMALL, effect_sds=(0, 0, 0), noise=0.01, decisions=10_000), 0)
    agent = Zooming(environment, 10_000)
    Episode(environment, 0).run_agent(agent)
    peak = environment.compute_true_curve((), agent.actions, np.empty(0), 0).argmax()
    assert abs(agent.pull_counts.argmax() - peak) <= 4
    assert agent.pull_counts[peak - 4 : peak + 5].sum() > 5 * agent.pull_counts[:9].sum()


def test_doubling_restarts_and_returns_feedback_to_the_agent_that_chose():
    agents = []

    class CountingAgent:
        def __init__(self, horizon):
            self.horizon, self.chosen, self.learned = horizon, 0, 0
            agents.append(self)

        def choose(self, batch, now):
            self.chosen += len(batch)
            return np.ones(len(batch))

        def learn(self, batch, actions, rewards, now):
            self.learned += len(batch)

    Episode(Environment(replace(SMALL, decisions=80, rounds=8), 0), 0).run_agent(
        Doubling(CountingAgent)
    )
    counts = [(item.horizon, item.chosen, item.learned) for item in agents]
    assert counts == [(10, 10, 10), (20, 20, 20), (40, 40, 40), (80, 10, 0)]


def test_the_bayes_optimal_value_is_that_of_plain_recursion():
    @cache
    def compute_value(remaining_count, coins):
        def compute_action_value(coin, other):
            wins, losses = coin
            rate = Fraction(wins + 1, wins + losses + 2)
            value_after_win = compute_value(remaining_count - 1, ((wins + 1, losses), other))
            return rate * (1 + value_after_win) + (1 - rate) * compute_value(
                remaining_count - 1, ((wins, losses + 1), other)
            )

        return (
            max(compute_action_value(*coins), compute_action_value(*coins[::-1]))
            if remaining_count
            else 0
        )

    assert solve_backward(2)[0] == pytest.approx(13 / 12)
    assert solve_backward(12)[0] == pytest.approx(compute_value(12, ((0, 0), (0, 0))))


def test_the_bayes_optimal_agent_earns_its_value():
    scenario, regrets = replace(SCENARIOS["coins"], decisions=10), []
    for seed in range(600):
        episode = Episode(Environment(scenario, seed), seed)
        regrets.append(episode.run_agent(BayesOptimal(episode)).loss.sum())
    # The better of two uniform rates is 2/3 on average.
    expected = 10 * 2 / 3 - solve_backward(10)[0]
    assert np.mean(regrets) == pytest.approx(expected, abs=3 * np.std(regrets) / 600**0.5)
