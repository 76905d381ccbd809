"""The test of a difference, on models that are simulated."""

import numpy as np
import pytest

from benchmarks.comparisons import PAIRS, misses, times_drawn
from pipetune.run.significance import Part, Score, difference, row_weight
from pipetune.utilities.analysis import RESAMPLES

ROWS = 200
TRIALS = 300


def accuracy(*correct_by_fold, digest="same"):
    parts = [
        Part(f"{digest}{fold}", len(correct), times_drawn(len(correct)) @ correct / len(correct), 1 / len(correct))
        for fold, correct in enumerate(correct_by_fold)
    ]
    return Score(np.mean(correct_by_fold), parts)


def share_called_different(seeds=3, training_noise=0.0, advantage=0.0, folds=1, same_rows=True):
    """Rows differ in difficulty, and a model gets one right if its luck on it outweighs that."""
    random = np.random.RandomState(0)
    called = 0
    for _ in range(TRIALS):
        ease = 1 + random.randn(ROWS)
        groups = []
        for side in range(2):
            ease = ease if same_rows else 1 + random.randn(ROWS)
            luck = 0.5 * random.randn(seeds, ROWS) + training_noise * random.randn(seeds, 1) + side * advantage
            digest = "same" if same_rows else str(side)
            groups.append([accuracy(*np.split(correct, folds), digest=digest) for correct in ease + luck > 0])
        called += difference(*groups).is_beyond_noise
    return called / TRIALS


@pytest.mark.slow
@pytest.mark.parametrize("case", [{}, {"folds": 5}, {"same_rows": False}, {"training_noise": 0.5}], ids=str)
def test_equal_recipes_are_called_different_at_most_one_time_in_twenty(case):
    assert share_called_different(**case) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "pair", "rows"),
    [
        ("accuracy", "equal, and half the seeds fail", 1000),
        ("accuracy", "unequal on few rows, whatever the seed", 20),
        ("f1", "unequal on few rows, whatever the seed", 100),
    ],
)
def test_the_interval_holds_the_true_difference(metric, pair, rows):
    missed, given = misses(metric, PAIRS[pair], rows, trials=200)
    assert given == 200
    assert missed / given <= 0.05


def test_pairing_finds_differences_that_other_rows_would_hide():
    assert share_called_different(advantage=0.4) > 0.75
    assert share_called_different(advantage=0.4, same_rows=False) < 0.65


def test_the_paired_interval_is_near_mcnemars():
    first = [accuracy(np.arange(400) < 300)] * 3
    second = [accuracy((np.arange(400) >= 30) & (np.arange(400) < 310))] * 3  # 30 rows to 10
    found = difference(first, second)
    assert found.value == pytest.approx(0.05)
    assert found.margin == pytest.approx((1.96 * np.sqrt(40 - 20**2 / 400) + 1) / 400, rel=0.1)
    assert difference(first, second, comparisons=10).margin > 1.35 * found.margin


def test_without_noise_in_the_rows_seeds_give_welchs_interval():
    def exact(values):
        return [Score(value, [Part("same", 100, np.full(RESAMPLES, value), row_weight=0)]) for value in values]

    found = difference(exact([1, 2, 3]), exact([5, 7, 9]))
    assert (found.value, found.margin) == pytest.approx((-5, 4.1554), abs=1e-3)  # SciPy's ttest_ind


def test_an_interval_shows_how_many_rows_its_score_rests_on():
    assert row_weight(1.0, (0.025 ** (1 / 32), 1.0), (0, 1)) == pytest.approx(1 / 32, rel=0.05)
    assert row_weight(50, (40.4, 59.6), (0, 100)) == pytest.approx(100 / 100, rel=0.05)


def test_few_seeds_few_rows_and_unknown_noise_give_no_interval():
    right = accuracy(np.ones(20))
    wrong = accuracy(np.zeros(20))
    assert difference([right] * 3, [wrong] * 3).is_beyond_noise
    assert difference([right], [wrong]).margin is None
    assert difference([right] * 5, [wrong] * 2).margin is None
    assert difference([accuracy(np.ones(19))] * 3, [accuracy(np.zeros(19))] * 3).margin is None
    assert difference([right] * 3, [Score(0.0)] * 3).margin is None
    undefined = Score(0.5, [Part("same", 50, np.full(RESAMPLES, np.nan), 1 / 50)])
    assert difference([undefined] * 3, [undefined] * 3).margin is None
