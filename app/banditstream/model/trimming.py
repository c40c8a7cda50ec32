"""Sums that keep their largest terms apart, so that outliers can be excluded afterward."""

import numpy as np
from msgspec import Struct

from banditstream.model.arrays import Array
from banditstream.model.samples import EXTREME_COUNT


class TrimmedSum(Struct, array_like=True):
    """The `terms` with the highest `scores`, in descending order, and the sum of the `rest`."""

    scores: Array
    terms: Array
    rest: Array

    @classmethod
    def from_terms(cls, scores: Array, terms: Array) -> TrimmedSum:
        order = np.argsort(-scores)
        highest, others = order[:EXTREME_COUNT], order[EXTREME_COUNT:]
        return cls(scores[highest], terms[highest], terms[others].sum(axis=0))

    def merge(self, other: TrimmedSum) -> TrimmedSum:
        scores, terms = np.append(self.scores, other.scores), np.vstack([self.terms, other.terms])
        merged = TrimmedSum.from_terms(scores, terms)
        merged.rest += self.rest + other.rest
        return merged
