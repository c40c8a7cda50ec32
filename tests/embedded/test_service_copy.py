"""`Engine.from_service` on real workers."""

import time

import numpy as np
import polars as pl
import pytest
from service import build_pricing_toml, wait_until

from banditstream import ConfigError, Engine
from banditstream.kafka.queries import Inspector
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import UserError

ARMS = """
[bandits.layout]
levels = ["site"]
crossed = [["device"]]
arms = ["a", "b"]
reward_type = "real"
missing_reward = "skip"
reward_window = "1m"
"""
QUERIES = [
    *(("price", path, ()) for path in [(), ("r0",), ("r1", "c1"), ("r1", "c3", "s7"), ("new",)]),
    *(("layout", (site,), ((device,),)) for site, device in [("0", "0"), ("5", "1")]),
]


def generate_traffic(deployment):
    """History, some of it for coarse contexts; and open decisions, some of them rewarded."""
    rng, now, observations = np.random.default_rng(0), time.time(), []
    for index in range(3000):
        store, price = int(rng.integers(24)), rng.integers(10, 61) / 2
        context = {"region": f"r{store % 2}", "city": f"c{store % 4}", "store": f"s{store}"}
        is_sold = rng.random() < 1 / (1 + np.exp((price - 12 - store / 3) / 3))
        context = context if index % 10 else {"region": context["region"]}
        event = {"id": index, "time": now - 60 * index}
        observations += [
            event
            | {"bandit": "price", "context": context, "action": price, "reward": int(is_sold)},
            event
            | {"bandit": "layout", "context": {"site": store, "device": index % 3}}
            | {"action": "ab"[index % 2], "reward": rng.normal(500 + store + index % 6)},
        ]
    with deployment.create_client() as client:
        client.observe(observations)
        context = {"region": "r1", "city": "c3", "store": "s7"}
        decisions = client.decide_many(
            [{"bandit": "price", "context": context, "cost": 4}] * 200, timeout=60
        )
        client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in decisions[:40])
    wait_until(lambda: not any(row.lag for row in deployment.get_status().partitions))


def test_the_copy_agrees_with_inspect_and_causes_no_rebalance(service, tmp_path):
    deployment = service(build_pricing_toml("1h") + ARMS).start("a", "b")
    generate_traffic(deployment)
    deployment.run("pause", "price", "r0")
    logs = {name: deployment.read_log(name) for name in deployment.workers}

    def copy_and_compare():
        time.sleep(2)  # The workers may still be exchanging aggregates and priors.
        engine = Engine.from_service(deployment.path, seed=0)
        with Inspector(deployment.config) as inspector:
            for bandit, path, crossed in QUERIES:
                served = inspector.inspect(bandit, path, {}, None, crossed)
                copied = engine.learners[bandit].inspect(path, {}, None, time.time(), crossed)
                widths = np.subtract(served.reward.high, served.reward.low)
                for field in ("mean", "low", "high"):
                    errors = np.subtract(*(getattr(i.reward, field) for i in (served, copied)))
                    assert np.abs(errors / widths).max() < 0.02
                assert copied.own_evidence == pytest.approx(served.own_evidence, rel=0.02)
        return engine

    engine = wait_until(copy_and_compare, 15)
    for name, log in logs.items():
        assert '"serving' not in deployment.read_log(name).removeprefix(log)
        assert not any(deployment.get_metric(name, "overtaken_total").values())

    frame = pl.DataFrame({"region": ["r0", "r1"], "city": None, "store": None, "cost": 4})
    engine.save(tmp_path / "model.bin")
    decisions = engine.decide_frame("price", frame, now := time.time())
    assert decisions["source"].to_list() == ["paused", "policy"]
    assert decisions.equals(Engine.load(tmp_path / "model.bin").decide_frame("price", frame, now))
    assert len(engine.advance(now + 3600)) == 2

    deployment.close()
    admin = TopicAdmin(deployment.config.kafka)
    partitions = [(t, p) for t, count in admin.get_partition_counts().items() for p in range(count)]
    end_offsets = admin.get_end_offsets(partitions)
    Engine.from_service(deployment.config)
    assert admin.get_end_offsets(partitions) == end_offsets

    deployment.configure(build_pricing_toml("1h", levels=["store"]))
    with pytest.raises(ConfigError, match="has learned with `levels`"):
        Engine.from_service(deployment.path)


def test_a_service_without_topics_is_refused(service):
    with pytest.raises(UserError, match="topic"):
        Engine.from_service(service(ARMS).path)
