"""to_label.csv: the unlabelled rows whose labels would teach the model most.

The least sure rows of all are mostly odd ones, whose labels say little about any other. So a row is chosen for the
doubtful texts around it that have no labelled row as near. This is greedy facility location, weighted by uncertainty.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.schemas.usual_names import SUGGESTION
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.tokens.examples import Examples
from pipetune.tasks.classification.neighbours import Neighbours, TextVectors
from pipetune.tasks.classification.probe import Head
from pipetune.tasks.classification.self_training import softmax
from pipetune.utilities.analysis import ReportTable

_FEWEST_LISTED = 100
_LISTED_PER_CLASS = 2
_MOST_READ_ROWS = 5000  # of the unlabelled ones, by a trained model. It reads up to as many labelled rows
_NEAR_DUPLICATE = 0.8  # a cosine of centred vectors


def _listed_count(labels: LabelSpace) -> int:
    return max(_FEWEST_LISTED, _LISTED_PER_CLASS * len(labels.names))


def labelled_splits(dataset: Dataset) -> list[Split]:
    """Returns the labelled rows of the training files. Those that this run holds out need no neighbour labelled."""
    is_split_off = dataset.split_off is not None and "validation" in dataset.held_out
    return [*dataset.phases, *([dataset.held_out["validation"]] if is_split_off else [])]


def doubts_of(logits: Sequence[np.ndarray]) -> np.ndarray:
    """Returns each row's chance of a wrong answer, by the mean of these models. Disagreement counts as doubt."""
    probabilities = np.mean([softmax(each.astype(np.float64)) for each in logits], axis=0)
    return 1 - probabilities.max(1)


def choose(
    labels: LabelSpace, doubts: np.ndarray, texts: TextVectors, labelled: TextVectors, neighbours: Neighbours
) -> np.ndarray:
    """Returns the numbers of the `texts` to label, the best first. `neighbours` may go on with rows after the texts."""
    count = len(texts)
    # Column 0 is the text itself. A label for `candidates[text, k]` would be `similarities[text, k]` from the text.
    candidates = np.column_stack([np.arange(count), neighbours.rows[:count]])
    similarities = np.column_stack([np.ones(count, np.float32), neighbours.similarities[:count]])
    nearness = texts.nearness_to(labelled)
    weights = np.square(doubts)[:, None]  # so that many texts in slight doubt do not outweigh a few in great doubt
    is_repeat = np.zeros(count, bool)  # such as an automatic reply that differs from a chosen one only in its date
    chosen: list[int] = []
    for _ in range(min(count, _listed_count(labels))):
        gains = weights * np.maximum(similarities - nearness[:, None], 0)
        totals = np.bincount(candidates.ravel(), gains.ravel())[:count]
        totals[is_repeat] -= totals.max() + 1
        totals[chosen] = -np.inf
        best = int(totals.argmax())
        chosen.append(best)
        nearness = np.maximum(nearness, np.where(candidates == best, similarities, 0).max(1))
        is_repeat |= texts.dense @ texts.dense[best] >= _NEAR_DUPLICATE
    return np.array(chosen)


def table(dataset: Dataset, rows: np.ndarray, logits: np.ndarray) -> ReportTable:
    """`logits` are the saved model's for these unlabelled `rows`. The label column is left empty."""
    assert dataset.unlabelled
    inputs = dataset.unlabelled.rows.kept
    lines = []
    for row, suggested in zip(rows.tolist(), logits.argmax(1).tolist()):
        lines.append([*(column[row] for column in inputs.values()), "", dataset.labels.names[suggested]])
    columns = [*inputs, dataset.unlabelled.label_column, SUGGESTION]
    return ReportTable("Rows to label next, with the model's suggestion", columns, lines)


def table_from_trained_model(
    dataset: Dataset,
    encode: Callable[[Split], Examples],
    features_of: Callable[[Examples], np.ndarray],
    head: Head,
) -> ReportTable:
    """Chooses among a sample of the unlabelled rows, by the saved model's own features and doubts."""
    assert dataset.unlabelled
    count = min(len(dataset.unlabelled.rows), _MOST_READ_ROWS)
    sample = encode(dataset.unlabelled.rows.take(np.arange(count)))
    labelled = Examples.concatenate([encode(split) for split in labelled_splits(dataset)])
    labelled = labelled.take(np.random.RandomState(0).permutation(len(labelled))[:count])
    examples = Examples.concatenate([sample, labelled])
    features = features_of(examples)
    logits = head.logits(features[:count])
    vectors = TextVectors.of(features, examples, len(examples))
    texts = vectors[:count]
    rows = choose(dataset.labels, doubts_of([logits]), texts, vectors[count:], texts.neighbours())
    return table(dataset, rows, logits[rows])
