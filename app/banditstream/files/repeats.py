"""Rows that repeat an earlier row and its `id`, as when an event was delivered twice."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray


class RepeatFilter:
    """Compares rows by a 64-bit hash, of which it keeps one for each row with an `id`."""

    def __init__(self) -> None:
        self._sorted_runs: list[NDArray[np.uint64]] = []
        self._dropped_count = 0

    def drop_repeats(self, block: pl.DataFrame) -> pl.DataFrame:
        if "id" not in block or block["id"].null_count() == block.height:
            return block
        has_id = block["id"].is_not_null().to_numpy()
        hash_column = block.select(sorted(set(block.columns) - {"line", "problem"})).hash_rows()
        hashes, is_new = hash_column.to_numpy(), hash_column.is_first_distinct().to_numpy().copy()
        for run in self._sorted_runs:
            is_new &= run.take(run.searchsorted(hashes), mode="clip") != hashes
        self._add_run(hashes[is_new & has_id])
        self._dropped_count += int((has_id & ~is_new).sum())
        return block.filter(is_new | ~has_id)

    def report(self, report_progress: Callable[[str], None]) -> None:
        if self._dropped_count:
            report_progress(
                f"Skipped {self._dropped_count:,} rows that repeat an earlier row and its `id`;"
                " pass --set id= to count them"
            )

    def _add_run(self, hashes: NDArray[np.uint64]) -> None:
        """Runs of similar length merge, so there are logarithmically many."""
        while self._sorted_runs and len(self._sorted_runs[-1]) <= 2 * len(hashes):
            hashes = np.append(self._sorted_runs.pop(), hashes)
        if len(hashes):
            self._sorted_runs.append(np.sort(hashes))
