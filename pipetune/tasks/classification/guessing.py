"""What a frozen sentence encoder makes of a run's class names, labelled rows and unlabelled texts."""

from __future__ import annotations

import logging
import re
from typing import NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.label_names import NameMatcher
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.options.training import Options
from pipetune.tasks.checks import digest
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification import probe, prototypes, to_label
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.neighbours import TextVectors, unit
from pipetune.tasks.task import HostEngine
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

_MOST_TEXTS = 100_000  # finding the neighbours of more would take longer than reading them
_MOST_TEXTS_TIMES_CLASSES = 20_000_000
_DOUBT_OF_FAR_TEXTS = 0.5  # as a share of the model's, if they can be labelled "other", which needs few examples
_BETWEEN_WORDS = re.compile(r"[_./]+|(?<=[a-z])(?=[A-Z])")
_NO_ROWS = np.zeros(0, np.int64)


class Guess(NamedTuple):
    """A head to start from, and what it says of the unlabelled texts. A run stores these arrays for a resume."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray = _NO_ROWS  # of the first texts; -1 for one that should not be learnt
    to_label: np.ndarray = _NO_ROWS  # none if the classes are not texts that are alike, so the encoder cannot tell

    @property
    def tells_classes_apart(self) -> bool:
        """Returns whether there are unlabelled texts, and their vectors form a cluster for each class."""
        return len(self.to_label) > 0


def as_rows(texts: list[str], classes: Sequence[int] | None = None) -> Split:
    """Returns single texts as a split without ids."""
    targets = None if classes is None else np.array(classes, np.int32)
    return Split("the model-labelled rows", [""] * len(texts), [texts], targets)


def inside_classes(labels: LabelSpace) -> np.ndarray:
    """Returns the classes that have a prototype. "Other" is no cluster, and its name describes nothing."""
    return np.array([index for index, name in enumerate(labels.names) if name != labels.other])


def class_texts(options: Options, labels: LabelSpace) -> list[str]:
    """Returns each class's name as words, with any description after it."""
    texts = [_BETWEEN_WORDS.sub(" ", name).strip() or name for name in labels.names]
    matcher = NameMatcher(labels.names)
    described = options.data.classes if isinstance(options.data.classes, dict) else {}
    for name, description in described.items():
        index = matcher.by_name(name)
        if description and index is not None:
            texts[index] += f": {description}"
    return texts


def frozen_vectors(classifier: Classifier, rows: Split, on_host: HostEngine) -> np.ndarray:
    """Returns what the head reads of these rows before training."""
    return classifier.features(classifier.encode(rows), classifier.initial_weights(), on_host)


class Guesser:
    """Learns from the labelled rows of the first phase. Other labelled rows count only for `to_label.csv`."""

    def __init__(self, options: Options, dataset: Dataset, classifier: Classifier) -> None:
        self._labels = dataset.labels
        self._classifier = classifier
        self._inside = inside_classes(dataset.labels)
        all_names = class_texts(options, dataset.labels)
        self._names = [all_names[index] for index in self._inside]
        self._labelled = dataset.phases[0] if dataset.phases else as_rows([], [])
        self._pool: list[str] = []
        other_labelled: list[str] = []
        if dataset.unlabelled:
            most = min(_MOST_TEXTS, _MOST_TEXTS_TIMES_CLASSES // len(self._inside))
            self._pool = dataset.unlabelled.rows.texts[0][:most]
            other_labelled = [text for split in to_label.labelled_splits(dataset)[1:] for text in split.texts[0]]
        self._everything = as_rows([*self._names, *self._pool, *self._labelled.texts[0], *other_labelled])

    def stored_or_new(self, history: History, on_host: HostEngine) -> tuple[Guess, dict[str, np.ndarray]]:
        """Returns the guess, and the arrays to store.

        A resumed run takes the guess that it began with, since another machine could settle a near tie otherwise.
        """
        key = digest(ascii(self._everything.texts), self._labelled.targets, str(len(self._pool)))
        names = [f"model_labelled_{field}_{key}" for field in Guess._fields]
        if all(name in history.computed for name in names):
            guess = Guess(*(history.computed[name] for name in names))
        else:
            guess = self._guess(on_host)
        return guess, dict(zip(names, guess))

    def _head(self, weight: np.ndarray, length: float, of_labelled: np.ndarray) -> probe.Head:
        """Returns a head that has started from `weight`, which is for unit vectors, and has learnt the labelled rows.

        The encoder's vectors all have nearly one `length`, so the weight needs only to be scaled.
        """
        scaled = np.zeros((len(self._labels.names), weight.shape[1]), np.float32)
        scaled[self._inside] = weight / length
        head = probe.Head(scaled, np.zeros(len(scaled), np.float32))
        if not len(of_labelled):
            return head
        targets = labelling.training_targets(self._labels, [self._labelled])
        return probe.fit_head(self._labels, of_labelled, targets, None, head)

    def _text_vectors(self, vectors: np.ndarray) -> TextVectors:
        """Returns all rows but the names. Held-out rows must have no say in a label, so their words are not counted."""
        rows = np.arange(len(self._names), len(vectors))
        examples = self._classifier.encode(self._everything).take(rows)
        return TextVectors.of(vectors[rows], examples, counted=len(self._pool) + len(self._labelled))

    def _guess(self, on_host: HostEngine) -> Guess:
        count = len(self._pool)
        if count:
            log.info("The encoder is reading %s", counted(count, "unlabelled text"))
        vectors = frozen_vectors(self._classifier, self._everything, on_host)
        ends = np.cumsum([len(self._names), count, len(self._labelled)])
        of_names, of_pool, of_labelled, _ = np.split(vectors, ends)
        length = float(np.linalg.norm(vectors[: ends[-1]], axis=1).mean())
        assert self._labelled.targets is not None
        inside_rows = np.flatnonzero(np.isin(self._labelled.targets, self._inside))
        targets = np.searchsorted(self._inside, self._labelled.targets[inside_rows])
        plain_weight = prototypes.without_texts(of_names, of_labelled[inside_rows], targets)
        plain_head = self._head(plain_weight, length, of_labelled)
        if not count:
            return Guess(*plain_head)

        log.info("Finding each text's neighbours and its class")
        texts = self._text_vectors(vectors)
        neighbours = texts[np.concatenate([np.arange(count), count + inside_rows])].neighbours()
        guesses = prototypes.guess(of_names, of_labelled[inside_rows], targets, of_pool, neighbours)
        head = self._head(guesses.weight, length, of_labelled)
        logits = head.logits(of_pool)
        is_close = guesses.classes >= 0
        is_agreed = is_close & (logits.argmax(1) == self._inside[guesses.classes])
        classes = np.where(is_agreed, logits.argmax(1), -1)
        if not guesses.forms_clusters:
            return Guess(*head, classes)

        doubts = to_label.doubts_of([logits, plain_head.logits(of_pool)])
        # A text far from all classes is always in doubt, but no label may fit it.
        doubts *= (unit(of_pool) @ unit(guesses.weight).T).max(1).clip(0)
        doubts[~is_close] *= _DOUBT_OF_FAR_TEXTS if self._labels.other else 0
        chosen = to_label.choose(self._labels, doubts, texts[:count], texts[count:], neighbours)
        return Guess(*head, classes, chosen)
