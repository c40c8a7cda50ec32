"""Apache Kafka on loopback, as one node or as three, for tests, benchmarks and `make kafka`."""

import argparse
import contextlib
import functools
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

POM = Path(__file__).with_name("pom.xml")
CLASS_ARCHIVE = POM.parent / "target" / "kafka.jsa"
"""Kafka's classes, already parsed, which halves a start. The JVM ignores it if absent or stale."""
CLUSTER_ID = "YmFuZGl0c3RyZWFtLWRldg"
STARTUP_TIMEOUT_SECONDS = 90


def find_missing_tools() -> list[str]:
    """The programs that the broker needs and are not on the PATH."""
    return [tool for tool in ("java", "mvn") if shutil.which(tool) is None]


@functools.cache
def get_classpath() -> str:
    """Kafka's jars, which Maven downloads on first use."""
    classpath_file = POM.parent / "target" / "classpath"
    if not classpath_file.exists() or classpath_file.stat().st_mtime < POM.stat().st_mtime:
        goal = ["dependency:build-classpath", f"-Dmdep.outputFile={classpath_file}"]
        subprocess.run(["mvn", "-q", "-B", "-f", str(POM), *goal], check=True)
    return classpath_file.read_text()


def build_java_command(
    main_class: str,
    *arguments: str,
    plugin_directory: Path | None = None,
    jvm_options: Sequence[str] = (),
) -> list[str]:
    """The command line of one of Kafka's programs."""
    log_level = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return [
        "java",
        "-Xmx1g",
        "-XX:+UseSerialGC",
        f"-XX:SharedArchiveFile={CLASS_ARCHIVE}",
        *jvm_options,
        log_level,
        "-cp",
        f"{get_classpath()}:{plugin_directory}" if plugin_directory else get_classpath(),
        main_class,
        *arguments,
    ]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Broker:
    """Broker and KRaft controller in one process. It can be stopped and started again."""

    def __init__(
        self,
        directory: Path,
        *,
        port: int | None = None,
        node_id: int = 1,
        controller_ports: Sequence[int] = (),
        secure_address: str | None = None,
        settings: Mapping[str, object] = {},
        plugin_directory: Path | None = None,
    ) -> None:
        """`plugin_directory` has compiled classes that `settings` name."""
        self._build_java_command = functools.partial(
            build_java_command, plugin_directory=plugin_directory
        )
        self.port = port or find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._log = directory / "broker.log"
        self._properties = directory / "server.properties"
        self.node_id, self.log_directory = node_id, directory / "log"
        controllers = [f"127.0.0.1:{port}" for port in controller_ports or [find_free_port()]]
        controller = controllers[node_id - 1]
        secure_listener = f",SASL_SSL://{secure_address}" if secure_address else ""
        protocols = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL"
        properties = {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "controller.quorum.voters": ",".join(f"{n}@{c}" for n, c in enumerate(controllers, 1)),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}{secure_listener}",
            "listener.security.protocol.map": protocols,
            "log.dirs": self.log_directory,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "log.cleaner.backoff.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 2**22,  # Each compaction clears it. Default: 128 MiB.
            **settings,
        }
        directory.mkdir(parents=True, exist_ok=True)
        self._properties.write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        storage = ["format", "--ignore-formatted", "-t", CLUSTER_ID, "-c", str(self._properties)]
        subprocess.run(
            self._build_java_command("kafka.tools.StorageTool", *storage),
            check=True,
            capture_output=True,
        )

    def start(self) -> None:
        self.spawn()
        self.wait_until_listening()

    def spawn(self, *jvm_options: str) -> None:
        with self._log.open("ab") as output:
            command = self._build_java_command(
                "kafka.Kafka", str(self._properties), jvm_options=jvm_options
            )
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"Kafka did not start:\n{self._log.read_text()[-2000:]}")

    @contextlib.contextmanager
    def freeze(self) -> Iterator[None]:
        """Meanwhile the broker keeps its connections open, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Cluster:
    """Three brokers. A write needs two of a partition's three replicas."""

    def __init__(self, directory: Path, settings: Mapping[str, object] = {}) -> None:
        replication = {
            "default.replication.factor": 3,
            "min.insync.replicas": 2,
            "offsets.topic.replication.factor": 3,
            "transaction.state.log.replication.factor": 3,
            "transaction.state.log.min.isr": 2,
        }
        ports = [find_free_port() for _ in range(3)]
        self.brokers = {
            node_id: Broker(
                directory / str(node_id),
                node_id=node_id,
                controller_ports=ports,
                settings={**replication, **settings},
            )
            for node_id in (1, 2, 3)
        }
        self.address = ",".join(broker.address for broker in self.brokers.values())

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for broker in self.brokers.values():
                broker.spawn()  # None listens before a quorum of controllers has formed.
                stack.callback(broker.stop)
            for broker in self.brokers.values():
                broker.wait_until_listening()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def write_class_archive() -> None:
    """Start a broker and stop it cleanly, so that its JVM writes `CLASS_ARCHIVE`."""
    with tempfile.TemporaryDirectory() as directory:
        broker = Broker(Path(directory))
        broker.spawn("-XX:+AutoCreateSharedArchive", "-XX:TieredStopAtLevel=1")
        broker.wait_until_listening()
        broker.process.terminate()
        broker.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    if missing := find_missing_tools():
        raise SystemExit(f"The local broker needs {' and '.join(missing)} on the PATH.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or Java would outlive a `kill`.
    with (
        tempfile.TemporaryDirectory() as directory,
        Broker(Path(directory), port=port) as broker,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"Kafka listens on {broker.address}. Ctrl-C stops it and drops its data.", flush=True)
        broker.process.wait()


if __name__ == "__main__":
    main()
