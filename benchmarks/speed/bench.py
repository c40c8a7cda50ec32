"""One system on one set of topics, and what it costs to run."""

import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

from broker import Broker
from confluent_kafka import Consumer
from service import Service

from banditstream.kafka.settings import build_consumer_settings
from banditstream.kafka.topics import TopicAdmin
from benchmarks.speed.traffic import PRICES, Traffic

ROOT = Path(__file__).parents[2]
BANDIT = f"""
[bandits.price]
levels = ["region", "city", "store"]
action = {{ min = {PRICES[0]}, max = {PRICES[-1]}, step = 0.5 }}
reward_type = "binary"
payoff = "margin"
"""


class Bench:
    """`peer` names a module here to run in place of our worker."""

    def __init__(self, service, window, context_count, peer):
        self.service, self.kafka = service, service.config.kafka
        self.window, self.context_count = window, context_count
        self.admin = TopicAdmin(self.kafka)
        del service.environment["BANDITSTREAM_SESSION_SECONDS"]
        if peer is None:
            service.start()
            return
        self.admin.create_topics(service.config)
        arguments = map(str, (self.kafka.brokers, self.kafka.prefix, window, context_count))
        command = [sys.executable, "-m", f"benchmarks.speed.{peer}", *arguments]
        with (service.directory / "a.log").open("w") as log:
            environment = service.environment | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
            service.workers["a"] = subprocess.Popen(
                command, cwd=service.directory, env=environment, stdout=log, stderr=log
            )

    def start_traffic(self, **options):
        return Traffic(self.kafka, self.context_count, **options)

    def read_cpu_seconds(self):
        """The CPU time of all the worker's threads, including RocksDB's and librdkafka's."""
        user, system = self._read_proc_file("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def read_peak_megabytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", self._read_proc_file("status"))[1]) / 1000

    def count_records(self, topic):
        partition_count = self.admin.get_partition_counts([topic])[topic]
        return sum(self.admin.get_end_offsets((topic, p) for p in range(partition_count)).values())

    def wait_until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            if self.service.workers["a"].poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"the worker exited or timed out:\n{self.service.read_log('a')[-3000:]}"
                )
            time.sleep(0.1)

    def measure_steady_state(self, seconds, **options):
        """The throughput over `seconds`, measured once windows close as fast as they open."""
        initial_count = self.count_records("outcomes")
        with self.start_traffic(**options) as traffic:
            self.wait_until(lambda: traffic.action_count)
            time.sleep(1.1 * self.window + 4)
            self.wait_until(lambda: self.count_records("outcomes") > initial_count)
            before = self._read_counters(traffic)
            time.sleep(seconds)
            after = self._read_counters(traffic)
        wall_seconds, cpu_seconds, action_count, outcome_count = (
            b - a for a, b in zip(before, after, strict=True)
        )
        decision_count = (action_count + outcome_count) / 2
        return {
            "per CPU second": decision_count / cpu_seconds,
            "per second": decision_count / wall_seconds,
            "pending": after[2] - after[3] + initial_count,
            "rewarded %": 100 * traffic.reward_count / traffic.action_count,
            "peak MB": self.read_peak_megabytes(),
        }

    def wait_until_closed(self):
        self.wait_until(
            lambda: not any(row.pending for row in self.service.get_status().partitions)
        )

    def measure_bytes_per_decision(self, seconds):
        """By topic, the bytes of keys and values. The pool's are per second, not per decision."""
        topics = ("requests", "actions", "rewards", "outcomes", "changelog", "pool")
        partitions = [
            (t, p)
            for t, partition_count in self.admin.get_partition_counts(topics).items()
            for p in range(partition_count)
        ]
        sizes = Counter()
        with (
            self.start_traffic() as traffic,
            closing(Consumer(build_consumer_settings(self.kafka))) as consumer,
        ):
            time.sleep(self.window + 10)
            consumer.assign(
                [
                    self.admin.to_topic_partition(*position)
                    for position in self.admin.get_end_offsets(partitions).items()
                ]
            )
            initial_count, deadline = traffic.action_count, time.monotonic() + seconds
            while time.monotonic() < deadline:
                for record in consumer.consume(5000, 0.1):
                    topic = record.topic().rpartition(".")[2]
                    sizes[topic] += len(record) + len(record.key() or b"")
            decision_count = traffic.action_count - initial_count
        pool = {"pool kB/s": sizes.pop("pool") / seconds / 1000}
        pool["pool kB"] = self.service.get_status().pool_bytes / 1000
        return {topic: size / decision_count for topic, size in sorted(sizes.items())} | pool

    def _read_counters(self, traffic):
        return (
            time.monotonic(),
            self.read_cpu_seconds(),
            traffic.action_count,
            self.count_records("outcomes"),
        )

    def _read_proc_file(self, name):
        return Path(f"/proc/{self.service.workers['a'].pid}/{name}").read_text()


@contextmanager
def open_brokers(address=None):
    """Yields `address`, or else that of a broker that runs until the exit."""
    if address:
        yield address
        return
    with tempfile.TemporaryDirectory() as directory, Broker(Path(directory)) as broker:
        yield broker.address


@contextmanager
def start_bench(brokers, *, window=3, context_count=10_000, peer=None, **options):
    with open_service(brokers, f"{BANDIT}reward_window = {window}", **options) as service:
        yield Bench(service, window, context_count, peer)


@contextmanager
def open_service(brokers, settings, *, partitions=8, encoding="msgpack"):
    """A service with no worker started. Its topics are deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="banditstream-speed-") as directory:
        prefix, kafka = f"speed-{uuid.uuid4().hex[:8]}", f'encoding = "{encoding}"'
        service = Service(Path(directory), brokers, prefix, settings, partitions, kafka)
        try:
            with closing(service):
                yield service
        finally:
            admin = TopicAdmin(service.config.kafka).admin
            topics = admin.list_topics(timeout=30).topics
            own_topics = [topic for topic in topics if prefix in topic]
            for deletion in admin.delete_topics(own_topics).values():
                deletion.result()
