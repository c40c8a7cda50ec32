"""Row ids that depend only on the rows' values. They must be the same in every release."""

import hashlib
from functools import lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from banditstream.files.columns import index_distinct_rows

Digests = NDArray[np.uint64]


def compute_digests(rows: pl.DataFrame) -> Digests:
    """For each row, the sum of a 64-bit hash of each non-null cell and its column's name.

    Polars' own hash is not used, because it may change between versions.
    """
    digests = np.zeros(rows.height, np.uint64)
    for values in rows:
        if values.dtype == pl.String:
            indices, inverse = index_distinct_rows(values.to_frame())
            texts = values[indices].fill_null("").to_list()
            bits = np.fromiter(map(_hash_text, texts), np.uint64, len(texts))[inverse]
        else:
            # Adding zero turns -0.0 into 0.0.
            bits = (values.fill_null(0).to_numpy() + 0.0).view(np.uint64)
        bits = _mix_bits(bits ^ np.uint64(_hash_text(values.name)))
        digests += bits * values.is_not_null().to_numpy() if values.has_nulls() else bits
    return digests


def number_duplicates(digests: Digests) -> NDArray[np.uint32]:
    """Numbers the rows that share a digest from 0. They are equal, so their order is arbitrary."""
    order = np.argsort(digests)
    digests = digests[order]
    run_starts = np.arange(len(digests), dtype=np.uint32)
    run_starts[1:] *= digests[1:] != digests[:-1]
    numbers = np.empty_like(run_starts)
    numbers[order] = np.arange(len(digests), dtype=np.uint32) - np.maximum.accumulate(run_starts)
    return numbers


@lru_cache(maxsize=100_000)
def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _mix_bits(bits: Digests) -> Digests:
    """SplitMix64's finalizer: each input bit flips half of the output bits."""
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return (bits ^ bits >> 31).astype(np.uint64, copy=False)
