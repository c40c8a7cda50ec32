"""How often the feed monitor raises an alarm in a month of a healthy feed.

Each month draws its own traffic, rate, delay, daily and weekly cycles, and shocks for each day.
Requests and sales go straight to the monitor, in hourly batches, so no policy or model is involved.
"""

import logging
from collections import Counter, defaultdict

import click
import numpy as np

from banditstream.engine.feed import RewardFeed
from banditstream.state.store import Shard
from banditstream_schemas.config import parse_bandit

HOUR, DAY, MONTH_HOURS = 3600, 86_400, 30 * 24
FIRST_HOUR = 480_000
REGIONS = [("east",), ("west",), ("north",), ("south",)]
REGION_FRACTIONS = [0.5, 0.3, 0.15, 0.05]
WINDOWS = [(600, 30), (HOUR, 300), (DAY, 3 * HOUR), (7 * DAY, 1.5 * DAY)]
"""Pairs of a reward window and a mean delay, in seconds."""


def draw_hourly_factors(rng):
    """For each hour, the factors of the traffic and of the conversion rate.

    Nights multiply the rate by 0.05 to 1, weekends by 0.5 to 1.5, and each day by a shock.
    """
    hours = np.arange(MONTH_HOURS) + rng.integers(7 * 24)
    wave = np.cos(2 * np.pi * (hours - 15) / 24)
    daylight = np.where(wave > -0.3, 1.0, 0.0) if rng.random() < 0.5 else (1 + wave) / 2
    weekend = np.where(hours // 24 % 7 >= 5, np.exp(rng.uniform(np.log(0.5), np.log(1.5))), 1)
    shocks = np.exp(rng.uniform(0, 0.2) * rng.normal(size=40))[hours // 24]
    night_factor = np.exp(rng.uniform(np.log(0.05), 0))
    return 1 + rng.uniform(0, 0.8) * wave, night_factor ** (1 - daylight) * weekend * shocks


def find_first_alarm(seed):
    rng = np.random.default_rng(seed)
    window, mean_delay = WINDOWS[seed % len(WINDOWS)]
    settings = {"levels": ["region"], "arms": ["a"], "reward_type": "binary"}
    feed = RewardFeed(
        "b", parse_bandit("b", settings | {"reward_window": window}), Shard(), is_persistent=False
    )
    hourly_count, rate = np.exp(rng.uniform(np.log([20, 0.01]), np.log([1000, 0.3])))
    rewards_by_hour = defaultdict(list)
    for hour, (traffic, factor) in enumerate(
        zip(*draw_hourly_factors(rng), strict=True), FIRST_HOUR
    ):
        now, counts = hour * HOUR, rng.poisson(hourly_count * traffic * np.array(REGION_FRACTIONS))
        labels = feed.labeler.label_paths(
            [p for p, n in zip(REGIONS, counts, strict=True) for _ in range(n)]
        )
        feed.count_decisions(labels, ["a"] * len(labels), now)
        sales = np.flatnonzero(rng.random(len(labels)) < rate * factor).tolist()
        for index, delay in zip(
            sales, rng.exponential(mean_delay, len(sales)).tolist(), strict=True
        ):
            if delay <= window:
                rewards_by_hour[hour + delay // HOUR].append((labels[index], delay, now + delay))
        arrival_times = defaultdict(list)
        for label, delay, time in rewards_by_hour.pop(hour, []):
            feed.count_reward(label, "a", delay)
            arrival_times[label].append(time)
        feed.record_arrivals(arrival_times)
        feed.step(now + HOUR, now + HOUR)
        for alarm in feed.report.alarms:
            return alarm.cause, f"seed {seed}, hour {hour - FIRST_HOUR}: {alarm.message}"
    return None


@click.command()
@click.option("--months", default=500)
@click.option("--first-seed", default=10_000)
def main(months, first_seed):
    logging.disable()
    alarms = list(filter(None, map(find_first_alarm, range(first_seed, first_seed + months))))
    for _, message in alarms:
        click.echo(message)
    causes = dict(Counter(cause for cause, _ in alarms))
    click.echo(f"{len(alarms)} of {months} months have an alarm: {causes}")


if __name__ == "__main__":
    main()
