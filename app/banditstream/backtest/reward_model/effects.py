"""The effects whose sum is the reward's predictor, and their design matrix."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from banditstream.backtest.reward_model.arms import POPULARITY
from banditstream.backtest.reward_model.covariates import CovariateEncoder
from banditstream.backtest.reward_model.regression import DesignMatrix
from banditstream.backtest.reward_model.variables import ACTION, TIME, Columns, Variable
from banditstream.model.arrays import Array

PEAK_RADIUS = 1 / 16  # as a fraction of the range of the logged actions
PEAK_HEIGHT_SD = 1.5  # on the scale of the link

_MAX_COEFFICIENTS = 1_500
_MAX_PEAK_GROUPS = 20


class Basis(NamedTuple):
    """`size` functions of a column: indicators, a centered line, or hats on even knots.

    The hats of a `peak` are 0 beyond `PEAK_RADIUS` from `center`.
    """

    column: str
    kind: Literal["category", "slope", "knots", "peak"]
    size: int = 1
    center: float = 0.5

    def evaluate(self, values: Array) -> list[tuple[Array, Array]]:
        """Pairs of a function's index and its value, which cover all that are not 0."""
        if self.kind == "slope":
            return [(np.zeros(len(values), np.int32), 2 * values.clip(-1, 2) - 1)]
        if self.kind == "category":
            return [(np.minimum(values, self.size - 1).astype(np.int32), values < self.size)]
        if self.kind == "peak":
            scaled = ((values - self.center) / PEAK_RADIUS + 1) * (self.size + 1) / 2 - 1
            return [
                (np.full(len(values), index, np.int32), np.maximum(1 - np.abs(scaled - index), 0))
                for index in range(self.size)
            ]
        scaled = values.clip(0, 1) * (self.size - 1)
        knots = np.minimum(np.floor(scaled), self.size - 2)
        left, fractions = knots.astype(np.int32), scaled - knots
        return [(left, 1 - fractions), (left + 1, fractions)]


class Effect(NamedTuple):
    """A coefficient for each product of one function of each of `bases`.

    `prior_sd` is where the learning of the coefficients' sd starts, on the scale of the link.
    """

    prior_sd: float
    bases: tuple[Basis, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(basis.size for basis in self.bases)

    def truncate(self, max_size: int) -> Effect:
        """Without the rarest categories, as far as that brings it down to `max_size`."""
        bases = list(self.bases)
        categories = [index for index, basis in enumerate(bases) if basis.kind == "category"]
        while categories and math.prod(basis.size for basis in bases) > max_size:
            index = max(categories, key=lambda index: bases[index].size)
            if bases[index].size == 1:
                break
            bases[index] = bases[index]._replace(size=bases[index].size * 9 // 10)
        return Effect(self.prior_sd, tuple(bases))


def choose_effects(encoder: CovariateEncoder) -> list[Effect]:
    """The largest effects are truncated until all have `_MAX_COEFFICIENTS` together."""
    effects = [effect for effect in _list_effects(encoder) if effect.size]
    max_size = _MAX_COEFFICIENTS
    while max_size > 1 and sum(effect.size for effect in effects) > _MAX_COEFFICIENTS:
        max_size = max_size * 9 // 10
        effects = [effect.truncate(max_size) for effect in effects]
    return effects


def list_peak_effects(encoder: CovariateEncoder, center: float) -> list[Effect]:
    """A peak's height, its shape, and how the busiest top-level contexts differ in its height."""
    peak = Basis(ACTION, "peak", 1, center)
    groups = (_build_basis(group) for group in encoder.top_contexts if group.size)
    return [
        Effect(PEAK_HEIGHT_SD, (peak,)),
        Effect(0.5, (peak._replace(size=3),)),
        *(Effect(0.3, (group, peak)).truncate(_MAX_PEAK_GROUPS) for group in groups),
    ]


def build_design(effects: list[Effect], columns: Columns) -> DesignMatrix:
    bases = {basis for effect in effects for basis in effect.bases}
    evaluated = {basis: basis.evaluate(columns[basis.column].astype(np.float32)) for basis in bases}
    entry_count = sum(math.prod(len(evaluated[b]) for b in effect.bases) for effect in effects)
    shape = entry_count, len(columns[TIME])
    indices, values = np.zeros(shape, np.int32), np.ones(shape, np.float32)
    entries, offset = zip(indices, values, strict=True), 0
    for effect in effects:
        for factors in product(*map(evaluated.__getitem__, effect.bases)):
            index, value = next(entries)
            for basis, (factor_index, factor_value) in zip(effect.bases, factors, strict=True):
                index *= basis.size
                index += factor_index
                value *= factor_value
            index += offset
        offset += effect.size
    return DesignMatrix(indices.T.copy(), values.T.astype(float, order="C"), offset)


def _list_effects(encoder: CovariateEncoder) -> Iterator[Effect]:
    action, period = _build_basis(encoder.action), _build_basis(encoder.period)
    trend = Basis(TIME, "slope")
    # `tilt` is the coarsest dependence on the action, and `shapes` are how contexts differ.
    if action.kind == "category":
        tilt, shapes = action, [Effect(0.5), Effect(0.3, (action,))]
        yield Effect(0.5, (action,))
        yield Effect(0.5, (Basis(POPULARITY, "slope"),))
    else:
        tilt = action._replace(kind="slope", size=1)
        shapes = [Effect(0.5), Effect(0.5, (tilt,)), Effect(0.3, (action._replace(size=5),))]
        yield Effect(3.0, (tilt,))
        for depth in range(5):  # The sds fall with the scale as a Matern 3/2 kernel's do.
            yield Effect(2 ** (-1.5 * depth), (action._replace(size=2 ** (depth + 1) + 1),))
    yield Effect(10.0)
    for variable in (*encoder.contexts, *encoder.features):
        for shape in shapes if variable.size else shapes[:2]:
            yield Effect(shape.prior_sd, (_build_basis(variable), *shape.bases))
    for feature in map(_build_basis, encoder.arm_features):
        yield Effect(0.3, (feature,))
        yield from (Effect(0.2, (feature, _build_basis(group))) for group in encoder.top_contexts)
    # Shocks, and then drift, of the level and of the tilt.
    for bases in ((), (tilt,)):
        yield Effect(0.1 if bases else 0.2, (period, *bases))
        yield Effect(0.2, (trend, *bases))
        yield Effect(0.1, (Basis(TIME, "knots", 5), *bases))
    for group in map(_build_basis, encoder.top_contexts):
        yield Effect(0.15, (group, period))
        yield Effect(0.15, (group, trend))
        yield Effect(0.1, (group, trend, tilt))


def _build_basis(variable: Variable) -> Basis:
    if variable.size is None:
        return Basis(variable.name, "knots", 3)
    return Basis(variable.name, "category", variable.size)
