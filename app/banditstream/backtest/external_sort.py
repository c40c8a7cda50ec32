"""An external merge sort of data frames."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from banditstream.files.spool import Spool

_CHUNK_ROWS = 2_500
_MIN_MERGED_CHUNKS = 20


class ExternalSort:
    """Sorts rows by the `key` column, and then by the unique `index` column.

    Each added frame is sorted and stored in chunks. The merge loads chunks in the order of their
    first rows, so it holds about one chunk of each frame whose keys overlap the current key.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self._chunks = Spool()
        self._first_rows: list[tuple[float, int]] = []

    def add(self, frame: pl.DataFrame) -> None:
        for chunk in frame.sort(self.key, "index").iter_slices(_CHUNK_ROWS):
            self._first_rows.append((chunk[self.key][0], chunk["index"][0]))
            self._chunks.append(chunk)

    def close(self) -> None:
        self._chunks.close()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """All rows, in non-empty frames of increasing keys."""
        order = sorted(range(len(self._chunks)), key=self._first_rows.__getitem__)
        remainder: list[pl.DataFrame] = []
        while order:
            # Load at least as many rows as were left over, so that few are sorted again.
            count = max(_MIN_MERGED_CHUNKS, sum(map(len, remainder)) // _CHUNK_ROWS)
            chunks, order = [self._chunks[number] for number in order[:count]], order[count:]
            rows = pl.concat([*remainder, *chunks]).sort(self.key, "index")
            next_key, next_index = self._first_rows[order[0]] if order else (math.inf, 0)
            keys, indices = rows[self.key].to_numpy(), rows["index"].to_numpy()
            end = int(np.sum((keys < next_key) | (keys == next_key) & (indices < next_index)))
            remainder = [rows[end:]]
            yield rows[:end]


class Cursor:
    """Reads the rows of an `ExternalSort` once, in order."""

    def __init__(self, rows: ExternalSort) -> None:
        self._key, self._frames = rows.key, iter(rows)
        self._buffer = pl.DataFrame()

    def read_rows(self, max_rows: int, before: float = math.inf) -> pl.DataFrame:
        """The next `max_rows` rows, or fewer if no more have a key below `before`."""
        while len(self._buffer) < max_rows and (frame := next(self._frames, None)) is not None:
            self._buffer = pl.concat([self._buffer, frame]) if len(self._buffer) else frame
        if self._buffer.is_empty():
            return self._buffer
        end = int(self._buffer[self._key][:max_rows].to_numpy().searchsorted(before))
        rows, self._buffer = self._buffer[:end], self._buffer[end:]
        return rows
