"""One bandit's exception, one corrupt record or one restoring partition stops nothing else."""

import time

import pytest
from confluent_kafka import Producer
from service import ONE_ARM, wait_until

from banditstream.kafka.settings import build_producer_settings
from banditstream.kafka.topics import wait_until_read
from banditstream_schemas.keys import hash_key
from banditstream_schemas.versioned import serialize

BROKEN_BANDIT = ONE_ARM.replace("bandits.b", "bandits.x").replace('"a"', '"broken"')
CORRUPT_VALUES = [b"hello", b'{"a": 1}', serialize([1]), b"\xc1", None]


def test_a_bandit_that_cannot_learn_answers_as_if_paused_and_loses_no_sample(service):
    deployment = service(f"{ONE_ARM}\n{BROKEN_BANDIT}", partitions=2)
    deployment.use_seams("break_learning")
    with deployment.start().create_client() as client:
        client.reward(client.decide("x").decision_id, 1)
        deployment.wait_for_problem("`x` answers as if paused; its model raised FloatingPointError")
        assert [client.decide(bandit).source for bandit in "bx"] == ["policy", "paused"]
    assert deployment.get_metric("a", "problems")["model"] == 1
    deployment.read("outcomes", min_count=3)
    deployment.stop("a")
    deployment.use_seams()
    deployment.start()
    wait_until(lambda: deployment.inspect("x").own_evidence == pytest.approx(2, abs=0.01), 10)


def test_a_bandit_that_cannot_decide_answers_with_the_baseline(service):
    deployment = service(f"{ONE_ARM}\n{BROKEN_BANDIT}", partitions=1)
    deployment.use_seams("break_decisions")
    requests = [{"bandit": "x", "id": "1"}, {"bandit": "x", "id": "2", "baseline": "broken"}]
    deployment.start().publish("requests", [*requests, {"bandit": "b", "id": "3"}])
    actions = deployment.read("actions", min_count=2)
    assert {action.id: action.source for action in actions} == {"2": "paused", "3": "policy"}
    [rejection] = deployment.read("rejected", min_count=1)
    assert "since the model of `x` has failed" in rejection.reason


def test_corrupt_records_are_skipped_and_reported(service):
    deployment = service(ONE_ARM, partitions=1).start()
    for topic in ("pool", "forwards", "changelog", "outcomes"):
        for key in (b"stray", b"query"):
            deployment.publish(topic, CORRUPT_VALUES, key=key, partition=0)
        # A changelog record fences the step under way, whose forwards would be counted again.
        assert wait_until_read(deployment.config.kafka, "forwards", timeout=60)
    with deployment.create_client() as client:
        client.reward(client.decide("b").decision_id, 1)
    wait_until(lambda: deployment.inspect("b").own_evidence > 0.99)
    counts = wait_until(lambda: deployment.get_metric("a", "stray_records_total"))
    assert (counts["pool"], counts["forwards"]) == (10, 10)
    assert "skipped offset 0 of forwards partition 0" in deployment.read_log("a")
    deployment.stop("a")
    deployment.start("without-disk")
    assert "of changelog partition 0" in deployment.read_log("without-disk")
    assert "skipped offset 9 of outcomes" in deployment.run("export", "log.parquet").stderr
    deployment.run("rebuild", "b")
    wait_until(lambda: 0.99 < deployment.inspect("b").own_evidence <= 1)


def test_a_record_of_a_later_format_stops_the_worker(service):
    deployment = service(ONE_ARM, partitions=1).start()
    deployment.publish("forwards", [serialize([2, "new"])], partition=0)
    assert deployment.workers.pop("a").wait(60) == 1
    assert "a later release wrote it" in deployment.read_log("a")


def test_a_long_restore_stops_no_other_partition_and_keeps_the_group(service):
    deployment = service(f'{ONE_ARM}\nlevels = ["store"]\nshard_by = "store"', partitions=2)
    stores = {hash_key(f"b/{store}".encode()) % 2: {"store": store} for store in "pqrstuvw"}
    with deployment.start().create_client() as client:
        for _ in range(60):  # More entries than a short restore has.
            client.decide("b", stores[0])
        deployment.stop("a")
        deployment.use_seams("block_restore")
        deployment.spawn_worker("without-disk")
        assert client.decide("b", stores[1], timeout=60).source == "policy"
        assert client.decide("b", stores[0], timeout=5, fallback="a").is_fallback
        assert not deployment.is_ready("without-disk")
        (deployment.directory / "release").touch()
        assert client.decide("b", stores[0], timeout=60).source == "policy"
    wait_until(lambda: deployment.is_ready("without-disk"), 10)


def test_an_open_transaction_is_reported(service):
    deployment = service(ONE_ARM, partitions=1).start()
    kafka = deployment.config.kafka
    producer = Producer(build_producer_settings(kafka) | {"transactional.id": kafka.prefix})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(kafka.topic("requests"), serialize({"bandit": "b", "id": "1"}))
    producer.flush(60)
    problem = f"open transaction blocks {kafka.topic('requests')} partition 0 at offset 0"
    deployment.wait_for_problem(problem)
    assert problem in deployment.read_log("a")
    assert problem in " ".join(deployment.run("status").stdout.split())
    assert deployment.get_metric("a", "problems")["open_transaction"] == 1
    wait_until(lambda: not deployment.is_ready("a"))
    producer.commit_transaction(60)
    deployment.read("actions", min_count=1)
    wait_until(lambda: deployment.is_ready("a") and not deployment.get_status().problems, 10)


def test_a_worker_whose_file_lacks_a_bandit_loses_none_of_its_decisions(service):
    both_bandits = f"{ONE_ARM}\n{BROKEN_BANDIT.replace('= 1', '= 30')}"
    deployment = service(both_bandits, partitions=2).start()
    with deployment.create_client() as client:
        decisions, window_end = client.decide_many([{"bandit": "x"}] * 10), time.time() + 30
        deployment.stop("a")
        deployment.configure(ONE_ARM)
        deployment.spawn_worker("old")
        client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in decisions[:5])
    wait_until(lambda: time.time() > window_end)
    statuses = sorted(outcome.status for outcome in deployment.read("outcomes", min_count=10))
    assert statuses == ["defaulted"] * 5 + ["rewarded"] * 5
    deployment.configure(both_bandits)
    deployment.start("a").wait_for_problem("files differ in bandit `x`")
    wait_until(lambda: deployment.inspect("x").own_evidence == pytest.approx(10, abs=0.01), 10)
