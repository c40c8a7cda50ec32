"""Fourier features of a position from 0 to 1, and kernels expressed in them.

The basis never changes, so stored evidence stays valid under any kernel or length scale.
"""

import math
from functools import cache

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.compilation import in_place_kernel, subroutine

SIZE = 12
TABLE_STEPS = 2048
_MARGIN = 0.2  # the sines vanish this far outside the range, not at its ends


@subroutine
def write_features(position: float, whitening: Array, features: Array) -> None:
    """Write (1, p, sin t, ..., sin 10t) @ `whitening` into the first SIZE of `features`.

    p is `position`, and t = pi (p + _MARGIN) / (1 + 2 _MARGIN). The sines follow from Chebyshev's
    recurrence.
    """
    phase = math.pi / (1 + 2 * _MARGIN) * (position + _MARGIN)
    previous, sine, double_cosine = 0.0, math.sin(phase), 2 * math.cos(phase)
    for column in range(SIZE):
        features[column] = whitening[0, column] + position * whitening[1, column]
    for row in range(2, SIZE):
        for column in range(SIZE):
            features[column] += sine * whitening[row, column]
        previous, sine = sine, double_cosine * sine - previous


@in_place_kernel
def _write_all_features(positions: Array, whitening: Array, features: Array) -> None:
    for index in range(len(positions)):
        write_features(positions[index], whitening, features[index])


def _compute_features(positions: Array, whitening: Array) -> Array:
    features = np.empty((positions.size, SIZE))
    _write_all_features(np.array(positions, float).ravel(), whitening, features)
    return features.reshape(*positions.shape, SIZE)


_NODES = (np.arange(128) + 0.5) / 128
_TRIANGLE = np.linalg.qr(_compute_features(_NODES, np.eye(SIZE)) / np.sqrt(len(_NODES)), mode="r")
WHITENING = np.linalg.inv(_TRIANGLE * np.sign(np.diag(_TRIANGLE))[:, None])


def evaluate(positions: Array) -> Array:
    """(*`positions`.shape, SIZE): a constant, a slope and ten sines, made orthonormal."""
    return _compute_features(positions, WHITENING)


_FEATURES = evaluate(_NODES)
TABLE = evaluate(np.linspace(0, 1, TABLE_STEPS + 1))


def lookup(positions: Array) -> Array:
    """Like `evaluate`, from a table."""
    return np.asarray(TABLE.take((positions * TABLE_STEPS + 0.5).astype(np.intp), axis=0))


def build_parabola(rise: float, curvature: float) -> Array:
    """The coefficients (SIZE,) of `rise` p + 4 `curvature` p (1 - p), less its mean."""
    values = rise * _NODES + curvature * 4 * _NODES * (1 - _NODES)
    return np.asarray(_FEATURES.T @ (values - values.mean()) / len(_NODES))


def build_deformation_covariances(curve: Array) -> Array:
    """(3, SIZE, SIZE): the covariances of three changes to the f with coefficients `curve`.

    A shift is z f', a warp g f' and a scaling z (f - mean of f), where z is standard normal and g a
    Gaussian process with an RBF kernel.
    """
    values = _FEATURES @ curve
    slopes = np.gradient(values, _NODES)
    shifted, scaled = _FEATURES.T @ slopes, _FEATURES.T @ (values - curve[0])
    weighted = _FEATURES * slopes[:, None]
    warped = weighted.T @ _build_kernel_matrix("rbf", 0.22) @ weighted
    sums = np.array([np.outer(shifted, shifted), warped, np.outer(scaled, scaled)])
    return np.asarray(sums / len(_NODES) ** 2)


def build_covariance(
    family: str, length_scale: float, log_sd_trend: tuple[float, float] = (0, 0)
) -> Array:
    """The covariance of the coefficients of a curve with that kernel and a mean variance of 1.

    `log_sd_trend` is the rise and curvature of the logarithm of the curve's sd.
    """
    weighted = _FEATURES * np.exp(_FEATURES @ build_parabola(*log_sd_trend))[:, None]
    covariance = weighted.T @ _build_kernel_matrix(family, length_scale) @ weighted
    return np.asarray(covariance / np.trace(covariance))


@cache
def _build_kernel_matrix(family: str, length_scale: float) -> Array:
    """exp(-d^2 / 2) for `rbf`, or else Matern 3/2, with d the distance in length scales."""
    distances = np.abs(_NODES[:, None] - _NODES) / length_scale
    if family == "rbf":
        return np.asarray(np.exp(-(distances**2) / 2))
    scaled = np.sqrt(3) * distances
    return np.asarray((1 + scaled) * np.exp(-scaled))
