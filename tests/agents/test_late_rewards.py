"""Lists, refunds, early learning and feed alarms in the service, through crashes and a rescale."""

import signal

import numpy as np
import polars as pl
import pytest
from service import wait_until

from banditstream import Engine
from banditstream.kafka.outcomes import read_outcomes

BANNER = """
[bandits.banner]
levels = ["region"]
arms = ["a", "b", "c", "d"]
arm_features = { size = { min = 0, max = 10, default = 5 } }
reward_type = "real"
missing_reward = 0
reward_window = 4
revision_window = "1h"
half_life = "never"
prior = { spread = { root = 1, region = 0.5 } }
"""
SALE = """
[bandits.sale]
levels = ["region"]
arms = ["a"]
reward_type = "binary"
reward_window = "1d"

[bandits.orphan]
arms = ["a"]
reward_type = "binary"
reward_window = 1
"""
SIZES = {"a": {"size": 1}, "b": {"size": 9}}


def test_refunds_of_lists_count_once(service):
    deployment, rng = service(BANNER, partitions=2).start("a", "b"), np.random.default_rng(0)
    request = {"bandit": "banner", "count": 3, "arm_features": SIZES}
    with deployment.create_client() as client:
        requests = [request | {"context": {"region": f"r{n % 7}"}} for n in range(100)]
        decisions = client.decide_many(requests, timeout=20)
        amounts = {(d.decision_id, n % 3): rng.uniform(5, 10) for n, d in enumerate(decisions)}
        for (decision_id, position), amount in amounts.items():
            client.reward(decision_id, amount, id="order", position=position)
    deployment.read("outcomes", min_count=300)

    def publish_refunds(keys):
        amounts.update({key: amounts[key] / 2 for key in keys})
        with deployment.create_client() as client:
            for key in keys * 2:
                client.reward(key[0], amounts[key], id="order", position=key[1], replace=True)

    publish_refunds(list(amounts)[:40])
    deployment.stop("a", signal.SIGKILL)
    publish_refunds(list(amounts)[30:60])
    deployment.run("rescale", "--partitions", 5)
    publish_refunds(list(amounts)[50:80])

    def read_final_outcomes():
        outcomes = [
            outcome for batch in read_outcomes(deployment.config.kafka) for outcome in batch
        ]
        assert {(o.decision_id, o.position): o.reward for o in outcomes if o.reward} == amounts
        return outcomes

    outcomes, revisions = wait_until(read_final_outcomes), deployment.read("outcomes")
    ranked_actions = {decision.decision_id: decision.actions for decision in decisions}
    assert [outcome.action for outcome in outcomes] == [
        ranked_actions[o.decision_id][o.position] for o in outcomes
    ]
    assert len(outcomes) == len(revisions) - sum(outcome.revision for outcome in outcomes) == 300
    net_total = sum(o.reward - (o.previous.reward if o.previous else 0) for o in revisions)
    assert net_total == pytest.approx(sum(amounts.values()))
    wait_until(lambda: not any(row.pending for row in deployment.get_status().partitions))

    deployment.run("export", "log.parquet")
    exported = pl.read_parquet(deployment.directory / "log.parquet")
    assert exported["reward"].sum() == pytest.approx(sum(amounts.values()))
    assert sorted(exported["arm_features.size"].drop_nulls().unique()) == [1, 9]

    reference = Engine(deployment.config)
    fields = "bandit", "time", "context", "action", "reward", "position", "arm_features"
    reference.observe(
        {name: getattr(outcome, name) for name in fields} | {"id": str(index)}
        for index, outcome in enumerate(outcomes)
    )
    reference.fit_prior()
    expected = reference.predict("banner", {"region": "r0"}, "abcd").mean

    def check_posterior():
        inspection = deployment.inspect("banner", "r0")
        assert inspection.own_evidence + inspection.borrowed_evidence == pytest.approx(300)
        assert inspection.reward.mean == pytest.approx(expected, abs=0.15)
        return True

    wait_until(check_posterior)
    assert "from 300 outcomes" in deployment.run("rebuild", "banner").stdout
    wait_until(check_posterior)


def test_workers_learn_early_and_report_a_feed_without_rewards(service):
    deployment = service(SALE).start("a", "b")
    with deployment.create_client() as client:
        requests = [{"bandit": "sale", "context": {"region": f"r{n % 8}"}} for n in range(1000)]
        for decision in client.decide_many(requests, timeout=20)[::5]:
            client.reward(decision.decision_id, 1)
        for _ in range(6):
            client.decide_many([{"bandit": "orphan"}] * 1000, timeout=20)

    def check_posterior():
        inspection = deployment.inspect("sale", "r0")
        assert inspection.delay.reward_count == pytest.approx(200, rel=0.01)
        assert inspection.reward.mean == pytest.approx([0.2], abs=0.05)
        return True

    wait_until(lambda: deployment.inspect("sale", "r0").delay)
    wait_until(check_posterior, 90)
    assert "Delay of the bandit's rewards: 25% within" in deployment.run("inspect", "sale").stdout
    wait_until(lambda: deployment.get_status().dead_feeds == ["orphan"])
    assert "Reward feed: `orphan` has had no reward for" in deployment.run("status").stdout
    wait_until(lambda: deployment.inspect("orphan").own_evidence < 0.01)

    deployment.stop("a", signal.SIGKILL)
    deployment.stop("b", signal.SIGKILL)
    deployment.start("c")
    wait_until(check_posterior)
    alarms = deployment.get_metric("c", "reward_feed_alarms")
    assert {labels for labels, count in alarms.items() if count} == {"orphan,never_rewarded"}
