"""The 95% confidence interval of a score, for the choice of the rows that it was measured on."""

from __future__ import annotations

import numpy as np
from scipy import stats

from pipetune.tasks.scorer import Scorer

TAIL = 0.025


def confidence_interval(name: str, scorer: Scorer, outcomes: np.ndarray) -> tuple[float, float] | None:
    """Returns the metric's interval, or None if no method is known to have the coverage on such rows."""
    ratio = scorer.ratio(outcomes, name)
    if ratio is None or not ratio.denominators.sum():
        return None
    sizes = np.bincount(scorer.rows.groups, ratio.denominators)
    trials = sizes.sum() ** 2 / (sizes**2).sum()
    successes = trials * ratio.numerators.sum() / sizes.sum()
    low = stats.beta.ppf(TAIL, successes, trials - successes + 1) if successes > 0 else 0
    high = stats.beta.isf(TAIL, successes + 1, trials - successes) if successes < trials else 1
    return float(low), float(high)
