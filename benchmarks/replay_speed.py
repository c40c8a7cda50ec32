"""Times `backtest` and `import` on long logs, on one core, with their peak memory.

    python benchmarks/replay_speed.py                            # 1 and 10 million, from Parquet
    python benchmarks/replay_speed.py --brokers localhost:9092   # through Kafka too

The log has 50 prices drawn evenly, three levels, 10,000 stores with Zipf traffic, and 20% sales.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

STORE_COUNT = 10_000
SLICE_ROWS = 250_000
BANDIT = """
[bandits.price]
levels = ["region", "city", "store"]
action = { min = 5.0, max = 29.5, step = 0.5 }
reward_type = "binary"
payoff = "margin"
reward_window = "1d"
"""
ONE_CORE = dict.fromkeys(("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")


def write_log(directory, decision_count):
    import numpy as np
    import polars as pl

    rng, start = np.random.default_rng(0), time.time() - 31 * 86_400
    traffic, valuations = np.arange(1, STORE_COUNT + 1) ** -0.8, rng.normal(8, 2, STORE_COUNT)

    def build_slice(first):
        rows = np.arange(first, min(first + SLICE_ROWS, decision_count))
        store = rng.choice(STORE_COUNT, len(rows), p=traffic / traffic.sum())
        price = rng.integers(10, 60, len(rows)) / 2
        sold = rng.random(len(rows)) < 1 / (1 + np.exp((price - valuations[store]) / 4.5))
        names = {"region": store % 5, "city": store % 200, "store": store}
        fields = {
            "time": start + rows * 30 * 86_400 / decision_count,
            "action": price,
            "reward": sold,
        }
        return pl.DataFrame(names | fields | {"cost": 4.0, "propensity": 0.02})

    log = pl.concat(map(build_slice, range(0, decision_count, SLICE_ROWS)))
    log.write_parquet(directory / "log.parquet")
    log.write_csv(directory / "log.csv")


def publish_log(directory):
    from banditstream.files.column_mapping import ColumnMapping
    from banditstream.files.events import BadRows
    from banditstream.files.outcomes import build_outcomes, read_log_rows
    from banditstream.kafka.producer import RecordBatch, RecordProducer
    from banditstream.kafka.topics import TopicAdmin
    from banditstream_schemas import Config
    from banditstream_schemas.codec import Codec

    config = Config.from_file(directory / "banditstream.toml")
    TopicAdmin(config.kafka).create_topics(config)
    producer, encode = RecordProducer(config.kafka), Codec().encode
    bandit, partition_count, sent_count = config.bandit("price"), config.kafka.partitions, 0
    paths = [directory / "log.parquet"]
    for rows in read_log_rows(paths, ColumnMapping(), "price", bandit, BadRows(print)):
        outcomes = build_outcomes("price", bandit, rows)
        for number, outcome in enumerate(outcomes, sent_count):
            outcome.id = str(number)
        values = list(map(encode, outcomes))
        producer.send_batches(
            RecordBatch("outcomes", p, values[p::partition_count], [], sent_count)
            for p in range(partition_count)
        )
        producer.flush()
        sent_count += len(values)


def delete_topics(directory):
    from banditstream.kafka.topics import TopicAdmin
    from banditstream_schemas import Config

    admin = TopicAdmin(Config.from_file(directory / "banditstream.toml").kafka)
    topics = [
        admin.kafka.topic(name)
        for name, partition_count in admin.get_partition_counts().items()
        if partition_count
    ]
    for future in admin.admin.delete_topics(topics).values():
        future.result()


def run_in_subprocess(function, *arguments):
    """A child's peak memory starts from its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def measure_command(directory, decision_count, arguments):
    command, started = [sys.executable, "-m", "banditstream", *arguments.split()], time.monotonic()
    child = subprocess.Popen(
        command, cwd=directory, env=os.environ | ONE_CORE, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"`{arguments}` failed")
    wall, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cells = f"{wall:.1f} | {cpu:.1f} | {decision_count / cpu:,.0f} | {megabytes:,.0f}"
    print(f"| `{arguments}` | {decision_count:,} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--decisions", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--brokers", help="a cluster on which topics may be made and deleted")
    parser.add_argument("--only", choices=["backtest", "import"], default="")
    options = parser.parse_args()
    commands = ["backtest log.parquet", "import log.csv --dry-run"]
    if options.brokers:
        commands += ["backtest", "import log.csv --no-wait"]
    print("| Command | Rows | Seconds | CPU seconds | Rows per CPU second | Peak MB |")
    print("|---|---|---|---|---|---|")
    for decision_count in options.decisions:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            kafka = f'brokers = "{options.brokers}"\nprefix = "replay-{uuid.uuid4().hex[:8]}"'
            (directory / "banditstream.toml").write_text(f"[kafka]\n{kafka}\n{BANDIT}")
            run_in_subprocess(write_log, directory, decision_count)
            try:
                if options.brokers:
                    run_in_subprocess(publish_log, directory)
                for command in commands:
                    if command.startswith(options.only):
                        measure_command(directory, decision_count, command)
            finally:
                if options.brokers:
                    run_in_subprocess(delete_topics, directory)


if __name__ == "__main__":
    main()
