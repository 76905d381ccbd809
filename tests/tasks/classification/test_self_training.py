"""Self-training, on made-up clusters."""

import numpy as np

from pipetune.tasks.classification import self_training
from pipetune.tasks.classification.neighbours import unit
from tests.tasks.classification.few_labels_kit import wordless

CENTRES = np.eye(3, 16, dtype=np.float32)
CLASSES = np.arange(300) % 2
TEXTS = unit(CENTRES[CLASSES] + 0.2 * np.random.RandomState(0).randn(len(CLASSES), 16))


def self_trained(first_guesses):
    probabilities = self_training.softmax(30 * np.eye(3, dtype=np.float32)[first_guesses])
    no_targets = np.zeros(0, np.int64)
    return self_training.self_train(CENTRES, probabilities, TEXTS, TEXTS[:0], no_targets, wordless(TEXTS).neighbours())


def test_scattered_wrong_guesses_are_corrected():
    is_wrong = np.random.RandomState(1).rand(len(CLASSES)) < 0.25
    head, guessed = self_trained(np.where(is_wrong, 1 - CLASSES, CLASSES))
    assert np.mean(guessed == CLASSES) > 0.98
    assert np.mean((TEXTS @ head.T).argmax(1) == CLASSES) > 0.98


def test_a_class_without_texts_is_given_none_and_can_still_be_predicted():
    head, guessed = self_trained(CLASSES)
    assert 2 not in guessed
    assert (CENTRES @ head.T).argmax(1).tolist() == [0, 1, 2]
