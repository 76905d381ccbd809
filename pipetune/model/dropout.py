"""Dropout's random bits: a keyed hash of each element's index, so that any part of a mask can be drawn by itself.

These functions take any unsigned 32-bit integers that have Python's operators: arrays, or a kernel's vectors.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_VALUES = 2**32


def _mixed(x: Any, key: Any) -> Any:
    """Is a bijection. With two rounds in place of three, a mask resembles some of its own shifts."""
    x = (x ^ (x >> 17)) * np.uint32(0xED5AD4BB) ^ key
    x = (x ^ (x >> 11)) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return x ^ (x >> 14)


def keys_of(first: Any, second: Any) -> tuple[Any, Any]:
    """Returns the keys of the mask whose seed is these two numbers."""
    offset = _mixed(second, first)
    return offset, _mixed(first, offset)


def random_bits(indices: Any, keys: tuple[Any, Any]) -> Any:
    offset, key = keys
    return _mixed(indices + offset, key)


def threshold_of(rate: float) -> int:
    """Returns the lowest random bits with which an element is kept."""
    return min(round(rate * _VALUES), _VALUES - 1)
