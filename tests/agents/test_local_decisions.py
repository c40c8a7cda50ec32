"""Local decisions and their rewards in any order, with duplicates and crashes."""

import random
from collections import Counter, defaultdict
from contextlib import suppress
from types import SimpleNamespace

import pytest
from memory_kafka import Crash, MemoryKafka
from msgspec.structs import replace

from banditstream import Config
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.posteriors import POSTERIORS_KEY
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.records import PartitionRecords, Position
from banditstream.kafka.topics import INPUTS
from banditstream.operations.rescale import _move_records
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream.state.store import EARLY_REWARDS, RECEIPTS, build_prefix, scan_pages
from banditstream_agents.batch_processor import BatchProcessor
from banditstream_agents.roster import BanditRoster
from banditstream_schemas import Request, Reward
from banditstream_schemas.codec import Codec
from banditstream_schemas.keys import format_decision_ids, hash_key
from banditstream_schemas.local_decisions import (
    DECISIONS_KEY,
    MAX_DELAY_SECONDS,
    DecisionRecord,
    LocalDecision,
)
from banditstream_schemas.versioned import serialize

WINDOW, PARTITIONS, CODEC, ISSUER = 10, range(2), Codec(), "ab12"
BANDIT = {"levels": ["store"], "arms": ["a", "b"], "reward_type": "count", "half_life": "never"}


class ProcessorHarness:
    """A worker's batch processor on Kafka in memory."""

    def __init__(self, directory, monkeypatch, window=WINDOW, partition_count=2):
        self.config = Config.from_dict({"bandits": {"b": BANDIT | {"reward_window": window}}})
        self.kafka = MemoryKafka(self.config.kafka, len(PARTITIONS), monkeypatch)
        self.kafka.now, self.partition_count = 100_000.0, partition_count
        self.store, self._directory, self._sequences = None, directory, Counter()
        self.restart()

    def restart(self):
        """Restore from the changelog into an empty state directory."""
        if self.store:
            self.store.close()
        self.kafka.writes_until_crash, self._directory = None, self._directory / "next"
        self.store = RocksDbStateStore(self._directory / "state")
        self.changelog = Changelog(self.kafka, self.store, RecordProducer(self.config.kafka))
        self.changelog.restore(PARTITIONS)
        partition_map = PartitionMap(0, self.partition_count, "msgpack")
        self.processor = BatchProcessor(BanditRoster(self.config), partition_map, self.changelog)

    def process(self, limit=1000):
        fetch = {}
        for partition, checkpoint in self.processor.checkpoints.items():
            for topic in INPUTS:
                offset = checkpoint.get_position(topic).offset
                if records := self.kafka.logs[topic, partition][offset : offset + limit]:
                    position = Position(offset + len(records))
                    fetch[topic, partition] = PartitionRecords(records, position)
        self.processor.process_inputs(fetch, self.kafka.now)
        return bool(fetch)

    def advance(self, seconds):
        """Read all input, and then close windows up to the new time."""
        while self.process():
            pass
        self.kafka.now += seconds
        watermarks = dict.fromkeys(PARTITIONS, self.kafka.now - 1e-3)
        while self.processor.close_windows(watermarks, self.kafka.now) or (
            self.processor.has_more_to_close
        ):
            pass

    def decide(self, id, store="s", issuer=ISSUER):
        """Returns the decision id and the decision."""
        request, key_hash = Request("b", id, {"store": store}), hash_key(f"b/{store}".encode())
        now, version = self.kafka.now, self.config.bandits["b"].version
        decision = LocalDecision(
            serialize(request), issuer, now, key_hash, version, ["a"], [0.5], "policy", 0.0
        )
        return format_decision_ids("b", now, [key_hash], [id], issuer)[0], decision

    def build_record(self, decisions, partition=0):
        self._sequences[partition] += 1
        values = list(map(serialize, decisions))
        record = DecisionRecord(ISSUER, self._sequences[partition], values)
        return partition, DECISIONS_KEY, serialize(record)

    def publish(self, *decisions):
        self.kafka.append("rewards", *self.build_record(decisions))

    def reward(self, decision_id):
        self.kafka.append("rewards", 0, None, CODEC.encode(Reward(decision_id, 1)))

    def read(self, topic):
        decode = CODEC.outcome if topic == "outcomes" else CODEC.rejection
        values = (record.value for p in PARTITIONS for record in self.kafka.logs[topic, p])
        return list(map(decode, dict.fromkeys(values)))

    def count_records(self, kind):
        pages = (page for p in PARTITIONS for page in scan_pages(self.store, build_prefix(p, kind)))
        return sum(map(len, pages))

    def get_evidence(self):
        learner = self.processor.state.learners["b"]
        return learner.inspect((), {}, None, self.kafka.now).own_evidence


