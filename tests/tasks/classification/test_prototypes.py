"""Guesses from vectors, on made-up clusters."""

import numpy as np

from pipetune.tasks.classification import prototypes
from pipetune.tasks.classification.neighbours import unit
from tests.tasks.classification.few_labels_kit import wordless

CLASSES = 8
WIDTH = 64
CENTRES = unit(np.random.RandomState(0).randn(2 * CLASSES, WIDTH))  # the later ones are outside the classes
NO_ROWS = np.zeros((0, WIDTH), np.float32)
NO_TARGETS = np.zeros(0, np.int64)


def around(classes, seed, noise=0.15):
    return CENTRES[classes] + noise * np.random.RandomState(seed).randn(len(classes), WIDTH)


def guess(names, texts, labelled=NO_ROWS, targets=NO_TARGETS):
    return prototypes.guess(names, labelled, targets, texts, wordless(np.concatenate([texts, labelled])).neighbours())


def accuracy(weight):
    classes = np.arange(800) % CLASSES
    return np.mean((around(classes, seed=9) @ weight.T).argmax(1) == classes)


NAMES = around(np.arange(CLASSES), seed=1, noise=0.22)


def test_even_texts_improve_on_the_names():
    guesses = guess(NAMES, around(np.arange(400) % CLASSES, seed=2))
    assert guesses.is_even
    assert accuracy(guesses.weight) > accuracy(prototypes.without_texts(NAMES, NO_ROWS, NO_TARGETS)) + 0.1


def test_skewed_texts_with_many_outside_the_classes_do_no_harm():
    inside = np.repeat(np.arange(CLASSES), np.geomspace(200, 4, CLASSES).astype(int))
    outside = CLASSES + np.arange(len(inside) // 2) % CLASSES
    guesses = guess(NAMES, around(np.concatenate([inside, outside]), seed=2))
    assert not guesses.is_even
    assert accuracy(guesses.weight) >= accuracy(prototypes.without_texts(NAMES, NO_ROWS, NO_TARGETS))
    assert np.mean(guesses.classes[len(inside) :] < 0) > 2 * np.mean(guesses.classes[: len(inside)] < 0)


def test_names_that_disagree_with_the_labelled_rows_are_ignored():
    targets = np.arange(3 * CLASSES) % CLASSES
    labelled = around(targets, seed=3)
    weights = [prototypes.without_texts(np.roll(NAMES, by, 0), labelled, targets) for by in (0, 1, 2)]
    np.testing.assert_array_equal(weights[1], weights[2])
    assert not np.allclose(weights[0], weights[1])
