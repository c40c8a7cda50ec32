"""Deleted topics, truncated logs and damaged disks replay no input and discard no state."""

import os
import shutil
import signal
import time

import pytest
from broker import Broker
from service import ONE_ARM, build_pricing_toml, wait_until

from banditstream.kafka.topics import TopicAdmin

PRICING = build_pricing_toml("1h", levels=["store"])


def request_decisions(deployment, ids):
    requests = [
        {"bandit": "price", "id": str(id), "context": {"store": f"s{id}"}, "cost": 4} for id in ids
    ]
    with deployment.create_client() as client:
        return client.decide_many(requests, timeout=60)


def count_decisions(deployment):
    return len({action.decision_id for action in deployment.read("actions")})


@pytest.fixture
def stopped(service):
    """A service that has made 20 decisions, which are still pending."""
    deployment = service(PRICING, partitions=2).start()
    deployment.decisions = request_decisions(deployment, range(20))
    wait_until(lambda: not any(row.lag for row in deployment.get_status().partitions))
    assert deployment.stop("a") == 0
    return deployment


def test_a_deleted_changelog_is_refused_and_recovered_from_the_disk(stopped):
    stopped.delete_topic("changelog")
    for command in (["run", "--state", "a"], ["check"], ["status"]):
        result = stopped.run(*command, check=False)
        assert result.returncode == 1
        assert "changelog is missing" in result.stdout + result.stderr
        assert "`banditstream recover`" in result.stdout + result.stderr
    assert "[0, 1]" in stopped.run("recover", check=False).stderr
    stopped.run("recover", "a")
    assert request_decisions(stopped.start("without-disk"), range(20)) == stopped.decisions


def test_a_partition_that_no_disk_has_starts_after_its_old_input(stopped):
    stopped.delete_topic("changelog")
    stopped.run("recover", "--accept-loss")
    request_decisions(stopped.start("without-disk"), range(20, 30))
    assert count_decisions(stopped) == 30


def test_a_deleted_pool_is_refused_and_recovered(stopped):
    stopped.delete_topic("pool")
    assert "pool is missing" in stopped.run("run", "--state", "a", check=False).stderr
    stopped.run("recover")
    assert request_decisions(stopped.start(), range(20)) == stopped.decisions


def test_a_lost_partition_stops_no_other(stopped):
    admin = TopicAdmin(stopped.config.kafka)
    admin.delete_records(
        ("changelog", 0), admin.get_end_offsets([("changelog", 0)])["changelog", 0]
    )
    wait_until(lambda: admin.get_beginning_offsets([("changelog", 0)])["changelog", 0])
    stopped.spawn_worker("a")
    stopped.wait_for_problem("of partition 0")
    wait_until(lambda: stopped.get_metric("a", "partitions") == {"": 1})
    assert stopped.get_metric("a", "problems")["state_lost"] == 1
    assert not stopped.is_ready("a")
    stopped.stop("a")
    stopped.run("recover", "a")
    assert request_decisions(stopped.start("without-disk"), range(20)) == stopped.decisions


@pytest.mark.parametrize("pattern", ["MANIFEST-*", "*.sst"])
def test_corrupt_files_move_to_a_backup_directory(stopped, pattern):
    for path in (stopped.directory / "a").glob(pattern):
        with path.open("r+b") as file:
            file.write(bytes(range(64)))
    assert request_decisions(stopped.start(), range(20)) == stopped.decisions
    assert list(stopped.directory.glob(f"a/backup-*/{pattern}"))


def test_the_state_of_another_service_moves_to_a_backup_directory(stopped):
    stopped.path.write_text(stopped.path.read_text().replace('prefix = "', 'prefix = "other-'))
    stopped.load_config()
    request_decisions(stopped.start(), [100])
    wait_until(lambda: sum(row.pending for row in stopped.get_status().partitions) == 1, 10)
    assert list(stopped.directory.glob("a/backup-*/*.sst"))


def test_a_deleted_input_topic_is_reported_and_never_created_by_the_broker(service):
    deployment = service(ONE_ARM.replace("= 1", "= 5"), partitions=1).start()
    with deployment.create_client() as client:
        for _ in range(3):
            client.reward(client.decide("b").decision_id, 1)
    deployment.read("outcomes", min_count=3)
    deployment.delete_topic("rewards")
    wait_until(lambda: "rewards was deleted" in deployment.read_log("a"))
    time.sleep(3)  # Longer than the interval of metadata requests.
    assert not deployment.is_ready("a")
    assert TopicAdmin(deployment.config.kafka).get_partition_counts()["rewards"] == 0
    deployment.stop("a")
    with deployment.start().create_client() as client:
        client.reward(client.decide("b").decision_id, 1)
    assert [outcome.status for outcome in deployment.read("outcomes", min_count=4)] == [
        "rewarded"
    ] * 4


def test_decisions_survive_a_broker_that_loses_its_last_batches(kafka_tools, service, tmp_path):
    """As after a power loss with one replica: every log of the service ends early."""
    with Broker(tmp_path / "kafka") as broker:
        deployment = service(PRICING, partitions=1, brokers=broker.address).start()
        with deployment.create_client() as client:

            def request_decision(id):
                fields = {"id": str(id), "cost": 4, "timeout": 90, "fallback": 9.0}
                return client.decide("price", {"store": "s"}, **fields)

            decisions = list(map(request_decision, range(5)))
            logs = list(broker.log_directory.glob(f"{deployment.config.kafka.prefix}.*/*.log"))
            sizes = {path: path.stat().st_size for path in logs}
            decisions += map(request_decision, range(5, 10))
            broker.stop()
            for path, size in sizes.items():
                os.truncate(path, size)
            broker.start()

            assert not request_decision(10).is_fallback
            assert list(map(request_decision, range(10))) == decisions
        assert "Kafka lost offsets 5 to 9 after they were read" in deployment.read_log("a")
        wait_until(lambda: deployment.is_ready("a"))
        deployment.stop("a", signal.SIGKILL)
        shutil.rmtree(deployment.directory / "a")
        deployment.start()
        wait_until(lambda: [row.pending for row in deployment.get_status().partitions] == [11], 10)
        assert count_decisions(deployment) == 11
