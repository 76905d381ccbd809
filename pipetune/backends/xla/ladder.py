"""The fixed sizes that compiled shapes take, so that the programs of one data set serve another of like lengths."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Sequence

import numpy as np

_RUNGS_PER_DOUBLING = 4
_ALIGNMENT = 8  # tensor cores want multiples of this
_COVERED_PERCENT = 98
_OUTLIER_FACTOR = 1.5  # an update that needs this much more than nearly all others must not set their size
_MOST_OVERFLOWS = 0.1  # the expected number of a run's updates that need more than the longest usual length
_LEAST_CHANCE = 1e-5  # the fit says nothing about rarer updates
_HALF_A_RUNG = 0.1  # as a share of the length
_MOST_LENGTHS = 3


def rung(size: float, smallest_step: int = _ALIGNMENT) -> int:
    """Returns the first of 8, 16, ..., 64, 80, 96, 112, 128, 160, ... that is at least `size`."""
    step = max(smallest_step, power_of_two(size) // (2 * _RUNGS_PER_DOUBLING))
    return step * math.ceil(size / step)


def power_of_two(size: float) -> int:
    """Returns the first power of two that is at least `size`."""
    return 1 << (max(1, math.ceil(size)) - 1).bit_length()


def power_of_two_within(size: float) -> int:
    """Returns the last power of two that is at most `size`, or else 1."""
    return 1 << (max(1, int(size)).bit_length() - 1)


def covering(values: Sequence[int] | np.ndarray) -> int:
    """Returns the least of the updates' values that only rare updates exceed."""
    return int(np.sort(values)[math.ceil(_COVERED_PERCENT / 100 * len(values)) - 1])


def ordinary_maximum(values: np.ndarray) -> int:
    """Returns the largest of the updates' values that is no outlier."""
    return int(values[values <= _OUTLIER_FACTOR * covering(values)].max())


def _safe_length(needed: np.ndarray, updates: int, compilation_price: float) -> float:
    """Returns a length that no update is likely to exceed, from a log-normal fit to a sample of them.

    An update that does exceed it costs a compilation, so that chance is weighed against the cost of more padding.
    The sample's own maximum would vary more between data sets, and a longer run would exceed it.
    """
    worthwhile_chance = max(_LEAST_CHANCE, _HALF_A_RUNG * needed.mean() / max(1, compilation_price))
    deviations = NormalDist().inv_cdf(1 - min(worthwhile_chance, _MOST_OVERFLOWS / updates))
    logarithms = np.log(needed)
    return max(needed.max(), round(math.exp(logarithms.mean() + deviations * logarithms.std())))


def row_lengths(
    needed: np.ndarray, updates: int, compilation_price: float, limit: int, *, is_whole_run: bool = False
) -> list[int]:
    """Returns the ascending row lengths that finish a run soonest. The last holds every update but the outliers.

    Args:
        needed: The row length that each update of a sample needs.
        updates: The number of updates in the run.
        compilation_price: The time of one compilation, as the sum of the row lengths of updates that take as long.
        limit: A length that only outliers can exceed.
        is_whole_run: Whether the sample has every update, so that no longer one can come.
    """
    ordinary_limit = min(limit, _OUTLIER_FACTOR * covering(needed))
    ordinary = needed[needed <= ordinary_limit]
    longest = ordinary.max() if is_whole_run else _safe_length(ordinary, updates, compilation_price)
    lengths = [rung(min(longest, ordinary_limit))]
    candidates = sorted({rung(length) for length in ordinary.tolist()})

    def cost(chosen: list[int]) -> float:
        padded = np.take(chosen, np.searchsorted(chosen, ordinary))
        return updates * float(padded.mean()) + compilation_price * len(chosen)

    while len(lengths) < _MOST_LENGTHS:
        with_one_more = min((sorted({*lengths, length}) for length in candidates), key=cost)
        if cost(with_one_more) >= cost(lengths):
            break
        lengths = with_one_more
    return lengths
