"""A rebuild is held at each kind of operation, while events of both bandits arrive."""

from collections import Counter
from itertools import count

import pytest
from service import COUNTRIES, ONE_ARM, STORES, Killed, posteriors_match, wait_until

from banditstream import Engine
from banditstream.kafka.deferred_events import DeferredEvents, Queue
from banditstream.kafka.migration_records import (
    BanditMigration,
    ConvertPages,
    DeleteRange,
    MigrationSlice,
    WriteRecords,
)
from banditstream.kafka.queries import Inspector
from banditstream.kafka.records import SLICE_EVENT_COUNT, Checkpoint, RepartitionBatch, SourceRecord
from banditstream.kafka.topics import wait_until_read
from banditstream.operations import bandit_migration
from banditstream.operations.backup_format import BackupReader, InputBatch
from banditstream.operations.bandit_migration import MigrationCoordinator
from banditstream.operations.slice_processor import SliceProcessor
from banditstream.state.store import NODE, MemoryStore, Shard, build_prefix
from banditstream_schemas.versioned import serialize

REVISABLE_STORES, REVISABLE_COUNTRIES = (
    f'{settings}revision_window = "1h"\n' for settings in (STORES, COUNTRIES)
)
DECISION_COUNT = 5 * SLICE_EVENT_COUNT // 2  # Over one slice on each of two partitions.


def build_row(id, number, action, reward):
    context = {"country": "us", "store": f"s{number % 20}"}
    row = {"bandit": "dose", "id": id, "time": 0, "context": context}
    return row | {"action": action, "reward": reward}


def test_a_held_rebuild_stops_no_other_bandit_and_counts_each_event_once(service, monkeypatch):
    deployment = service(REVISABLE_STORES + ONE_ARM, partitions=2).start()
    kafka = deployment.config.kafka
    history = [build_row(f"h{n}", n, n % 11, n % 3) for n in range(40)]
    requests = [
        {"bandit": "dose", "id": str(n), "context": {"store": f"s{n % 20}"}}
        for n in range(DECISION_COUNT)
    ]
    with deployment.create_client() as client:
        client.observe(row | {"context": {"store": row["context"]["store"]}} for row in history)
        decisions = client.decide_many(requests, timeout=60)
    outcome = deployment.read("outcomes", min_count=len(history))[0]
    in_flight = SourceRecord("outcomes", 0, -1, 0.0, deployment.codec.encode(outcome))
    deployment.configure(REVISABLE_COUNTRIES + ONE_ARM)
    retries = [r | {"context": {"country": "us"} | r["context"]} for r in requests[-200:]]
    rewards, rounds, held_kinds = {}, count(), []

    def send_events(client):
        """Rewards, revisions, new and repeated observations, and an outcome already relearned."""
        start = 10 * next(rounds)
        for index in range(max(start - 5, 0), start + 10):
            decision_id = decisions[index].decision_id
            client.reward(decision_id, start % 7, id="order", replace=index in rewards)
            rewards[index] = start % 7
        history.extend(build_row(f"o{n}", n, n % 11, n % 3) for n in range(start, start + 5))
        client.observe(history[:5] + history[-10:])
        client.flush()
        deployment.publish("forwards", [serialize(RepartitionBatch(9, start + 1, [in_flight]))])
        assert wait_until_read(kafka, "rewards", 60)

    apply_operations = MigrationCoordinator._apply_operations

    def hold_and_apply(coordinator, operations):
        kind = type(next(iter(operations.values())))
        if held_kinds[-1:] != [kind]:
            held_kinds.append(kind)
            if deployment.workers:
                deployment.publish("requests", retries)
                send_events(client)
                assert client.decide("b", timeout=60).source == "policy"
        apply_operations(coordinator, operations)
        if held_kinds == [DeleteRange, WriteRecords]:
            raise Killed
        if kind is ConvertPages and deployment.workers:
            deployment.stop("a")  # The command continues the scan in its place.

    monkeypatch.setattr(MigrationCoordinator, "_apply_operations", hold_and_apply)
    monkeypatch.setattr(bandit_migration, "HEARTBEAT_TIMEOUT_SECONDS", 4)
    with deployment.create_client() as client:
        with pytest.raises(Killed):
            deployment.invoke("rebuild", "dose", "--set", "country=us")
        assert client.decide("b", timeout=60).source == "policy"
        assert "`dose` has no model" in deployment.invoke("check", exit_code=1)
        deployment.invoke("rebuild", "dose", "--set", "country=us")
    assert next(rounds) == 5

    # A backup learns the deferred outcomes, and holds the deferred observations as input.
    deployment.invoke("backup", directory := deployment.directory / "backup")
    batches = BackupReader(directory).read_batches(InputBatch)
    topics = Counter(source.topic for batch in batches for source in batch.items)
    assert topics == {"rewards": 5 * 15}

    with deployment.start().create_client() as client:
        client.decide_many(retries, timeout=60)
        client.reward(decisions[-1].decision_id, 5)
        rewards[DECISION_COUNT - 1] = 5
    actions = [action for action in deployment.read("actions") if action.bandit == "dose"]
    assert {action.decision_id for action in actions} == {d.decision_id for d in decisions}
    engine = Engine(deployment.config)
    engine.observe(history)
    engine.observe([build_row(f"d{n}", n, decisions[n].action, r) for n, r in rewards.items()])
    with Inspector(deployment.config) as inspector:
        for path in [(), ("us",), ("us", "s1"), ("us", "s19")]:
            wait_until(
                lambda path=path: posteriors_match(inspector, engine, "dose", path, atol=1e-6), 20
            )
    assert deployment.read("rejected") == []


