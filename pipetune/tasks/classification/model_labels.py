"""The training rows of a run in which a model gives some of the labels: a teacher, or the frozen encoder itself."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.options.training import Options
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification import probe
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.guessing import Guesser, as_rows, class_texts, inside_classes
from pipetune.tasks.classification.teacher import Teacher
from pipetune.tasks.task import HostEngine, OpenEngine
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_ROWS_PER_CLASS = 10  # a class with fewer labelled rows is topped up with model-labelled ones
_ENOUGH_LABELS_PER_CLASS = 100  # on average. Guesses are then worse than what the labels alone teach


@dataclass(frozen=True)
class TrainingRows:
    """What a run trains on. Model-labelled rows come last in the first phase, and are never scored."""

    phases: Sequence[Split]
    model_labelled: int = 0
    head: probe.Head | None = None  # to start from
    to_label: np.ndarray | None = None  # the unlabelled rows most worth labelling, if the frozen encoder can tell
    needs_one_epoch: bool = False  # the head has then learnt nearly all that these rows can teach
    computed: Mapping[str, np.ndarray] = field(default_factory=dict)  # to store, as `SplitRecord.computed`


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


class Labeller:
    """Decides who labels what. `planned` needs no model, and has about the shape of what `labelled` returns."""

    def __init__(self, options: Options, dataset: Dataset, classifier: Classifier, teacher: Teacher | None) -> None:
        self._options = options
        self._dataset = dataset
        self._labels = dataset.labels
        self._classifier = classifier
        self._teacher = teacher
        self._inside = inside_classes(dataset.labels)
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
            _with_added_rows(self._labels, self._dataset.phases, as_rows(texts, classes)), model_labelled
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

    def labelled(self, history: History, open_engine: OpenEngine, on_host: HostEngine) -> TrainingRows | None:
        """Returns the rows with a model's labels, or None if it gives none."""
        dataset = self._dataset
        if self._teacher:
            unlabelled = [dataset.unlabelled.rows] if dataset.unlabelled else []
            return self._taught(self._teacher.teach([*dataset.phases, *unlabelled], open_engine))
        return self._guessed(history, on_host) if self.guesses else None

    def _guessed(self, history: History, on_host: HostEngine) -> TrainingRows:
        guesser = Guesser(self._options, self._dataset, self._classifier)
        guess, computed = guesser.stored_or_new(history, on_host)
        return replace(
            self._topped_up(guess.classes),
            head=probe.Head(guess.weight, guess.bias),
            to_label=guess.to_label if guess.tells_classes_apart else None,
            needs_one_epoch=self._rests_on_guesses and guess.tells_classes_apart,
            computed=computed,
        )
