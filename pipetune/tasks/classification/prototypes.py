"""Labels for unlabelled texts, from a frozen sentence encoder's vectors of them, the class names and any examples.

Each class has a prototype, which starts at its name and its examples, and moves to the middle of the texts around it.
What else is done depends on the texts. Where they fill the classes evenly, every text counts, and self-training
follows. Otherwise a rare class would drift to a common one or to texts outside all classes, so a prototype follows only
the texts that are close to where it started.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipetune.tasks.classification.neighbours import Neighbours, unit
from pipetune.tasks.classification.self_training import LINKS, LOGIT_SCALE, class_sums, evened, self_train, softmax

_NAME_WEIGHT = 1.5  # in labelled rows
_DEVIATIONS_ABOVE_CHANCE = 1.5  # that names must reach on the labelled rows, or they are taken for codes
_ROUNDS = 6
_TEMPERATURE = 0.03  # of cosines
_TIE_PER_ROW = 0.3  # how firmly each labelled row holds a prototype, beside all unlabelled texts together

_TIGHTNESS_POWER = 4
_MOST_VARIATION = 0.57  # of the classes' sizes, as their standard deviation over their mean, to count as even
_LEAST_AGREEMENT = 0.5  # Cohen's kappa of the labels with the nearest prototype, below which they form no clusters
_RANK_OF_REACH = 5  # a class's reach is the cosine of its fifth nearest text
_SHARE_OF_REACH = 0.6  # a text with a lower cosine is not close to the class
_SOFTNESS = 0.04
_TEXTS_TO_MOVE = 5  # so many close texts move a prototype half as far as very many would
_HUB_CORRECTION = 0.5  # the share of its reach that a class loses at first, or a vague name would take too many texts


class Guesses(NamedTuple):
    """What the vectors say of the classes and of the unlabelled texts."""

    weight: np.ndarray  # [classes, width]: a head for unit vectors, without a bias
    classes: np.ndarray  # int [texts]; -1 for a text that is close to no class
    is_even: bool = False  # whether all the texts have counted
    forms_clusters: bool = True  # false if the labelled rows show that a class is not texts that are alike


def _kappa(predicted: np.ndarray, targets: np.ndarray, count: int) -> tuple[float, float]:
    """Returns Cohen's kappa, and its standard deviation under guessing."""
    chance = np.bincount(predicted, minlength=count) @ np.bincount(targets, minlength=count) / len(targets) ** 2
    room = max(1 - chance, 1e-9)
    return float((np.mean(predicted == targets) - chance) / room), float(np.sqrt(chance / room / len(targets)))


def _name_weights(names: np.ndarray, labelled: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Names such as `3` or `T17` would only add noise, so they count only for a class without examples."""
    has_rows = np.bincount(targets, minlength=len(names)) > 0
    if has_rows.sum() > 1:
        kappa, deviation = _kappa((labelled @ names.T).argmax(1), targets, len(names))
        if kappa < min(_DEVIATIONS_ABOVE_CHANCE * deviation, 1):
            return np.where(has_rows, 0, _NAME_WEIGHT).astype(np.float32)
    return np.full(len(names), _NAME_WEIGHT, np.float32)


def _forms_clusters(sums: np.ndarray, labelled: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether labelled rows are mostly nearest to their own prototype, when that is made without them."""
    if len(np.unique(targets)) < 2:
        return True
    cosines = labelled @ unit(sums).T
    cosines[np.arange(len(targets)), targets] = (labelled * unit(sums[targets] - labelled)).sum(1)
    return _kappa(cosines.argmax(1), targets, len(sums))[0] >= _LEAST_AGREEMENT


def _fill_classes_evenly(texts: np.ndarray, prototypes: np.ndarray) -> bool:
    """Returns whether every class has many texts, and about as many as the others. Loose texts count for little."""
    classes = (texts @ prototypes.T).argmax(1)
    means = unit(class_sums(texts, classes, len(prototypes)))
    sizes = np.bincount(classes, (texts * means[classes]).sum(1) ** _TIGHTNESS_POWER, len(prototypes))
    return bool(len(texts) >= LINKS * len(prototypes) and sizes.std() < _MOST_VARIATION * sizes.mean())


def _moved(anchors: np.ndarray, ties: np.ndarray, texts: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """Returns the prototypes after one round of soft k-means."""
    sizes = memberships.sum(0)
    freedom = (sizes / (sizes + _TEXTS_TO_MOVE) / (1 + ties))[:, None]
    return unit((1 - freedom) * anchors + freedom * unit(memberships.T @ texts))


def _from_close_texts(anchors: np.ndarray, ties: np.ndarray, texts: np.ndarray, closeness: np.ndarray) -> Guesses:
    prototypes = anchors
    for _ in range(_ROUNDS):
        prototypes = _moved(anchors, ties, texts, closeness * softmax(texts @ prototypes.T / _TEMPERATURE))
    classes = (texts @ prototypes.T).argmax(1)
    is_close = closeness[np.arange(len(texts)), classes] > 0.5
    return Guesses(LOGIT_SCALE * prototypes, np.where(is_close, classes, -1))


def _from_all_texts(anchors: np.ndarray, ties: np.ndarray, texts: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """Returns the texts' probabilities after soft k-means."""
    memberships = softmax((texts @ anchors.T - _HUB_CORRECTION * reaches) / _TEMPERATURE)
    for _ in range(_ROUNDS):
        prototypes = _moved(anchors, ties, texts, evened(memberships))
        memberships = softmax(texts @ prototypes.T / _TEMPERATURE)
    return memberships


def _guesses(
    names: np.ndarray, labelled: np.ndarray, targets: np.ndarray, texts: np.ndarray, neighbours: Neighbours
) -> Guesses:
    name_weights = _name_weights(names, labelled, targets)
    sums = name_weights[:, None] * names + class_sums(labelled, targets, len(names))
    anchors = unit(sums)
    ties = (_TIE_PER_ROW * (name_weights + np.bincount(targets, minlength=len(names)))).astype(np.float32)
    cosines = texts @ anchors.T
    rank = min(_RANK_OF_REACH, len(texts))
    reaches = np.partition(cosines, -rank, axis=0)[-rank]
    closeness = 1 / (1 + np.exp((_SHARE_OF_REACH * reaches - cosines) / _SOFTNESS))
    careful = _from_close_texts(anchors, ties, texts, closeness)
    if not _forms_clusters(sums, labelled, targets):
        return careful._replace(forms_clusters=False)
    if _fill_classes_evenly(texts, careful.weight):
        memberships = _from_all_texts(anchors, ties, texts, reaches)
        weight, classes = self_train(anchors, memberships, texts, labelled, targets, neighbours)
        return Guesses(weight, classes, is_even=True)
    return careful


def without_texts(names: np.ndarray, labelled: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the weight of a head for unit vectors, from the names and the labelled rows alone."""
    names = unit(names)
    labelled = unit(labelled)
    sums = _name_weights(names, labelled, targets)[:, None] * names + class_sums(labelled, targets, len(names))
    return LOGIT_SCALE * unit(sums)


def guess(
    names: np.ndarray, labelled: np.ndarray, targets: np.ndarray, texts: np.ndarray, neighbours: Neighbours
) -> Guesses:
    """Takes a vector for each class's name, for each labelled row and for each unlabelled text.

    `neighbours` are those of the texts and then the labelled rows.
    """
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):  # the order of a sum, and so the result, would follow the number of cores
        return _guesses(unit(names), unit(labelled), targets, unit(texts), neighbours)
