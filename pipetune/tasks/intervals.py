"""Bootstrap intervals for any score of rows."""

from __future__ import annotations

from typing import Callable, Mapping

import numpy as np

RESAMPLES = 200


def bootstrap(rows: int, score: Callable[[np.ndarray], Mapping[str, float]]) -> dict[str, tuple[float, float]]:
    """The central 95% of each metric that `score` gives for row numbers drawn with replacement."""
    random = np.random.RandomState(0)
    samples = [score(random.randint(rows, size=rows)) for _ in range(RESAMPLES)]
    intervals = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples if np.isfinite(sample[name])]
        if values:
            low, high = np.percentile(values, [2.5, 97.5])
            intervals[name] = float(low), float(high)
    return intervals
