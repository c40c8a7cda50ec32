"""Formatting of intervals and counts for the reports."""

import math
from collections.abc import Sequence

from banditstream.backtest.estimators import Interval
from banditstream.report import Line, Table, format_number
from banditstream.report.table import Cell


def build_counts_table(title: str, counts: dict[str, int]) -> Table:
    return Table(title, ["kind", "count"], sorted(counts.items()))


def build_band(
    label: str, x: Sequence[float], intervals: Sequence[Interval | None], reference: bool = False
) -> Line:
    bounds = (
        [getattr(interval, bound, math.nan) for interval in intervals]
        for bound in ("mean", "low", "high")
    )
    return Line(label, x, *bounds, reference=reference, points=not reference)


def build_interval_cells(interval: Interval | None, sign: str = "") -> list[Cell]:
    if interval is None:
        return [None, None]
    return [
        interval.mean,
        f"{format_number(interval.low, sign)} to {format_number(interval.high, sign)}",
    ]


def format_interval(interval: Interval | None, sign: str = "") -> str:
    return (
        f"{format_number(interval.mean, sign)} ({build_interval_cells(interval, sign)[1]})"
        if interval
        else "-"
    )
