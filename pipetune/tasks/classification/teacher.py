"""`teacher`: a classifier whose outputs the run's model learns, and which it is compared with."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace
from functools import cached_property
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.label_names import NameMatcher
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.declared_classes import Declared, declared_by_options, with_other_class
from pipetune.model.blocks import parameter_count
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors, checksum_of
from pipetune.options.inference import LoadOptions
from pipetune.options.training import Options
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.inference import ClassificationInference
from pipetune.tasks.task import HostEngine, OpenEngine
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource
from pipetune.utilities.wording import counted, listed

log = logging.getLogger(__name__)

_WEIGHT_OF_A_LABEL = 0.5  # in the target of a labelled row. The teacher's output is the rest
_TIMED_ROWS = 512
_WARM_UP_ROWS = 32
_BYTES_PER_WEIGHT = 4
_FIX = "Use a --teacher that was trained on these classes."


def _size_and_speed(classifier: Classifier, engine: InferenceEngine, rows: Split) -> dict[str, float]:
    """Times the way from texts to logits, after a first call that compiles the kernels."""
    timed = rows.take(np.arange(min(len(rows), _TIMED_ROWS)))
    classifier.logits(classifier.encode(timed.take(np.arange(min(len(timed), _WARM_UP_ROWS)))), engine)
    started = time.perf_counter()
    classifier.logits(classifier.encode(timed), engine)
    seconds = time.perf_counter() - started
    parameters = parameter_count(classifier.plain.blocks)
    return {
        "parameters": parameters,
        "megabytes": parameters * _BYTES_PER_WEIGHT / 1e6,
        "rows_per_second": len(timed) / seconds,
    }


class Teacher:
    """A saved model. Its config is read and checked at once, and its weights are loaded by `start`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        source = ModelSource(str(options.teacher), "--teacher")
        if labelling.labels_of_model(source.config()) is None:
            raise UserError(
                f"--teacher {source.name} has no classification head, so it has nothing to teach. Give it a run "
                "folder, or a fine-tuned classifier from the Hub."
            )
        self.name = source.name
        self.pinned_name = source.pinned_name
        loading = LoadOptions.model_validate({"model": source.pinned_name, "problem": options.data.problem})
        self._inference = ClassificationInference(
            loading, Pretrained(loading.as_run_options(), loading.model, as_trained=True)
        )
        self._classifier = self._inference.classifier
        self.declared, self._positions = self._declared_classes()

    def _declared_classes(self) -> tuple[Declared, list[int]]:
        """Returns the student's label space, and the position there of each of the teacher's outputs."""
        data = self._options.data
        teacher_labels = self._classifier.labels
        positions = list(range(len(teacher_labels.names)))
        given = declared_by_options(data)
        if given is None:
            names = tuple(map(str, positions)) if labelling.is_unnamed(teacher_labels) else teacher_labels.names
            labels = with_other_class(
                LabelSpace(teacher_labels.problem, names, other=teacher_labels.other), data.other_class
            )
            return Declared(labels, f"the teacher {self.name}", _FIX, takes_positions=True), positions
        if (
            labelling.is_unnamed(teacher_labels)
            and teacher_labels.problem == "single_label"
            and len(teacher_labels.names) == len(data.classes or ())
        ):
            log.info("The teacher's classes have no names, so they are taken to be those of data.classes, in order")
            return given, positions
        labels = with_other_class(given.labels, data.other_class or teacher_labels.other)
        found = list(map(NameMatcher(labels.names).by_name, teacher_labels.names))
        untaught = [name for index, name in enumerate(labels.names) if index not in found and name != labels.other]
        if None in found or untaught or teacher_labels.problem != "single_label":
            raise UserError(
                f"The teacher {self.name} has the classes {listed(teacher_labels.names, 8)}, but data.classes has "
                f"{listed(given.labels.names, 8)}. {_FIX} Or leave --data.classes out."
            )
        return given._replace(labels=labels), [index for index in found if index is not None]

    def check(self, dataset: Dataset) -> None:
        """Raises a `UserError` unless the teacher can label the run's texts, and has no classes but the run's."""
        splits = [*dataset.phases, *([dataset.unlabelled.rows] if dataset.unlabelled else [])]
        if not splits:
            raise UserError("The teacher has no texts to label. Add --data.unlabelled-file or --data.train-file.")
        if splits[0].tokens is not None:
            raise UserError(f"{splits[0].source} holds token ids, but a teacher needs texts. Leave --teacher out.")
        if self._inference.text_count not in (None, len(splits[0].texts)):
            raise UserError(
                f"The teacher {self.name} reads {counted(self._inference.text_count or 0, 'text')} a row, but "
                f"{splits[0].source} has {len(splits[0].texts)}. Check --teacher and --data.text-columns."
            )
        labels = dataset.labels
        if not dataset.phases or labels.problem != "single_label" or self._options.data.classes:
            return
        labelled = [split.labelled().targets for split in (*dataset.phases, *dataset.held_out.values())]
        counts = sum(labelling.class_counts(labels, targets) for targets in labelled if targets is not None)
        absent = [name for name, count in zip(labels.names, np.asarray(counts)) if not count and name != labels.other]
        if absent:
            raise UserError(
                f"The teacher {self.name} has classes that no row of {splits[0].source} has: {listed(absent, 8)}. "
                f"{_FIX} If the student should learn those too, list all the classes in --data.classes."
            )

    @cached_property
    def checksum(self) -> int:
        """Of its weights. A resume has the teacher label the texts again, and its folder may hold another by then."""
        return checksum_of(self._inference.weights())

    def _started(self, on_host: HostEngine) -> contextlib.closing[InferenceEngine]:
        inference = self._inference
        return contextlib.closing(on_host(inference.workload, inference.collator, inference.weights()))

    def _logits(self, rows: Split, engine: InferenceEngine) -> np.ndarray:
        """Returns them in the order of the student's outputs. A class that the teacher lacks never wins."""
        teacher_logits = (
            self._classifier.logits(self._classifier.encode(rows), engine) / self._classifier.labels.temperature
        )
        logits = np.full((len(rows), len(self.declared.labels.names)), teacher_logits.min() - 100, np.float32)
        logits[:, self._positions] = teacher_logits
        return logits

    def _taught(self, rows: Split, logits: np.ndarray) -> Split:
        labels = self.declared.labels
        is_regression = labels.problem == "regression"
        outputs = logits[:, 0] if is_regression else metrics.probabilities(labels, logits).astype(np.float32)
        if rows.targets is None:
            rows = replace(rows, targets=metrics.decisions(labels, logits))
        else:
            given = labelling.training_targets(labels, [rows])
            if given.ndim < outputs.ndim:
                given = np.eye(len(labels.names), dtype=np.float32)[given]
            outputs = _WEIGHT_OF_A_LABEL * given + (1 - _WEIGHT_OF_A_LABEL) * outputs
        return replace(rows, targets=outputs) if is_regression else replace(rows, soft_targets=outputs)

    def placeholders(self, splits: Sequence[Split]) -> list[Split]:
        """Returns what `teach` would, if the teacher's logits were noise. It serves to plan a run."""
        random = np.random.RandomState(0)
        return [self._taught(rows, random.randn(len(rows), len(self.declared.labels.names))) for rows in splits]

    def teach(self, splits: Sequence[Split], open_engine: OpenEngine) -> list[Split]:
        """Returns the splits with the teacher's outputs in their targets."""
        log.info("The teacher %s is labelling %s", self.name, counted(sum(map(len, splits)), "row"))
        with self._started(open_engine) as engine:
            return [self._taught(rows, self._logits(rows, engine)) for rows in splits]

    def compare(
        self,
        student: Classifier,
        weights: Tensors,
        dataset: Dataset,
        metric_names: Sequence[str],
        on_host: HostEngine,
    ) -> Mapping[str, Any]:
        """Returns the entries of results.json: the size and the speed of both, and the teacher's scores."""
        timed = dataset.unlabelled.rows if dataset.unlabelled else dataset.phases[0]
        with self._started(on_host) as engine:
            of_teacher: dict[str, Any] = _size_and_speed(self._classifier, engine, timed)
            for name, split in dataset.held_out.items():
                rows = split.labelled()
                if rows.targets is not None:
                    logits = self._logits(rows, engine)
                    of_teacher[name] = metrics.score(dataset.labels, rows.targets, logits, metric_names)
        with student.started(weights, on_host) as engine:
            return {"teacher": of_teacher, "student": _size_and_speed(student.plain, engine, timed)}
