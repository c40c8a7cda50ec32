"""`backup` and `restore`, on real Kafka."""

import threading
import time
from collections import Counter
from itertools import count

import numpy as np
import pytest
from loopback_servers import SchemaRegistry
from service import FIXED_PRIOR, ONE_ARM, Killed, kill_at_call, posteriors_match, wait_until

from banditstream import Engine
from banditstream.kafka import restore
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.outcomes import get_retention_start, read_outcomes
from banditstream.kafka.producer import RecordBatch, RecordProducer
from banditstream.kafka.queries import Inspector
from banditstream.kafka.records import (
    Checkpoint,
    RepartitionBatch,
    SourceRecord,
    build_checkpoint_key,
)
from banditstream.kafka.topics import TopicAdmin, wait_until_read
from banditstream.operations import backup_format, restoration
from banditstream.operations.consistent_cut import ConsistentCut, read_forwards
from banditstream.state.temporary_store import open_temporary_store
from banditstream_schemas import Observation, Request
from banditstream_schemas.keys import format_decision_ids, hash_key
from banditstream_schemas.local_decisions import DECISIONS_KEY, DecisionRecord, LocalDecision
from banditstream_schemas.observations import COLUMNS_KEY, ObservationColumns
from banditstream_schemas.versioned import serialize

DOSE = f"""
[bandits.dose]
levels = ["region", "city", "store"]
action = {{ min = 0, max = 10, step = 1 }}
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
revision_window = "1h"
half_life = "never"
detect_changes = false
holdout = 0.3
{FIXED_PRIOR}
"""
PATHS = [(), ("r0",), ("r1", "c4"), ("r2", "c5", "s1"), ("r2", "new")]


def build_context(number):
    return {"region": f"r{number % 3}", "city": f"c{number % 7}", "store": f"s{number % 2}"}


def build_observation(number):
    fields = {"bandit": "dose", "id": f"h{number}", "time": 1e9, "context": build_context(number)}
    return fields | {"action": number % 11, "reward": number % 5}


def build_local_decision(request_id):
    """Its decision id, and the record that a `LocalClient` would publish."""
    now, key_hash = time.time(), hash_key(f"b/{request_id}".encode())
    request = serialize(Request("b", request_id))
    decision = LocalDecision(request, "ab", now, key_hash, "v", ["a"], [1.0], "policy", 0.0)
    (decision_id,) = format_decision_ids("b", now, [key_hash], [request_id], "ab")
    return decision_id, serialize(DecisionRecord("ab", 0, [serialize(decision)]))


def list_outcomes(deployment):
    """Every revision, as the commands read them."""
    batches = read_outcomes(deployment.config.kafka, all_revisions=True)
    return [outcome for batch in batches for outcome in batch]


def count_results(deployment):
    return Counter((o.id, o.revision, o.reward) for o in list_outcomes(deployment))


def wait_until_processed(deployment):
    assert wait_until_read(deployment.config.kafka, "rewards", 60)


