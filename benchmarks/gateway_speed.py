"""One gateway process: single decisions per second of its own CPU, and its latency when idle.

PYTHONPATH=tests:deploy/kafka python -m benchmarks.gateway_speed
"""

import argparse
import asyncio
import json
import random
import socket
import statistics
import time
from collections import Counter
from itertools import cycle

from gateway_process import GatewayProcess

from benchmarks.speed.bench import open_brokers, start_bench

CONTEXT_COUNT = 10_000
WARM_UP_SECONDS = 3
IDLE_SAMPLE_COUNT = 500
IDLE_PAUSE_SECONDS = 0.01
BODY_END = b"}\n"


def build_context(index):
    return {"region": f"r{index % 10}", "city": f"c{index % 200}", "store": f"s{index}"}


def encode_post(index):
    event = {"bandit": "price", "context": build_context(index), "cost": 4.0}
    body = json.dumps(event | {"timeout": 5, "fallback": 19.99})
    return (
        "POST /v1/decisions HTTP/1.1\r\nHost: localhost\r\nUser-Agent: benchmark\r\nAccept: */*\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def is_policy_decision(response):
    return response.startswith(b"HTTP/1.1 200") and b'"source":"policy"' in response


class Caller(asyncio.Protocol):
    """A keep-alive connection with one request in flight."""

    def __init__(self, posts, counts):
        self._posts, self._counts, self._response = posts, counts, b""

    def connection_made(self, transport):
        self._transport = transport
        transport.write(next(self._posts))

    def data_received(self, data):
        self._response += data
        if self._response.endswith(BODY_END):
            self._counts["decided" if is_policy_decision(self._response) else "failed"] += 1
            self._response = b""
            self._transport.write(next(self._posts))


async def measure_throughput(gateway, connection_count, seconds):
    indices = random.Random(0).sample(range(CONTEXT_COUNT), CONTEXT_COUNT)
    posts, counts = cycle([encode_post(index) for index in indices]), Counter()
    connect = asyncio.get_running_loop().create_connection
    connections = [
        await connect(lambda: Caller(posts, counts), "127.0.0.1", gateway.port)
        for _ in range(connection_count)
    ]
    await asyncio.sleep(WARM_UP_SECONDS)
    counts.clear()
    initial_cpu_seconds = gateway.get_metric("process_cpu_seconds_total")
    await asyncio.sleep(seconds)
    cpu_seconds = gateway.get_metric("process_cpu_seconds_total") - initial_cpu_seconds
    for transport, _ in connections:
        transport.close()
    assert counts, "no response was complete"
    print(
        f"{connection_count} connections: {counts['decided'] / cpu_seconds:,.0f} decisions per CPU "
        f"second of the gateway; {counts['decided'] / seconds:,.0f} per second; "
        f"{counts['failed']} errors or fallbacks",
        flush=True,
    )


def measure_idle_latency(gateway, service):
    """The two callers alternate, so that both meet the same conditions."""
    with (
        service.create_client() as client,
        socket.create_connection(("127.0.0.1", gateway.port)) as connection,
    ):

        def decide_in_python(index):
            client.decide("price", build_context(index), cost=4.0)

        def decide_over_http(index):
            connection.sendall(encode_post(index))
            response = b""
            while not response.endswith(BODY_END):
                response += connection.recv(4096)
            assert is_policy_decision(response), response

        durations = {decide_in_python: [], decide_over_http: []}
        for index in range(IDLE_SAMPLE_COUNT):
            for decide, samples in durations.items():
                time.sleep(IDLE_PAUSE_SECONDS)
                started = time.perf_counter()
                decide(index)
                samples.append(1000 * (time.perf_counter() - started))
    python_ms, http_ms = map(statistics.median, durations.values())
    print(
        f"idle, median: Client {python_ms:.2f} ms; gateway {http_ms:.2f} ms; "
        f"added {http_ms - python_ms:.2f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--brokers", help="default: a broker started for this run")
    parser.add_argument("--connections", type=int, nargs="*", default=[16, 64, 256, 1000])
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    with (
        open_brokers(options.brokers) as brokers,
        start_bench(brokers) as bench,
        GatewayProcess(bench.service) as process,
    ):
        gateway = process.wait_until_ready()
        for connection_count in options.connections:
            asyncio.run(measure_throughput(gateway, connection_count, options.seconds))
        time.sleep(5)  # Until the load's reward windows have closed.
        measure_idle_latency(gateway, bench.service)


if __name__ == "__main__":
    main()
