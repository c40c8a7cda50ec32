"""Two workers and eight partitions learn what one engine does, from public sales data."""

import csv
import json
from functools import partial

import pytest
from service import posteriors_match, wait_until

from banditstream import Engine
from banditstream.kafka.queries import Inspector

CHEESE = """
[bandits.cheese]
levels = ["market", "chain"]
action = { min = 1.3, max = 4.7, step = 0.1 }
reward_type = "positive"
missing_reward = "skip"
payoff = "margin"
reward_window = "7d"
half_life = "never"
prior = { kernel = "rbf", length_scale = 0.4, spread = { root = 2.0, market = 1.5, chain = 2.0 } }
"""


def test_imported_sales_give_the_same_posteriors_as_one_engine(service, shared_data):
    deployment = service(CHEESE, partitions=8).start("a", "b")
    column_mappings = ("market,chain=RETAILER", "action=PRICE", "reward=VOLUME")
    import_arguments = ["import", shared_data / "cheese.csv", "--set", "time=2026-11-01"]
    for _ in range(2):
        deployment.run(
            *import_arguments,
            *(word for column in column_mappings for word in ("--column", column)),
        )

    engine, accounts, history = Engine(deployment.config), set(), []
    with (shared_data / "cheese.csv").open() as file:
        for row_index, row in enumerate(csv.DictReader(file)):
            accounts.add(path := tuple(row["RETAILER"].split(" - ")))
            context = dict(zip(("market", "chain"), path, strict=True))
            sale = {"action": float(row["PRICE"]), "reward": float(row["VOLUME"]), "time": 0}
            history.append({"bandit": "cheese", "id": str(row_index), "context": context, **sale})
    engine.observe(history)
    assert len(deployment.read("outcomes")) == len(history) == 5555

    with Inspector(deployment.config) as inspector:
        compare_posteriors = partial(posteriors_match, inspector, engine, "cheese", rtol=1e-6)
        for path in sorted({account[:depth] for account in accounts for depth in range(3)}):
            wait_until(partial(compare_posteriors, path), 20)
        # Eight new contexts hash to partitions that get the market's data only from `pool`.
        for number in range(8):
            new_context = compare_posteriors(("CHICAGO", f"NEW {number}"))
            assert (new_context.own_evidence, new_context.borrowed_evidence) == pytest.approx(
                (0, 5555)
            )

    output = deployment.run("inspect", "cheese", "CHICAGO", "JEWEL", "--cost", 1.5).stdout
    assert "Expected reward, with 90% interval" in output
    assert "Best action" in output
    inspection = json.loads(
        deployment.run("inspect", "cheese", "market=CHICAGO", "chain=JEWEL", "--json").stdout
    )
    volume_by_price = dict(zip(inspection["actions"], inspection["reward"]["mean"], strict=True))
    assert volume_by_price[2.2] > 1.5 * volume_by_price[3.2]

    with deployment.create_client() as client:
        for market, chain in (*accounts, ("CHICAGO", "NEW")):
            decision = client.decide("cheese", {"market": market, "chain": chain}, cost=1.5)
            assert decision.action in volume_by_price and decision.action >= 1.5
