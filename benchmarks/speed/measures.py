"""Each measure yields a label and its figures."""

import asyncio
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import numpy as np
import polars as pl

from banditstream import AsyncClient
from benchmarks.speed.bench import start_bench
from benchmarks.speed.traffic import (
    COST,
    LEVELS,
    PRICES,
    compute_sale_probability,
    get_context_path,
)

SECONDS = 12
ROUND_COUNT = 3
MAX_WINDOW_SECONDS = 120


def get_context(store, context_count=10_000):
    return dict(zip(LEVELS, get_context_path(store, context_count), strict=True))


def measure_throughput(brokers, traffic=None, seconds=SECONDS, **settings):
    with start_bench(brokers, **settings) as system:
        return system.measure_steady_state(seconds, **traffic or {})


def measure_with_pending(brokers, pending, **settings):
    """A short run finds the rate, and so the window that keeps that many decisions open."""
    rate = measure_throughput(brokers, seconds=6, **settings)["per second"]
    window = min(round(pending / rate), MAX_WINDOW_SECONDS)
    # Until windows close a worker has half the work, and unpaced it would open twice too many.
    return measure_throughput(
        brokers, {"rate": rate, "paced_seconds": window}, 30, window=window, **settings
    )


def measure_peers(brokers, pending):
    """The systems alternate, since a shared machine's speed changes within minutes."""
    for _ in range(ROUND_COUNT):
        ours = measure_with_pending(brokers, pending)
        yield "banditstream", ours
        yield (
            "quix_wabbit",
            add_ratio(ours, measure_with_pending(brokers, pending, peer="quix_wabbit")),
        )
    # This peer keeps decisions in a dictionary, and would take hours to open `pending` of them.
    yield (
        "faust_bayesian",
        add_ratio(ours, measure_throughput(brokers, seconds=30, peer="faust_bayesian")),
    )


def add_ratio(ours, theirs):
    return theirs | {"ours / theirs": ours["per CPU second"] / theirs["per CPU second"]}


def measure_alone(brokers, pending):
    """Needs no peer installed."""
    yield "banditstream", measure_with_pending(brokers, pending)


def time_round_trips(client, count, pause=0.003):
    seconds = []
    for store in range(count):
        started = time.perf_counter()
        client.decide("price", get_context(store), cost=COST, timeout=30)
        seconds.append(time.perf_counter() - started)
        time.sleep(pause)
    return seconds


def compute_percentiles(seconds):
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"p50 ms": p50, "p99 ms": p99}


def measure_latency(brokers, pending):
    with start_bench(brokers, window=10) as system:
        peak = system.measure_steady_state(6)["per second"]
        system.wait_until_closed()
        with system.service.create_client() as client:
            time_round_trips(client, 500)
            yield "Client, idle", compute_percentiles(time_round_trips(client, 1000))
        yield (
            "AsyncClient, idle",
            compute_percentiles(asyncio.run(time_async_round_trips(system.service.config))),
        )
        with ExitStack() as stack, ThreadPoolExecutor(30) as threads:
            clients = [stack.enter_context(system.service.create_client()) for _ in range(30)]
            trips = threads.map(lambda client: time_round_trips(client, 100, pause=0.05), clients)
            yield "30 clients at once", compute_percentiles(np.concatenate(list(trips)))
        with system.start_traffic(rate=peak / 2), system.service.create_client() as client:
            time.sleep(system.window + 3)
            yield (
                f"Client, at {peak / 2:,.0f} a second",
                compute_percentiles(time_round_trips(client, 1000)),
            )


async def time_async_round_trips(config):
    seconds = []
    async with AsyncClient(config) as client:
        for store in range(500):
            started = time.perf_counter()
            await client.decide("price", get_context(store), cost=COST)
            seconds.append(time.perf_counter() - started)
            await asyncio.sleep(0.003)
    return seconds


def import_history(system, row_count=None):
    """Import `row_count` rows, by default one for each context. Returns rows per second."""
    rng, context_count = np.random.default_rng(0), system.context_count
    row_count = row_count or context_count
    prices = rng.choice(PRICES, row_count)
    paths = pl.DataFrame(
        [get_context_path(row % context_count, context_count) for row in range(row_count)],
        LEVELS,
        orient="row",
    )
    rewards = (rng.random(row_count) < np.vectorize(compute_sale_probability)(prices)).astype(int)
    paths.with_columns(action=prices, reward=rewards).write_parquet(
        system.service.directory / "h.parquet"
    )
    started = time.monotonic()
    system.service.run("import", "h.parquet", "--set", f"time={time.time():.0f}", "--no-wait")
    sent_time = time.monotonic()
    system.wait_until(lambda: system.count_records("outcomes") >= row_count, timeout=600)
    return {
        "sent a second": row_count / (sent_time - started),
        "learned a second": row_count / (time.monotonic() - started),
    }