def test_slices_are_bounded_and_apply_once(monkeypatch):
    monkeypatch.setattr(bandit_migration, "_MAX_SLICE_BYTES", 20_000)
    shard, migration, prefix = Shard(), BanditMigration(b"id", "b"), build_prefix(0, NODE)
    processor, indices = SliceProcessor(shard, None, {}), count()
    processor.begin_migration(migration, {0: Checkpoint()})
    records = {prefix + n.to_bytes(2): b"v" for n in range(SLICE_EVENT_COUNT + 10)}
    records |= {prefix + b"empty": b"", prefix + b"long": bytes(range(250)) * 200}

    def apply_twice(operation):
        migration_slice = MigrationSlice(migration.id, next(indices), operation)
        for _ in range(2):
            processor.apply_slice(0, migration_slice, None)
        return shard.store.scan(prefix, prefix + b"z", 10_000)

    for operation in bandit_migration._split_records(records.items()):
        assert len(operation.chunks) <= SLICE_EVENT_COUNT
        assert sum(len(chunk) for _, chunk, _ in operation.chunks) <= 40_000
        stored = apply_twice(operation)
    assert dict(stored) == records
    index = processor.progress[0].slice_count
    stale_slice = MigrationSlice(b"earlier", index, DeleteRange(prefix, prefix + b"z"))
    processor.apply_slice(0, stale_slice, None)
    assert len(apply_twice(DeleteRange(prefix, prefix + b"z"))) == 12
    assert apply_twice(DeleteRange(processor.progress[0].cursor, prefix + b"z")) == []
    assert processor.progress[0].cursor == b""


def test_deferred_events_keep_their_order_through_a_restart():
    store, checkpoint = MemoryStore(), Checkpoint()
    queues = [Queue(0, "b", "outcomes"), Queue(0, "b", "requests"), Queue(0, "b2", "outcomes")]
    events = DeferredEvents(store, [0])
    for offset in range(300):
        queue = queues[offset % 3]
        events.append(queue, [SourceRecord(queue.topic, 0, offset, 0.0, b"")], checkpoint)
    for index, queue in enumerate(queues):
        sources = DeferredEvents(store, [0]).pop(queue, 40)
        events = DeferredEvents(store, [0])
        sources += events.pop(queue, 50) + events.pop(queue, 50)
        assert [source.offset for source in sources] == list(range(index, 300, 3))
        assert list(events.first_keys) == queues[index + 1 :]
