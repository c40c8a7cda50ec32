"""Real workers on a real broker, driven as an operator would."""

import json
import math
import os
import re
import signal
import sys
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess, Popen
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
from click.testing import CliRunner
from confluent_kafka import Producer
from prometheus_client.parser import text_string_to_metric_families

from banditstream import Client, Config
from banditstream.commands import main
from banditstream.kafka.consumer import RecordConsumer
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.queries import Inspector
from banditstream.kafka.settings import build_connection_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream.operations.status import read_status
from banditstream_schemas import UserError

COMMAND = [sys.executable, "-m", "banditstream"]
SEAMS = Path(__file__).with_name("seams.py")
ONE_ARM = '[bandits.b]\narms = ["a"]\nreward_type = "binary"\nreward_window = 1'
FIXED_PRIOR = """
prior.kernel = "rbf"
prior.length_scale = 0.3
prior.spread = { root = 2.0, region = 0.7, city = 0.5, store = 0.3 }
"""
STORES = """
[bandits.dose]
levels = ["store"]
action = { min = 0, max = 10, step = 1 }
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
half_life = "never"
prior = { kernel = "rbf", length_scale = 0.3, spread = { root = 2.0, store = 0.3 } }
"""
COUNTRIES = STORES.replace('["store"]', '["country", "store"]').replace(
    "store = 0.3", "country = 0.5, store = 0.3"
)
ENVIRONMENT = {"BANDITSTREAM_SESSION_SECONDS": "3", "OPENBLAS_NUM_THREADS": "1"}


def build_pricing_toml(window, levels=("region", "city", "store")):
    """The TOML of the bandit that most tests use. More settings can follow it."""
    return f"""
[bandits.price]
levels = {list(levels)}
action = {{ min = 5.0, max = 30.0, step = 0.5 }}
reward_type = "binary"
payoff = "margin"
reward_window = "{window}"
"""


def posteriors_match(inspector, engine, bandit, path, **tolerance):
    """Assert that the service's posterior of a context equals the engine's, and return it."""
    served = inspector.inspect(bandit, path, {}, None)
    expected = engine.learners[bandit].inspect(path, {}, None, time.time())
    for field in ("mean", "low", "high"):
        actual, expected_values = getattr(served.reward, field), getattr(expected.reward, field)
        np.testing.assert_allclose(actual, expected_values, err_msg=str(path), **tolerance)
    return served


def start_task(worker):
    """Drive a `Worker` in this process until it serves partition 0. Returns its group member."""
    admin = TopicAdmin(worker.config.kafka)
    member = SimpleNamespace(assignment=frozenset({0}), fetch_end_offsets=admin.get_end_offsets)
    wait_until(lambda: worker.process_fetch({}, member) or worker.task)
    return member


def wait_until(condition, timeout=60, description=None):
    """Wait until `condition()` is truthy and raises no AssertionError. Returns its value."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
            failure = AssertionError(f"timed out waiting for {description or condition}")
        except (AssertionError, UserError) as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        time.sleep(0.2)


class Killed(BaseException):
    """The command's process dies."""


def kill_at_call(monkeypatch, owner, name, call_number):
    calls, function = count(1), getattr(owner, name)

    def call_or_raise(*arguments, **options):
        if next(calls) == call_number:
            raise Killed
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, call_or_raise)


