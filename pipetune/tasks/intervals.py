"""The 95% confidence interval of a score, for the choice of the rows that it was measured on.

A plain bootstrap is too sure of itself when mistakes are rare, since it cannot draw a mistake that the sample lacks.
The exact interval of Clopper and Pearson amounts to adding one wrong row for the lower limit, and one right row for the
upper. Every method here adds such an *extra group* of rows, and takes groups, not rows, to be independent.

`python -m benchmarks.intervals` measures the coverage.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Sequence, Tuple, TypeVar

import numpy as np
from scipy import sparse, stats

from pipetune.tasks.scorer import Ratio, Scorer

Interval = Tuple[float, float]
_Terms = TypeVar("_Terms", np.ndarray, sparse.csr_matrix)

TAIL = 0.025  # the chance that the truth is beyond each limit
FEWEST_GROUPS = 15  # for the scores that are no ratios
FEWEST_GROUPS_OF_A_CLASS = 5  # for macro F1

_CORRELATIONS = ("pearson", "spearman", "matthews_correlation")
_DRAWS = 2000
_MOST_BLOCKS = 500  # more groups are merged at random into this many, which bounds the time and the memory
_BLEU_ORDERS = 4
# Under a long tail, the next outlier may be twice as far out as the farthest among this many groups, and farther still
# after fewer. The number was chosen in simulations with log-normal targets.
_GROUPS_THAT_SEE_HALF_A_TAIL = 80


def score_range(name: str) -> Interval:
    """Returns the lowest and the highest value of a metric that has intervals."""
    if name in _CORRELATIONS:
        return -1.0, 1.0
    return 0.0, (100.0 if name == "bleu" else 1.0)


def _typical_size(sizes: np.ndarray) -> float:
    """Returns the mean size of the group that a row or an entity is in, and at least 1."""
    return max(1.0, float(np.square(sizes).sum() / sizes.sum()))


def _beta_quantile(level: float, mean: float, variance: float) -> float:
    """Returns a limit for a share, by the binomial whose effective sample size gives it this variance."""
    if not 0 < mean < 1:
        return float(mean >= 1)
    if variance <= 0:
        return mean
    trials = mean * (1 - mean) / variance
    return float(stats.beta.ppf(level, mean * trials, (1 - mean) * trials))


def _ratio_interval(ratio: Ratio, groups: np.ndarray) -> Interval | None:
    """Returns Clopper and Pearson's interval, with an effective sample size as Korn and Graubard have it."""
    numerators = np.bincount(groups, ratio.numerators)
    denominators = np.bincount(groups, ratio.denominators)
    if not denominators.any():
        return None
    extra_size = _typical_size(denominators)
    sizes = np.append(denominators, extra_size)

    def limit(level: float, extra_score: float) -> float:
        earned = np.append(numerators, extra_score * extra_size)
        mean = earned.sum() / sizes.sum()
        variance = np.square(earned - mean * sizes).sum() / sizes.sum() ** 2
        return _beta_quantile(level, mean, variance)

    return limit(TAIL, extra_score=0), limit(1 - TAIL, extra_score=1)


def _group_sums(terms: _Terms, groups: np.ndarray) -> _Terms:
    """Turns [rows, terms] into [groups, terms]."""
    rows = np.arange(len(groups))
    return sparse.csr_matrix((np.ones(len(groups)), (groups, rows))) @ terms


def _indicators(labels: np.ndarray, class_count: int) -> sparse.csr_matrix:
    """Returns [rows, classes], with a 1 wherever a row has a class. `labels` are class numbers or such a table."""
    if labels.ndim == 2:
        return sparse.csr_matrix(labels > 0.5, dtype=float)
    return sparse.identity(class_count, format="csr")[labels.astype(int)]


