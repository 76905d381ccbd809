"""The training rows of a run in which a model gives some of the labels: a teacher, or the frozen encoder itself."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from pipetune.data_utils.schemas.label_names import NameMatcher
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.options.training import Options
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification import probe, prototypes, to_label
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.teacher import Teacher
from pipetune.tasks.task import HostEngine, OpenEngine
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

_ROWS_PER_CLASS = 10  # a class with fewer labelled rows is topped up with model-labelled ones
_ENOUGH_LABELS_PER_CLASS = 100  # on average. Guesses are then worse than what the labels alone teach
_MOST_TEXTS_TIMES_CLASSES = 20_000_000
_BETWEEN_WORDS = re.compile(r"[_./]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class TrainingRows:
    """What a run trains on. Model-labelled rows come last in the first phase, and are never scored."""

    phases: Sequence[Split]
    model_labelled: int = 0
    head: probe.Head | None = None  # to start from
    ranked: np.ndarray | None = None  # the unlabelled rows, those most worth labelling first
    needs_one_epoch: bool = False  # the head has then learnt nearly all that these rows can teach


def _with_added_rows(labels: LabelSpace, phases: Sequence[Split], added: Split) -> list[Split]:
    if not phases:
        return [added]
    parts = [phases[0], added]
    is_soft = any(part.soft_targets is not None for part in parts)
    joined = Split(
        source=phases[0].source,
        ids=[row_id for part in parts for row_id in part.ids],
        texts=[column + more for column, more in zip(phases[0].texts, added.texts)],
        targets=np.concatenate([part.targets for part in parts]),
        soft_targets=labelling.training_targets(labels, parts) if is_soft else None,
    )
    return [joined, *phases[1:]]


def _as_rows(texts: list[str], classes: Sequence[int] | None = None) -> Split:
    targets = None if classes is None else np.array(classes, np.int32)
    return Split("the model-labelled rows", [""] * len(texts), [texts], targets)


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


class Labeller:
    """Decides who labels what. `planned` needs no model, and has about the shape of what `labelled` returns."""

    def __init__(self, options: Options, dataset: Dataset, classifier: Classifier, teacher: Teacher | None) -> None:
        self._options = options
        self._dataset = dataset
        self._labels = dataset.labels
        self._classifier = classifier
        self._teacher = teacher
        has_a_source = dataset.unlabelled is not None or bool(options.data.classes)
        is_wanted = options.do_training and has_a_source and not teacher and dataset.labels.problem == "single_label"
        self._obstacle = self._why_no_guesses() if is_wanted else ""
        self.guesses = is_wanted and not self._obstacle
        if self._obstacle and not dataset.phases:
            raise UserError(
                f"There are no labelled rows, and the class names alone teach nothing, since {self._obstacle}. Add "
                "--data.train-file or --teacher; or use a new sentence encoder, as the default --model is, on one text."
            )

    def _why_no_guesses(self) -> str:
        dataset = self._dataset
        splits = [*dataset.phases, *([dataset.unlabelled.rows] if dataset.unlabelled else [])]
        if any(len(split.texts) != 1 for split in splits):
            return "a row is not a single text"
        if self._classifier.keeps_head:
            return "the model has a trained head already"
        if not self._classifier.reads_embeddings:
            return "the model is no sentence encoder"
        if self._options.head_start not in (None, "probe"):
            return f"head_start is {self._options.head_start}"
        if sum(map(len, dataset.phases)) >= _ENOUGH_LABELS_PER_CLASS * len(dataset.labels.names):
            return "there are labels enough"
        return ""

    def describe(self) -> None:
        if self._obstacle and self._dataset.unlabelled:
            log.info(
                "The unlabelled rows serve only for to_label.csv, since %s. A --teacher could label them",
                self._obstacle,
            )

    @property
    def _inside(self) -> np.ndarray:
        """The classes that have a prototype. "Other" is no cluster, and its name describes nothing."""
        return np.array([index for index, name in enumerate(self._labels.names) if name != self._labels.other])

    @property
    def _rests_on_guesses(self) -> bool:
        labelled = sum(map(len, self._dataset.phases))
        return self._dataset.unlabelled is not None and labelled <= _ROWS_PER_CLASS * len(self._inside)

    def _lacking_rows(self) -> np.ndarray:
        """Returns how many rows each class is to be topped up with."""
        counts = np.zeros(len(self._labels.names), np.int64)
        for phase in self._dataset.phases[:1]:
            assert phase.targets is not None
            counts = labelling.class_counts(self._labels, phase.targets)
        return np.maximum(_ROWS_PER_CLASS - counts, 0)

    def _topped_up(self, guessed: np.ndarray) -> TrainingRows:
        """`guessed` has a class for each of the first unlabelled texts. A class with no row at all gets its name."""
        pool = self._dataset.unlabelled.rows.texts[0] if self._dataset.unlabelled else []
        names = class_texts(self._options, self._labels)
        lacking = self._lacking_rows()
        texts: list[str] = []
        classes: list[int] = []
        model_labelled = 0
        for index in self._inside.tolist():
            chosen_texts = [pool[row] for row in np.flatnonzero(guessed == index)[: lacking[index]]]
            model_labelled += len(chosen_texts)
            if not chosen_texts and lacking[index] == _ROWS_PER_CLASS:
                chosen_texts = [names[index]]
            texts += chosen_texts
            classes += [index] * len(chosen_texts)
        if not texts:
            return TrainingRows(self._dataset.phases)
        return TrainingRows(
            _with_added_rows(self._labels, self._dataset.phases, _as_rows(texts, classes)), model_labelled
        )

    def planned(self) -> TrainingRows:
        """Returns the rows with placeholders for the labels that a model will give."""
        dataset = self._dataset
        unlabelled = dataset.unlabelled.rows if dataset.unlabelled else None
        if self.guesses:
            rows = self._topped_up(np.resize(self._inside, len(unlabelled or ())))
            return replace(rows, needs_one_epoch=self._rests_on_guesses)
        if self._teacher:
            return self._taught(self._teacher.placeholders([*dataset.phases, *filter(None, [unlabelled])]))
        return TrainingRows(dataset.phases)

    def _taught(self, splits: Sequence[Split]) -> TrainingRows:
        if not self._dataset.unlabelled:
            return TrainingRows(splits)
        return TrainingRows(_with_added_rows(self._labels, splits[:-1], splits[-1]), len(splits[-1]))

    def labelled(self, open_engine: OpenEngine, on_host: HostEngine) -> TrainingRows | None:
        """Returns the rows with a model's labels, or None if it gives none."""
        dataset = self._dataset
        if self._teacher:
            unlabelled = [dataset.unlabelled.rows] if dataset.unlabelled else []
            return self._taught(self._teacher.teach([*dataset.phases, *unlabelled], open_engine))
        return self._guessed(on_host) if self.guesses else None

    def _guessed(self, on_host: HostEngine) -> TrainingRows:
        dataset = self._dataset
        inside = self._inside
        names = class_texts(self._options, self._labels)
        first = dataset.phases[0] if dataset.phases else _as_rows([], [])
        assert first.targets is not None
        pool = (
            dataset.unlabelled.rows.texts[0][: _MOST_TEXTS_TIMES_CLASSES // len(inside)] if dataset.unlabelled else []
        )
        if pool:
            log.info("The encoder is reading %s", counted(len(pool), "unlabelled text"))
        everything = _as_rows([*(names[index] for index in inside), *first.texts[0], *pool])
        vectors = frozen_vectors(self._classifier, everything, on_host)
        of_names, of_labelled, of_pool = np.split(vectors, [len(inside), len(inside) + len(first)])
        is_inside = np.isin(first.targets, inside)
        positions = np.searchsorted(inside, first.targets[is_inside])
        guesses = prototypes.guess(of_names, of_labelled[is_inside], positions, of_pool)

        # The encoder's vectors all have nearly one length, so a head for unit vectors needs only to be scaled.
        weight = np.zeros((len(self._labels.names), vectors.shape[1]), np.float32)
        weight[inside] = guesses.weight / np.linalg.norm(vectors, axis=1).mean()
        head = probe.Head(weight, np.zeros(len(weight), np.float32))
        if len(first):
            targets = labelling.training_targets(self._labels, [first])
            head = probe.fit_head(self._labels, of_labelled, targets, None, head)

        logits = head.logits(of_pool)
        is_close = guesses.classes >= 0
        is_agreed = is_close & (logits.argmax(1) == inside[guesses.classes])
        rows = self._topped_up(np.where(is_agreed, logits.argmax(1), -1))
        ranked = to_label.least_sure_first(logits)
        if not self._labels.other:  # there would be no label to give a text outside all classes
            ranked = ranked[np.argsort(~is_close[ranked], kind="stable")]
        return replace(
            rows, head=head, ranked=ranked, needs_one_epoch=self._rests_on_guesses and guesses.forms_clusters
        )
