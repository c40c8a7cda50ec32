"""A bandit with a crossed hierarchy, through every command, on two workers and real Kafka."""

import json
import time
from itertools import product

import numpy as np
import pytest
from service import wait_until

from banditstream import Engine
from banditstream.kafka.queries import Inspector

SHELF = """
[bandits.shelf]
levels = ["region", "store"]
crossed = [["category", "brand"]]
action = { min = 1.0, max = 5.0, step = 0.5 }
reward_type = "count"
payoff = "margin"
reward_window = "1s"
half_life = "never"
explore_share = 0.2
"""
STORES = {("east", "s0"): 1.0, ("east", "s1"): 2.0, ("west", "s2"): 0.5, ("west", "s3"): 1.5}
BRANDS = {("juice", "acme"): 200.0, ("juice", "best"): 50.0, ("milk", "cow"): 20.0}
UNSEEN = ("east", "s1", "juice", "acme")
LEVELS = ("region", "store", "category", "brand")
PRICES = (2.0, 2.5, 3.0)
REPEAT_COUNT = 10


def compute_demand(names, price):
    return STORES[names[:2]] * BRANDS[names[2:]] * np.exp(-0.5 * price)


def write_history(path):
    rng, start, lines = np.random.default_rng(0), time.time() - 3600, []
    for _, store, brand, price in product(range(REPEAT_COUNT), STORES, BRANDS, PRICES):
        if (names := (*store, *brand)) != UNSEEN:
            units = rng.poisson(compute_demand(names, price))
            lines.append(f"{start + len(lines):.0f},{','.join(names)},{price},{units}")
    path.write_text("\n".join([f"time,{','.join(LEVELS)},action,reward", *lines]))
    return len(lines)


def run_inspect(deployment, *arguments):
    return json.loads(deployment.run("inspect", "shelf", *arguments, "--json").stdout)


def assert_demand_is_learned(deployment):
    for names, tolerance in {("east", "s1", "milk", "cow"): 0.2, UNSEEN: 0.3}.items():
        report = run_inspect(deployment, *names)
        assert (report["context"], report["crossed"]) == (list(names[:2]), [list(names[2:])])
        mean = report["reward"]["mean"][report["actions"].index(2.5)]
        assert mean == pytest.approx(compute_demand(names, 2.5), rel=tolerance)
        assert report["tried"] == pytest.approx([2.0, 3.0], abs=0.15)
    return True


def test_a_crossed_bandit_is_imported_inspected_rescaled_rebuilt_and_backtested(service):
    deployment = service(SHELF, partitions=2).start("a", "b")
    row_count = write_history(deployment.directory / "sales.csv")
    deployment.run("import", "sales.csv")
    wait_until(lambda: assert_demand_is_learned(deployment))
    assert "The data covers actions from" in deployment.run("inspect", "shelf", *UNSEEN).stdout
    with Inspector(deployment.config) as inspector:
        assert inspector.list_contexts("shelf", (), "", 10, 0) == [("juice",), ("milk",)]
        assert inspector.list_contexts("shelf", (), "acm", 10, 0) == [("juice", "acme")]

    deployment.run("rescale", "--partitions", 3)
    deployment.wait_until_serving()
    wait_until(lambda: assert_demand_is_learned(deployment))

    excluded_count = REPEAT_COUNT * len(STORES) * len(PRICES)
    output = deployment.run("rebuild", "shelf", "--skip-context", "brand=best").stdout
    assert f"from {row_count - excluded_count} outcomes; left out {excluded_count}" in output
    deployment.wait_until_serving()
    wait_until(lambda: assert_demand_is_learned(deployment))
    assert run_inspect(deployment, "category=juice", "brand=best")["own_evidence"] == 0

    contexts = [(*store, *brand) for store, brand in product(STORES, BRANDS)] * 20
    with deployment.create_client() as client:
        for names in contexts:
            decision = client.decide("shelf", dict(zip(LEVELS, names, strict=True)), cost=0.5)
            client.reward(decision.decision_id, round(compute_demand(names, decision.action)))
    deployment.read("outcomes", min_count=row_count + len(contexts))
    deployment.run("export", "log.parquet")
    for source in ((), ("log.parquet",)):
        report = json.loads(deployment.run("backtest", *source, "--json").stdout)
        assert report["candidates"][0]["by_level"].keys() == {"east", "west"}


def test_the_engine_predicts_a_combination_that_it_has_not_seen(service):
    engine = Engine(service(SHELF).config, seed=0)
    combinations = [(*store, *brand) for store, brand in product(STORES, BRANDS)]
    engine.observe(
        {
            "bandit": "shelf",
            "id": str(index),
            "time": 0,
            "context": dict(zip(LEVELS, names, strict=True)),
            "action": price,
            "reward": round(compute_demand(names, price)),
        }
        for index, (names, price) in enumerate(product(combinations, PRICES * REPEAT_COUNT))
        if names != UNSEEN
    )
    engine.fit_prior()
    curve = engine.predict("shelf", dict(zip(LEVELS, UNSEEN, strict=True)), [2.5])
    assert curve.mean[0] == pytest.approx(compute_demand(UNSEEN, 2.5), rel=0.3)
