"""Whether two groups of runs differ by more than the noise of the scored rows and of training.

The variance that rows cause comes from a bootstrap, which is paired wherever runs were scored on the same rows. The
variance that training causes comes from the spread between seeds. docs/benchmarks.md has the error rates.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Sequence

import numpy as np
from scipy import stats

from pipetune.utilities.analysis import RESAMPLES

LEVEL = 0.05
FEWEST_ROWS = 20  # a bootstrap of fewer is too sure of itself
# If half of a recipe's seeds fail, two seeds a side all land on opposite sides one time in 8, and three one time in 32.
FEWEST_SEEDS = 3


@dataclass(frozen=True)
class Part:
    """The rows that one model was scored on, and its score on each resample of them."""

    digest: str
    rows: int
    resampled: np.ndarray
    row_weight: float  # about how far one row, or one group of rows, can move the score


@dataclass(frozen=True)
class Score:
    """One run's score. That of a cross-validation is the mean of several parts."""

    value: float
    parts: Sequence[Part] = ()  # none if the noise of its rows is not known

    @property
    def independent_rows(self) -> int:
        """The number of rows, or of groups of rows, that were resampled. A ranker's are its queries."""
        return sum(part.rows for part in self.parts)

    @property
    def row_weight(self) -> float:
        """About how far one row can move the mean of the parts."""
        return max(part.row_weight for part in self.parts) / len(self.parts)

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(part.digest for part in self.parts)


@dataclass(frozen=True)
class Difference:
    """The first group's mean less the second's, and the half width of its confidence interval."""

    value: float
    margin: float | None  # None unless the noise of the rows and that of training are both known

    @property
    def is_beyond_noise(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin


def row_weight(value: float, interval: Sequence[float], score_range: Sequence[float]) -> float:
    """Returns the weight of one row in a share of rows that had an interval as wide, by Wilson's formula.

    The F1 of a rare class rests on few of the rows, and its interval shows that.
    """
    lowest, highest = score_range
    limit = min(interval, key=lambda limit: abs(limit - (lowest + highest) / 2))
    squared_reach = (value - limit) ** 2
    squared_reach_of_one_row = stats.norm.isf(LEVEL / 2) ** 2 * (limit - lowest) * (highest - limit)
    if squared_reach >= squared_reach_of_one_row:
        return highest - lowest
    return (highest - lowest) * squared_reach / squared_reach_of_one_row


def _row_variance(first: Sequence[Score], second: Sequence[Score]) -> float:
    """Returns the variance of the means' difference if the rows were drawn again, or NaN if it is not known.

    What the same rows do to both sides cancels.
    """
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(RESAMPLES))
    rows = {}
    # Resamples lose small classes, which moves macro F1 and hides some of its spread. That shift counts as noise.
    shift = 0.0
    for group, sign in ((first, 1), (second, -1)):
        for score in group:
            shift -= sign * score.value / len(group)
            for part in score.parts:
                sums[part.digest] += sign * part.resampled / len(group) / len(score.parts)
                rows[part.digest] = part.rows
    variance = 0.0
    for digest, resampled in sums.items():
        defined = resampled[np.isfinite(resampled)]
        if len(defined) < RESAMPLES / 2:
            return math.nan
        variance += defined.var(ddof=1) * rows[digest] / max(rows[digest] - 1, 1)
        shift += defined.mean()
    # Other folds of the same rows are no new rows, so they must not narrow the interval.
    divisions = [{score.digests for score in group if len(score.parts) > 1} for group in (first, second)]
    return (variance + shift**2) * max(1, *map(len, divisions))


def _seed_variance(first: Sequence[Score], second: Sequence[Score]) -> tuple[float, float]:
    """Returns the variance that training gives the means' difference, and Welch's degrees of freedom."""
    terms = [statistics.variance([score.value for score in group]) / len(group) for group in (first, second)]
    variance = sum(terms)
    if not variance:
        return 0, 1
    return variance, variance**2 / sum(term**2 / (len(group) - 1) for term, group in zip(terms, (first, second)))


def difference(first: Sequence[Score], second: Sequence[Score], comparisons: int = 1) -> Difference:
    """Compares two groups, each with a score for each of its seeds.

    With several `comparisons`, the level holds for all of them together.
    """

    def margin_of(variance: float, degrees_of_freedom: float) -> float:
        return float(stats.t.isf(LEVEL / 2 / comparisons, degrees_of_freedom)) * math.sqrt(variance)

    scores = [*first, *second]
    value = statistics.mean(score.value for score in first) - statistics.mean(score.value for score in second)
    rows = min(score.independent_rows for score in scores)
    if rows < FEWEST_ROWS or min(len(first), len(second)) < FEWEST_SEEDS:
        return Difference(value, None)
    row_variance = _row_variance(first, second)
    if math.isnan(row_variance):
        return Difference(value, None)
    # The resamples cannot show a kind of row on which the sides differ if the sample has none, so one is added.
    extra_row = max(score.row_weight for score in scores)
    row_margin = margin_of(row_variance + extra_row**2, min(rows, RESAMPLES) - 1)
    seed_margin = margin_of(*_seed_variance(first, second))
    # Banerjee's sum of margins. Welch's formula for the two together is too bold when there are few seeds.
    return Difference(value, math.hypot(row_margin, seed_margin) + extra_row)
