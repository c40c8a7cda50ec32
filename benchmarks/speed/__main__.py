"""Time the service and its peers on one real broker. Prints a line for each measure."""

import argparse
import platform

from benchmarks.speed.bench import open_brokers
from benchmarks.speed.measures import MEASURES


def main():
    parser = argparse.ArgumentParser(prog="make speed FLAGS=", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of: {', '.join(MEASURES)}")
    parser.add_argument("--pending", type=int, default=1_000_000, help="decisions kept open")
    options = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.machine()}", flush=True)
    with open_brokers() as brokers:
        for name in options.measures or MEASURES:
            for label, figures in MEASURES[name](brokers, options.pending):
                formatted = (
                    f"{key} {value:,.{0 if value >= 100 else 2}f}" for key, value in figures.items()
                )
                print(f"{label}: {'; '.join(formatted)}", flush=True)


if __name__ == "__main__":
    main()
