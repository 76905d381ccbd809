"""Labels for unlabelled texts, from a frozen sentence encoder's vectors of them, the class names and any examples.

Each class has a prototype, which starts at its name and its examples, and moves to the middle of the texts around it.
What else is done depends on the texts. Where they fill the classes evenly, every text counts, and labels also spread
between neighbours. Otherwise a rare class would drift to a common one or to texts outside all classes, so a prototype
follows only the texts that are close to where it started.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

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
_EVENING = 0.5  # how far even classes are corrected for their reach and their size. 1 would force equal sizes

_NEIGHBOURS = 10
_ONE_SIDED_LINK = 0.2  # beside 1 for texts that are each among the other's neighbours
_SPREAD = 0.9  # the share of a text's label that comes from its neighbours
_SPREADING_STEPS = 15
_LABEL_STRENGTH = 20  # of a labelled row, beside a guess
_ROWS_AT_A_TIME = 1000

_LOGIT_SCALE = 20.0  # of cosines
_PENALTY = 0.05
_FITTING_STEPS = 15


class Guesses(NamedTuple):
    """What the vectors say of the classes and of the unlabelled texts."""

    weight: np.ndarray  # [classes, width]: a head for unit vectors, without a bias
    classes: np.ndarray  # int [texts]; -1 for a text that is close to no class
    is_even: bool = False  # whether all the texts have counted
    forms_clusters: bool = True  # false if the labelled rows show that a class is not texts that are alike


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)).astype(np.float32)


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _class_sums(vectors: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, vectors.shape[1]), np.float32)
    np.add.at(sums, classes, vectors)
    return sums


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
    means = unit(_class_sums(texts, classes, len(prototypes)))
    sizes = np.bincount(classes, (texts * means[classes]).sum(1) ** _TIGHTNESS_POWER, len(prototypes))
    return bool(len(texts) >= _NEIGHBOURS * len(prototypes) and sizes.std() < _MOST_VARIATION * sizes.mean())


def _evened(probabilities: np.ndarray) -> np.ndarray:
    """Moves some probability from the larger classes to the smaller ones."""
    evened = probabilities / (probabilities.sum(0) + 1) ** _EVENING
    return evened / evened.sum(1, keepdims=True)


def _moved(anchors: np.ndarray, ties: np.ndarray, texts: np.ndarray, memberships: np.ndarray) -> np.ndarray:
    """Returns the prototypes after one round of soft k-means."""
    sizes = memberships.sum(0)
    freedom = (sizes / (sizes + _TEXTS_TO_MOVE) / (1 + ties))[:, None]
    return unit((1 - freedom) * anchors + freedom * unit(memberships.T @ texts))


def _neighbour_graph(vectors: np.ndarray) -> Any:
    """Returns a sparse matrix that averages over each row's nearest neighbours."""
    from scipy import sparse

    count = min(_NEIGHBOURS, len(vectors) - 1)
    nearest = []
    for start in range(0, len(vectors), _ROWS_AT_A_TIME):
        cosines = vectors[start : start + _ROWS_AT_A_TIME] @ vectors.T
        cosines[np.arange(len(cosines)), start + np.arange(len(cosines))] = -np.inf
        nearest.append(np.argpartition(cosines, -count, axis=1)[:, -count:].copy())
    columns = np.concatenate(nearest).ravel()
    rows = np.repeat(np.arange(len(vectors)), count)
    links = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), shape=(len(vectors),) * 2)
    links = links.multiply(links.T) + _ONE_SIDED_LINK * (links + links.T)
    return sparse.diags(1 / np.asarray(links.sum(1)).ravel()) @ links


