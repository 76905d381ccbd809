"""Fine-tuning for classification and regression, on GLUE or on a user's files."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.backends.plan import written_layout
from pipetune.data_utils import glue
from pipetune.data_utils.batches import Batching, Collator
from pipetune.data_utils.dataset import Dataset, LabelSpace
from pipetune.data_utils.examples import Examples
from pipetune.data_utils.loading import load_dataset
from pipetune.data_utils.order import Balanced, Sampler, Shuffled
from pipetune.model.encoder_spec import classifier_blocks
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import StartingWeights
from pipetune.options.training import DEFAULT_MODEL, Options
from pipetune.tasks.checks import digest, phase_names, sequence_limit
from pipetune.tasks.classification import findings, metrics, outputs, overview
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.encoder import encoder_spec
from pipetune.tasks.task import Findings, Reading, Scored, predict_filler
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import whole_file, write_rows

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

log = logging.getLogger(__name__)


def _read(options: Options, reading: Reading, known: LabelSpace | None) -> Dataset:
    data = options.data
    if not options.uses_own_data:
        wanted = {"train": options.do_training, "validation": options.do_validation, "test": options.do_test}
        is_here = options.generated_dataset or glue.task_folder(glue.TASKS[options.glue_task], options.dataset_dir)
        kinds = [kind for kind, on in wanted.items() if on and (reading == "all" or (reading == "local" and is_here))]
        dataset = glue.load_glue(options.glue_task, options.dataset_dir, kinds, generated=options.generated_dataset)
        return labelling.in_order_of(known, dataset)
    files_absent = reading == "shapes" and not all(map(os.path.exists, data.train_file))
    if files_absent or (data.hub_dataset and reading != "all"):
        log.warning("The data is not on this machine, so the head is taken to have two classes")
        return Dataset("data", LabelSpace("single_label", ("0", "1")), [], {})
    return load_dataset(options, None if known is None or labelling.is_unnamed(known) else known)


class ClassificationTask:
    def __init__(self, options: Options, reading: Reading) -> None:
        self._options = options
        self.pretrained = Pretrained(options, DEFAULT_MODEL)
        spec = encoder_spec(options, self.pretrained)
        max_length = sequence_limit(options.max_seq_length, spec.max_length, self.pretrained.name)
        written_layout(options, classifier_blocks(spec, 1))  # before the data, which may take a while
        self._dataset = dataset = _read(options, reading, labelling.labels_of_model(self.pretrained.head_config))
        self._labels = dataset.labels
        self._classifier = Classifier(self.pretrained, spec, dataset.labels, max_length, options.long_texts)

        phases = dataset.phases if options.do_training else []
        names = phase_names(len(phases))
        self._training = {name: self._classifier.encode(split) for name, split in zip(names, phases)}
        self._held_out = {name: self._classifier.encode(split) for name, split in dataset.held_out.items()}
        labelled = [split.targets for split in phases if split.targets is not None]
        self._targets = np.concatenate(labelled) if labelled else None
        examples = Examples.concatenate(list(self._training.values()))

        self.name = dataset.name
        self.splits = list(self._held_out)
        self.metric_names = metrics.metric_names(dataset.labels, dataset.metrics)
        self.workload = self._classifier.workload([*self._training.values(), *self._held_out.values()])
        self.token_lengths = examples.full_lengths
        self.resolved_options: dict[str, Any] = {"max_seq_length": max_length}
        self.samplers: Sequence[Sampler] = self._samplers([len(split) for split in phases])
        self._positive_weights: list[float] | None = None
        self.collator: Collator = self._classifier.collator(examples, self._targets, self._example_weights())
        self._submission = self._read_submission_template() if dataset.held_out or reading == "all" else None

    def _samplers(self, sizes: Sequence[int]) -> list[Sampler]:
        samplers: list[Sampler] = []
        wanted = [self._options.data.balanced_sampling, *(p.balanced_sampling for p in self._options.later_phases)]
        for start, size, balanced in zip(np.cumsum([0, *sizes]), sizes, wanted):
            rows = np.arange(start, start + size)
            if not balanced:
                samplers.append(Shuffled(rows))
                continue
            if self._labels.problem != "single_label" or self._targets is None:
                raise UserError(
                    f"balanced_sampling needs one class per row, but this is {self._labels.problem}. Remove it."
                )
            own = self._targets[rows]
            samplers.append(Balanced([rows[own == index] for index in np.unique(own)]))
        return samplers

    def _example_weights(self) -> np.ndarray | None:
        wanted = self._options.data.class_weights
        if not wanted or not self._dataset.phases:
            return None
        weights = labelling.class_weights(wanted, self._labels, self._targets)
        if self._labels.problem == "multi_label":
            self._positive_weights = weights.tolist()
            return None
        return None if self._targets is None else weights[self._targets]

    def _read_submission_template(self) -> outputs.Submission | None:
        template = self._options.data.submission_template
        if not template or not self._options.uses_own_data or self._options.do_test is False:
            return None
        if "test" not in self._dataset.held_out:
            raise UserError("data.submission_template needs test rows to fill it with. Add --data.test-file.")
        return outputs.Submission(template, self._labels, self._dataset.held_out["test"].ids)

    def describe(self) -> None:
        encoded = {**self._training, **self._held_out}
        if encoded:
            overview.describe(self._dataset, encoded, self._classifier.max_length, self._options.long_texts)
        tokens = self._dataset.phases[0].tokens if self._dataset.phases else None
        if tokens is not None:  # ids from another vocabulary can be in range, but they decode to nonsense
            decoded = self.pretrained.tokenizer.decode(tokens.segment(0, 0)[0][:40].tolist(), keep_special=True)
            log.info("In this model's vocabulary the first record reads: %s", decoded)

    def fingerprint(self) -> dict[str, str]:
        splits = [*zip(self._training, self._dataset.phases), *self._dataset.held_out.items()]
        encoded = {**self._training, **self._held_out}
        digests = {
            f"{name} rows": digest(encoded[name].token_ids, encoded[name].segment_starts, split.targets)
            for name, split in splits
            if not name.startswith("test")
        }
        return {"label names": digest(np.frombuffer(repr(self._labels.names).encode(), np.uint8)), **digests}

    def starting_weights(self) -> StartingWeights:
        return self._classifier.starting_weights()

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        return self._classifier.build_model(factory, input_shapes)

    def objective(self, targets: Any, outputs: Any, weights: Any) -> Mapping[str, Any]:
        from pipetune.tasks.classification.objective import classification_objective

        return classification_objective(self._labels.problem, self._positive_weights, targets, outputs, weights)

    def compile_scoring(self, engine: Engine, batching: Batching) -> None:
        predict_filler(self.collator, engine, batching)

    def score(self, split: str, engine: Engine, batching: Batching) -> Scored:
        rows = self._dataset.held_out[split]
        logits = self._classifier.logits(self._held_out[split], engine, batching)
        if rows.targets is None:
            return Scored(len(rows), {}, logits)
        is_regression = self._labels.problem == "regression"
        details = {} if is_regression else {"per_class": metrics.per_class(self._labels, rows.targets, logits)}
        return Scored(len(rows), metrics.score(self._labels, rows.targets, logits, self.metric_names), logits, details)

    def findings(self, split: str, scored: Scored) -> Findings:
        rows = self._dataset.held_out[split]
        return findings.explain(self._labels, rows, scored.outputs, self.metric_names, self._targets)

    def write_predictions(self, split: str, scored: Scored, run_folder: Path) -> None:
        with whole_file(run_folder / "predictions" / f"{split}.csv") as stream:
            write_rows(stream, outputs.prediction_rows(self._labels, self._dataset.held_out[split].ids, scored.outputs))
        if split.startswith("test") and not self._options.uses_own_data:
            outputs.write_glue_submission(self.name, split, self._labels, scored.outputs, run_folder / "submission")
        if split == "test" and self._submission:
            self._submission.write(scored.outputs, run_folder / "submission" / "submission.csv")

    def export(self, folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        classifier = self._classifier
        self.pretrained.export(
            folder,
            tensors,
            config={"architectures": [classifier.spec.family.architecture], **labelling.label_config(self._labels)},
            settings={
                "task": "classification",
                "max_seq_length": classifier.max_length,
                "long_texts": classifier.long_texts,
                "text_columns": self._dataset.text_columns,
                "text_count": len(self._dataset.phases[0].texts) or None,
            },
            model_limit=classifier.spec.max_length,
        )
