"""Three workers on three brokers, under load and faults, checked against a reference model.

The tests run it briefly. For the full run: `make faults`.
"""

import argparse
import contextlib
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import pytest
from broker import Cluster
from confluent_kafka import KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from reference_model import BANDITS, LEVELS, PATHS, ReferenceModel
from seams import BUSY_PENDING_COUNT, MAX_INDEXED_COUNT
from service import FIXED_PRIOR, Service, posteriors_match, wait_until

from banditstream import Engine, LocalClient
from banditstream.kafka.queries import Inspector
from banditstream.kafka.topics import TopicAdmin

WINDOW = 5
_COMMON_SETTINGS = f"""
levels = {list(LEVELS)}
action = {{ min = 5.0, max = 30.0, step = 1.0 }}
reward_window = {WINDOW}
missing_reward = 0
half_life = "never"
"""
CONFIGURATION = f"""
[bandits.price]{_COMMON_SETTINGS}reward_type = "real"{FIXED_PRIOR}
[bandits.sale]{_COMMON_SETTINGS}reward_type = "binary"
[bandits.units]{_COMMON_SETTINGS}reward_type = "count"
crossed = [["brand"]]
"""
GUARDS = {"read_committed": "read_uncommitted", "fence": "ignore_fencing"}
"""The seam that removes each guard from the workers, to show that the harness detects it."""

_BURST_SIZE = 4500  # More than one fetch holds.
_STALL_SECONDS, _FREEZE_SECONDS = 4, 15  # A broker is fenced after 9 s.


@dataclass
class Plan:
    decisions: int = 200_000
    kills: int = 50
    freezes: int = 5
    leader_kills: int = 3
    broker_freezes: int = 2
    follower_stalls: int = 3
    bursts: int = 3
    local_clients: int = 2
    rescale: int = 0
    ticks_per_batch: int = 1
    """The requests of this many 20 ms ticks are sent together. More cost the brokers less."""
    seed: int = 0
    without: str = ""


