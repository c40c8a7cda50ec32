"""The rows of all cells in one array, so that a batch reads and writes them in one call."""

import numpy as np

from banditstream.model.arrays import Array, copy_vector
from banditstream.model.compilation import kernel
from banditstream.model.evidence import compute_decay
from banditstream.model.samples import MIN_WEIGHT, Rows

_START, _COUNT, _CAPACITY = range(3)  # of a slot's extent


class RowPool:
    """Each slot has a contiguous extent of rows, and each row the time that its weights refer to.

    `exponents` has, for each column, the power (0, 1 or 2) of the decay that scales it. A row
    expires once all of its `weight_columns` are below MIN_WEIGHT.
    """

    def __init__(self, exponents: Array, weight_columns: list[int]) -> None:
        self.width = len(exponents)
        self._exponents, self._weight_columns = exponents, np.array(weight_columns)
        self.empty = Rows(np.empty((0, self.width)), np.empty(0, np.intp))
        self._values, self._extents = np.empty((0, self.width + 1)), np.zeros((0, 3), np.intp)
        self._end = 0

    @property
    def byte_count(self) -> int:
        return self._end * self._values.strides[0]

    def count_rows(self, slots: Array) -> Array:
        counts = np.zeros(len(slots), np.intp)
        is_known = slots < len(self._extents)
        counts[is_known] = self._extents[slots[is_known], _COUNT]
        return counts

    def get_last_rows(self, slots: Array) -> Array:
        """Each of `slots` must have rows."""
        extents = self._extents[slots]
        return np.asarray(self._values[extents[:, _START] + extents[:, _COUNT] - 1])

    def scale_weights(self, rows: Rows, factors: Array) -> Rows:
        """`rows` with their weights multiplied by `factors` (n,), except where that is 0."""
        scaled = Rows(rows.values * factors[:, None] ** self._exponents, rows.owners)
        return scaled.select(factors > 0)

    def release(self, slots: Array) -> None:
        """Drop the rows of `slots`."""
        self._extents[slots[slots < len(self._extents)]] = 0
        self._reallocate(0, 0)

    def read(self, slots: Array, times: Array, half_life: float) -> Rows:
        """Each slot's unexpired rows, decayed to its entry of `times`."""
        if not self._end:
            return self.empty
        columns = self._exponents, self._weight_columns
        return Rows(*_read_rows(self._values, self._extents, *columns, slots, times, half_life))

    def write(self, slots: Array, times: Array, rows: Rows, is_replaced: Array) -> None:
        """Append `rows` to those of their `slots`, which lose the old ones where `is_replaced`."""
        if not (self._end or len(rows.owners)):
            return
        arguments = slots, times, *rows, is_replaced
        while (end := _write_rows(self._values, self._extents, self._end, *arguments)) < 0:
            self._reallocate(int(slots.max()) + 1, -end)
        self._end = end

    def _reallocate(self, slot_count: int, added_row_count: int) -> None:
        """Close the gaps that moved extents have left, and reserve as many rows again."""
        if slot_count > len(self._extents):
            self._extents = np.pad(
                self._extents, [(0, 2 * slot_count - len(self._extents)), (0, 0)]
            )
        row_count = 2 * (int(self._extents[:, _CAPACITY].sum()) + added_row_count)
        values = np.zeros((row_count, self.width + 1))  # A saved engine includes the gaps.
        self._values, self._end = values, _move_extents(self._values, self._extents, values)


@kernel
def _read_rows(
    values: Array,
    extents: Array,
    exponents: Array,
    weight_columns: Array,
    slots: Array,
    times: Array,
    half_life: float,
) -> tuple[Array, Array]:
    width, count = len(exponents), 0
    for slot in slots:
        count += extents[slot, _COUNT] if slot < len(extents) else 0
    rows, owners, powers = np.empty((count, width)), np.empty(count, np.intp), np.ones(3)
    count, last_age = 0, 0.0
    for owner in range(len(slots)):
        if slots[owner] >= len(extents):
            continue
        start = extents[slots[owner], _START]
        for source in range(start, start + extents[slots[owner], _COUNT]):
            age, weight = times[owner] - values[source, width], 0.0
            if age != last_age:
                powers[1] = compute_decay(age, half_life)
                powers[2], last_age = powers[1] ** 2, age
            for column in range(width):
                rows[count, column] = values[source, column] * powers[exponents[column]]
            for column in weight_columns:
                weight = max(weight, abs(rows[count, column]))
            owners[count] = owner
            count += weight >= MIN_WEIGHT
    return rows[:count], owners[:count]


@kernel
def _write_rows(
    values: Array,
    extents: Array,
    end: int,
    slots: Array,
    times: Array,
    rows: Array,
    owners: Array,
    is_replaced: Array,
) -> int:
    """Returns the new `end`. If they may not fit, it writes nothing and returns -(rows needed)."""
    counts, needed_count, has_extents = np.zeros(len(slots), np.intp), 1, True
    for owner in owners:
        counts[owner] += 1
    for owner in range(len(slots)):
        if slots[owner] >= len(extents):
            has_extents = False
        elif not is_replaced[owner]:
            counts[owner] += extents[slots[owner], _COUNT]
        needed_count += 2 * counts[owner]
    if not has_extents or end + needed_count > len(values):
        return -needed_count
    for owner in range(len(slots)):
        extent = extents[slots[owner]]
        if is_replaced[owner]:
            extent[_COUNT] = 0
        if not counts[owner] <= extent[_CAPACITY] <= 4 * counts[owner]:
            for index in range(extent[_COUNT]):
                copy_vector(values[end + index], values[extent[_START] + index])
            extent[_START], extent[_CAPACITY] = end, 2 * counts[owner]
            end += extent[_CAPACITY]
    for row in range(len(owners)):
        slot = slots[owners[row]]
        target = values[extents[slot, _START] + extents[slot, _COUNT]]
        copy_vector(target, rows[row])
        target[-1] = times[owners[row]]
        extents[slot, _COUNT] += 1
    return end


@kernel
def _move_extents(source: Array, extents: Array, target: Array) -> int:
    """Copy the extents from `source` to `target` without gaps. Returns the new end."""
    end = 0
    for slot in range(len(extents)):
        for index in range(extents[slot, _COUNT]):
            copy_vector(target[end + index], source[extents[slot, _START] + index])
        extents[slot, _START] = end
        end += extents[slot, _CAPACITY]
    return end