def test_a_backup_under_load_restores_onto_half_the_partitions(service, tmp_path):
    source, rng = service(DOSE).start("a", "b"), np.random.default_rng(0)
    requests = [
        {"bandit": "dose", "id": str(n), "context": build_context(n)}
        | {"unit": f"u{n // 2}", "baseline": 2}
        for n in range(1500)
    ]
    with source.create_client() as client:
        decisions = client.decide_many(requests, timeout=60)
    source.invoke("pause", "dose", "r1")
    source.invoke("resume", "dose", "r1", "c4")
    rewards = [{"decision_id": d.decision_id, "reward": rng.normal(d.action)} for d in decisions]

    # Events without keys reach any partition, so forwards are always in flight.
    sent_events, is_stopped = [], threading.Event()

    def generate_load():
        for step in count():
            events = [*rewards[:1200][step * 20 :][:20]]
            events += map(build_observation, range(step * 20, step * 20 + 20))
            source.publish("requests", [{"bandit": "dose", "id": f"load{step}", "baseline": 2}])
            source.publish("rewards", events)
            sent_events.extend(events)
            if is_stopped.wait(0.02):
                return

    (load_thread := threading.Thread(target=generate_load)).start()
    try:
        wait_until(lambda: len(sent_events) >= 400)
        sent_count = len(sent_events)
        source.invoke("backup", tmp_path / "copy")
        assert len(sent_events) > sent_count
    finally:
        is_stopped.set()
        load_thread.join()

    target = service(DOSE, name="target", partitions=2)
    assert "has 2 partitions" in target.invoke("restore", tmp_path / "copy")
    wait_until_processed(target.start())
    ids = {outcome.decision_id or outcome.id for outcome in list_outcomes(target)}
    assert {event.get("decision_id") or event["id"] for event in sent_events[:sent_count]} <= ids

    # Both get every event, so an event that the backup lost or duplicated makes them differ.
    refunds = [reward | {"reward": 0, "replace": True} for reward in rewards[:50]]
    for deployment in (source, target):
        for events in ([*sent_events, *rewards[:1400]], refunds):
            deployment.publish("rewards", events)
            wait_until_processed(deployment)
    assert count_results(target) == count_results(source)
    assert max(count_results(target).values()) == 1
    assert target.read("rejected") == []

    def assert_equal_posteriors(path):
        actual, expected = (deployment.inspect("dose", *path) for deployment in (target, source))
        assert actual.own_evidence == pytest.approx(expected.own_evidence)
        assert actual.reward.low == pytest.approx(expected.reward.low, abs=1e-6)
        assert actual.reward.high == pytest.approx(expected.reward.high, abs=1e-6)
        return True

    for path in PATHS:
        wait_until(lambda path=path: assert_equal_posteriors(path), 20)
    actual, expected = (deployment.read_lift("dose") for deployment in (target, source))
    del actual["looks"], expected["looks"]  # They depend on when each got the later rewards.
    assert actual == expected and actual["overall"]["holdout_units"] > 100

    with target.create_client() as client:
        assert client.decide_many(requests[1400:]) == decisions[1400:]
        contexts = [{"region": "r1", "city": city} for city in ("c3", "c4")]
        is_paused = [client.decide("dose", c, baseline=2).source == "paused" for c in contexts]
        assert is_paused == [True, False]
        refreshed = client.decide("dose", build_context(1499), unit="u749", baseline=2)
        assert refreshed.decision_id == decisions[1499].decision_id


def test_unproduced_outcomes_and_unread_input_restore_under_another_registry(service, tmp_path):
    bandit = ONE_ARM.replace("= 1", '= 5\nmissing_reward = "skip"')
    with SchemaRegistry() as old_registry, SchemaRegistry() as new_registry:
        new_registry.encode_with_own_schema({"id": "long"}, {"id": 1}, "shifts-the-ids")
        source, target = (
            service(bandit, name=name, partitions=partitions, kafka=registry.build_avro_settings())
            for name, partitions, registry in (("old", 2, old_registry), ("new", 3, new_registry))
        )
        source.use_seams("exit_before_outcomes")
        with source.start().create_client() as client:
            # This reward arrives before its local decision, and is buffered in the state.
            local_id, local_record = build_local_decision("5")
            client.reward(local_id, 1)
            client.flush()
            wait_until_processed(source)
            first_decision, *other_decisions = client.decide_many(
                [{"bandit": "b", "id": n} for n in "123"]
            )
            window_end = time.time() + 5
            client.reward(first_decision.decision_id, 1)
            assert source.workers.pop("a").wait(60) == 1
            client.reward_many({"decision_id": d.decision_id, "reward": 0} for d in other_decisions)
        history = Observation(bandit="b", id="4", time=1e9, action="a", reward=1)
        source.publish("rewards", [history, b"malformed"])
        source.publish("rewards", [local_record] * 2, key=DECISIONS_KEY)
        assert source.read("outcomes") == []
        assert "outcomes: 1; unread events: 5" in source.invoke("backup", tmp_path / "copy")
        assert old_registry.PASSWORD not in (tmp_path / "copy" / "manifest.json").read_text()

        old_registry.failure = (503, b"unavailable")
        time.sleep(max(window_end - time.time(), 0))  # The rewards precede `window_end`.
        target.invoke("restore", tmp_path / "copy")
        target.start().read("outcomes", min_count=5)
        assert count_results(target) == Counter(
            [("1", 0, 1), ("2", 0, 0), ("3", 0, 0), ("4", 0, 1), ("5", 0, 1)]
        )
        wait_until(lambda: target.inspect("b").own_evidence == pytest.approx(4, abs=0.01), 10)


