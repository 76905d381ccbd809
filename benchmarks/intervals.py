"""Measures how often the 95% interval of each score covers the true score, on models that are simulated.

A case draws held-out rows from a population, with a model's answers to them. The true score is that of a very large
draw. `noise` sets how often or how far the model errs, and so the true score. A setting (a case, a noise and a number
of rows) is sampled until its coverage is above 92% with 95% confidence, or 1,000 times.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Callable, NamedTuple, Sequence, Tuple

import numpy as np
from scipy import stats

from benchmarks.harness import print_table
from pipetune.data_utils.schemas.ranking import Candidates
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.options.data import Problem
from pipetune.tasks.classification.scorer import ClassificationScorer
from pipetune.tasks.intervals import confidence_interval
from pipetune.tasks.question_answering.scorer import AnsweringScorer
from pipetune.tasks.ranking.metrics import MEASURES
from pipetune.tasks.ranking.scorer import RankingScorer
from pipetune.tasks.scorer import ScoredRows, Scorer
from pipetune.tasks.text_to_text.scorer import TextScorer
from pipetune.tasks.token_classification.scorer import TaggingScorer

ROW_COUNTS = (20, 60, 200, 1000)
NOISES = (0.6, 0.2, 0.05, 0.01)
POPULATION_ROWS = 200_000
REQUIRED_COVERAGE = 0.92
TRIALS_AT_A_TIME = 100
MOST_TRIALS = 1000
FEWEST_GIVEN = 30  # a share of fewer intervals says little

Sample = Tuple[Scorer, np.ndarray]
Grouping = Callable[[np.random.Generator, int, float], Tuple[np.ndarray, np.ndarray]]


class _CountedTextScorer(TextScorer):
    """Takes the counts of n-grams for its outcomes, since counting them in texts would take hours."""

    def _statistics(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes


def scored_rows(groups: np.ndarray) -> ScoredRows:
    """Returns rows that are in these groups, and that the model has not seen."""
    return ScoredRows(range(len(groups)), groups, np.zeros(len(groups), bool))


def classifier_sample(problem: Problem, targets: np.ndarray, logits: np.ndarray, groups: np.ndarray) -> Sample:
    """Returns a classifier's scorer and outcomes. Of two classes, F1 is that of the second."""
    label_space = LabelSpace(problem, tuple(map(str, range(logits.shape[1]))))
    return ClassificationScorer(scored_rows(groups), label_space, targets), logits


