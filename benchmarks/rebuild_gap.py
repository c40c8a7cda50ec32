"""The longest wait for one bandit's answers while another is rebuilt or retired.

PYTHONPATH=tests:deploy/kafka python -m benchmarks.rebuild_gap
"""

import argparse
import random
import threading
import time

from service import ONE_ARM, wait_until

from banditstream.kafka.global_store import open_global_store
from banditstream.kafka.topics import TopicAdmin, wait_until_read
from benchmarks.speed.bench import open_brokers, open_service

CHANGED_BANDIT = """
[bandits.price]
levels = ["region", "store"]
action = { min = 5.0, max = 30.0, step = 0.5 }
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
prior = { kernel = "rbf", length_scale = 0.3, spread = { root = 2, region = 0.5, store = 0.3 } }
"""
PAUSE_SECONDS, IDLE_SECONDS = 0.02, 8


def import_history(service, context_count):
    rng, now = random.Random(0), time.time()
    with service.create_client() as client:
        client.observe(
            {"bandit": "price", "id": str(index), "time": now}
            | {"context": {"region": f"r{index % 10}", "store": f"s{index}"}}
            | {"action": rng.randrange(10, 61) / 2, "reward": rng.gauss(0, 1)}
            for index in range(context_count)
        )
    assert wait_until_read(service.config.kafka, "rewards", 600)


def measure_gap(client, is_running):
    """The longest of consecutive `decide` calls, until IDLE_SECONDS after `is_running` is false."""
    longest, end_time = 0.0, time.monotonic() + IDLE_SECONDS
    while (start_time := time.monotonic()) < end_time:
        assert client.decide("b", timeout=600).source == "policy"
        longest = max(longest, time.monotonic() - start_time)
        time.sleep(PAUSE_SECONDS)
        if is_running():
            end_time = time.monotonic() + IDLE_SECONDS
    return longest


def kill_in_migration(pool, process):
    """Send SIGKILL as soon as the pool shows the command's lease."""
    while pool.migration_lease is None and process.poll() is None:
        pool.poll(0.1)
    process.kill()


def measure_command(service, client, name, *, is_killed=False):
    with open_global_store(TopicAdmin(service.config.kafka)) as pool:
        process = service.spawn(name, "price")
        if is_killed:
            threading.Thread(target=kill_in_migration, args=(pool, process)).start()
        gap = measure_gap(client, lambda: process.poll() is None)
    assert process.returncode == (-9 if is_killed else 0), service.read_log("commands")
    return gap


def measure_size(brokers, context_count):
    with open_service(brokers, CHANGED_BANDIT + ONE_ARM, partitions=4) as service:
        import_history(service.start(), context_count)
        with service.create_client() as client:
            wait_until(lambda: client.decide("b", timeout=60))
            gaps = [
                measure_gap(client, lambda: False),
                measure_command(service, client, "rebuild", is_killed=True),
                measure_command(service, client, "rebuild"),
                measure_command(service, client, "retire"),
            ]
        print(f"| {context_count:,} | {' | '.join(f'{gap:.2f}' for gap in gaps)} |", flush=True)
        print(*(line for line in service.read_log("commands").splitlines() if " s." in line))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("context_counts", nargs="*", type=int, default=[100, 100_000])
    parser.add_argument("--brokers", help="default: a broker started for this run")
    options = parser.parse_args()
    print(
        "| Contexts | No command (s) | Killed rebuild | Rebuild | Retire |\n|---|---|---|---|---|"
    )
    with open_brokers(options.brokers) as brokers:
        for context_count in options.context_counts:
            measure_size(brokers, context_count)


if __name__ == "__main__":
    main()