class Service:
    """`process_class` starts its workers and commands: `Popen`, or the cheaper `ForkedProcess`."""

    def __init__(
        self, directory, brokers, prefix, bandits, partitions=4, kafka="", process_class=Popen
    ):
        self.directory = directory
        self.path = directory / "banditstream.toml"
        self.environment = os.environ | ENVIRONMENT
        self.workers = {}
        self._command, self._process_class = COMMAND, process_class
        self._kafka = (
            f'brokers = "{brokers}"\nprefix = "{prefix}"\npartitions = {partitions}\n{kafka}'
        )
        self.configure(bandits)

    def configure(self, bandits):
        self.path.write_text(f"[kafka]\n{self._kafka}\n{bandits}")
        self.load_config()

    def load_config(self):
        self.config = Config.from_file(self.path)
        self.codec = get_codec(self.config.kafka)

    def use_seams(self, *names):
        """Start later workers with these functions of seams.py applied."""
        self._command = [sys.executable, SEAMS, ",".join(names)] if names else COMMAND

    def spawn(self, *arguments, log="commands"):
        with (self.directory / f"{log}.log").open("a") as output:
            return self._start_process(self._command, arguments, output, output)

    def _start_process(self, command, arguments, stdout, stderr):
        return self._process_class(
            [*command, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment,
            stdout=stdout,
            stderr=stderr,
        )

    def run(self, *arguments, check=True):
        """Run a command to its end, in the service's directory."""
        with NamedTemporaryFile() as stdout, NamedTemporaryFile() as stderr:
            process = self._start_process(COMMAND, arguments, stdout, stderr)
            try:
                exit_code = process.wait(300)
            finally:
                process.kill()
            outputs = (Path(file.name).read_text() for file in (stdout, stderr))
            result = CompletedProcess(process.args, exit_code, *outputs)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def invoke(self, name, *arguments, exit_code=0):
        """Like `run`, in this process, which costs less CPU time. Returns the output."""
        arguments = [name, "-c", str(self.path), *map(str, arguments)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output if exit_code else result.stdout

    def read_lift(self, bandit):
        """Rounded, since the order of summation varies."""
        output = self.invoke("lift", "--bandit", bandit, "--json")
        return json.loads(output, parse_float=lambda text: float(f"{float(text):.9g}"))

    def spawn_worker(self, name, *options):
        self.workers[name] = self.spawn("run", "--state", name, *options, log=name)

    def start(self, *names):
        """Start workers, and wait until they share the partitions."""
        for name in names or ("a",):
            self.spawn_worker(name)
        self.wait_until_serving()
        return self

    def wait_until_serving(self):
        def is_balanced():
            for name, worker in self.workers.items():
                if worker.poll() is not None:
                    raise RuntimeError(f"worker {name} died:\n{self.read_log(name)[-3000:]}")
                assert f':{worker.pid}", "message": "serving' in self.read_log(name)
            owners = [(row.worker or "").rpartition(":")[2] for row in self.get_status().partitions]
            # Faust caps each worker's partition count, and may leave one worker idle.
            max_partitions = math.ceil(len(owners) / len(self.workers))
            pids = [str(worker.pid) for worker in self.workers.values()]
            return sum(min(owners.count(pid), max_partitions) for pid in pids) == len(owners)

        wait_until(is_balanced, 90, "workers to serve")

    def stop(self, name, signal_number=signal.SIGTERM):
        worker = self.workers.pop(name)
        worker.send_signal(signal_number)
        return worker.wait(60)

    def close(self):
        for name in list(self.workers):
            self.stop(name, signal.SIGKILL)

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def get_address(self, name):
        return re.findall(r"listening on (http://[\d.:]+)", self.read_log(name))[-1]

    def is_ready(self, name):
        with suppress(HTTPError), urlopen(f"{self.get_address(name)}/readyz"):
            return True
        return False

    def wait_for_problem(self, text, timeout=60):
        """Wait until `status` lists a problem with `text` in it."""
        return wait_until(
            lambda: [p for p in self.get_status().problems if text in p], timeout, text
        )

    def get_metric(self, name, metric):
        """A worker's values of one metric, by the values of their labels."""
        with urlopen(f"{self.get_address(name)}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (s for family in families for s in family.samples)
        return {
            ",".join(s.labels.values()): s.value
            for s in samples
            if s.name == f"banditstream_{metric}"
        }

    def get_status(self):
        return read_status(self.config)

    def create_client(self):
        return Client(self.config)

    def inspect(self, bandit, *path, cost_or_value=None):
        with Inspector(self.config) as inspector:
            return inspector.inspect(bandit, path, {}, cost_or_value)

    def wait_for_stable_posterior(self, bandit, *path):
        """A context's curve and interval, once they are unchanged for two seconds."""

        def get_curve():
            reward = self.inspect(bandit, *path).reward
            return [*reward.mean, *reward.low, *reward.high]

        def get_stable_curve():
            before = get_curve()
            time.sleep(2)
            return get_curve() == before and before

        return wait_until(get_stable_curve)

    def publish(self, topic, values, compression="none", **produce_options):
        """Publish as a third party would: librdkafka's own partitioner, and any bytes."""
        producer = Producer(
            build_connection_settings(self.config.kafka) | {"compression.type": compression}
        )
        for value in values:
            data = value if isinstance(value, bytes | None) else self.codec.encode(value)
            producer.produce(self.config.kafka.topic(topic), data, **produce_options)
        assert producer.flush(30) == 0

    def delete_topic(self, name):
        admin = TopicAdmin(self.config.kafka)
        for future in admin.admin.delete_topics([self.config.kafka.topic(name)]).values():
            future.result()
        wait_until(lambda: not admin.get_partition_counts([name])[name])

    def read_records(self, topic):
        """Every record now in a topic that only the service writes."""
        admin = TopicAdmin(self.config.kafka)
        end_offsets = admin.get_end_offsets(
            (topic, p) for p in range(admin.get_partition_counts([topic])[topic])
        )
        ranges = {
            key: range(start_offset, end_offsets[key])
            for key, start_offset in admin.get_beginning_offsets(end_offsets).items()
        }
        with closing(RecordConsumer(self.config.kafka)) as consumer:
            for batch in consumer.read_ranges(ranges):
                for records in batch.values():
                    yield from records

    def read(self, topic, min_count=0):
        """The distinct events of `actions`, `outcomes` or `rejected`."""
        decode = {"actions": "action", "outcomes": "outcome", "rejected": "rejection"}[topic]

        def read_distinct():
            values = dict.fromkeys(record.value() for record in self.read_records(topic))
            assert len(values) >= min_count, f"{len(values)} of {min_count} in {topic}"
            return [values]

        return list(map(getattr(self.codec, decode), wait_until(read_distinct)[0]))
