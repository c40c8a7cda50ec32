"""Tests whether the reward model's residuals have a pattern that it should have fitted."""

import math

import numpy as np
from scipy.special import chdtrc

from banditstream.backtest.reward_model.model import RewardModel
from banditstream.backtest.reward_model.variables import ACTION, PERIOD
from banditstream.model.arrays import Array

_MAX_P_VALUE = 3e-5  # of the chi-squared statistic: as rare as 4 sds of a Gaussian
_MIN_RELATIVE_ERROR = 0.03  # root mean square, as a fraction of the mean reward
_MIN_INFORMATION = 2.0  # of a group: with less, its residual is far from Gaussian
_ACTION_BINS = 32


def find_misfit(model: RewardModel) -> str | None:
    """Describes a significant and large error by action, or by action and a category."""
    cells, encoder = model.cells, model.encoder
    actions = np.round(cells[ACTION] * (_ACTION_BINS if encoder.action.size is None else 1))
    groupings = {ACTION: actions}
    for name in (PERIOD, *(v.name for v in (*encoder.contexts, *encoder.features) if v.size)):
        codes = np.minimum(np.round(cells[name]), model.count_resolved_categories(name))
        groupings[f"{ACTION} and {name.removeprefix('context.')}"] = (
            codes * (actions.max() + 1) + actions
        )
    for description, keys in groupings.items():
        if (error := _measure_significant_error(model, keys)) > _MIN_RELATIVE_ERROR:
            return (
                f"the reward model misfits the log by {description}, by {error:.0%} of the reward"
            )
    return None


def _measure_significant_error(model: RewardModel, keys: Array) -> float:
    """The relative error of the means of the cells with equal `keys`; 0 if noise explains it."""
    _, groups = np.unique(keys, return_inverse=True)
    sums, means = model.sums, model.regression.cell_means
    errors = np.bincount(groups, sums.reward - means * sums.exposure)
    variances = np.bincount(groups, model.family.compute_variances(means, sums))
    is_informative = np.bincount(groups, model.regression.cell_information) >= _MIN_INFORMATION
    squares = (errors**2 / variances)[is_informative]
    if not len(squares) or chdtrc(len(squares), squares.sum()) > _MAX_P_VALUE:
        return 0.0
    exposures = np.bincount(groups, sums.exposure)
    excess = max(((errors**2 - variances) / exposures).sum(), 0) / exposures.sum()
    return float(math.sqrt(excess) * exposures.sum() / (np.abs(means) @ sums.exposure))
