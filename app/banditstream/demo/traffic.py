"""Customers who come to 36 stores, see the service's price, and buy or not."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from banditstream.client import Client
from banditstream.simulation.environment import Environment
from banditstream.simulation.scenarios import SCENARIOS

_CUSTOMERS_PER_ROUND = 50
_ROUND_SECONDS = 0.25


class RoundProfit(NamedTuple):
    """Expected profits per customer. The market knows them; the service sees only sales."""

    customer_count: int
    profit: float
    random_profit: float
    optimal_profit: float


def generate_traffic(client: Client, seconds: float, seed: int) -> Iterator[RoundProfit]:
    environment, rng = Environment(SCENARIOS["pricing"], seed), np.random.default_rng(seed)
    started = time.monotonic()
    for number in count(1):
        batch = environment.draw_batch(_CUSTOMERS_PER_ROUND, rng)
        decisions = client.decide_many(
            environment.build_requests(batch, "price", str(number)), timeout=30
        )
        prices = np.array([decision.action for decision in decisions])
        sales = zip(decisions, environment.draw_rewards(batch, prices), strict=True)
        client.reward_many({"decision_id": d.decision_id, "reward": 1} for d, sold in sales if sold)

        random_prices = rng.choice(
            environment.actions[environment.actions >= batch.costs_or_values.max()], len(batch)
        )
        yield RoundProfit(
            number * _CUSTOMERS_PER_ROUND,
            environment.compute_expected_payoffs(batch, prices).mean(),
            environment.compute_expected_payoffs(batch, random_prices).mean(),
            environment.compute_best_payoffs(batch).mean(),
        )
        if time.monotonic() - started >= seconds:
            return
        time.sleep(max(0.0, started + number * _ROUND_SECONDS - time.monotonic()))
