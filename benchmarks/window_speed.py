"""CPU time of a decision with a window of 7 days, over that with a window of a minute.

Both engines get the same hourly traffic for three weeks. Sales take a mean of 1.5 days to arrive in
the long window, so its engine also counts delays and fits provisional evidence.
"""

import time
from collections import defaultdict

import click
import numpy as np
from engine_speed import (
    COST,
    FEATURES,
    LEVELS,
    build_arm_settings,
    build_config,
    build_context,
    draw_sales,
    draw_stores,
    get_prices,
)
from threadpoolctl import threadpool_limits

from banditstream import Engine
from banditstream_schemas import Request, Reward

HOUR, DAY = 3600, 86_400
CASES = {
    "100 contexts, 10 an hour": ({}, 100, 10),
    "100 contexts, 100 an hour": ({}, 100, 100),
    "100 contexts, 1,000 an hour": ({}, 100, 1000),
    "10,000 contexts, 1,000 an hour": ({}, 10_000, 1000),
    "features, 300 an hour": ({"features": FEATURES}, 100, 300),
    "10 arms, 300 an hour": (build_arm_settings(10), 100, 300),
}


class WindowRunner:
    def __init__(self, settings, window, mean_delay):
        config = build_config(settings | {"reward_window": window})
        self.engine, self.bandit = Engine(config, seed=0), config.bandit("it")
        self.mean_delay, self.rng = mean_delay, np.random.default_rng(0)
        self.rewards_by_hour = defaultdict(list)
        self.cpu_seconds = 0.0

    def run_hour(self, hour, context_count, request_count):
        now, stores = hour * HOUR, draw_stores(self.rng, context_count, request_count)
        requests = [self.build_request(f"{hour}-{i}", store) for i, store in enumerate(stores)]
        actions = self.measure_call(self.engine.decide, requests, now)
        prices = get_prices(self.bandit, actions)
        delays = self.rng.exponential(self.mean_delay, len(actions)) // HOUR
        is_sold = draw_sales(self.rng, stores, prices) & (delays * HOUR < self.bandit.reward_window)
        for index in np.flatnonzero(is_sold):
            self.rewards_by_hour[hour + delays[index]].append(Reward(actions[index].decision_id, 1))
        self.measure_call(self.engine.reward, self.rewards_by_hour.pop(hour, []), now + 30)
        self.measure_call(self.engine.advance, now + 60)

    def build_request(self, request_id, store):
        context = build_context(LEVELS, store)
        features = (
            {"age": self.rng.uniform(18, 90), "device": "phone"} if self.bandit.features else {}
        )
        return Request("it", request_id, context, features, cost=COST)

    def measure_call(self, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        self.cpu_seconds += time.process_time() - start
        return result


@click.command()
@click.option("--days", type=click.IntRange(7), default=21)
@click.argument("names", nargs=-1)
def main(days, names):
    click.echo(
        "| Traffic | 1 minute, µs | 7 days, µs | Ratio | In the last week |\n" + "|---" * 5 + "|"
    )
    for name, (settings, context_count, request_count) in CASES.items():
        if names and not any(part in name for part in names):
            continue
        runners = WindowRunner(settings, "1m", 1), WindowRunner(settings, "7d", 1.5 * DAY)
        totals = []
        for hour in range(480_000, 480_000 + 24 * days):
            for runner in runners:
                runner.run_hour(hour, context_count, request_count)
            totals.append([runner.cpu_seconds for runner in runners])
        short, long = np.subtract(totals[-1], totals[0]) / (24 * days * request_count) * 1e6
        last_short, last_long = np.subtract(totals[-1], totals[-24 * 7])
        ratios = long / short, last_long / last_short
        click.echo(f"| {name} | {short:.0f} | {long:.0f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
