"""Turns decisions into the reward model's columns."""

import math
from collections.abc import Hashable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from banditstream.backtest.log import Log
from banditstream.backtest.reward_model.arms import ArmEncoder
from banditstream.backtest.reward_model.variables import (
    ACTION,
    PERIOD,
    POSITION,
    TIME,
    Columns,
    Variable,
    assign_codes,
    count_categories,
    read_feature,
    read_request,
)
from banditstream.model.arrays import Array
from banditstream.model.periods import PERIOD_SECONDS
from banditstream_schemas import Bandit

_REFERENCE, _COST_OR_VALUE = "reference", "cost or value"
_SCALED_COST_OR_VALUE = "scaled cost or value"
_MAX_DAILY_PERIODS, _MAX_SHORTER_PERIODS = 32, 16
_CACHE_SIZE = 2**15


class _Scale(NamedTuple):
    low: float
    width: float

    @classmethod
    def from_values(cls, values: Array) -> _Scale:
        low, high = float(values.min()), float(values.max())
        return cls(low, high - low or 1e-6 * abs(low) or 1e-6)

    def apply(self, values: Array) -> Array:
        return (values - self.low) / self.width


class CovariateEncoder:
    """Has a column for each level and feature of the log's bandit or of any of `candidates`.

    Categories and scales are those of `sample`, which is rows of `log`.
    """

    def __init__(self, log: Log, candidates: Iterable[Bandit], sample: pl.DataFrame) -> None:
        bandits = [log.bandit, *candidates]
        self._bandit, self._groupings = log.bandit, _list_groupings(bandits)
        self._features = {
            name: feature for bandit in bandits[::-1] for name, feature in bandit.features.items()
        }
        features = {f"features.{name}": feature for name, feature in self._features.items()}
        self._names = [*self._groupings, *features, POSITION, _REFERENCE, _COST_OR_VALUE]
        requests = sample["request"].to_list()
        rows = map(cache(self._read_values), requests)
        values = dict(zip(self._names, zip(*rows, strict=True), strict=True))
        categories = [*self._groupings, *(name for name in features if features[name].values)]
        self._codes = {
            name: assign_codes(count_categories(values[name])) for name in (*categories, POSITION)
        }
        self._get_request_row = lru_cache(_CACHE_SIZE)(self._encode_request)
        costs_or_values = np.divide(values[_COST_OR_VALUE], values[_REFERENCE])
        self._cost_or_value_scale = _Scale.from_values(costs_or_values)

        sizes = {name: len(codes) for name, codes in self._codes.items()}
        self.contexts = [Variable(name, sizes[name]) for name in self._groupings]
        self.top_contexts = [v for v in self.contexts if len(self._groupings[v.name]) == 1]
        self.features = [Variable(name, sizes.get(name)) for name in features]
        if np.ptp(costs_or_values):
            self.features.append(Variable(_SCALED_COST_OR_VALUE))
        if sizes[POSITION] > 1:
            self.features.append(Variable(POSITION, sizes[POSITION]))
        self.action, self.arm_features = Variable(ACTION), list[Variable]()
        if self._bandit.action:
            self._is_log_scale = self._bandit.action.scale == "log"
            self._action_scale = _Scale.from_values(self._transform_amounts(log.amount_range))
        else:
            declared = {k: v for bandit in bandits[::-1] for k, v in bandit.arm_features.items()}
            self._arms = ArmEncoder(log, declared, dict.fromkeys(requests))
            self.action, self.arm_features = self._arms.action, self._arms.features
        times = log.get_time_quantile(0), log.get_time_quantile(1)
        self._time_scale = _Scale.from_values(np.array(times))
        self._period_seconds = _choose_period_seconds(times[1] - times[0])
        self._first_period = times[0] // self._period_seconds
        self.period = Variable(
            PERIOD, int(times[1] // self._period_seconds - self._first_period) + 1
        )

    def encode_decisions(self, rows: pl.DataFrame, actions: Array) -> Columns:
        """For the requests and times of `rows`."""
        packed = b"".join(map(self._get_request_row, rows["request"].to_list()))
        table = np.frombuffer(packed).reshape(len(rows), len(self._names))
        columns = dict(zip(self._names, table.T.copy(), strict=True))
        times = rows["time"].to_numpy()
        columns |= {
            _SCALED_COST_OR_VALUE: self._cost_or_value_scale.apply(
                columns[_COST_OR_VALUE] / columns[_REFERENCE]
            ),
            TIME: self._time_scale.apply(times),
            PERIOD: times // self._period_seconds - self._first_period,
        }
        if not self._bandit.action:
            return columns | self._arms.encode_arms(actions)
        amounts = self._transform_amounts(actions / columns[_REFERENCE])
        return columns | {ACTION: self._action_scale.apply(amounts)}

    def decode_amount(self, position: float) -> float:
        """The action, in the range's own units, at `position` of the column `ACTION`."""
        amount = self._action_scale.low + position * self._action_scale.width
        return math.exp(amount) if self._is_log_scale else amount

    def compute_unit_payoffs(self, columns: Columns, actions: Array) -> Array:
        """The payoff of one unit of reward."""
        if self._bandit.payoff == "reward":
            return np.ones(len(actions))
        return np.asarray(
            (actions - columns[_COST_OR_VALUE]) * (1 if self._bandit.payoff == "margin" else -1)
        )

    def _transform_amounts(self, amounts: Array) -> Array:
        return np.log(np.maximum(amounts, 1e-300)) if self._is_log_scale else amounts

    def _read_values(self, encoded: bytes) -> list[Hashable]:
        """A value for each of `_names`. A category that the request lacks is None."""
        request = read_request(encoded)
        paths = (tuple(map(request.context.get, levels)) for levels in self._groupings.values())
        values: list[Hashable] = [None if None in path else path for path in paths]
        for name, feature in self._features.items():
            values.append(read_feature(feature, request.features.get(name)))
        values.append(request.count or 1)  # A log block gives the position as a list's length.
        cost_or_value = request.value if self._bandit.payoff == "surplus" else request.cost
        reference = request.reference if self._bandit.is_relative else None
        return [
            *values,
            reference or 1.0,
            (cost_or_value or 0.0) * (self._bandit.payoff != "reward"),
        ]

    def _encode_request(self, request: bytes) -> bytes:
        numbers = [
            value if (codes := self._codes.get(name)) is None else codes.get(value, len(codes))
            for name, value in zip(self._names, self._read_values(request), strict=True)
        ]
        return np.array(numbers, float).tobytes()


def _list_groupings(bandits: Iterable[Bandit]) -> dict[str, tuple[str, ...]]:
    """By column name, the levels that identify a node of some hierarchy, or an interaction."""
    groupings: dict[frozenset[str], tuple[str, ...]] = {}
    for bandit in bandits:
        for hierarchy in (bandit.levels, *bandit.crossed):
            for depth in range(1, len(hierarchy) + 1):
                groupings.setdefault(frozenset(hierarchy[:depth]), hierarchy[:depth])
        if bandit.crossed:
            groupings.setdefault(frozenset(bandit.all_levels), bandit.all_levels)
    return {f"context.{'/'.join(levels)}": levels for levels in groupings.values()}


def _choose_period_seconds(duration: float) -> float:
    """A UTC day, or the power of two times it that gives a moderate number of periods."""
    days = max(duration, 1) / PERIOD_SECONDS
    max_periods = _MAX_DAILY_PERIODS if days > _MAX_SHORTER_PERIODS else _MAX_SHORTER_PERIODS
    return float(PERIOD_SECONDS * 2.0 ** math.ceil(math.log2(days / max_periods)))
