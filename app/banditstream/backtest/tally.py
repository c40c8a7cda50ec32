"""Moments of the logged decisions, from which every estimate and its variance follow."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Unit vectors that select a per-decision term. Linear combinations of them define further terms.
ONE, PAYOFF, HAS_PAYOFF, WEIGHT, WEIGHTED, DIRECT, ROBUST, UNUSABLE = np.eye(8)

_RATIO_BIN_EDGES = 2 ** np.arange(0, 40, 1 / 16)


@dataclass(frozen=True)
class Scores:
    """Per-decision terms of the estimators.

    `weight` is the candidate's propensity for the logged action over the logged propensity.
    `direct` is a model's payoff for the candidate, and `modelled` its payoff for the logged action.
    `unusable_weight` is the weight of a decision that cannot be used, whose `weight` is then 0.
    `uniform_sample` is in (0, 1], and determines whether rejection replay accepts the decision.
    """

    payoff: Floats
    weight: Floats
    direct: Floats
    modelled: Floats
    unusable_weight: Floats
    uniform_sample: Floats

    def select(self, rows: NDArray[np.intp]) -> Scores:
        return Scores(*(values[rows] for values in vars(self).values()))

    @classmethod
    def from_table(
        cls,
        target: ArrayLike,
        actions: ArrayLike,
        propensities: ArrayLike,
        payoffs: ArrayLike,
        model: ArrayLike = 0.0,
        seed: int = 0,
    ) -> Self:
        """`target` and `model` hold probabilities and payoffs by decision and action."""
        probabilities = np.asarray(target, dtype=float)
        predicted = np.broadcast_to(np.asarray(model, dtype=float), probabilities.shape)
        logged = np.arange(len(probabilities)), np.asarray(actions)
        return cls(
            payoff=np.asarray(payoffs, dtype=float),
            weight=probabilities[logged] / np.asarray(propensities, dtype=float),
            direct=(probabilities * predicted).sum(axis=1),
            modelled=predicted[logged],
            unusable_weight=np.zeros(len(probabilities)),
            uniform_sample=1 - np.random.default_rng(seed).random(len(probabilities)),
        )


@dataclass
class Tally:
    """Accumulates the second moments of the terms, in constant memory."""

    products: Floats = field(default_factory=lambda: np.zeros((len(ONE), len(ONE))))
    largest_weight: float = 0.0
    min_payoff: float = math.inf
    max_payoff: float = -math.inf
    # Rejection replay accepts a decision if weight / uniform_sample exceeds the largest weight,
    # which is known only at the end. So the count, sum and sum of squares of the payoffs are
    # binned by that ratio, in multiples of `ratio_unit`.
    ratio_histogram: Floats = field(
        default_factory=lambda: np.zeros((3, len(_RATIO_BIN_EDGES) + 1))
    )
    ratio_unit: float = 0.0

    def add(self, scores: Scores) -> Self:
        payoff, weight = scores.payoff, scores.weight
        robust = scores.direct + weight * (payoff - scores.modelled)
        ones = np.ones_like(payoff)
        terms = np.stack(
            [
                ones,
                payoff,
                payoff != 0,
                weight,
                weight * payoff,
                scores.direct,
                robust,
                scores.unusable_weight,
            ]
        )
        self.products += terms @ terms.T
        self.largest_weight = float(weight.max(initial=self.largest_weight))
        self.min_payoff = float(payoff.min(initial=self.min_payoff))
        self.max_payoff = float(payoff.max(initial=self.max_payoff))
        self.ratio_unit = self.ratio_unit or self.largest_weight
        bins = np.searchsorted(
            _RATIO_BIN_EDGES, weight / scores.uniform_sample / (self.ratio_unit or 1), "right"
        )
        for power, sums in enumerate(self.ratio_histogram):
            sums += np.bincount(bins, payoff**power, len(sums))
        return self

    @property
    def count(self) -> int:
        return int(ONE @ self.products @ ONE)

    def compute_mean(self, term: Floats) -> float:
        return float(term @ self.products @ ONE) / self.count

    def compute_standard_error(self, term: Floats) -> float:
        """The standard error of a term's mean."""
        centered = term - self.compute_mean(term) * ONE
        squares = max(float(centered @ self.products @ centered), 0)
        return math.sqrt(squares / self.count / max(self.count - 1, 1))

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size: sum(w)**2 / sum(w**2)."""
        squares = float(WEIGHT @ self.products @ WEIGHT)
        return (self.compute_mean(WEIGHT) * self.count) ** 2 / squares if squares else 0.0

    def compute_rejection_statistics(self) -> tuple[int, float, float]:
        """The count, mean and variance of the payoffs that rejection replay accepts."""
        bound = np.searchsorted(
            _RATIO_BIN_EDGES, self.largest_weight / (self.ratio_unit or 1) - 1e-9
        )
        count, total, squares = map(float, self.ratio_histogram[:, bound + 1 :].sum(axis=1))
        if not count:
            return 0, 0.0, 0.0
        return round(count), total / count, max(squares - total**2 / count, 0) / max(count - 1, 1)