@pytest.fixture
def create_harness(tmp_path, monkeypatch):
    harnesses = []

    def create(**options):
        harnesses.append(ProcessorHarness(tmp_path, monkeypatch, **options))
        return harnesses[-1]

    yield create
    for harness in harnesses:
        harness.store.close()


@pytest.mark.parametrize("seed", range(4))
def test_each_decision_has_one_outcome_with_its_timely_rewards(create_harness, seed):
    harness, rng = create_harness(), random.Random(seed)
    records, decision_times = [], {}  # Each record comes with its decisions' ids or its reward.
    append_times, rewards = {}, defaultdict(dict)

    def publish(record, decision_ids, reward):
        harness.kafka.append("rewards", *record)
        for decision_id in decision_ids:
            append_times.setdefault(decision_id, harness.kafka.now)
        if reward:
            rewards[reward.decision_id].setdefault(reward.id, (reward.reward, harness.kafka.now))

    for step in range(120):
        decisions = dict(harness.decide(f"{step}.{n}", rng.choice("stuv")) for n in range(3))
        decision_times |= dict.fromkeys(decisions, harness.kafka.now)
        records.append(
            (harness.build_record(decisions.values(), rng.choice(PARTITIONS)), decisions, None)
        )
        for decision_id in rng.choices(list(decisions), k=3):
            reward = Reward(decision_id, ord(id := rng.choice("xy")), id)
            records.append(((rng.choice(PARTITIONS), None, CODEC.encode(reward)), (), reward))
        for entry in rng.choices(records[-8:], k=8) + rng.choices(records, k=2):
            publish(*entry)
        harness.kafka.writes_until_crash = rng.randrange(5) if step % 15 == 7 else None
        with suppress(Crash):
            harness.process(limit=3)
            if step % 2:
                harness.advance(rng.choice([1, 2, 3, 2 * WINDOW, 2 * WINDOW, 700]))
        if harness.kafka.writes_until_crash is not None:
            harness.restart()
    harness.advance(WINDOW + 1)
    harness.advance(3 * MAX_DELAY_SECONDS)

    expected = {
        id: sum(amount for amount, time in rewards[id].values() if time <= append_time + WINDOW)
        for id, append_time in append_times.items()
        if append_time <= decision_times[id] + MAX_DELAY_SECONDS
    }
    outcomes = [outcome for outcome in harness.read("outcomes") if not outcome.revision]
    assert sorted((o.decision_id, o.reward or 0) for o in outcomes) == sorted(expected.items())
    held_count = sum(outcome.status == "held" for outcome in harness.read("outcomes"))
    assert harness.get_evidence() == pytest.approx(len(expected) - held_count)
    assert harness.count_records(EARLY_REWARDS) == harness.count_records(RECEIPTS) == 0
    early_rewards = [
        id for id in expected if any(t < append_times[id] for _, t in rewards[id].values())
    ]
    overdue = [id for id in expected if append_times[id] > decision_times[id] + WINDOW]
    assert len(early_rewards) > 3 and len(overdue) > 3


def test_a_reward_without_a_decision_is_rejected_after_the_max_delay(create_harness):
    harness = create_harness()
    decision_id, decision = harness.decide("1")
    harness.reward(decision_id)
    harness.advance(MAX_DELAY_SECONDS - 1)
    assert not harness.read("rejected")
    harness.advance(3)
    harness.publish(decision)
    harness.advance(2 * WINDOW)
    unmatched, late = sorted(harness.read("rejected"), key=lambda rejection: rejection.offset)
    assert CODEC.reward(unmatched.original).decision_id == decision_id
    assert "reached Kafka 3,602 s after its time" in late.reason
    assert (late.topic, harness.read("outcomes")) == ("banditstream.rewards", [])


