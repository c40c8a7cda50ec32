from contextlib import closing

import numpy as np
import polars as pl
import pytest

from banditstream.backtest import external_sort
from banditstream.backtest.external_sort import Cursor, ExternalSort

KEYS = {
    "sorted": np.arange(1000.0),
    "reversed": np.arange(1000.0)[::-1].copy(),
    "shuffled with ties": np.random.default_rng(0).integers(0, 50, 1000).astype(float),
    "constant": np.zeros(1000),
}


@pytest.fixture(params=KEYS)
def expected_and_sort(request, monkeypatch):
    monkeypatch.setattr(external_sort, "_CHUNK_ROWS", 7)
    monkeypatch.setattr(external_sort, "_MIN_MERGED_CHUNKS", 2)
    rows = pl.DataFrame({"key": KEYS[request.param], "index": np.arange(1000)})
    with closing(ExternalSort("key")) as sort:
        for frame in [rows[:0], *rows.iter_slices(90)]:
            sort.add(frame)
        yield rows.sort("key", "index"), sort


def test_frames_are_merged_in_stable_order_without_loading_all_rows(expected_and_sort):
    expected, sort = expected_and_sort
    frames = list(sort)
    assert pl.concat(frames).equals(expected)
    assert 0 < min(map(len, frames)) <= max(map(len, frames)) < 200


def test_a_cursor_stops_at_the_row_count_or_before_the_key(expected_and_sort):
    expected, sort = expected_and_sort
    cursor = Cursor(sort)
    frames = [cursor.read_rows(3), cursor.read_rows(1000, before=20)]
    assert pl.concat(frames).equals(expected.filter(pl.col("key") < 20))
    assert pl.concat([*frames, cursor.read_rows(1000)]).equals(expected)
    assert cursor.read_rows(1).is_empty()