def _alone(random: np.random.Generator, rows: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's group and its noise, for rows that are independent."""
    return np.arange(rows), np.full(rows, noise)


def _customers(random: np.random.Generator, rows: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns groups of uneven size, four rows on average. Some are much harder than others."""
    groups = np.cumsum(random.random(rows) < 0.25)
    by_group = random.beta(noise, 1 - noise, groups.max() + 1)
    return groups, by_group[groups]


def classes(
    random: np.random.Generator, rows: int, noise: float, *, weights: Sequence[float], grouping: Grouping = _alone
) -> Sample:
    """A classifier that sometimes guesses, in proportion to the classes' weights."""
    groups, row_noise = grouping(random, rows, noise)
    targets, guesses = random.choice(len(weights), (2, rows), p=np.divide(weights, np.sum(weights)))
    decisions = np.where(random.random(rows) < row_noise, guesses, targets)
    return classifier_sample("single_label", targets, np.eye(len(weights), dtype=np.float32)[decisions], groups)


def stratified_classes(random: np.random.Generator, rows: int, noise: float, *, class_count: int) -> Sample:
    """A classifier on a split with equally many rows of each class. Its guesses favour the first classes."""
    targets = np.arange(rows) % class_count
    guesses = (class_count * random.random(rows) ** 2).astype(int)
    decisions = np.where(random.random(rows) < noise, guesses, targets)
    return classifier_sample("single_label", targets, np.eye(class_count, dtype=np.float32)[decisions], np.arange(rows))


def labels(
    random: np.random.Generator, rows: int, noise: float, *, shares: np.ndarray, grouping: Grouping = _alone
) -> Sample:
    """A classifier of several labels that sometimes guesses all those of a row."""
    groups, row_noise = grouping(random, rows, noise)
    targets, guesses = random.random((2, rows, len(shares))) < shares
    decisions = np.where((random.random(rows) < row_noise)[:, None], guesses, targets)
    return classifier_sample("multi_label", targets.astype(np.float32), decisions - 0.5, groups)


def numbers(random: np.random.Generator, rows: int, noise: float, *, shape: str, grouping: Grouping = _alone) -> Sample:
    """A regression whose targets and errors have the named shape."""
    groups, row_noise = grouping(random, rows, noise)
    targets, errors = random.normal(size=(2, rows))
    predictions = targets + np.sqrt(2 * row_noise) * errors
    if shape == "ratings":
        targets = np.clip(np.round(3.5 + 1.5 * targets), 1, 5)
    elif shape == "unequal variances":
        predictions = targets + np.sqrt(2 * noise) * errors * targets
    elif shape == "heavy tails":
        scale = np.sqrt(5 / random.chisquare(5, rows))  # which makes both Student's t with 5 degrees of freedom
        targets = targets * scale
        predictions = predictions * scale
    elif shape == "log-normal":
        targets = np.exp(targets)
        predictions = np.exp(np.sqrt(1 - noise) * np.log(targets) + np.sqrt(noise) * errors)
    elif shape == "log-normal, equal errors":
        targets = np.exp(targets)
        predictions = targets + 3 * np.sqrt(noise) * errors
    elif shape == "log-normal, extremes missed":
        predictions = np.exp(np.minimum(predictions, 2))
        targets = np.exp(targets)
    elif shape == "rare blunders":
        predictions = np.where(random.random(rows) < noise, errors, targets + 0.03 * errors)
    return classifier_sample("regression", targets, predictions[:, None], groups)


def entities(
    random: np.random.Generator, rows: int, noise: float, *, per_sentence: float, grouping: Grouping = _alone
) -> Sample:
    """A tagger that sometimes misses or mistypes all the entities of a sentence, or invents one."""
    groups, row_noise = grouping(random, rows, noise)
    true = random.geometric(1 / (1 + per_sentence), rows) - 1
    is_wrong = random.random(rows) < row_noise
    found = np.where(is_wrong, 0, true)
    invented = np.where(is_wrong, random.binomial(true, 0.5) + (random.random(rows) < per_sentence / 4), 0)
    words = np.ones(rows)
    outcomes = np.column_stack([found, found + invented, true, words, words])
    return TaggingScorer(scored_rows(groups), texts=(), per_word=False), outcomes


def answers(random: np.random.Generator, rows: int, noise: float, *, grouping: Grouping = _alone) -> Sample:
    """A question-answering model whose wrong answers sometimes overlap the right ones."""
    groups, row_noise = grouping(random, rows, noise)
    is_exact = random.random(rows) >= row_noise
    overlap = random.random(rows) * (random.random(rows) < 0.5)
    outcomes = np.column_stack([np.where(is_exact, 1, overlap), is_exact])
    return AnsweringScorer(scored_rows(groups), questions=()), outcomes


def rankings(random: np.random.Generator, rows: int, noise: float, *, relevant: int) -> Sample:
    """A ranker of 20 candidates a query, of which the first few are the relevant ones."""
    is_relevant = np.arange(20) < relevant
    scores = is_relevant + np.sqrt(4 * noise) * random.normal(size=(rows, 20))
    hits = is_relevant[np.argsort(-scores)]
    ranks = np.arange(1, 21)
    gains = 1 / np.log2(ranks + 1)
    by_measure = {
        "p_at_20": hits.mean(1),
        "ndcg_at_20": hits @ gains / gains[:relevant].sum(),
        "map": (hits * hits.cumsum(1) / ranks).sum(1) / relevant,
        "mrr": 1 / ranks[hits.argmax(1)],
    }
    outcomes = np.column_stack([by_measure[name] for name in MEASURES])
    candidates = Candidates("", pairs=[], lines=[], first_stage=None)
    return RankingScorer(scored_rows(np.arange(rows)), qrels={}, candidates=candidates, queries=()), outcomes


def texts(
    random: np.random.Generator,
    rows: int,
    noise: float,
    *,
    words: int,
    whole_texts: bool = False,
    grouping: Grouping = _alone,
) -> Sample:
    """A writer of texts of about so many words. It gets single words wrong, or else cuts and garbles whole texts."""
    groups, row_noise = grouping(random, rows, noise)
    reference_lengths = np.ceil(words * random.lognormal(0, 0.6, rows)).astype(int)
    lengths = reference_lengths
    word_noise = row_noise
    if whole_texts:
        is_garbled = random.random(rows) < row_noise
        lengths = np.where(is_garbled, random.binomial(lengths, 0.5), lengths)
        word_noise = 0.9 * is_garbled
    row_of_word = np.repeat(np.arange(rows), lengths)
    is_right = random.random(len(row_of_word)) >= word_noise[row_of_word]
    follows_a_word = np.append(False, row_of_word[1:] == row_of_word[:-1])
    ends_a_match = is_right
    matched = []
    for _ in range(4):
        matched.append(np.bincount(row_of_word[ends_a_match], minlength=rows))
        ends_a_match = is_right & follows_a_word & np.roll(ends_a_match, 1)
    totals = [np.maximum(lengths - order, 0) for order in range(4)]
    is_exact = matched[0] == reference_lengths
    outcomes = np.column_stack([is_exact, lengths, reference_lengths, *matched, *totals])
    return _CountedTextScorer(scored_rows(groups), (), (), commonest_target=None, evaluator=None), outcomes


class Case(NamedTuple):
    """A population, and the metrics to try on it."""

    draw: Callable[[np.random.Generator, int, float], Sample]
    metrics: Sequence[str]


_BINARY = ("accuracy", "f1", "matthews_correlation")
_CORRELATIONS = ("pearson", "spearman")
_SHAPES = ("normal", "ratings", "unequal variances", "heavy tails", "rare blunders")
_SKEWED_SHAPES = ("log-normal", "log-normal, equal errors", "log-normal, extremes missed")
_LABEL_SHARES = np.geomspace(0.4, 0.03, 8)

CASES = {
    "two even classes": Case(partial(classes, weights=[1, 1]), _BINARY),
    "a rare class": Case(partial(classes, weights=[9, 1]), [*_BINARY, "macro_f1"]),
    "two classes, grouped": Case(partial(classes, weights=[2, 1], grouping=_customers), _BINARY),
    "three classes": Case(partial(classes, weights=[1, 1, 1]), ["macro_f1"]),
    "ten uneven classes": Case(partial(classes, weights=[1 / rank for rank in range(1, 11)]), ["macro_f1"]),
    "five classes, grouped": Case(partial(classes, weights=[1] * 5, grouping=_customers), ["macro_f1"]),
    "77 classes": Case(partial(classes, weights=[1] * 77), ["macro_f1"]),
    "12 classes, stratified": Case(partial(stratified_classes, class_count=12), ["macro_f1"]),
    "200 classes, stratified": Case(partial(stratified_classes, class_count=200), ["macro_f1"]),
    "eight labels": Case(partial(labels, shares=_LABEL_SHARES), ["micro_f1", "macro_f1"]),
    "eight labels, grouped": Case(partial(labels, shares=_LABEL_SHARES, grouping=_customers), ["micro_f1"]),
    **{shape: Case(partial(numbers, shape=shape), _CORRELATIONS) for shape in _SHAPES},
    **{shape: Case(partial(numbers, shape=shape), ["pearson"]) for shape in _SKEWED_SHAPES},
    "numbers, grouped": Case(partial(numbers, shape="normal", grouping=_customers), _CORRELATIONS),
    "few entities": Case(partial(entities, per_sentence=0.5), ["f1", "precision"]),
    "many entities, grouped": Case(partial(entities, per_sentence=3, grouping=_customers), ["f1", "precision"]),
    "answers": Case(answers, ["f1"]),
    "answers, grouped": Case(partial(answers, grouping=_customers), ["f1", "exact_match"]),
    "one relevant document": Case(partial(rankings, relevant=1), ["ndcg_at_20", "mrr"]),
    "five relevant documents": Case(partial(rankings, relevant=5), ["ndcg_at_20", "map"]),
    "sentences": Case(partial(texts, words=15), ["bleu"]),
    "short texts": Case(partial(texts, words=3), ["bleu", "exact_match"]),
    "garbled sentences": Case(partial(texts, words=15, whole_texts=True), ["bleu"]),
    "sentences, grouped": Case(partial(texts, words=15, grouping=_customers), ["bleu"]),
}


@dataclass
class Coverage:
    """What became of one metric's intervals on samples of one size."""

    metric: str
    rows: int
    truth: float
    trials: int = 0
    given: int = 0  # the number of samples that had an interval
    covered: int = 0

    def add(self, sample: Sample) -> None:
        """Counts one more sample."""
        interval = confidence_interval(self.metric, *sample)
        self.trials += 1
        if interval:
            self.given += 1
            self.covered += interval[0] <= self.truth <= interval[1]

    @property
    def is_settled(self) -> bool:
        """Whether enough samples have been drawn."""
        if self.trials >= MOST_TRIALS or (self.trials and not self.given):
            return True
        return stats.binom.sf(self.covered - 1, self.given, REQUIRED_COVERAGE) < 0.05


def simulate(case: Case, noise: float, row_counts: Sequence[int], random: np.random.Generator) -> list[Coverage]:
    """Returns the coverage of each of the case's metrics, at each number of rows."""
    scorer, outcomes = case.draw(random, POPULATION_ROWS, noise)
    truths = scorer.scores(outcomes, np.arange(POPULATION_ROWS), case.metrics)
    found = [Coverage(metric, rows, truths[metric]) for metric in case.metrics for rows in row_counts]
    for coverage in found:
        while not coverage.is_settled:
            for _ in range(TRIALS_AT_A_TIME):
                coverage.add(case.draw(random, coverage.rows, noise))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    random = np.random.default_rng(0)
    by_metric = defaultdict(list)
    for name in parser.parse_args().cases:
        for noise in NOISES:
            for coverage in simulate(CASES[name], noise, ROW_COUNTS, random):
                by_metric[coverage.metric].append((name, coverage))
    table = []
    for metric, settings in by_metric.items():
        judged = [(name, coverage) for name, coverage in settings if coverage.given >= FEWEST_GIVEN]
        shares = [coverage.covered / coverage.given for _, coverage in judged]
        name, worst = judged[np.argmin(shares)]
        where = f"{name}, {worst.rows} rows, true score {worst.truth:.2f}, {worst.given} intervals"
        table.append(
            [metric, f"{len(judged)} of {len(settings)}", f"{np.mean(shares):.1%}", f"{min(shares):.1%}", where]
        )
    columns = ["metric", "settings with intervals", "mean coverage", "worst coverage", "where"]
    print_table("Coverage of the 95% intervals", columns, table)


if __name__ == "__main__":
    main()
