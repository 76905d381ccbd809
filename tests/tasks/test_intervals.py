"""The 95% interval of each score, against exact values and on models that are simulated."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import intervals as simulation
from benchmarks.intervals import classifier_sample, scored_rows
from pipetune.tasks.intervals import confidence_interval
from pipetune.tasks.text_to_text.scorer import TextScorer


def classifier(targets, decisions, groups=None, class_count=2):
    groups = np.arange(len(targets)) if groups is None else groups
    return classifier_sample("single_label", np.array(targets), np.eye(class_count)[decisions], groups)


def right_on(right, rows, groups=None):
    return classifier([1] * rows, [1] * right + [0] * (rows - right), groups)


def regression(targets, predictions):
    return classifier_sample("regression", targets, predictions[:, None], np.arange(len(targets)))


def test_32_of_32_right_is_no_proof_of_perfection():
    assert confidence_interval("accuracy", *right_on(32, 32)) == pytest.approx((0.891, 1), abs=5e-4)


@pytest.mark.parametrize(("right", "rows"), [(0, 20), (1, 1), (19, 20), (7, 45), (990, 1000)])
def test_accuracy_on_independent_rows_has_the_exact_binomial_interval(right, rows):
    exact = stats.binomtest(right, rows).proportion_ci()
    assert confidence_interval("accuracy", *right_on(right, rows)) == pytest.approx(tuple(exact))


def test_copies_of_a_row_are_no_further_evidence():
    copied = right_on(54, 60, groups=np.arange(60) // 3 * 7)
    assert confidence_interval("accuracy", *copied) == pytest.approx(confidence_interval("accuracy", *right_on(18, 20)))


def test_the_f1_of_a_rare_class_rests_on_its_own_rows():
    labels = [1] * 4 + [0] * 396
    assert confidence_interval("f1", *classifier(labels, labels)) == pytest.approx((0.025 ** (1 / 4), 1))
    assert confidence_interval("f1", *classifier(labels[4:], labels[4:])) is None


def test_a_score_that_varies_little_between_queries_has_a_narrow_interval():
    scorer, outcomes = simulation.rankings(np.random.default_rng(0), 200, 0.2, relevant=5)
    low, high = confidence_interval("ndcg_at_20", scorer, outcomes)
    values = scorer.ratio(outcomes, "ndcg_at_20").numerators
    assert 1 < (high - low) / (2 * 1.96 * stats.sem(values)) < 1.2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["pearson", "spearman"])
def test_a_correlation_of_many_normal_rows_has_about_fishers_interval(name, sign):
    targets, errors = np.random.default_rng(0).normal(size=(2, 10_000))
    predictions = sign * targets + errors
    fisher = stats.pearsonr(targets, predictions).confidence_interval()
    low, high = confidence_interval(name, *regression(targets + 1.7e9, predictions))
    assert 0.95 < (high - low) / (fisher.high - fisher.low) < 1.25
    assert (low + high) / 2 == pytest.approx(sign * 0.7, abs=0.02)


def test_bleu_of_real_texts_has_an_interval_even_if_all_are_right():
    texts = [f"the train number {number} leaves at noon" for number in range(32)]
    scorer = TextScorer(scored_rows(np.arange(32)), texts, texts, commonest_target=None, evaluator=None)
    low, high = confidence_interval("bleu", scorer, np.array(texts, object))
    assert 80 < low < 90
    assert high == pytest.approx(100)
    assert confidence_interval("bleu", scorer, np.array(["the train"] * 32, object)) is None
    assert confidence_interval("my_own_score", scorer, np.array(texts, object)) is None


def test_no_interval_is_given_where_no_method_has_the_coverage():
    one_row_a_class = classifier(range(40), list(range(40)), class_count=40)
    assert confidence_interval("macro_f1", *one_row_a_class) is None
    assert confidence_interval("matthews_correlation", *one_row_a_class) is None
    numbers = np.arange(40.0)
    assert confidence_interval("pearson", *regression(numbers, np.ones(40))) is None
    assert confidence_interval("pearson", *regression(numbers[:10], numbers[:10])) is None
    assert confidence_interval("mse", *regression(numbers, numbers)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "metric", "noise", "rows"),
    [
        ("two even classes", "accuracy", 0.1, 20),
        ("two classes, grouped", "accuracy", 0.05, 200),
        ("a rare class", "matthews_correlation", 0.05, 60),
        ("ten uneven classes", "macro_f1", 0.01, 200),
        ("200 classes, stratified", "macro_f1", 0.6, 1000),
        ("eight labels", "micro_f1", 0.01, 60),
        ("rare blunders", "pearson", 0.01, 60),
        ("log-normal, equal errors", "pearson", 0.05, 20),
        ("unequal variances", "spearman", 0.01, 60),
        ("many entities, grouped", "f1", 0.05, 60),
        ("answers", "f1", 0.01, 60),
        ("one relevant document", "mrr", 0.01, 20),
        ("garbled sentences", "bleu", 0.01, 60),
    ],
)
def test_the_interval_covers_the_truth_in_hard_cases(case, metric, noise, rows):
    one_metric = simulation.CASES[case]._replace(metrics=[metric])
    [coverage] = simulation.simulate(one_metric, noise, [rows], np.random.default_rng(0))
    assert coverage.given >= 50
    assert coverage.covered / coverage.given >= 0.92
