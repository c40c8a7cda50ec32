"""Random variates for kernels, in lanes. `state` is one uint64, from `seed_state`."""

import numpy as np
from scipy.special import ndtri

from banditstream.model.arrays import Array
from banditstream.model.compilation import subroutine
from banditstream.model.lanes import LANE_COUNT, Lanes, broadcast, compute_exp, load_lanes

_TABLE_BITS = 14
_QUANTILES = ndtri((np.arange(2**_TABLE_BITS) + 0.5) / 2**_TABLE_BITS).astype(np.float32)
_NORMALS = np.resize(np.random.default_rng(0).permutation(_QUANTILES), len(_QUANTILES) + LANE_COUNT)
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)
_SHIFT = np.uint64(64 - _TABLE_BITS)
_MIN_CUBE_SHAPE = 8.0  # from here, the cube of a normal is within 0.4% of a Gamma distribution


def seed_state(rng: np.random.Generator) -> Array:
    return rng.bit_generator.random_raw(1)


@subroutine
def draw_normals(state: Array) -> Lanes:
    """A window of a shuffled table of quantiles, at an offset from Knuth's 64-bit LCG."""
    state[0] = state[0] * _MULTIPLIER + _INCREMENT
    normals: Lanes = load_lanes(_NORMALS, state[0] >> _SHIFT)
    return normals


@subroutine
def draw_gammas(shape: float, state: Array) -> Lanes:
    """Gamma(a) is about d (1 + z / sqrt(9 d))^3, with d = a - 1/3 (Marsaglia and Tsang, 2000).

    A small a is raised first: Gamma(a) = Gamma(a + 1) exp(-e / a), for a standard exponential e.
    """
    factors = broadcast(1.0)
    if shape < _MIN_CUBE_SHAPE:
        exponents = broadcast(0.0)
        while shape < _MIN_CUBE_SHAPE:
            first, second = draw_normals(state), draw_normals(state)
            exponents += (first * first + second * second) * (-0.5 / shape)
            shape += 1
        factors = compute_exp(exponents)
    mode = shape - 1 / 3
    roots = 1 + draw_normals(state) * (1 / np.sqrt(9 * mode))
    gammas: Lanes = factors * roots * roots * roots * mode
    return gammas
