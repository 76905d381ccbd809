"""Measures how often the 95% interval of `pipetune compare` misses the true difference, on simulated recipes.

Two recipes are run with three seeds each and scored on the same rows. Where the recipes are equal, a miss is a false
"more than noise".
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.harness import print_table
from benchmarks.intervals import Sample, classifier_sample
from pipetune.run.significance import FEWEST_SEEDS, Part, Score, difference, row_weight
from pipetune.tasks.intervals import confidence_interval, score_range
from pipetune.utilities.analysis import bootstrap

ROW_COUNTS = (20, 100, 1000)
POPULATION_ROWS = 200_000
TRIALS = 200

# The classes' weights; a regression has none.
CLASS_WEIGHTS = {"accuracy": [1, 1], "f1": [9, 1], "macro_f1": [1] * 10, "pearson": None}


class Recipe(NamedTuple):
    """How a recipe's models err."""

    noises: tuple[float, ...]  # a seed gives one of these, each as likely as the others
    luck: float = 0.5  # the part of a row's difficulty that differs from model to model


PAIRS = {
    "equal": (Recipe((0.3,)), Recipe((0.3,))),
    "equal, and seeds matter": (Recipe((0.26, 0.3, 0.34)), Recipe((0.26, 0.3, 0.34))),
    "equal, and half the seeds fail": (Recipe((0.2, 0.95)), Recipe((0.2, 0.95))),
    "unequal": (Recipe((0.26, 0.3, 0.34)), Recipe((0.36, 0.4, 0.44))),
    "unequal on few rows, whatever the seed": (Recipe((0.02,), luck=0), Recipe((0.08,), luck=0)),
}


class _Rows:
    """Held-out rows, some of which are hard for every model."""

    def __init__(self, random: np.random.Generator, metric: str, count: int) -> None:
        self._random = random
        self._weights = CLASS_WEIGHTS[metric]
        self._difficulty = random.normal(size=count)
        if self._weights is None:
            self._targets = random.lognormal(0, 0.7, count)
        else:
            shares = np.divide(self._weights, sum(self._weights))
            self._targets, self._guesses = random.choice(len(shares), (2, count), p=shares)

    def answered(self, noise: float, luck: float) -> Sample:
        """Returns the scorer and the outcomes of one new model."""
        groups = np.arange(len(self._targets))
        difficulty = np.sqrt(1 - luck) * self._difficulty + np.sqrt(luck) * self._random.normal(size=len(groups))
        if self._weights is None:
            predictions = self._targets * np.exp(noise * difficulty)
            return classifier_sample("regression", self._targets, predictions[:, None], groups)
        decisions = np.where(special.ndtr(difficulty) < noise, self._guesses, self._targets)
        return classifier_sample("single_label", self._targets, np.eye(len(self._weights))[decisions], groups)


@functools.lru_cache(maxsize=None)
def times_drawn(rows: int) -> np.ndarray:
    """Returns [resamples, rows]: how often a run's bootstrap draws each row."""
    counts = []

    def count(drawn: np.ndarray) -> dict[str, float]:
        counts.append(np.bincount(drawn, minlength=rows))
        return {}

    bootstrap(range(rows), np.arange(rows), count)
    return np.array(counts, float)


def _weighted_scores(metric: str, sample: Sample, weights: np.ndarray) -> np.ndarray:
    """Returns the score under each row of weights. The scorer, which takes one at a time, would need hours."""
    scorer, outcomes = sample
    ratio = scorer.ratio(outcomes, metric)
    if ratio is not None:
        return weights @ ratio.numerators / np.maximum(weights @ ratio.denominators, 0.5)
    answers = scorer.targets_and_decisions(outcomes)
    assert answers is not None
    x, y = answers
    if metric == "macro_f1":
        true = np.eye(outcomes.shape[1])[x]
        sizes = weights @ (true + outcomes) / 2
        return (weights @ (true * outcomes) / np.maximum(sizes, 0.5)).sum(1) / np.count_nonzero(sizes, axis=1)
    mean_x, mean_y, xx, yy, xy = np.array([x, y, x * x, y * y, x * y]) @ weights.T / len(x)
    return (xy - mean_x * mean_y) / np.sqrt((xx - mean_x**2) * (yy - mean_y**2))


def _value(metric: str, sample: Sample) -> float:
    return float(_weighted_scores(metric, sample, np.ones((1, len(sample[1]))))[0])


def _stored_score(metric: str, sample: Sample) -> Score:
    """Returns the score as `pipetune compare` would read it from the run."""
    value = _value(metric, sample)
    interval = confidence_interval(metric, *sample)
    if interval is None:
        return Score(value)
    rows = len(sample[1])
    weight = max(1 / rows, row_weight(value, interval, score_range(metric)))
    return Score(value, [Part("same", rows, _weighted_scores(metric, sample, times_drawn(rows)), weight)])


def misses(metric: str, pair: tuple[Recipe, Recipe], row_count: int, trials: int, seed: int = 0) -> tuple[int, int]:
    """Returns the number of trials whose interval missed the true difference, and the number that had one."""
    random = np.random.default_rng(seed)
    population = _Rows(random, metric, POPULATION_ROWS)
    truths = {
        recipe: np.mean([_value(metric, population.answered(noise, recipe.luck)) for noise in recipe.noises])
        for recipe in pair
    }
    truth = truths[pair[0]] - truths[pair[1]]
    missed = 0
    given = 0
    for _ in range(trials):
        rows = _Rows(random, metric, row_count)
        groups = []
        for recipe in pair:
            noises = random.choice(recipe.noises, FEWEST_SEEDS)
            groups.append([_stored_score(metric, rows.answered(noise, recipe.luck)) for noise in noises])
        found = difference(groups[0], groups[1])
        if found.margin is not None:
            given += 1
            missed += abs(found.value - truth) > found.margin
    return missed, given


def main() -> None:
    seeds = itertools.count()
    table = []
    for name, pair in PAIRS.items():
        cells = []
        for metric in CLASS_WEIGHTS:
            counts = [misses(metric, pair, rows, TRIALS, next(seeds)) for rows in ROW_COUNTS]
            cells.append(" / ".join(f"{missed / given:.1%}" if given else "-" for missed, given in counts))
        table.append([name, *cells])
    title = f"Intervals that miss, at {' / '.join(map(str, ROW_COUNTS))} rows; {TRIALS} trials each"
    print_table(title, ["recipes", *CLASS_WEIGHTS], table)


if __name__ == "__main__":
    main()
