"""The design matrix: a row of regressors for each action and its request's features."""

import math
from collections.abc import Sequence

import numpy as np

from banditstream.model import basis
from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, kernel
from banditstream.model.features import FeatureEncoder
from banditstream_schemas import Bandit, ConfigError, Range
from banditstream_schemas.events import Features

MAX_SIZE = 160  # keeps a stored node under 500 kB
_TARGET_SIZE = 64
_BOUNDARY_BANDWIDTH = 0.03  # of the range: the scale on which weights fall outside it

Normalization = tuple[bool, float, float, float]
"""(is_log, origin, unit, offset): a position is offset + (action or its log - origin) / unit."""


class Design:
    """A row is the basis at the action, then its first `interaction_size` times each feature.

    An arm's basis is the constant alone: each arm gets nodes of its own instead. The request's
    columns are followed by the arm's and, if they fit _TARGET_SIZE, by the products of the two.
    """

    def __init__(self, bandit: Bandit) -> None:
        self.range = bandit.action
        self.request_encoder = FeatureEncoder(bandit.features)
        self.arm_encoder = FeatureEncoder(bandit.arm_features)
        request_count, arm_count = self.request_encoder.width, self.arm_encoder.width
        self.column_counts = self.request_encoder.column_counts + self.arm_encoder.column_counts
        self._has_products = request_count * arm_count > 0 and (
            (request_count + 1) * (arm_count + 1) <= _TARGET_SIZE
        )
        self.column_counts += [request_count * arm_count] * self._has_products
        self.column_count = sum(self.column_counts)
        self.curve_size = basis.SIZE if self.range else 1
        available_size = (_TARGET_SIZE - self.curve_size) // max(self.column_count, 1)
        self.interaction_size = min(max(available_size, 2), 5, self.curve_size)
        self.size = self.curve_size + self.interaction_size * self.column_count
        if self.size > MAX_SIZE:
            max_columns = (MAX_SIZE - self.curve_size) // self.interaction_size
            keys = "`features`" + " with `arm_features`" * bool(arm_count)
            raise ConfigError(
                f"{keys} has {self.column_count} numbers and values in all, and"
                f" {max_columns} fit; make the feature with the most values a level"
            )
        self.normalization = _build_normalization(self.range)

    def get_positions(self, actions: Array) -> Array:
        """From 0 to 1 over the range. An action outside it is clipped to the nearer end."""
        positions, _ = locate_actions(np.array(actions, float).ravel(), *self.normalization)
        return positions.reshape(actions.shape)

    def get_actions(self, positions: Array) -> Array:
        """The inverse of `get_positions`."""
        assert self.range is not None
        low, high = self.range.min, self.range.max
        if self.range.scale == "log":
            return np.asarray(low * (high / low) ** positions)
        return np.asarray(low + (high - low) * positions)

    def encode_features(self, features: Sequence[Features]) -> Array:
        """The request's columns, (n, `request_encoder.width`)."""
        return self.request_encoder.encode(features)

    def join_columns(self, request_columns: Array, arm_columns: Array) -> Array:
        """(n, `column_count`): the request's columns, the arm's, and any products of the two."""
        parts = [request_columns, arm_columns]
        if self._has_products:
            products = request_columns[:, :, None] * arm_columns[:, None]
            parts.append(products.reshape(len(products), -1))
        return np.hstack(parts)

    def build_rows(self, positions: Array, columns: Array) -> Array:
        """(n, `size`), from `positions` (n,), which arms ignore, and `columns` (n, columns)."""
        rows = np.empty((len(columns), self.size))
        sizes = self.curve_size, self.interaction_size
        positions, columns = np.ascontiguousarray(positions), np.ascontiguousarray(columns)
        _write_rows(positions, columns, basis.WHITENING, *sizes, rows)
        return rows


@kernel
def locate_actions(
    actions: Array, is_log: bool, origin: float, unit: float, offset: float
) -> tuple[Array, Array]:
    """Each action's position, clipped to [0, 1], and its boundary weight.

    The weight is exp(-(d / _BOUNDARY_BANDWIDTH)^2) at a distance d outside the range.
    """
    positions, weights = np.empty(len(actions)), np.empty(len(actions))
    for index in range(len(actions)):
        scaled = math.log(max(actions[index], 1e-300)) if is_log else actions[index]
        position = offset + (scaled - origin) / unit
        positions[index] = min(max(position, 0.0), 1.0)
        weights[index] = math.exp(-(((position - positions[index]) / _BOUNDARY_BANDWIDTH) ** 2))
    return positions, weights


@in_place_kernel
def _write_rows(
    positions: Array,
    columns: Array,
    whitening: Array,
    curve_size: int,
    interaction_size: int,
    rows: Array,
) -> None:
    for index in range(len(rows)):
        row = rows[index]
        if curve_size == 1:
            row[0] = 1
        else:
            basis.write_features(positions[index], whitening, row)
        for column in range(columns.shape[1]):
            start = curve_size + column * interaction_size
            for term in range(interaction_size):
                row[start + term] = columns[index, column] * row[term]


def _build_normalization(span: Range | None) -> Normalization:
    if span is None:
        return False, 0.0, 1.0, 0.0
    is_log = span.scale == "log"
    low, high = (math.log(end) if is_log else float(end) for end in (span.min, span.max))
    if high == low:
        return is_log, low, abs(low) or 1.0, 0.5
    return is_log, low, max(high - low, 1e-100), 0.0
