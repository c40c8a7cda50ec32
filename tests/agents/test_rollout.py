"""A pricing team's roll-out on real Kafka: import, shadow, 10%, 90%, pause, resume, lift."""

import csv
import json
import signal
import time
from itertools import count

import numpy as np
import pytest
from service import build_pricing_toml, wait_until

BANDIT = build_pricing_toml("3s", levels=["region"])
BASELINE, COST, REGIONS = 24.99, 4.0, ("east", "west")


def compute_demand(price):
    return 1 / (1 + np.exp((price - 16) / 3))


def compute_profit(price):
    return (price - COST) * compute_demand(price)


def test_a_staged_rollout_measures_the_true_lift(service):
    deployment = service(BANDIT + "holdout = 0.9").start("a", "b")
    rng, unit_numbers = np.random.default_rng(0), count()
    served_decisions = []

    def serve_customers(customer_count, **fields):
        """Returns the decisions, which alternate between `REGIONS`."""
        requests = [
            {
                "bandit": "price",
                "context": {"region": REGIONS[n % 2]},
                "unit": f"u{next(unit_numbers)}",
            }
            | {"cost": COST, "baseline": BASELINE, **fields}
            for n in range(customer_count)
        ]
        with deployment.create_client() as client:
            for start in range(0, customer_count, 500):
                batch = client.decide_many(requests[start : start + 500], timeout=60)
                sold = [d for d in batch if rng.random() < compute_demand(d.action)]
                client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in sold)
                served_decisions.extend(batch)
        return served_decisions[-customer_count:]

    def has_evidence(expected):
        assert deployment.inspect("price").own_evidence == pytest.approx(expected, abs=1)
        return True

    def compute_source_fraction(decisions, source):
        return np.mean([decision.source == source for decision in decisions])

    with (deployment.directory / "history.csv").open("w") as file:
        prices = rng.uniform(5, 30, 600).round(2)
        rows = (
            (REGIONS[n % 2], p, int(rng.random() < compute_demand(p))) for n, p in enumerate(prices)
        )
        csv.writer(file).writerows([("region", "action", "reward"), *rows])
    deployment.run("import", "history.csv", "--set", f"time={time.time():.0f}")
    wait_until(lambda: has_evidence(600))

    assert compute_source_fraction(serve_customers(300, shadow=True), "policy") == 1
    assert [o.status for o in deployment.read("outcomes", min_count=900)].count("shadow") == 300
    assert has_evidence(600)

    first_stage_decisions = serve_customers(4000)
    assert compute_source_fraction(first_stage_decisions, "policy") == pytest.approx(0.1, abs=0.02)
    assert all((d.action == BASELINE) == (d.source == "holdout") for d in first_stage_decisions)
    wait_until(lambda: has_evidence(4600))

    deployment.run("pause", "price", "east")
    deployment.configure(BANDIT + "holdout = 0.1")
    for name in "ab":
        assert deployment.stop(name, signal.SIGTERM) == 0
    deployment.start("a", "b")
    paused_decisions = serve_customers(200)
    assert {(d.source, d.action) for d in paused_decisions[::2]} == {("paused", BASELINE)}
    assert compute_source_fraction(paused_decisions[1::2], "paused") == 0
    assert "Paused: price / east" in deployment.run("status").stdout

    deployment.run("resume", "price", "east")
    wait_until(lambda: compute_source_fraction(serve_customers(20), "paused") == 0, timeout=5)
    assert compute_source_fraction(serve_customers(4000), "policy") == pytest.approx(0.9, abs=0.02)
    deployment.run("pause", "price")
    wait_until(lambda: compute_source_fraction(serve_customers(20), "paused") == 1, timeout=5)

    deployment.read("outcomes", min_count=600 + len(served_decisions))
    lift = json.loads(deployment.run("lift", "--json").stdout)["overall"]
    policy_prices = np.array([d.action for d in served_decisions[300:] if d.source == "policy"])
    true_lift = compute_profit(policy_prices).mean() - compute_profit(BASELINE)
    assert lift["verdict"] == "better"
    assert lift["lift"]["low"] < true_lift < lift["lift"]["high"]
    assert lift["lift"]["high"] - lift["lift"]["low"] < true_lift / 2
