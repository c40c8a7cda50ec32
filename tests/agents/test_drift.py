"""Workers on a real broker follow a persistent level shift, and ignore a transient one."""

import time

import numpy as np
import pytest
from service import wait_until

from banditstream.model.periods import PERIOD_SECONDS

BANDIT = """
[bandits.dose]
levels = ["shop"]
action = { min = 0, max = 1 }
reward_type = "real"
missing_reward = "skip"
reward_window = "30s"
"""
SHOP_COUNT = 12


def test_a_shop_without_samples_follows_a_shift_that_two_workers_observe(service):
    deployment, rng, now = service(BANDIT).start("a", "b"), np.random.default_rng(0), time.time()

    def observe_days(ages_in_days, shops, level_shift):
        with deployment.create_client() as client:
            client.observe(
                {
                    "bandit": "dose",
                    "id": f"{age}-{shop}-{index}",
                    "time": now - age * PERIOD_SECONDS,
                    "context": {"shop": f"s{shop}"},
                    "action": rng.random(),
                    "reward": rng.normal(level_shift + shop / 4),
                }
                for age in ages_in_days
                for shop in shops
                for index in range(60)
            )

    def has_mean_near(expected_mean, min_sample_count):
        inspection = deployment.inspect("dose", "s0")
        assert inspection.own_evidence + inspection.borrowed_evidence > min_sample_count
        return np.mean(inspection.reward.mean) == pytest.approx(expected_mean, abs=0.3)

    observe_days(range(4, 14), range(SHOP_COUNT), 0)
    observe_days([3], range(SHOP_COUNT), -8)
    wait_until(lambda: has_mean_near(0, 6400), 30)
    observe_days(range(3), range(1, SHOP_COUNT), 3)
    wait_until(lambda: has_mean_near(3, 8000), 30)