def _macro_f1_interval(true: sparse.csr_matrix, predicted: sparse.csr_matrix, groups: np.ndarray) -> Interval | None:
    """Returns a beta interval whose mean and variance come from the jackknife, which leaves out each group in turn."""
    if _group_sums(true, groups).getnnz(axis=0).min() < FEWEST_GROUPS_OF_A_CLASS:
        return None
    class_count = true.shape[1]
    group_count = groups.max() + 1
    # A cell is one class in one group.
    cells = _group_sums((true + predicted) / 2, groups).tocoo()
    cell_hits = np.asarray(_group_sums(true.multiply(predicted).tocsr(), groups)[cells.row, cells.col]).ravel()
    hits = np.bincount(cells.col, cell_hits)
    sizes = np.bincount(cells.col, cells.data)
    f1 = hits / sizes

    f1_without_cell = (hits[cells.col] - cell_hits) / (sizes[cells.col] - cells.data)
    changes = np.bincount(cells.row, f1_without_cell - f1[cells.col], group_count) / class_count
    # The jackknife's bias is that of a random sample. A split by class has less, so the interval spans both means.
    means = (f1.mean(), f1.mean() - (group_count - 1) * changes.mean())
    variance = (group_count - 1) * changes.var()

    # The extra group falls on the class where it counts most, or evenly on all.
    extra_sizes = np.maximum(1, np.bincount(cells.col, np.square(cells.data)) / sizes)
    class_weights = extra_sizes / (sizes + extra_sizes) / class_count
    extra_size = _typical_size(np.bincount(cells.row, cells.data))
    even_weight = extra_size / (sizes.sum() + extra_size)
    fall = max(np.max(class_weights * f1), even_weight * f1.mean())
    rise = max(np.max(class_weights * (1 - f1)), even_weight * (1 - f1.mean()))
    low = _beta_quantile(TAIL, min(means) - fall, variance + fall**2)
    high = _beta_quantile(1 - TAIL, max(means) + rise, variance + rise**2)
    return low, high


@functools.lru_cache(maxsize=None)
def _bootstrap_weights() -> np.ndarray:
    """Returns [blocks and the extra group, draws]. Divided by its sum, a draw would have Dirichlet's distribution."""
    return stats.expon.rvs(size=(_MOST_BLOCKS + 1, _DRAWS), random_state=0)


def _bayesian_bootstrap(
    sums: np.ndarray, extra_groups: Sequence[np.ndarray], score: Callable[[np.ndarray], np.ndarray]
) -> Interval:
    """Returns the widest limits that Rubin's bootstrap gives with any one of the extra groups.

    `sums` are [groups, terms], and `score` turns weighted totals [terms, draws] into a score for each draw.
    """
    if len(sums) > _MOST_BLOCKS:
        sums = _group_sums(sums, np.random.RandomState(0).permutation(len(sums)) % _MOST_BLOCKS)
    weights = _bootstrap_weights()
    totals = sums.T @ weights[: len(sums)]
    draws = [score(totals + np.outer(extra, weights[-1])) for extra in extra_groups]
    lows, highs = np.quantile(draws, [TAIL, 1 - TAIL], axis=1)
    return float(lows.min()), float(highs.max())


def _moments(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the terms [rows, 6] whose sums give the correlation of `x` and `y`."""
    return np.column_stack([np.ones(len(x)), x, y, x * x, y * y, x * y])


def _correlation(totals: np.ndarray) -> np.ndarray:
    """Returns the correlation for each draw's sums of `_moments`, or 0 where a side is constant."""
    x, y, xx, yy, xy = totals[1:] / totals[0]
    spreads = np.sqrt(np.maximum(xx - x * x, 0) * np.maximum(yy - y * y, 0))
    return np.clip(np.divide(xy - x * y, spreads, out=np.zeros_like(xy), where=spreads > 0), -1, 1)


def _correlation_interval(x: np.ndarray, y: np.ndarray, moments: np.ndarray, groups: np.ndarray) -> Interval:
    """Returns an interval that allows for one more outlier. `x` and `y` have a mean of 0 and a variance of 1."""
    direction = math.copysign(1, x @ y)
    far_x = x[groups == np.bincount(groups, x * x).argmax()]
    far_y = y[groups == np.bincount(groups, y * y).argmax()]
    farther_x = far_x * (1 + math.sqrt(_GROUPS_THAT_SEE_HALF_A_TAIL / (groups.max() + 1)))
    ordinary = np.array([-1.0, 1.0])
    extra_groups = [
        _moments(farther_x, direction * farther_x).sum(0),  # an outlier that is predicted well
        _moments(far_x, np.zeros_like(far_x)).sum(0),  # one that is missed
        _moments(np.zeros_like(far_y), far_y).sum(0),  # one that is predicted, but is none
        _moments(ordinary, -direction * ordinary).mean(0) * _typical_size(np.bincount(groups)),  # against the trend
    ]
    return _bayesian_bootstrap(_group_sums(moments, groups), extra_groups, _correlation)


def _pearson_interval(targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> Interval:
    """Returns the interval of Pearson's correlation."""
    x = stats.zscore(targets.astype(float))
    y = stats.zscore(predictions.astype(float))
    return _correlation_interval(x, y, _moments(x, y), groups)


def _effect_on_ranks(ranks: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Returns what one more copy of each row adds to the sum of `zscore(ranks) * factors`, by lifting other ranks."""
    levels = np.unique(ranks, return_inverse=True)[1]
    at_level = np.bincount(levels, factors)
    above_level = at_level.sum() - at_level.cumsum()
    effects = (above_level + at_level / 2)[levels] / ranks.std()
    return effects - effects.mean()


def _spearman_interval(targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> Interval:
    """Returns the interval of Pearson's correlation of the ranks, allowing for the noise in the ranks themselves."""
    x_ranks = stats.rankdata(targets)
    y_ranks = stats.rankdata(predictions)
    x = stats.zscore(x_ranks)
    y = stats.zscore(y_ranks)
    moments = _moments(x, y)
    moments[:, 3] += 2 * _effect_on_ranks(x_ranks, x)
    moments[:, 4] += 2 * _effect_on_ranks(y_ranks, y)
    moments[:, 5] += _effect_on_ranks(x_ranks, y) + _effect_on_ranks(y_ranks, x)
    low, high = _correlation_interval(x, y, moments, groups)
    # A sample's Spearman correlation leans towards Kendall's by this much.
    bias = 3 * (stats.kendalltau(x, y)[0] - np.mean(x * y)) / (groups.max() - 1)
    return max(-1, min(low, low - bias)), min(1, max(high, high - bias))


def _matthews_interval(targets: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> Interval:
    """Returns the interval for two classes, whose Matthews correlation is Pearson's of the class numbers."""
    confusion_cells = _moments(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]))
    extra_groups = list(confusion_cells * _typical_size(np.bincount(groups)))
    return _bayesian_bootstrap(_group_sums(_moments(targets, predictions), groups), extra_groups, _correlation)


def _bleu(totals: np.ndarray) -> np.ndarray:
    """Returns BLEU, without smoothing, for each draw's sums of `Scorer.ngram_counts`."""
    predicted_length, reference_length = totals[:2]
    matched, ngrams = np.split(totals[2:], 2)
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_length / predicted_length))
    return 100 * brevity_penalty * np.prod(matched / ngrams, axis=0) ** (1 / _BLEU_ORDERS)


