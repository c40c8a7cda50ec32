from dataclasses import replace

import numpy as np
import pytest

from banditstream.simulation import SCENARIOS, Environment, Episode, get_scenario
from banditstream_schemas import Config
from banditstream_schemas.constraints import build_constraints, is_within_limits


def build_scenario(**settings):
    settings = {"reward_type": "binary", "reward_window": "1h"} | settings
    return get_scenario(Config.from_dict({"bandits": {"it": settings}}).bandit("it"))


RANGE = {"min": 2, "max": 9}
ALL_SCENARIOS = SCENARIOS | {
    "count": build_scenario(
        action=RANGE | {"relative": True}, reward_type="count", payoff="margin"
    ),
    "positive": build_scenario(action=RANGE, reward_type="positive", missing_reward="skip"),
    "log": build_scenario(
        action=RANGE | {"scale": "log", "step": 2}, payoff="surplus", levels=["a"]
    ),
    "open": build_scenario(arms="open", levels=list("abcdefgh")),
    "crossed": build_scenario(arms="open", crossed=[["a", "b"], ["c"]]),
    "one price": build_scenario(action={"min": 3, "max": 3}, payoff="margin"),
}


def draw_batch(environment, count, progress=0.0):
    return environment.draw_batch(count, np.random.default_rng(0), progress)


@pytest.mark.parametrize("name", ALL_SCENARIOS)
def test_rewards_are_of_their_type_and_average_to_the_truth(name):
    environment = Environment(replace(ALL_SCENARIOS[name], error_rate=0), 1)
    batch = draw_batch(environment, 40_000)
    actions = np.random.default_rng(1).choice(environment.actions, batch.reward_quantiles.shape)
    rewards = environment.draw_rewards(batch, actions)
    errors = rewards - environment.compute_expected_rewards(batch, actions)
    assert not any(environment.bandit.validate_reward(reward) for reward in np.unique(rewards))
    assert abs(errors.mean()) < 4 * errors.std() / 200


@pytest.mark.parametrize("name", ALL_SCENARIOS)
def test_the_best_payoff_is_the_best_that_the_request_allows(name):
    environment = Environment(replace(ALL_SCENARIOS[name], list_length=0), 2)
    batch = draw_batch(environment, 20)
    requests = environment.build_requests(batch, "it", "x")
    best_payoffs = np.full(len(batch), -np.inf)
    for action in environment.actions:
        request_action = environment.arms[action] if environment.arms else action
        allowed = [
            is_within_limits(environment.bandit, request, request_action) for request in requests
        ]
        payoffs = environment.compute_expected_payoffs(batch, np.full(len(batch), action))
        best_payoffs = np.where(allowed, np.maximum(best_payoffs, payoffs), best_payoffs)
    assert environment.compute_best_payoffs(batch) == pytest.approx(best_payoffs)
    paths = [build_constraints(environment.bandit, request).path for request in requests]
    assert paths == [
        environment.leaves[leaf][: len(environment.bandit.levels)] for leaf in batch.leaves
    ]


@pytest.mark.parametrize(("name", "rate"), [("pricing", 0.5), ("pricing-rare", 0.05)])
def test_conversion_at_the_best_price(name, rate):
    rates = []
    for seed in range(20):
        environment = Environment(SCENARIOS[name], seed)
        for leaf in environment.leaves:
            demand = environment.compute_true_curve(leaf, environment.actions, np.empty(0), 0)
            rates.append(demand[np.argmax((environment.actions - 5) * demand)])
    assert np.mean(rates) == pytest.approx(rate, rel=0.2)


def test_a_floor_makes_a_step():
    def compute_largest_jump(name):
        environment = Environment(SCENARIOS[name], 0)
        return np.diff(
            environment.compute_true_curve((), environment.actions, np.empty(0), 0)
        ).max()

    assert compute_largest_jump("bidding") < 0.02 < 0.2 < compute_largest_jump("bidding-floor")


def test_stores_of_one_city_are_more_similar_than_those_of_two_regions():
    gaps = []
    for seed in range(30):
        environment = Environment(SCENARIOS["pricing"], seed)
        store, sibling, unrelated = (
            environment.compute_true_curve(
                environment.leaves[leaf], environment.actions, np.empty(0), 0
            )
            for leaf in (0, 1, -1)
        )
        gaps.append([np.abs(store - sibling).mean(), np.abs(store - unrelated).mean()])
    sibling_gap, unrelated_gap = np.mean(gaps, axis=0)
    assert unrelated_gap > 1.5 * sibling_gap


def test_traffic_is_skewed():
    counts = np.sort(np.bincount(draw_batch(Environment(SCENARIOS["pricing"], 0), 100_000).leaves))
    assert counts[-1] / counts[-10] == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    ("change", "expected_changes"),
    [("steady", [False] * 3), ("drifting", [True] * 3), ("sudden", [False, True, False])],
)
def test_the_true_curve_changes_at_the_configured_times(change, expected_changes):
    environment = Environment(replace(SCENARIOS["pricing"], change=change), 0)
    curves = [
        environment.compute_true_curve((), environment.actions, np.empty(0), progress)
        for progress in (0, 0.4, 0.6, 1)
    ]
    assert (np.abs(np.diff(curves, axis=0)).max(axis=1) > 0.01).tolist() == expected_changes


class FixedPriceAgent:
    def __init__(self, price):
        self.price, self.chosen_at, self.delays, self.sales = price, [], [], []

    def choose(self, batch, now):
        self.chosen_at.append(now)
        return np.full(len(batch), self.price)

    def learn(self, batch, actions, rewards, now):
        self.delays.append(now - self.chosen_at[len(self.delays)])
        self.sales.extend(rewards)


def test_feedback_comes_in_the_first_round_after_the_window():
    episode, agent = Episode(Environment(SCENARIOS["pricing"], 0), 0), FixedPriceAgent(15.0)
    regret = episode.run_agent(agent)
    assert 12 * 3600 <= min(agent.delays) <= max(agent.delays) < 12 * 3600 + episode.round_seconds
    assert (regret.loss > 0).all()
    assert episode.sizes.sum() == 6_000


def test_agents_share_random_numbers():
    cheap, expensive = FixedPriceAgent(12.0), FixedPriceAgent(18.0)
    for agent in (cheap, expensive):
        Episode(Environment(SCENARIOS["pricing"], 0), 0).run_agent(agent)
    assert set(np.subtract(cheap.sales, expensive.sales)) == {0, 1}
