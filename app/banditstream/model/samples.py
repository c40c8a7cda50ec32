"""The samples of some cells, as rows that can be fitted again.

A row is one sample, or several merged. Its target is the reward per unit of exposure, or that
reward's logarithm. Where a cell has too many rows, some become *blocks*: the Gaussian evidence of
one period and list position, preceded by those and by the likelihood's terms.
"""

from typing import NamedTuple

import numpy as np

from banditstream.model.arrays import Array, copy_vector
from banditstream.model.compilation import kernel, subroutine
from banditstream.model.evidence import (
    POSITION_BINS,
    REWARD_SUM,
    SAMPLE_COUNT,
    WEIGHT_SUM,
    WEIGHTED_PRECISION,
)
from banditstream_schemas.values import MAX_POSITIONS

PERIOD = 0
LIST_POSITION = 1  # plus REVISION_OFFSET for a revision
POSITION = 2
COUNT = 3
WEIGHT = 4  # the sum of the signed, decayed weights w
SQUARED_WEIGHT = 5
EXPOSURE = 6  # the sum of w x exposure, which weighs the next two
MEAN = 7  # of the targets
SCATTER = 8  # the sum of their squared deviations from MEAN
CENTER = 9  # the f at which the likelihood was last approximated; NaN at first
FEATURES = 10

REVISION_OFFSET = MAX_POSITIONS
LABELS = slice(2)  # of a row or a block: the columns that determine its offset
TERM_COUNT = 6
BLOCK_TERMS, BLOCK_EVIDENCE = slice(2, 2 + TERM_COUNT), slice(2 + TERM_COUNT, None)

# A block of revisions has weights that cancel, and only changes the rewards.
BLOCK_WEIGHTS = [
    BLOCK_EVIDENCE.start + column for column in (WEIGHTED_PRECISION, WEIGHT_SUM, REWARD_SUM)
]

MIN_WEIGHT = 1e-6
EXTREME_COUNT = 4  # outlier limits use the 4th most extreme sample, so 3 cannot move them


class Rows(NamedTuple):
    """`owners` has the index of each row's cell, in ascending order."""

    values: Array
    owners: Array

    def split(self, cell_count: int) -> list[Array]:
        ends = np.bincount(self.owners, minlength=cell_count).cumsum().tolist()
        return [self.values[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def get_list_positions(self) -> Array:
        return self.values[:, LIST_POSITION].astype(np.intp) % REVISION_OFFSET

    def find_originals(self) -> Array:
        """A mask of the rows that are not revisions."""
        return np.asarray(self.values[:, LIST_POSITION] < REVISION_OFFSET)

    def select(self, selection: Array) -> Rows:
        return Rows(self.values[selection], self.owners[selection])

    def extend(self, other: Rows) -> Rows:
        """Each cell's rows, followed by its rows in `other`, which may be in any order."""
        return Rows(*_sort_by_owner(*self, *other))


@kernel
def _sort_by_owner(
    values: Array, owners: Array, other_values: Array, other_owners: Array
) -> tuple[Array, Array]:
    """A counting sort of both sets of rows together."""
    cell_count, count = 0, len(owners) + len(other_owners)
    for part in (owners, other_owners):
        for owner in part:
            cell_count = max(cell_count, owner + 1)
    starts = np.zeros(cell_count + 1, np.intp)
    for part in (owners, other_owners):
        for owner in part:
            starts[owner + 1] += 1
    for owner in range(cell_count):
        starts[owner + 1] += starts[owner]
    rows, row_owners = np.empty((count, values.shape[1])), np.empty(count, np.intp)
    for part_values, part in ((values, owners), (other_values, other_owners)):
        for index in range(len(part)):
            owner = part[index]
            copy_vector(rows[starts[owner]], part_values[index])
            row_owners[starts[owner]] = owner
            starts[owner] += 1
    return rows, row_owners


@subroutine
def write_sample(
    row: Array,
    period: float,
    position: float,
    list_position: float,
    features: Array,
    weight: float,
    exposure: float,
    target: float,
) -> None:
    row[PERIOD], row[POSITION], row[COUNT] = period, position, 1
    row[WEIGHT], row[SQUARED_WEIGHT] = weight, weight * abs(weight)
    row[EXPOSURE] = weight * exposure
    row[MEAN], row[SCATTER], row[CENTER] = target, 0, np.nan
    row[LIST_POSITION] = list_position
    copy_vector(row[FEATURES:], features)


def list_row_exponents(feature_count: int) -> Array:
    """For each column of a row, the power of the samples' weights that it is proportional to."""
    exponents = np.zeros(FEATURES + feature_count, np.intp)
    exponents[[WEIGHT, EXPOSURE, SCATTER]], exponents[SQUARED_WEIGHT] = 1, 2
    return exponents


def list_block_exponents(evidence_width: int) -> Array:
    """Like `list_row_exponents`, for the columns of a block."""
    exponents = np.ones(BLOCK_EVIDENCE.start + evidence_width, np.intp)
    exponents[LABELS] = exponents[BLOCK_EVIDENCE][SAMPLE_COUNT] = 0
    exponents[BLOCK_EVIDENCE][WEIGHTED_PRECISION] = 2
    return exponents


@subroutine
def get_position_bin(position: float) -> int:
    return min(int(position * POSITION_BINS), POSITION_BINS - 1)
