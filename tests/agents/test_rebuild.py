import time

import numpy as np
import pytest
from service import FIXED_PRIOR, wait_until

from banditstream import Engine
from banditstream.kafka.records import RepartitionBatch, SourceRecord
from banditstream.kafka.topics import TopicAdmin, wait_until_read
from banditstream_schemas.versioned import serialize

BANDIT = f"""
[bandits.dose]
levels = ["region", "city", "store"]
action = {{ min = 0, max = 10, step = 1 }}
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
half_life = "never"
{FIXED_PRIOR}
"""
# Another range, one level fewer, and so another Kafka key.
CHANGED_BANDIT = (
    BANDIT.replace("max = 10", "max = 20")
    .replace('"city", "store"]', '"city"]\nshard_by = "region"')
    .replace(", store = 0.3", "")
)


def build_context(number):
    return {"region": f"r{number % 3}", "city": f"c{number % 7}", "store": f"s{number % 2}"}


def test_rebuild_applies_new_settings_and_excludes_skipped_outcomes(service):
    deployment, rng = service(BANDIT).start(), np.random.default_rng(0)
    history = [
        {"bandit": "dose", "id": f"h{n}", "time": 86_400 * n, "context": build_context(n)}
        | {"action": n % 11, "reward": rng.normal(n % 11)}
        for n in range(60)
    ]
    with deployment.create_client() as client:
        client.observe(history)
        decisions = client.decide_many(
            [{"bandit": "dose", "context": build_context(n)} for n in range(40)]
        )
        for decision in decisions[:20]:
            client.reward(decision.decision_id, decision.action)
    deployment.read("outcomes", min_count=80)

    deployment.configure(CHANGED_BANDIT)
    skip_options = [
        "--skip-from",
        "1970-01-11",
        "--skip-to",
        "1970-02-10",
        "--skip-context",
        "region=r0",
    ]
    assert (
        "from 70 outcomes; left out 10" in deployment.run("rebuild", "dose", *skip_options).stdout
    )

    # Decisions made before the rebuild update the model after it, on their new partitions.
    with deployment.create_client() as client:
        for decision in decisions[20:]:
            client.reward(decision.decision_id, decision.action)
    expected_rows = [row for n, row in enumerate(history) if not (10 <= n < 40 and n % 3 == 0)]
    expected_rows += [
        {"bandit": "dose", "id": d.id, "time": 0, "context": build_context(n)}
        | {"action": d.action, "reward": d.action}
        for n, d in enumerate(decisions)
    ]
    for row in expected_rows:
        del row["context"]["store"]
    engine = Engine(deployment.config)
    engine.observe(expected_rows)

    def matches_engine(*path):
        expected = engine.learners["dose"].inspect(path, {}, None, time.time())
        served = deployment.inspect("dose", *path)
        assert served.own_evidence == pytest.approx(expected.own_evidence)
        assert served.reward.high == pytest.approx(expected.reward.high, abs=1e-6)
        return True

    for path in [(), ("r0",), ("r1", "c4"), ("r2", "new")]:
        wait_until(lambda path=path: matches_engine(*path), 20)

    deployment.configure(CHANGED_BANDIT.replace('"real"', '"binary"'))
    assert (
        "outcomes do not fit (`reward` must be 0 or 1"
        in deployment.run("rebuild", "dose", check=False).stderr
    )
    deployment.configure(CHANGED_BANDIT)
    admin = TopicAdmin(deployment.config.kafka)
    topic_partition, end_offset = max(
        admin.get_end_offsets(("outcomes", p) for p in range(4)).items(), key=lambda item: item[1]
    )
    admin.delete_records(topic_partition, end_offset)
    wait_until(lambda: admin.get_beginning_offsets([topic_partition])[topic_partition])
    assert "retention has removed" in deployment.run("rebuild", "dose", check=False).stderr
    assert (
        f"from {100 - end_offset} outcomes" in deployment.run("rebuild", "dose", "--partial").stdout
    )


def test_repeats_still_count_once_after_a_rebuild_changes_the_key(service):
    deployment = service(BANDIT).start()
    requests = [{"bandit": "dose", "id": str(n), "context": build_context(n)} for n in range(40)]
    history = [request | {"time": 0, "action": 1, "reward": 1} for request in requests]
    with deployment.create_client() as client:
        client.observe(history)
        decisions = client.decide_many(requests)
    outcomes = deployment.read("outcomes", min_count=40)
    deployment.stop("a")
    # An earlier rebuild may leave an unread forward with an outcome and a new observation.
    outcome_record = SourceRecord("outcomes", 0, -1, 0.0, deployment.codec.encode(outcomes[0]))
    observation_record = SourceRecord(
        "rewards", 0, 0, 0.0, deployment.codec.encode(history[0] | {"id": "news"})
    )
    deployment.publish(
        "forwards",
        [
            serialize(
                RepartitionBatch(source=9, sequence=1, inputs=[outcome_record, observation_record])
            )
        ],
    )

    deployment.configure(BANDIT + 'shard_by = "region"')
    deployment.run("rebuild", "dose")
    with deployment.start().create_client() as client:
        client.observe(history)
        assert client.decide_many(requests) == decisions
        client.reward_many(
            {"decision_id": decision.decision_id, "reward": 1} for decision in decisions
        )
    assert wait_until_read(deployment.config.kafka, "rewards", 30)
    assert len(deployment.read("outcomes")) == 81
    wait_until(lambda: deployment.inspect("dose").own_evidence == pytest.approx(81), 10)
