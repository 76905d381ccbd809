"""Functions of one value, written without calls or jumps so that the loops around them vectorise."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
from numba import types
from numpy import float32, int32, uint32

from pipetune.backends.cpu.fused.compiling import helper

MASK = types.Array(types.uint32, 1, "C", readonly=True)

_DRAW_VALUES = 2**32
_LOWEST_EXPONENT = float32(-40)  # beyond it, results would soon lead to denormal numbers, which are slow
_EXP_SERIES = tuple(float32(1 / math.factorial(power)) for power in range(7, -1, -1))
# Abramowitz and Stegun's formula 7.1.26, as the tail of the normal distribution. Its error is below 1e-7.
_TAIL_SERIES = tuple(float32(a / 2) for a in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
_TAIL_SCALE = float32(0.3275911 * math.sqrt(0.5))


@helper
def exp_of_negative(x: Any) -> Any:
    """e ** x for x <= 0, as a power of two times a series."""
    twos = np.floor((x if x > _LOWEST_EXPONENT else _LOWEST_EXPONENT) * float32(1 / math.log(2)) + float32(0.5))
    rest, series = x - twos * float32(math.log(2)), float32(0)
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    value = series * int32((int32(twos) + 127) << 23).view(float32)
    return float32(0) if x < _LOWEST_EXPONENT else value


@helper
def normal_distribution(x: Any) -> Any:
    """(the share below x, the density at x)"""
    bell = exp_of_negative(float32(-0.5) * x * x)
    t, series = float32(1) / (float32(1) + _TAIL_SCALE * abs(x)), float32(0)
    for coefficient in _TAIL_SERIES:
        series = (series + coefficient) * t
    tail = series * bell
    return (tail if x < 0 else float32(1) - tail), bell * float32(1 / math.sqrt(2 * math.pi))


def dropout_masks(rates: Sequence[float], seed: np.ndarray) -> np.ndarray:
    """For each rate, three numbers that stand for a mask of any size. The backward pass draws it again from them."""
    first, second = seed.tolist()
    masks = [
        (first, second + site, min(round(rate * _DRAW_VALUES), _DRAW_VALUES - 1)) for site, rate in enumerate(rates)
    ]
    return np.array(masks, np.int64).astype(uint32)


@helper
def _scrambled(bits: Any) -> Any:
    """With the shifts and multipliers that finish MurmurHash3. Numba widens integers, hence the casts."""
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(0x85EBCA6B))
    bits = uint32(uint32(bits ^ (bits >> 13)) * uint32(0xC2B2AE35))
    return uint32(bits ^ (bits >> 16))


@helper
def drop(values: Any, mask: Any, first: Any, out: Any) -> None:
    """Dropout of a vector that starts at element `first` of its mask."""
    # Without the first key in the second, two masks could hold the same draws in another order.
    key, other_key, dropped_values = mask[0], uint32(mask[1] + _scrambled(mask[0])), mask[2]
    scale = float32(_DRAW_VALUES / (_DRAW_VALUES - dropped_values))
    for index in range(len(values)):
        draw = _scrambled(uint32(_scrambled(uint32(uint32(first + index) ^ key)) + other_key))
        out[index] = values[index] * (scale if draw >= dropped_values else float32(0))
