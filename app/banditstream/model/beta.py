"""The Beta prior of Bernoulli arms, learned from the spread between the arms."""

import numpy as np
from scipy.special import betaln

from banditstream.model.arrays import Array

_MIN_ARMS = 5
_MAX_ARMS = 500


def fit_beta_prior(successes: Array, failures: Array) -> tuple[float, float]:
    """The maximum-likelihood (a, b) whose smaller value is at most half the number of arms.

    It maximizes the sum over arms of log B(a + `successes`, b + `failures`) - log B(a, b), on a
    grid of that smaller value. With fewer than 5 tried arms, a fit whose mean is below 1/2 is
    replaced by the uniform prior, whose optimism drives exploration. Above 1/2 the uniform prior
    would be pessimistic.
    """
    trials = successes + failures
    tried = np.flatnonzero(trials >= 1)
    if len(tried) < 2:
        return 1.0, 1.0
    tried = tried[:: 1 + len(tried) // _MAX_ARMS]
    trials = trials[tried]
    successes = successes[tried].clip(0, trials)
    rate = (successes.sum() + 1) / (trials.sum() + 2)
    min_counts = np.geomspace(1, len(tried) / 2, 12)[:, None]
    strength = min_counts / min(rate, 1 - rate)
    # Good arms get more trials, so weights are inverse variances and not trial counts.
    for _ in range(3):
        inverse_variances = 1 / (trials + strength)
        rates = ((inverse_variances * successes).sum(axis=1) + 1 / strength[:, 0] / 2)[:, None] / (
            (inverse_variances * trials).sum(axis=1) + 1 / strength[:, 0]
        )[:, None]
        strength = min_counts / np.minimum(rates, 1 - rates)
    a, b = strength * rates, strength * (1 - rates)
    best = (betaln(a + successes, b + (trials - successes)) - betaln(a, b)).sum(axis=1).argmax()
    if len(tried) < _MIN_ARMS and rates[best, 0] < 0.5:
        return 1.0, 1.0
    return float(a[best, 0]), float(b[best, 0])
