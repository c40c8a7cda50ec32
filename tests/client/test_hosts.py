"""Clients in gunicorn, and during faults of Kafka and the service."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import pytest
from broker import Broker
from service import ONE_ARM, wait_until

from banditstream import InvalidEvent, LocalClient


@pytest.mark.parametrize(
    ("client_class", "options"),
    [
        ("Client", ["--preload"]),
        ("Client", ["--worker-class", "gevent"]),
        ("Client", ["--preload", "--worker-class", "gevent"]),
        ("LocalClient", ["--preload", "--worker-class", "gevent"]),
    ],
    ids=["pre-fork", "gevent", "both", "local"],
)
def test_gunicorn_workers_decide_and_deliver_their_rewards(service, client_class, options):
    deployment = service(ONE_ARM.replace("= 1", "= 10"), partitions=2).start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        settings = ["--workers", "2", "--bind", f"fd://{listener.fileno()}", *options]
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gunicorn",
                "--pythonpath",
                Path(__file__).parent,
                *settings,
                "shop:app",
            ],
            cwd=deployment.directory,
            env=deployment.environment
            | {"HOME": str(deployment.directory), "CLIENT_CLASS": client_class},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            with ThreadPoolExecutor(4) as executor:
                bodies = list(
                    executor.map(lambda _: urlopen(address, timeout=60).read(), range(20))
                )
        finally:
            server.terminate()
            log = server.communicate(timeout=60)[1]
    assert {body.split()[0] for body in bodies} == {b"policy"}
    assert "SIGKILL" not in log, "a worker hung at its exit"
    assert [o.status for o in deployment.read("outcomes", min_count=20)] == ["rewarded"] * 20


def test_clients_start_while_kafka_is_down_and_survive_an_outage(kafka_tools, service, tmp_path):
    broker = Broker(tmp_path / "kafka")
    deployment = service(ONE_ARM.replace("= 1", "= 3"), partitions=1, brokers=broker.address)
    with ThreadPoolExecutor() as executor:
        pending = executor.submit(LocalClient, deployment.config, max_buffered_decisions=100)
        clients = deployment.create_client(), pending.result()
    for client in clients:
        assert client.decide("b", timeout=0.1, fallback="a").is_fallback
        with pytest.raises(TimeoutError, match="Connection refused"):
            client.decide("b", timeout=0.1)
    with broker, clients[0], clients[1]:
        deployment.start()
        wait_until(lambda: not any(c.decide("b", fallback="a").is_fallback for c in clients))
        check_local_outage(deployment, broker, clients[1])


def check_local_outage(deployment, broker, client):
    """The outage is longer than `reward_window` and the producer's request timeout."""
    client.flush()
    with broker.freeze():
        decisions = [client.decide("b", timeout=0) for _ in range(120)]
        for decision in decisions[::2]:
            client.reward(decision.decision_id, 1)
        wait_until(lambda: client.get_status().staleness > 8)
        status = client.get_status()
    assert (status.buffered_count, status.dropped_count) == (100, 20)
    assert {(d.decision_id, d.source) for d in decisions[100:]} == {(None, "policy")}
    expected = sorted((d.decision_id, 1 - index % 2) for index, d in enumerate(decisions[:100]))

    def read_rewards():
        outcomes = [o for o in deployment.read("outcomes") if o.decision_id in dict(expected)]
        return len(outcomes) >= 100 and sorted((o.decision_id, o.reward) for o in outcomes)

    assert wait_until(read_rewards) == expected
    wait_until(lambda: client.get_status().staleness < 3)
    assert client.decide("b").decision_id


def test_a_bandit_that_the_workers_lack_gives_the_fallback(service):
    deployment = service(ONE_ARM, partitions=1).start()
    deployment.configure(ONE_ARM.replace("bandits.b", "bandits.new"))
    with deployment.create_client() as client:
        assert client.decide("new", timeout=60, fallback="a").is_fallback
        with pytest.raises(InvalidEvent, match="unknown bandit `new`"):
            client.decide("new", timeout=60)