def _bleu_interval(counts: np.ndarray, groups: np.ndarray) -> Interval | None:
    """Returns an interval that allows for one more text, which is all right or all wrong."""
    sums = _group_sums(counts, groups)
    if not (sums[:, 1].any() and sums[:, -1].any()):  # without a single 4-gram, BLEU is 0 whatever was written
        return None
    length = _typical_size(sums[:, :2].max(1))
    right = np.full(sums.shape[1], length)
    wrong = right.copy()
    wrong[2 : 2 + _BLEU_ORDERS] = 0
    return _bayesian_bootstrap(sums, [right, wrong], _bleu)


def _other_interval(name: str, scorer: Scorer, outcomes: np.ndarray, groups: np.ndarray) -> Interval | None:
    """Chooses the method for a metric that is no ratio."""
    if name == "bleu":
        counts = scorer.ngram_counts(outcomes)
        return None if counts is None else _bleu_interval(counts, groups)
    answers = scorer.targets_and_decisions(outcomes)
    if answers is None:
        return None
    targets, decisions = answers
    class_count = outcomes.shape[1]
    both_vary = np.ptp(targets) > 0 and np.ptp(decisions) > 0
    if name == "pearson" and both_vary:
        return _pearson_interval(targets, decisions, groups)
    if name == "spearman" and both_vary:
        return _spearman_interval(targets, decisions, groups)
    if name == "matthews_correlation" and class_count == 2:
        return _matthews_interval(targets, decisions, groups)
    if name == "macro_f1":
        return _macro_f1_interval(_indicators(targets, class_count), _indicators(decisions, class_count), groups)
    return None


def confidence_interval(name: str, scorer: Scorer, outcomes: np.ndarray) -> tuple[float, float] | None:
    """Returns the metric's 95% interval, or None if no method is known to have that coverage on such rows."""
    numbers, groups = np.unique(scorer.rows.groups, return_inverse=True)
    ratio = scorer.ratio(outcomes, name)
    if ratio is not None:
        return _ratio_interval(ratio, groups)
    interval = _other_interval(name, scorer, outcomes, groups) if len(numbers) >= FEWEST_GROUPS else None
    if interval is None or not np.isfinite(interval).all():
        return None
    # A score that is biased, or smoothed as BLEU is, can lie outside the limits.
    score = scorer.scores(outcomes, np.arange(len(groups)), [name])[name]
    low, high = interval
    return float(min(low, score)), float(max(high, score))
