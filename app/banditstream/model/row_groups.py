"""Groups rows by a key, to count, rank and merge them."""

import math

import numpy as np

from banditstream.model.arrays import Array, copy_vector
from banditstream.model.compilation import kernel
from banditstream.model.samples import (
    CENTER,
    COUNT,
    EXPOSURE,
    EXTREME_COUNT,
    FEATURES,
    LIST_POSITION,
    MEAN,
    PERIOD,
    POSITION,
    SCATTER,
    WEIGHT,
    Rows,
    get_position_bin,
)

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


def find_extremes(rows: Rows, deviations: Array) -> Array:
    """A mask of each cell's EXTREME_COUNT single samples at either end of `deviations` (n,).

    A row whose deviation is NaN is never extreme.
    """
    singles = np.flatnonzero((rows.values[:, COUNT] == 1) & ~np.isnan(deviations))
    singles = singles[np.lexsort((deviations[singles], rows.owners[singles]))]
    owners, indices = rows.owners[singles], np.arange(len(singles))
    from_lowest = indices - np.searchsorted(owners, owners)
    from_highest = np.searchsorted(owners, owners, side="right") - 1 - indices
    is_extreme = np.zeros(len(rows.owners), bool)
    is_extreme[singles] = np.minimum(from_lowest, from_highest) < EXTREME_COUNT
    return is_extreme


@kernel
def label_distinct(keys: Array) -> tuple[Array, int]:
    """Number the distinct rows of `keys` in order of appearance. Also returns their count."""
    words, labels, label_count = keys.view(np.uint64), np.empty(len(keys), np.intp), 0
    table = np.zeros(2 * len(keys), np.intp)  # open addressing; an entry is a row's index plus 1
    for row in range(len(keys)):
        digest = np.uint64(0)
        for word in words[row]:
            digest = (digest ^ word) * _HASH_MULTIPLIER
            digest ^= digest >> np.uint64(32)
        bucket, labels[row] = int(np.intp(digest % np.uint64(len(table)))), label_count
        while table[bucket] and labels[row] == label_count:
            first, is_equal = table[bucket] - 1, True
            for column in range(words.shape[1]):
                is_equal &= words[first, column] == words[row, column]
            if is_equal:
                labels[row] = labels[first]
            bucket = bucket + 1 if bucket + 1 < len(table) else 0
        if labels[row] == label_count:
            table[bucket] = row + 1
            label_count += 1
    return labels, label_count


@kernel
def count_period_rows(values: Array, owners: Array) -> Array:
    """For each row, how many rows have its cell and its period."""
    keys = np.empty((len(owners), 2))
    for row in range(len(owners)):
        keys[row, 0], keys[row, 1] = owners[row], values[row, PERIOD]
    labels, label_count = label_distinct(keys)
    counts = np.zeros(label_count, np.intp)
    for label in labels:
        counts[label] += 1
    for row in range(len(owners)):
        labels[row] = counts[labels[row]]
    return labels


@kernel
def merge_rows(
    values: Array, owners: Array, is_excluded: Array, is_binned: bool
) -> tuple[Array, Array]:
    """Merge the rows of a cell and period that have the same regressors and weight's sign.

    Exposures need only share a power of 2 and, with `is_binned`, positions a bin.
    """
    keys = np.empty((len(owners), 6 + values.shape[1] - FEATURES))
    for index in range(len(owners)):
        key, row = keys[index], values[index]
        key[0], key[1] = -1 - index if is_excluded[index] else owners[index], row[PERIOD]
        key[2] = get_position_bin(row[POSITION]) if is_binned else row[POSITION]
        key[3], key[4] = row[WEIGHT] > 0, math.frexp(row[EXPOSURE] / row[WEIGHT] * 1.5)[1]
        key[5] = row[LIST_POSITION]
        copy_vector(key[6:], row[FEATURES:])
    labels, label_count = label_distinct(keys)
    merged, merged_owners = np.zeros((label_count, values.shape[1])), np.empty(label_count, np.intp)
    for index in range(len(owners)):
        total, row = merged[labels[index]], values[index]
        merged_owners[labels[index]] = owners[index]
        if total[COUNT] == 0:
            copy_vector(total, row)
            continue
        fraction = row[EXPOSURE] / (total[EXPOSURE] + row[EXPOSURE])
        total[SCATTER] += row[SCATTER] + total[EXPOSURE] * fraction * (row[MEAN] - total[MEAN]) ** 2
        for column in range(COUNT, MEAN):
            total[column] += row[column]
        for column in (POSITION, MEAN, CENTER):
            total[column] += fraction * (row[column] - total[column])
    return merged, merged_owners
