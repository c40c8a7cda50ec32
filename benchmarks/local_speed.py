"""The latency of `LocalClient.decide` on 10,000 contexts, beside Vowpal Wabbit's `predict`.

PYTHONPATH=tests:deploy/kafka python -m benchmarks.local_speed
"""

import argparse
import importlib.util
import random
import time

import numpy as np

from banditstream import LocalClient
from benchmarks.speed.bench import open_brokers, open_service

CONTEXT_COUNT = 10_000
ARMS = [f"banner-{index}" for index in range(8)]
PAUSE_SECONDS = 0.001
COMMON_SETTINGS = """
levels = ["region", "city", "store"]
reward_type = "binary"
reward_window = 3
"""
PRICE_SETTINGS = 'action = { min = 5.0, max = 30.0, step = 0.5 }\npayoff = "margin"'
FEATURE_SETTINGS = (
    'features = { age = { min = 18, max = 90 }, device = { values = ["phone", "desktop"] } }'
)
BANDITS = {
    "price": PRICE_SETTINGS,
    "price with features": f"{PRICE_SETTINGS}\n{FEATURE_SETTINGS}",
    "arms": f"arms = {ARMS}",
}


def build_context(index):
    return {"region": f"r{index % 10}", "city": f"c{index % 200}", "store": f"s{index}"}


def draw_fields(case, rng):
    """No two price requests are equal, so no cache of validated requests helps."""
    fields = {} if case == "arms" else {"cost": rng.uniform(3, 5)}
    if case == "price with features":
        fields["features"] = {
            "age": rng.uniform(18, 90),
            "device": rng.choice(["phone", "desktop"]),
        }
    return fields


def train_service(service, case, rng):
    observations = [
        {
            "bandit": "b",
            "id": str(index),
            "time": time.time(),
            "context": build_context(index % CONTEXT_COUNT),
            "features": draw_fields(case, rng).get("features", {}),
            "action": rng.choice(ARMS) if case == "arms" else rng.randrange(10, 61) / 2,
            "reward": rng.random() < 0.2,
        }
        for index in range(2 * CONTEXT_COUNT)
    ]
    with service.create_client() as client:
        client.observe(observations)
    service.read("outcomes", min_count=len(observations))


def build_wabbit_call(case):
    """Like `decide`, it starts from the request's dictionaries."""
    from vowpalwabbit import Workspace

    is_range = case != "arms"
    range_options = "--cats 64 --bandwidth 0.5 --min_value 5 --max_value 30"
    model = Workspace(f"--quiet {range_options if is_range else '--cb_explore_adf -q sa'}")
    arm_lines = [f"|a {arm}" for arm in ARMS]

    def predict(context, fields):
        text = " ".join(context.values())
        if features := fields.get("features"):
            text += f" age:{features['age']} {features['device']}"
        if is_range:
            return model.predict(f"| {text} cost:{fields['cost']}")
        return model.predict([f"shared |s {text}", *arm_lines])

    return predict


def measure_call(label, call, case, options):
    clock = time.thread_time_ns if options.cpu_time else time.perf_counter_ns
    rng = random.Random(1)
    for load, count, pause in (
        ("back to back", options.calls, 0),
        ("1 ms apart", options.calls // 10, PAUSE_SECONDS),
    ):
        durations = []
        for _ in range(count):
            context, fields = build_context(rng.randrange(CONTEXT_COUNT)), draw_fields(case, rng)
            if pause:
                time.sleep(pause)
            started = clock()
            call(context, fields)
            durations.append(clock() - started)
        median, p99 = np.quantile(durations, [0.5, 0.99]) / 1000
        print(f"| {case} | {label} | {load} | {median:.0f} | {p99:.0f} |", flush=True)


def measure_case(brokers, case, options):
    with open_service(brokers, f"[bandits.b]{COMMON_SETTINGS}{BANDITS[case]}") as service:
        train_service(service.start(), case, random.Random(0))
        with LocalClient(service.config) as client:
            measure_call(
                "LocalClient",
                lambda context, fields: client.decide("b", context, **fields),
                case,
                options,
            )
            status = client.get_status()
        assert status.context_count >= CONTEXT_COUNT, status
        assert not status.miss_count and not status.dropped_count, status
    if importlib.util.find_spec("vowpalwabbit"):
        measure_call("Vowpal Wabbit", build_wabbit_call(case), case, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=list(BANDITS), help="default: all")
    parser.add_argument("--brokers", help="default: a broker started for this run")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument(
        "--cpu-time", action="store_true", help="the calling thread's, for a busy machine"
    )
    options = parser.parse_args()
    print("| Bandit | System | Calls | Median (µs) | 99th percentile (µs) |\n|---|---|---|---|---|")
    with open_brokers(options.brokers) as brokers:
        for case in options.cases or BANDITS:
            measure_case(brokers, case, options)


if __name__ == "__main__":
    main()
