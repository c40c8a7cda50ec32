"""`rebuild` after a concurrent command, a lost pool, a lost changelog or `retire`."""

import json
import time

import pytest
from service import ONE_ARM, Killed, kill_at_call

from banditstream import Engine
from banditstream.kafka.global_records import PartitionMap, deserialize_global_record
from banditstream.kafka.global_store import open_global_store
from banditstream.kafka.topics import TopicAdmin, wait_until_read
from banditstream.operations import bandit_migration
from banditstream.operations.bandit_migration import MigrationCoordinator
from banditstream.operations.migration import open_migration
from banditstream_agents.registration import register_service
from banditstream_schemas import UserError

DOSE = """
[bandits.dose]
levels = ["region", "store"]
arms = ["low", "high"]
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
half_life = "never"
"""
ROW_COUNT = 20


def test_the_later_of_two_simultaneous_commands_changes_nothing(service, monkeypatch):
    deployment = service(DOSE + ONE_ARM, partitions=1)
    config, admin = deployment.config, TopicAdmin(deployment.config.kafka)
    admin.create_topics(config)
    with open_global_store(admin) as global_store:
        register_service(global_store, config)
    with open_migration(config, "first") as first, open_migration(config, "second") as second:
        publish = second.global_store.publish

        def publish_after_first(record):
            """`second` has already found the partition map unchanged."""
            monkeypatch.undo()
            first.update_partition_map(active_migration="first")
            first.global_store.catch_up()
            publish(record)

        monkeypatch.setattr(second.global_store, "publish", publish_after_first)
        with pytest.raises(UserError, match="another command"):
            second.update_partition_map(active_migration="second")
        first.global_store.require_same_partition_map(first.partition_map)
    records = [
        deserialize_global_record(r.key(), r.value())[1] for r in deployment.read_records("pool")
    ]
    # Compaction keeps only the last record.
    assert [r for r in records if isinstance(r, PartitionMap)][-1] == first.partition_map


def import_history(deployment):
    """Returns the command's JSON output."""
    path = deployment.directory / "history.csv"
    rows = [f"2026-01-01,r,s{n},low,1" for n in range(ROW_COUNT)]
    path.write_text("\n".join(["time,region,store,action,reward", *rows]))
    return json.loads(deployment.invoke("import", path, "--bandit", "dose", "--json"))


def count_samples(deployment):
    learner = Engine.from_service(deployment.config).learners["dose"]
    return round(learner.measure_evidence(time.time()))


@pytest.fixture
def stopped(service, monkeypatch):
    """A service that has learned the history. Commands do not wait for its heartbeats to expire."""
    deployment = service(DOSE + ONE_ARM, partitions=2).start()
    assert import_history(deployment)["learned"]
    deployment.stop("a")
    monkeypatch.setattr(bandit_migration, "HEARTBEAT_TIMEOUT_SECONDS", 0)
    return deployment


def interrupt_rebuild(deployment, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at_call(patch, MigrationCoordinator, "write_records", 1)
        deployment.invoke("rebuild", "dose")


def assert_commands_refused(deployment):
    for command in (["backup", deployment.directory / "backup"], ["rebuild", "b"]):
        output = deployment.invoke(*command, exit_code=1)
        assert "`banditstream rebuild dose` is unfinished" in output


def test_a_recovered_pool_names_the_interrupted_rebuild(stopped, monkeypatch):
    interrupt_rebuild(stopped, monkeypatch)
    stopped.delete_topic("pool")
    stopped.invoke("recover")

    assert_commands_refused(stopped)
    assert not import_history(stopped.start())["learned"]
    stopped.stop("a")
    stopped.invoke("rebuild", "dose")
    assert count_samples(stopped) == ROW_COUNT


def test_a_truncated_pool_lets_no_command_use_a_half_written_model(stopped, monkeypatch):
    interrupt_rebuild(stopped, monkeypatch)
    with open_migration(stopped.config, "banditstream rebuild dose") as migration:
        migration.update_partition_map(active_migration=None, bandit_migration=None)

    assert_commands_refused(stopped)
    monkeypatch.undo()
    stopped.start()
    assert_commands_refused(stopped)
    stopped.invoke("rebuild", "dose")
    assert count_samples(stopped) == ROW_COUNT


def test_a_withdrawal_never_precedes_its_deferred_outcome(service, monkeypatch):
    bandit = DOSE.replace('"real"', '"binary"') + 'revision_window = "1h"'
    source = service(bandit, partitions=1).start()
    erase_records = MigrationCoordinator.erase_records

    def defer_and_erase(coordinator, kinds):
        client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in decisions)
        source.read("outcomes", min_count=len(decisions))
        source.stop("a")
        monkeypatch.setattr(bandit_migration, "HEARTBEAT_TIMEOUT_SECONDS", 0)
        erase_records(coordinator, kinds)

    monkeypatch.setattr(MigrationCoordinator, "erase_records", defer_and_erase)
    with source.create_client() as client:
        contexts = [{"region": "r", "store": f"s{n}"} for n in range(ROW_COUNT)]
        decisions = client.decide_many({"bandit": "dose", "context": c} for c in contexts)
        source.invoke("rebuild", "dose")

    assert "deferred" in source.invoke("rescale", "--partitions", 2, exit_code=1)
    source.invoke("backup", directory := source.directory / "backup")
    target = service(bandit, name="target", partitions=2)
    target.invoke("restore", directory)
    withdrawal = {"shown": False, "replace": True}
    with target.create_client() as client:
        client.reward_many(withdrawal | {"decision_id": d.decision_id} for d in decisions[5:])
    target.start().read("outcomes", min_count=2 * ROW_COUNT - 5)
    assert wait_until_read(target.config.kafka, "rewards", 60)
    assert count_samples(target) == 5


def test_a_rebuild_restores_the_observation_ids_of_a_lost_changelog(stopped):
    stopped.delete_topic("changelog")
    stopped.invoke("recover", "--accept-loss")
    stopped.invoke("rebuild", "dose")
    assert import_history(stopped.start("without-disk"))["learned"]
    assert count_samples(stopped) == ROW_COUNT


@pytest.mark.parametrize("steps", [("import", "rebuild"), ("rebuild", "import")], ids="-".join)
def test_a_retired_bandit_that_returns_with_another_key_counts_each_row_once(stopped, steps):
    stopped.invoke("retire", "dose")
    stopped.configure(f'{DOSE}shard_by = "region"\n{ONE_ARM}')
    stopped.start()
    for step in steps:
        if step == "import":
            assert import_history(stopped)["learned"]
        else:
            stopped.stop("a")
            stopped.invoke("rebuild", "dose")
            stopped.start()
        assert count_samples(stopped) == ROW_COUNT