def test_buffered_rewards_and_receipts_survive_a_rescale(create_harness):
    harness = create_harness(partition_count=1)
    decisions = dict(harness.decide(store, store) for store in "stuvwx")
    assert {decision.key_hash % 2 for decision in decisions.values()} == {0, 1}
    first, *other_decisions = decisions.values()
    harness.kafka.append("rewards", *(repeated := harness.build_record([first])))
    for decision_id in decisions:
        harness.reward(decision_id)
    harness.advance(2 * WINDOW)
    harness.partition_count, partition_map = 2, PartitionMap(1, 2, "msgpack")
    migration = SimpleNamespace(
        store=harness.store, changelog=harness.changelog, partition_map=partition_map
    )
    _move_records(migration, 0, EARLY_REWARDS)
    harness.restart()
    harness.kafka.append("rewards", *repeated)
    harness.publish(*other_decisions)
    harness.advance(2 * WINDOW)
    assert sorted((o.decision_id, o.reward) for o in harness.read("outcomes")) == sorted(
        dict.fromkeys(decisions, 1).items()
    )


def test_a_request_decided_twice_keeps_the_rewarded_decision(create_harness):
    harness = create_harness()
    earlier_id, earlier = harness.decide("1", issuer="0a")
    harness.reward(earlier_id)
    harness.advance(1)
    later_id, later = harness.decide("1", issuer="0b")
    harness.publish(later, earlier)
    harness.advance(2 * WINDOW)
    statuses = {outcome.decision_id: outcome.status for outcome in harness.read("outcomes")}
    assert (statuses, harness.get_evidence()) == (
        {earlier_id: "rewarded", later_id: "withdrawn"},
        1,
    )


def test_the_monitor_and_the_model_see_open_decisions(create_harness):
    harness = create_harness(window=7200)
    decisions = dict(harness.decide(str(index)) for index in range(50))
    harness.publish(*decisions.values())
    for decision_id in list(decisions)[:20]:
        harness.reward(decision_id)
    for _ in range(3):
        harness.advance(600)
        harness.processor.state.learners["b"].catch_up(harness.kafka.now)
    feed = harness.processor.state.feeds["b"]
    assert feed._monitor.totals.decisions[()] == 50
    assert feed.report.delay_count == pytest.approx(20, 0.01)
    curve = harness.processor.state.learners["b"].predict(("s",), ["a", "b"], {}, harness.kafka.now)
    assert not harness.read("outcomes") and curve.mean[0] == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"actions": ["c"]}, "unknown arm `c`"),
        ({"actions": ["a", "b"]}, "one action and one propensity"),
        ({"propensities": [0.0]}, "malformed"),
        ({"issuer": "a:b"}, "malformed"),
        ({"key_hash": 7}, "other `levels` or `shard_by`"),
        ({"time": 1e12}, "the limit is 3,600"),
        ({"request": serialize(Request("b", "2", {"store": "s"}, allowed=["b"]))}, "limits"),
        ({"request": serialize(Request("other", "2"))}, "unknown bandit"),
    ],
)
def test_an_invalid_decision_is_rejected_alone(create_harness, change, reason):
    harness = create_harness()
    decision_id, decision = harness.decide("1")
    harness.publish(replace(harness.decide("2")[1], **change), decision)
    harness.advance(2 * WINDOW)
    (rejection,) = harness.read("rejected")
    assert reason in rejection.reason
    assert [outcome.decision_id for outcome in harness.read("outcomes")] == [decision_id]


def test_malformed_records_are_rejected(create_harness):
    harness = create_harness()
    for key in (DECISIONS_KEY, POSTERIORS_KEY):
        harness.kafka.append("rewards", 0, key, b"\x93\x01")
    harness.reward(f"{'0' * 8}{'f' * 400}-{ISSUER}:b:1")
    harness.advance(1)
    reasons = [rejection.reason for rejection in harness.read("rejected")]
    assert ["malformed" in reason for reason in reasons] == [True, True, False]
