"""Self-training on frozen vectors: labels spread between neighbours, a linear head learns the surer ones, and again."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipetune.tasks.classification.neighbours import Neighbours, unit

LOGIT_SCALE = 20.0  # of cosines
EVENING = 0.5  # how far even classes are corrected for their size. 1 would force equal sizes

LINKS = 10  # the neighbours between which labels spread
_ONE_SIDED_LINK = 0.5  # beside 1 for texts that are each among the other's neighbours
_SPREAD = 0.9  # the share of a text's label that comes from its neighbours
_SPREADING_STEPS = 15
_SAY_OF_THE_TEXT = 0.1  # a power of its own probabilities, which lets a text differ from all of its neighbours

_ROUNDS = 3
_DOUBTFUL_SHARE = 0.3  # of each class, which a round does not learn from
_LABEL_STRENGTH = 5  # of a labelled row, beside a guess
_PENALTY = 0.05
_FITTING_STEPS = 15  # more would learn the wrong guesses


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns each row's probabilities."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def class_sums(vectors: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Returns [count, width], the sum of each class's vectors."""
    sums = np.zeros((count, vectors.shape[1]), np.float32)
    np.add.at(sums, classes, vectors)
    return sums


def evened(probabilities: np.ndarray) -> np.ndarray:
    """Moves some probability from the larger classes to the smaller ones."""
    scores = probabilities / (probabilities.sum(0) + 1) ** EVENING
    return scores / scores.sum(1, keepdims=True)


def _graph(neighbours: Neighbours) -> Any:
    """Returns a sparse matrix that averages over each row's nearest neighbours."""
    from scipy import sparse

    nearest = neighbours.rows[:, :LINKS]
    rows = np.repeat(np.arange(len(nearest)), nearest.shape[1])
    links = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, nearest.ravel())), shape=(len(nearest),) * 2)
    links = links.multiply(links.T) + _ONE_SIDED_LINK * (links + links.T)
    return sparse.diags(1 / np.asarray(links.sum(1)).ravel()) @ links


def _spread(graph: Any, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the texts' probabilities after label propagation. In the graph, the labelled rows follow the texts."""
    known = (targets[:, None] == np.arange(probabilities.shape[1])).astype(np.float32)
    seeds = np.concatenate([probabilities, _LABEL_STRENGTH * known])
    scores = seeds
    for _ in range(_SPREADING_STEPS):
        scores = (1 - _SPREAD) * seeds + _SPREAD * (graph @ scores)
    scores = evened(scores)[: len(probabilities)] * (probabilities + 1e-6) ** _SAY_OF_THE_TEXT
    return scores / scores.sum(1, keepdims=True)


def _is_sure(probabilities: np.ndarray) -> np.ndarray:
    """Returns whether each text is among the surer ones of its class."""
    classes = probabilities.argmax(1)
    confidences = probabilities.max(1)
    bars = np.zeros(probabilities.shape[1], np.float32)
    for each in np.unique(classes):
        bars[each] = np.quantile(confidences[classes == each], _DOUBTFUL_SHARE)
    return confidences >= bars[classes]


def _fitted(start: np.ndarray, vectors: np.ndarray, classes: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Returns a logistic regression that has moved a little from `start`."""
    from scipy import optimize

    rows = np.arange(len(classes))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(start.shape).astype(np.float32)
        errors = softmax(vectors @ (start + change).T)
        losses = -row_weights * np.log(errors[rows, classes] + 1e-30)
        errors[rows, classes] -= 1
        errors *= row_weights[:, None]
        loss = losses.sum(dtype=np.float64) + _PENALTY / 2 * (flat @ flat)
        return loss, (errors.T @ vectors).ravel() + _PENALTY * flat

    limits = {"maxiter": _FITTING_STEPS}
    found = optimize.minimize(objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=limits)
    return start + found.x.reshape(start.shape).astype(np.float32)


def self_train(
    anchors: np.ndarray,
    probabilities: np.ndarray,
    texts: np.ndarray,
    labelled: np.ndarray,
    targets: np.ndarray,
    neighbours: Neighbours,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a head [classes, width] for unit vectors, and the class of each of the `texts`.

    `probabilities` are the texts' first ones. `anchors` stand for the classes, should one lose all its texts.
    `neighbours` are those of the texts and then the labelled rows.
    """
    graph = _graph(neighbours)
    vectors = np.concatenate([texts, labelled])
    label_weights = np.full(len(targets), _LABEL_STRENGTH, np.float32)

    def head_for(guessed: np.ndarray, is_learnt: np.ndarray) -> np.ndarray:
        classes = np.concatenate([guessed, targets])
        start = LOGIT_SCALE * unit(class_sums(vectors, classes, len(anchors)) + anchors)
        row_weights = np.concatenate([is_learnt.astype(np.float32), label_weights])
        rows = np.flatnonzero(row_weights)
        return _fitted(start, vectors[rows], classes[rows], row_weights[rows])

    probabilities = _spread(graph, probabilities, targets)
    for _ in range(_ROUNDS):
        head = head_for(probabilities.argmax(1), _is_sure(probabilities))
        probabilities = _spread(graph, softmax(texts @ head.T), targets)
    guessed = probabilities.argmax(1)
    return head_for(guessed, np.ones(len(texts), bool)), guessed