def _spread(vectors: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Returns each row's class after label propagation. `seeds` are [rows, classes]."""
    graph = _neighbour_graph(vectors)
    scores = seeds
    for _ in range(_SPREADING_STEPS):
        scores = (1 - _SPREAD) * seeds + _SPREAD * (graph @ scores)
    return (scores / (scores.sum(0) + 1) ** _EVENING).argmax(1)


def _fitted(start: np.ndarray, vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns a logistic regression that has moved a little from `start`. More steps would learn the wrong guesses."""
    from scipy import optimize

    rows = np.arange(len(classes))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(start.shape).astype(np.float32)
        errors = _softmax(vectors @ (start + change).T)
        loss = -np.log(errors[rows, classes] + 1e-30).sum(dtype=np.float64) + _PENALTY / 2 * (flat @ flat)
        errors[rows, classes] -= 1
        return loss, (errors.T @ vectors).ravel() + _PENALTY * flat

    limits = {"maxiter": _FITTING_STEPS}
    found = optimize.minimize(objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=limits)
    return start + found.x.reshape(start.shape).astype(np.float32)


def _from_close_texts(anchors: np.ndarray, ties: np.ndarray, texts: np.ndarray, closeness: np.ndarray) -> Guesses:
    prototypes = anchors
    for _ in range(_ROUNDS):
        prototypes = _moved(anchors, ties, texts, closeness * _softmax(texts @ prototypes.T / _TEMPERATURE))
    classes = (texts @ prototypes.T).argmax(1)
    is_close = closeness[np.arange(len(texts)), classes] > 0.5
    return Guesses(_LOGIT_SCALE * prototypes, np.where(is_close, classes, -1))


def _from_all_texts(
    anchors: np.ndarray,
    ties: np.ndarray,
    texts: np.ndarray,
    reaches: np.ndarray,
    labelled: np.ndarray,
    targets: np.ndarray,
) -> Guesses:
    memberships = _softmax((texts @ anchors.T - _EVENING * reaches) / _TEMPERATURE)
    for _ in range(_ROUNDS):
        prototypes = _moved(anchors, ties, texts, _evened(memberships))
        memberships = _softmax(texts @ prototypes.T / _TEMPERATURE)
    known = _LABEL_STRENGTH * (targets[:, None] == np.arange(len(anchors))).astype(np.float32)
    vectors = np.concatenate([texts, labelled])
    guessed = _spread(vectors, np.concatenate([memberships, known]))[: len(texts)]
    classes = np.concatenate([guessed, targets])
    means = unit(_class_sums(vectors, classes, len(anchors)) + _TEXTS_TO_MOVE * prototypes)
    return Guesses(_fitted(_LOGIT_SCALE * means, vectors, classes), guessed, is_even=True)


def _guesses(names: np.ndarray, labelled: np.ndarray, targets: np.ndarray, texts: np.ndarray) -> Guesses:
    name_weights = _name_weights(names, labelled, targets)
    sums = name_weights[:, None] * names + _class_sums(labelled, targets, len(names))
    anchors = unit(sums)
    if not len(texts):
        return Guesses(_LOGIT_SCALE * anchors, np.zeros(0, np.int64))
    ties = (_TIE_PER_ROW * (name_weights + np.bincount(targets, minlength=len(names)))).astype(np.float32)
    cosines = texts @ anchors.T
    rank = min(_RANK_OF_REACH, len(texts))
    reaches = np.partition(cosines, -rank, axis=0)[-rank]
    closeness = 1 / (1 + np.exp((_SHARE_OF_REACH * reaches - cosines) / _SOFTNESS))
    careful = _from_close_texts(anchors, ties, texts, closeness)
    if not _forms_clusters(sums, labelled, targets):
        return careful._replace(forms_clusters=False)
    if _fill_classes_evenly(texts, careful.weight):
        return _from_all_texts(anchors, ties, texts, reaches, labelled, targets)
    return careful


def guess(names: np.ndarray, labelled: np.ndarray, targets: np.ndarray, texts: np.ndarray) -> Guesses:
    """Takes a vector for each class's name, for each labelled row and for each unlabelled text."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):  # the order of a sum, and so the result, would follow the number of cores
        return _guesses(unit(names), unit(labelled), targets, unit(texts))
