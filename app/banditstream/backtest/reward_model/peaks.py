"""Finds narrow peaks on a range, which the smooth effects would shrink away.

A peak may touch few decisions, yet be what a candidate settles on.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import kl_div

from banditstream.backtest.reward_model.effects import PEAK_HEIGHT_SD, PEAK_RADIUS
from banditstream.backtest.reward_model.regression import Regression
from banditstream.model.arrays import Array

_CENTERS = np.linspace(0, 1, 33)
# Odds of 20 to 1, if a peak is as likely as none and may lie in any of 16 independent windows.
_CERTAIN_BAYES_FACTOR = 20 * 16


class Peak(NamedTuple):
    """`center` is a value of the column `ACTION`."""

    center: float
    is_certain: bool


def find_peak(regression: Regression, actions: Array) -> Peak | None:
    """The likeliest peak in the residuals, if its Bayes factor is over 1. `actions` are the cells'.

    A peak is a triangular function t of the action. With the cells' scores s, information W and
    design X, and the posterior precision P, U = t's has variance V = t'Wt - t'WX P^-1 X'Wt. Rare
    rewards make U skewed, so its likelihood ratio is that of a Poisson count V + U with mean V.
    """
    triangles = np.maximum(1 - np.abs(actions[:, None] - _CENTERS) / PEAK_RADIUS, 0)
    weighted = triangles * regression.cell_information[:, None]
    overlaps = regression.design.to_sparse().T @ weighted
    explained = overlaps * linalg.cho_solve(linalg.cho_factor(regression.precision), overlaps)
    variances = ((triangles * weighted).sum(axis=0) - explained.sum(axis=0)).clip(min=0)
    scores = (regression.cell_scores @ triangles).clip(min=0) * (variances > 0)
    ratios = variances * PEAK_HEIGHT_SD**2  # of the height's prior variance to its estimate's
    log_factors = kl_div(variances + scores, variances) * ratios / (1 + ratios)
    log_factors -= np.log1p(ratios) / 2
    if (log_factor := float(log_factors.max())) <= 0:
        return None
    return Peak(float(_CENTERS[log_factors.argmax()]), log_factor > math.log(_CERTAIN_BAYES_FACTOR))
