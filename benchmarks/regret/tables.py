"""The benchmark's results as Markdown."""

from dataclasses import dataclass

import numpy as np

from banditstream.simulation.study import estimate_mean

from .catalogs import ARM_FEATURES, LISTS
from .scenarios import BUILT_IN, HELD_OUT, OPEN, REALISTIC, REALISTIC_HELD_OUT, REALISTIC_OPEN

RESAMPLE_COUNT = 4_000


@dataclass
class Row:
    """One scenario. Regrets and coverages have an entry for each seed."""

    scenario_name: str
    ours: np.ndarray
    with_exploration: list
    coverage: np.ndarray
    peers: dict

    @property
    def best_peer(self):
        """The regrets of whichever peer did best on all these seeds, tuned or not."""
        seed_count = len(self.ours)
        runs = (regrets for peer in self.peers.values() for regrets in (peer.tuned, peer.default))
        return min(
            (np.array(regrets[:seed_count]) for regrets in runs if len(regrets) >= seed_count),
            key=np.mean,
        )


def format_regret(rows):
    lines = [
        [
            row.scenario_name,
            format_percent(row.ours),
            format_percent(row.with_exploration),
            format_percent(row.best_peer),
            format_ratio([row], "ours"),
            format_ratio([row], "with_exploration"),
        ]
        for row in rows
    ]
    families = {
        "built-in": BUILT_IN,
        "open": OPEN,
        "held-out": HELD_OUT,
        "open and held-out": OPEN | HELD_OUT,
        "realistic, open": REALISTIC_OPEN,
        "realistic, held-out": REALISTIC_HELD_OUT,
        "realistic": REALISTIC,
        "lists": LISTS,
        "arm features": ARM_FEATURES,
    }
    for label, family in families.items():
        family_rows = [row for row in rows if row.scenario_name in family]
        if len(family_rows) == len(family):
            means = format_ratio(family_rows, "ours"), format_ratio(family_rows, "with_exploration")
            lines.append([f"**geometric mean, {label}**", "", "", "", *means])
    header = ["Market", "No share", "Default share", "Best peer", "Ratio", "Ratio, default share"]
    return format_table(header, lines)


def format_coverage(rows):
    lines = [
        [row.scenario_name, *(format_percent(values, digits=0) for values in row.coverage.T)]
        for row in rows
    ]
    return format_table(["Market", "Best action", "Whole range", "Upper levels"], lines)


def format_peers(rows):
    lines = []
    for row in rows:
        lines.append([row.scenario_name])
        for result in row.peers.values():
            settings = ", ".join(
                format_setting(name, value) for name, value in result.settings.items() if value
            )
            lines[-1] += [format_percent(result.default), format_percent(result.tuned), settings]
    columns = [heading for peer in rows[0].peers for heading in (peer, "Tuned", "Settings")]
    return format_table(["Market", *columns], lines)


def format_setting(setting, value):
    return value if isinstance(value, str) else setting if value is True else f"{setting} {value}"


def format_ratio(rows, column):
    pairs = [(getattr(row, column), row.best_peer) for row in rows if len(getattr(row, column))]
    return format_geometric_mean(pairs) if pairs else "-"


def format_geometric_mean(pairs):
    """The geometric mean of the ratio of mean regrets over `pairs`, each (2, seeds).

    Its 95% interval is from a paired bootstrap of the seeds.
    """
    log_ratios = []
    for pair in map(np.array, pairs):
        seed_count = pair.shape[1]
        draws = np.random.default_rng(0).integers(seed_count, size=(RESAMPLE_COUNT, seed_count))
        first, second = pair[:, np.vstack([np.arange(seed_count), draws])].mean(axis=2)
        log_ratios.append(np.log(first / second))
    measured, *resampled = np.exp(np.mean(log_ratios, axis=0))
    low, high = np.quantile(resampled, [0.025, 0.975])
    return f"{measured:.2f} ({low:.2f}-{high:.2f})"


def format_percent(fractions, digits=2):
    if not len(fractions) or np.isnan(fractions).any():
        return "-"
    interval = estimate_mean(100 * np.asarray(fractions))
    return f"{interval.mean:.{digits}f} ± {interval.high - interval.mean:.{digits}f}"


def format_table(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