def measure_contexts(brokers, pending):
    with start_bench(brokers) as system:
        yield "Import of 1,000,000 rows in 10,000 contexts", import_history(system, 1_000_000)
    small = measure_throughput(brokers, context_count=1000)
    yield "1,000 contexts", small
    with start_bench(brokers, context_count=1_000_000) as system:
        yield "Import of 1,000,000 rows, each a new context", import_history(system)
        large = system.measure_steady_state(SECONDS)
        yield (
            "1,000,000 contexts",
            large | {"cost ratio": small["per CPU second"] / large["per CPU second"]},
        )
        started = time.monotonic()
        system.service.run("inspect", "price", *get_context_path(999_999, system.context_count))
        yield "inspect", {"s": time.monotonic() - started}
        system.service.stop("a", signal.SIGTERM)
        shutil.rmtree(system.service.directory / "a")
        started = time.monotonic()
        with system.service.start().create_client() as client:
            client.decide("price", get_context(0), cost=COST, timeout=60)
        yield "Restore onto an empty disk, to the first answer", {"s": time.monotonic() - started}


def measure_partitions(brokers, pending):
    small, large = (measure_throughput(brokers, partitions=count) for count in (4, 64))
    yield "4 partitions", small
    yield "64 partitions", large | {"cost ratio": small["per CPU second"] / large["per CPU second"]}


def measure_paths(brokers, pending):
    yield "The usual traffic", measure_throughput(brokers)
    yield "JSON", measure_throughput(brokers, encoding="json")
    yield "Wrong keys, so forwarded", measure_throughput(brokers, {"is_keyed": False})
    yield (
        "A unit, and limits and a cost that never repeat",
        measure_throughput(brokers, {"has_limits": True}),
    )
    yield "Even traffic", measure_throughput(brokers, {"zipf_exponent": 0})
    yield "One hot key", measure_throughput(brokers, {"zipf_exponent": 20})


def accumulate_pending(system, pending):
    with system.start_traffic() as traffic:
        system.wait_until(lambda: traffic.action_count >= pending, timeout=1200)


def measure_memory(brokers, pending):
    with start_bench(brokers, window=86_400) as system:
        accumulate_pending(system, 5 * pending)
        yield f"{5 * pending:,} pending", {"peak MB": system.read_peak_megabytes()}


def measure_rescale(brokers, pending):
    with start_bench(brokers, window=86_400, context_count=100_000, partitions=4) as system:
        import_history(system)
        accumulate_pending(system, pending // 2)
        with system.service.create_client() as client:
            command, started = system.service.spawn("rescale", "--partitions", 12), time.monotonic()
            seconds = []
            while command.poll() is None:
                seconds += time_round_trips(client, 10, pause=0.02)
            duration = time.monotonic() - started
            seconds += time_round_trips(client, 200, pause=0.02)
        assert command.returncode == 0, system.service.read_log("commands")
        label = f"Rescale, 4 to 12, 100,000 contexts and {pending // 2:,} pending"
        yield label, {"longest wait for an answer, s": max(seconds), "command, s": duration}


def measure_footprint(brokers, pending):
    """What limits scale-out: bytes through the broker, and the pool that every worker reads."""
    with start_bench(brokers, window=10) as system:
        yield (
            "Bytes for each decision, before compression",
            system.measure_bytes_per_decision(SECONDS),
        )


def measure_startup(brokers, pending):
    commands = {
        "--help": ["-m", "banditstream", "--help"],
        "Importing the client": ["-c", "from banditstream import Client"],
    }
    for label, arguments in commands.items():
        seconds = []
        for _ in range(9):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
        yield label, {"s": median(seconds)}


MEASURES = {
    measure.__name__.removeprefix("measure_"): measure
    for measure in (
        measure_peers,
        measure_alone,
        measure_latency,
        measure_contexts,
        measure_partitions,
        measure_paths,
        measure_memory,
        measure_rescale,
        measure_footprint,
        measure_startup,
    )
}