class Harness:
    def __init__(self, plan, directory, brokers, prefix, cluster=None, **service_options):
        self.plan, self.cluster = plan, cluster
        self.rng = random.Random(plan.seed)
        self.service = Service(directory, brokers, prefix, CONFIGURATION, 4, **service_options)
        self.service.use_seams("lower_thresholds", *filter(None, [GUARDS.get(plan.without)]))
        self.admin = TopicAdmin(self.service.config.kafka)
        self.wipe_count = self.max_pending = self.burst_size = 0

    def run(self):
        with contextlib.closing(self.service):
            self.service.start("a", "b", "c")
            self.shorten_pool_segments()
            kafka = self.service.config.kafka
            with contextlib.ExitStack() as stack:
                clients = [self.start_local_client(stack) for _ in range(self.plan.local_clients)]
                reference = ReferenceModel(
                    kafka.brokers, kafka.prefix, WINDOW, self.plan.seed, clients
                )
                stack.callback(reference.close)
                self.inject_faults(reference)
                with contextlib.suppress(AssertionError):  # `check_actions` gives the details.
                    wait_until(
                        lambda: not reference.unanswered_count, 20 if self.plan.without else 120
                    )
            reference.check_actions()
            return self.check_learning(reference)

    def start_local_client(self, stack):
        """It holds fewer contexts than there are."""
        client = stack.enter_context(LocalClient(self.service.config, max_contexts=200))
        wait_until(lambda: client.get_status().staleness < 60)
        return client

    def inject_faults(self, reference):
        plan = self.plan
        faults = [self.kill_worker] * plan.kills + [self.freeze_worker] * plan.freezes
        faults += [self.kill_leader] * plan.leader_kills
        faults += [self.freeze_broker] * plan.broker_freezes
        faults += [self.stall_follower] * plan.follower_stalls + [self.send_burst] * plan.bursts
        faults += [self.rescale] * bool(plan.rescale)
        self.rng.shuffle(faults)
        for index, fault in enumerate(faults or [lambda: None]):
            quota = plan.decisions * (index + 1) // max(len(faults), 1)
            fault_ended = threading.Event()
            thread = threading.Thread(
                target=self.generate_load, args=(reference, quota, fault_ended)
            )
            thread.start()
            try:
                reference.publish_aborted_events()
                time.sleep(self.rng.uniform(0.5, 1.5))
                fault()
                self.service.wait_until_serving()
            finally:
                fault_ended.set()
                thread.join()

    def generate_load(self, reference, quota, fault_ended):
        """Traffic for as long as the fault lasts, and until the quota is met."""
        per_tick = max(1, (quota - len(reference.requests)) // 400)
        while len(reference.requests) < quota or not fault_ended.is_set():
            is_behind = len(reference.requests) < quota
            count = per_tick * (10 if fault_ended.is_set() else 1) if is_behind else 2
            reference.publish_requests(count * self.plan.ticks_per_batch)
            if self.burst_size:
                reference.publish_requests(self.burst_size)
                self.burst_size = 0
            time.sleep(0.02 * self.plan.ticks_per_batch)

    def send_burst(self):
        """Pending counts rise past every threshold, and fall again."""

        def has_crossed_thresholds():
            counts = [row.pending for row in self.service.get_status().partitions]
            self.max_pending = max(self.max_pending, *counts)
            return max(counts) > max(BUSY_PENDING_COUNT, MAX_INDEXED_COUNT)

        self.burst_size = _BURST_SIZE
        wait_until(has_crossed_thresholds)

    def choose_active_worker(self):
        owners = {
            row.worker.rpartition(":")[2]
            for row in self.service.get_status().partitions
            if row.worker
        }
        return self.rng.choice(
            sorted(n for n, w in self.service.workers.items() if str(w.pid) in owners)
        )

    def kill_worker(self):
        name = self.choose_active_worker()
        self.service.stop(name, signal.SIGKILL)
        if self.rng.random() < 0.3:
            shutil.rmtree(self.service.directory / name)
            self.wipe_count += 1
        self.service.spawn_worker(name)

    def freeze_worker(self):
        """Stop a worker until the others have its partitions, and then resume it."""
        name = self.choose_active_worker()
        frozen = self.service.workers.pop(name)
        frozen.send_signal(signal.SIGSTOP)
        try:
            self.service.wait_until_serving()
            time.sleep(1)
        finally:
            frozen.send_signal(signal.SIGCONT)
            self.service.workers[name] = frozen

    def find_replicas(self, topic):
        """The leader and the followers of one of the topic's partitions."""
        name = self.service.config.kafka.topic(topic)
        partitions = self.admin.admin.list_topics(name, 30).topics[name].partitions
        partition = partitions[self.rng.randrange(len(partitions))]
        followers = [node for node in partition.replicas if node != partition.leader]
        return self.cluster.brokers[partition.leader], [self.cluster.brokers[n] for n in followers]

    def wait_until_replicated(self):
        def is_replicated():
            with contextlib.suppress(KafkaException):
                topics = self.admin.admin.list_topics(timeout=5).topics.values()
                return all(len(p.isrs) == 3 for t in topics for p in t.partitions.values())

        wait_until(is_replicated, 120)

    def kill_leader(self):
        leader, _ = self.find_replicas(
            self.rng.choice(["changelog", "requests", "rewards", "pool"])
        )
        leader.stop()
        time.sleep(self.rng.uniform(0, _FREEZE_SECONDS))
        leader.start()
        self.wait_until_replicated()

    def freeze_broker(self):
        """Until others lead its partitions. When it resumes, it still acts as the leader."""
        with self.find_replicas("rewards")[0].freeze():
            time.sleep(_FREEZE_SECONDS)
        self.wait_until_replicated()

    def stall_follower(self):
        """It stays in sync, so the high watermarks do not advance while windows end."""
        with self.rng.choice(self.find_replicas("rewards")[1]).freeze():
            time.sleep(_STALL_SECONDS)

    def rescale(self):
        """Kill the command while it has the workers stopped, and run it again."""
        command = ("rescale", "--partitions", self.plan.rescale)
        first = self.service.spawn(*command)
        while first.poll() is None and "Moving" not in self.service.read_log("commands"):
            time.sleep(0.002)
        time.sleep(self.rng.uniform(0, 0.05))
        first.kill()
        first.wait()
        self.service.run(*command)

    def shorten_pool_segments(self):
        pool = ConfigResource("topic", self.service.config.kafka.topic("pool"))
        segment_ms = ConfigEntry("segment.ms", "2000", incremental_operation=AlterConfigOpType.SET)
        pool.add_incremental_config(segment_ms)
        self.admin.admin.incremental_alter_configs([pool])[pool].result()

    def check_learning(self, reference):
        service = self.service
        wait_until(
            lambda: not any(row.pending or row.lag for row in service.get_status().partitions)
        )
        repeat_count = reference.read_local_records(service.read_records("rewards"))
        outcomes = service.read("outcomes")
        reference.check_outcomes(outcomes)
        for rejection in service.read("rejected"):
            reward = service.codec.reward(rejection.original)
            assert reward.id in reference.rewards[reward.decision_id], rejection

        held = {outcome.decision_id for outcome in outcomes if outcome.status == "held"}
        observations = reference.build_observations(held)
        engine = Engine(service.config)
        engine.observe(event for event in observations if event["bandit"] == "price")
        counts = Counter(
            (event["bandit"], tuple(event["context"][level] for level in LEVELS[:depth]))
            for event in observations
            for depth in range(len(event["context"].keys() & LEVELS) + 1)
        )
        with Inspector(service.config) as inspector:

            def has_counted(bandit, path):
                evidence = inspector.inspect(bandit, path, {}, None).own_evidence
                assert evidence == pytest.approx(counts[bandit, path], abs=1e-6), (bandit, path)
                return True

            for path in sorted({path[:depth] for path in PATHS for depth in range(4)}):
                is_exact = partial(
                    posteriors_match, inspector, engine, "price", path, atol=1e-6, rtol=0
                )
                wait_until(is_exact, 20)
                for bandit in BANDITS[1:]:
                    wait_until(partial(has_counted, bandit, path), 20)
        start_offsets = self.admin.get_beginning_offsets(
            ("changelog", partition) for partition in range(4)
        )
        assert any(start_offsets.values()), "no changelog was compacted"
        logs = "".join(map(service.read_log, "abc"))
        assert "the model of" not in logs, "a model has failed"
        return {
            "requests": len(reference.requests),
            "decisions": len(reference.actions),
            "local decisions": len(reference.local_times),
            "repeated local decisions": repeat_count,
            "rewards ahead of their decision": reference.count_early_rewards(),
            "rewards": sum(map(len, reference.rewards.values())),
            "rewarded decisions": sum(outcome.status == "rewarded" for outcome in outcomes),
            "held": len(held),
            "wiped directories": self.wipe_count,
            "max pending on a partition": self.max_pending,
            "fenced commits": logs.count("writer fenced"),
            "max response gap (s)": round(reference.max_response_gap, 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Plan):
        choices = list(GUARDS) if field.name == "without" else None
        option = "--" + field.name.replace("_", "-")
        parser.add_argument(option, type=field.type, default=field.default, choices=choices)
    plan = Plan(**vars(parser.parse_args()))
    directory = Path(tempfile.mkdtemp(prefix="banditstream-faults-"))
    print(f"{plan}\nLogs, kept if it fails: {directory}", flush=True)
    with Cluster(directory / "kafka") as cluster:
        print(Harness(plan, directory, cluster.address, "faults", cluster).run())
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