def test_a_cut_includes_the_sending_of_every_forward_that_it_has_received(service, monkeypatch):
    config = service(ONE_ARM, partitions=2).config
    (admin := TopicAdmin(config.kafka)).create_topics(config)

    def commit(partition, checkpoint, outputs=()):
        changelog.store.write({build_checkpoint_key(partition): serialize(checkpoint)})
        changelog.commit({partition: list(outputs)})

    with open_temporary_store() as store:
        changelog = Changelog(admin, store, RecordProducer(config.kafka))
        changelog.restore([0, 1])
        for sequences in ([1], [2, 3], [4]):
            forwards = [
                serialize(RepartitionBatch(0, n, [SourceRecord("rewards", 0, n, 0.0, b"")]))
                for n in sequences
            ]
            commit(0, Checkpoint(sequence=sequences[-1]), [RecordBatch("forwards", 1, forwards)])
        commit(1, Checkpoint(positions={"forwards": 2}, forwards_received={0: 2}))

    # Partition 0's end offset was read when it had one entry.
    first_ranges, get_retained_offsets = [{0: range(1), 1: range(1)}], restore.get_retained_offsets
    monkeypatch.setattr(
        restore,
        "get_retained_offsets",
        lambda *arguments: first_ranges.pop() if first_ranges else get_retained_offsets(*arguments),
    )
    with open_temporary_store() as store:
        cut = ConsistentCut(admin, store)
        assert [source.offset for source in cut.read_forwarded_events()] == [3]


def test_both_commands_can_be_killed_and_refuse_to_overwrite(service, tmp_path, monkeypatch):
    source, directory = service(DOSE, partitions=2).start(), tmp_path / "copy"
    history = [Observation(**build_observation(number)) for number in range(300)]
    source.publish("rewards", history[:200])
    source.read("outcomes", min_count=200)
    source.stop("a")
    source.publish("rewards", [ObservationColumns.from_events(history[200:])], key=COLUMNS_KEY)
    admin = TopicAdmin(source.config.kafka)
    admin.delete_records(("outcomes", 0), 1)
    retention_start = wait_until(lambda: get_retention_start(source.config.kafka))
    target = service(DOSE, name="target", partitions=3)

    monkeypatch.setattr(backup_format, "_MAX_BATCH_BYTES", 10_000)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at_call(patch, backup_format.BackupWriter, "write_manifest", 1)
        source.invoke("backup", directory)
    assert "no complete backup" in target.invoke("restore", directory, exit_code=1)
    source.invoke("backup", directory)
    assert "already holds a backup" in source.invoke("backup", directory, exit_code=1)
    assert "name a new directory" in source.invoke("backup", tmp_path, exit_code=1)
    assert "these topics hold data" in source.invoke("restore", directory, exit_code=1)
    target.configure(DOSE.replace("max = 10", "max = 20"))
    assert "`action`" in target.invoke("restore", directory, exit_code=1)
    target.configure(DOSE)

    for owner, name, call_number in (
        (Changelog, "commit", 4),
        (RecordProducer, "send_batches", 12),
        (restoration, "_publish_settings", 1),
    ):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            kill_at_call(patch, owner, name, call_number)
            target.invoke("restore", directory)
    target.spawn_worker("a")
    wait_until(lambda: "waiting for `banditstream restore" in target.read_log("a"))
    target.invoke("restore", directory)
    assert "these topics hold data" in target.invoke("restore", directory, exit_code=1)

    target.publish("rewards", history)
    wait_until_processed(target)
    assert len(list(target.read_records("outcomes"))) == 299
    engine = Engine(target.config)
    engine.observe(history)
    with Inspector(target.config) as inspector:
        for path in PATHS:
            posteriors_match(inspector, engine, "dose", path, atol=1e-6)
    assert get_retention_start(target.config.kafka) == retention_start
    assert "retention has removed" in target.invoke("rebuild", "dose", exit_code=1)

    manifest = (directory / "manifest.json").read_text()
    (directory / "state.zst").write_bytes((directory / "state.zst").read_bytes()[:-1])
    for text, message in (
        (manifest, "state.zst is corrupt"),
        (manifest[:50], "manifest.json is corrupt"),
        ('{"format": 2}', "is in format 2"),
    ):
        (directory / "manifest.json").write_text(text)
        assert message in target.invoke("restore", directory, exit_code=1)


def test_forwards_after_expired_ones_are_read(service, caplog):
    deployment, key = service(ONE_ARM), ("forwards", 0)
    admin = TopicAdmin(deployment.config.kafka)
    admin.create_topics(deployment.config)
    batches = [RepartitionBatch(1, sequence, []) for sequence in range(3)]
    deployment.publish("forwards", map(serialize, batches), partition=0)
    admin.delete_records(key, 1)
    wait_until(lambda: admin.get_beginning_offsets([key])[key] == 1)
    assert list(read_forwards(admin, key, 3, Checkpoint())) == batches[1:]
    assert "offsets 0 to 0 expired" in caplog.text
