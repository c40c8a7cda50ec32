"""The changelog's guarantees, each on its own, against real Kafka."""

import os
from contextlib import ExitStack, closing

import pytest
from service import ONE_ARM, wait_until

from banditstream.kafka import compaction
from banditstream.kafka.changelog import Changelog, WriterFencedError
from banditstream.kafka.entries import Entry, LogRange, create_entry_id, split_entry
from banditstream.kafka.producer import RecordBatch, RecordProducer
from banditstream.kafka.restore import ForeignStoreError
from banditstream.kafka.topics import TopicAdmin
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import NODE, build_prefix
from banditstream_schemas import UserError

CHANGELOG = ("changelog", 0)


@pytest.fixture
def deployment(service):
    deployment = service(ONE_ARM, partitions=1)
    deployment.admin = TopicAdmin(deployment.config.kafka)
    deployment.admin.create_topics(deployment.config)
    return deployment


@pytest.fixture
def create_writer(deployment, tmp_path):
    """A factory of writers for partition 0, each restored into an empty state directory."""
    with ExitStack() as stack:

        def create():
            store = stack.enter_context(closing(RocksDbStateStore(tmp_path / os.urandom(4).hex())))
            changelog = Changelog(deployment.admin, store, RecordProducer(deployment.config.kafka))
            changelog.restore([0])
            return changelog

        yield create


def commit_values(changelog, outputs=(), **values):
    changelog.store.write({build_prefix(0, NODE) + name.encode(): v for name, v in values.items()})
    changelog.commit({0: [RecordBatch("actions", 0, list(outputs))]} if outputs else {})


def read_state(changelog):
    entries = changelog.store.scan(build_prefix(0, NODE), build_prefix(1), 10_000)
    return {key[3:].decode(): value for key, value in entries}


def read_actions(deployment):
    return [record.value() for record in deployment.read_records("actions")]


def test_a_stale_writer_changes_nothing_and_sends_nothing(deployment, create_writer):
    stale_writer = create_writer()
    commit_values(stale_writer, x=b"1", y=b"1")
    successor = create_writer()
    commit_values(successor, x=b"2")
    with pytest.raises(WriterFencedError):
        commit_values(stale_writer, [b"stale"], x=b"stale", y=None)
    assert read_state(create_writer()) == {"x": b"2", "y": b"1"}
    # The fenced record has taken an offset, so the successor must restore before it continues.
    with pytest.raises(WriterFencedError):
        commit_values(successor, [b"fenced"], z=b"3")
    successor.restore([0])
    commit_values(successor, [b"valid"], z=b"3")
    assert read_actions(deployment) == [b"valid"]
    assert read_state(create_writer()) == read_state(successor) == {"x": b"2", "y": b"1", "z": b"3"}


def test_an_entry_of_several_chunks_is_atomic(create_writer):
    large_value = os.urandom(3 * 2**20)
    writer = create_writer()
    commit_values(writer, x=large_value)
    partial_entry = Entry({build_prefix(0, NODE) + b"x": large_value[::-1]}, [], {}, LogRange())
    for key, value in list(split_entry(partial_entry, create_entry_id(writer.end_offsets[0])))[:-1]:
        writer.producer.send(CHANGELOG, key, value)
    writer.producer.flush()
    commit_values(create_writer(), y=b"1")
    assert read_state(create_writer()) == {"x": large_value, "y": b"1"}


def test_outputs_are_resent_unless_confirmed(deployment, create_writer):
    commit_values(create_writer(), [b"answer"], x=b"1")
    create_writer().confirm()
    create_writer()
    assert read_actions(deployment) == [b"answer", b"answer"]


def test_no_entry_follows_outputs_whose_background_flush_failed(create_writer, monkeypatch):
    def fail_flush():
        raise UserError("cannot write")

    writer = create_writer()
    monkeypatch.setattr(writer.producer, "flush", fail_flush)
    writer.commit({0: [RecordBatch("actions", 0, [b"answer"])]}, await_outputs=False)
    monkeypatch.undo()
    with pytest.raises(UserError, match="cannot write"):
        commit_values(writer, x=b"1")
    assert read_state(create_writer()) == {}


def test_compaction_bounds_the_log_and_stale_state_restores_no_deleted_key(
    deployment, create_writer, monkeypatch
):
    monkeypatch.setattr(compaction, "MIN_COMPACTION_BYTES", 1000)
    stale = create_writer()
    commit_values(stale, closed=b"pending", **{f"k{n}": b"0" for n in range(200)})
    owner = create_writer()
    commit_values(owner, closed=None)
    for index in range(300):
        commit_values(owner, **{f"k{index % 7}": bytes(500) + b"%d" % index})
    wait_until(
        lambda: (
            deployment.admin.get_end_offsets([CHANGELOG])[CHANGELOG]
            - deployment.admin.get_beginning_offsets([CHANGELOG])[CHANGELOG]
            < 100
        )
    )
    stale.restore([0])
    assert read_state(stale) == read_state(create_writer()) == read_state(owner)
    assert len(read_state(owner)) == 200


def test_local_state_of_another_changelog_is_kept(deployment, create_writer):
    old = create_writer()
    commit_values(old, x=b"old")
    deployment.delete_topic("changelog")
    deployment.admin.create_topics(deployment.config)
    commit_values(create_writer(), y=b"new")
    with pytest.raises(ForeignStoreError):
        old.restore([0])
    assert read_state(old) == {"x": b"old"}


def test_a_changelog_truncated_by_retention_is_rejected(deployment, create_writer):
    writer = create_writer()
    commit_values(writer, x=b"1")
    commit_values(writer, y=b"1")
    deployment.admin.delete_records(CHANGELOG, 1)
    wait_until(lambda: deployment.admin.get_beginning_offsets([CHANGELOG])[CHANGELOG])
    with pytest.raises(UserError, match="has lost offsets 0 to 0 of partition 0"):
        create_writer()
    # A complete local state compacts the log at once, which makes it complete again.
    writer.restore([0])
    commit_values(writer, z=b"1")
    assert read_state(create_writer()) == {"x": b"1", "y": b"1", "z": b"1"}
