"""Random batches, watermarks, crashes and restores of a stream task, against a reference model."""

import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from memory_kafka import Crash, MemoryKafka

from banditstream import Config
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.records import PartitionRecords, Position
from banditstream.state.rocksdb import RocksDbStateStore
from banditstream_agents import batch_processor, stream_task
from banditstream_agents.roster import BanditRoster
from banditstream_agents.watermarks import EndOffsetSnapshot
from banditstream_schemas.codec import Codec

WINDOW, PARTITIONS, CODEC = 10, range(2), Codec()
BANDIT = {
    "levels": ["store"],
    "shard_by": "store",
    "arms": ["a", "b"],
    "reward_type": "count",
    "reward_window": WINDOW,
    "missing_reward": 0,
    "half_life": "never",
}
CONFIG = Config.from_dict({"bandits": {"b": BANDIT}})
any_partition = st.sampled_from(PARTITIONS)


def create_watermarks(*_):
    """The test sets `reached_snapshots` itself."""
    return SimpleNamespace(
        reached_snapshots={}, global_watermark=0.0, latest_snapshot=None, advance=lambda _: []
    )


class StreamTaskMachine(RuleBasedStateMachine):
    """The model: one outcome for each decision, with the distinct rewards of its window."""

    def __init__(self):
        super().__init__()
        self.patch, self.directory = pytest.MonkeyPatch(), tempfile.TemporaryDirectory()
        self.kafka = MemoryKafka(CONFIG.kafka, len(PARTITIONS), self.patch)
        self.patch.setattr(stream_task, "time", SimpleNamespace(time=lambda: self.kafka.now))
        self.patch.setattr(stream_task, "Watermarks", create_watermarks)
        self.patch.setattr(batch_processor, "_MIN_CLOSINGS_PER_BATCH", 1)
        self.request_ids, self.rewards = set(), defaultdict(dict)
        self.max_watermark, self.store, self.disk_count = 0.0, None, 0
        self.restart(is_disk_kept=False)

    def restart(self, is_disk_kept):
        self.kafka.writes_until_crash = None
        if self.store:
            self.store.close()
        self.disk_count += not is_disk_kept
        self.store = RocksDbStateStore(Path(self.directory.name, str(self.disk_count)))
        producer = RecordProducer(CONFIG.kafka)
        changelog, global_store = (
            Changelog(self.kafka, self.store, producer),
            GlobalStore(self.kafka, producer),
        )
        global_store.partition_map = PartitionMap(0, len(PARTITIONS), "msgpack")
        changelog.restore(PARTITIONS)
        self.task = stream_task.StreamTask(BanditRoster(CONFIG), changelog, global_store, None)
        self.task_watermark = 0.0

    def read(self, topic, decode):
        """By decision id. An output may be repeated, but must not differ."""
        events = {}
        for partition in PARTITIONS:
            for record in self.kafka.logs[topic, partition]:
                event = decode(record.value)
                assert events.setdefault(event.decision_id, event) == event
        return events

    def process(self, limit=1000):
        """One step. Returns whether it had input."""
        fetch = {
            key: PartitionRecords(records, Position(offset + len(records)))
            for key, (offset, _) in self.task.get_positions().items()
            if (records := self.kafka.logs[key][offset : offset + limit])
        }
        self.task.process_fetch(fetch)
        return bool(fetch)

    @rule(
        ids=st.lists(st.integers(0, 40), min_size=1),
        partition=any_partition,
        pause=st.integers(0, 6),
    )
    def publish_requests(self, ids, partition, pause):
        self.kafka.now += pause
        for id in ids:
            request = {"bandit": "b", "id": str(id), "context": {"store": str(id % 5)}}
            self.kafka.append("requests", partition, None, CODEC.encode(request))
            self.request_ids.add(str(id))
        self.process(limit=3)

    @rule(choice=st.integers(0, 20), id=st.sampled_from("xy"), partition=any_partition)
    def publish_reward(self, choice, id, partition):
        self.kafka.now += 0.25
        if actions := list(self.read("actions", CODEC.action).values()):
            action, amount = actions[-1 - choice % len(actions)], ord(id)
            reward = {"decision_id": action.decision_id, "reward": amount, "id": id}
            self.kafka.append("rewards", partition, None, CODEC.encode(reward))
            if self.kafka.now <= action.time + WINDOW:
                self.rewards[action.decision_id][id] = amount

    @rule(
        pause=st.sampled_from([0, 3, 11]),
        ages=st.lists(st.sampled_from([0, 5, 500]), min_size=2, max_size=2),
    )
    def report_watermarks(self, pause, ages):
        """All input before each has been read. One may be older than the one before."""
        while self.process():
            pass
        self.kafka.now += pause
        for age in ages:
            watermark = self.kafka.now - age
            snapshot = EndOffsetSnapshot(self.kafka.now, watermark, len(PARTITIONS), {})
            self.task.watermarks.reached_snapshots = dict.fromkeys(PARTITIONS, snapshot)
            self.task_watermark = max(self.task_watermark, watermark)
            self.max_watermark = max(self.max_watermark, watermark)
            self.process()

    @rule(write_count=st.integers(0, 8), is_disk_kept=st.booleans(), closes=st.booleans())
    def crash(self, write_count, is_disk_kept, closes):
        """Within a step, after that many of its records have reached Kafka."""
        self.kafka.writes_until_crash = write_count
        with suppress(Crash):
            self.report_watermarks(11, [0]) if closes else self.process()
        self.restart(is_disk_kept)

    @rule(ages=st.permutations([0, 5]))
    def end_windows(self, ages):
        self.report_watermarks(WINDOW + 1, ages)
        self.run_until_idle()

    @rule()
    def run_until_idle(self):
        while self.process() or self.task.processor.has_more_to_close:
            pass
        actions, outcomes = self.read("actions", CODEC.action), self.read("outcomes", CODEC.outcome)
        assert {action.id for action in actions.values()} == self.request_ids
        due = {id for id, action in actions.items() if action.time + WINDOW <= self.task_watermark}
        assert due <= outcomes.keys(), "a decision was left open"
        checkpoints = self.task.processor.checkpoints.values()
        assert sum(checkpoint.pending for checkpoint in checkpoints) == len(actions) - len(outcomes)
        inspection = self.task.processor.state.learners["b"].inspect((), {}, None, self.kafka.now)
        learned_count = sum(outcome.status != "held" for outcome in outcomes.values())
        assert inspection.own_evidence == pytest.approx(learned_count)

    @invariant()
    def outputs_match_the_model(self):
        actions, previous_times = self.read("actions", CODEC.action), {}
        for action in sorted(actions.values(), key=lambda action: action.time):
            assert action.time >= previous_times.get(action.id, 0) + WINDOW, "a retry was decided"
            previous_times[action.id] = action.time
        for id, outcome in self.read("outcomes", CODEC.outcome).items():
            assert outcome.action == actions[id].action
            assert outcome.time + WINDOW <= self.max_watermark, "a window closed early"
            assert (outcome.reward or 0) == sum(self.rewards[id].values())

    def teardown(self):
        self.store.close()
        self.patch.undo()
        self.directory.cleanup()


SETTINGS = settings(max_examples=60, stateful_step_count=30, report_multiple_bugs=False)


def test_the_stream_task_matches_the_model():
    run_state_machine_as_test(StreamTaskMachine, settings=SETTINGS)


def test_the_model_detects_a_decreasing_watermark(monkeypatch):
    def get_latest_watermarks(task):
        return {p: s.global_watermark for p, s in task.watermarks.reached_snapshots.items()}

    monkeypatch.setattr(stream_task.StreamTask, "_get_closing_watermarks", get_latest_watermarks)
    with pytest.raises(AssertionError, match="a decision was left open"):
        run_state_machine_as_test(
            StreamTaskMachine, settings=settings(SETTINGS, phases=[Phase.generate])
        )
