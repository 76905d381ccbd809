"""Fine-tuning for classification and regression, on GLUE or on a user's files."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.backends.plan import written_layout
from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.kept_columns import with_kept_columns
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.encoder import classifier_blocks
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.training import Options
from pipetune.tasks import checks
from pipetune.tasks.classification import (
    analysis,
    balancing,
    calibration,
    metrics,
    outputs,
    rejection,
    submissions,
    to_label,
)
from pipetune.tasks.classification import labels as labelling
from pipetune.tasks.classification.classifier import WINDOWS_PER_EXAMPLE
from pipetune.tasks.classification.head import MOST_PROBED_ROWS, HeadFitter
from pipetune.tasks.classification.loading import classifier_for, load_for_model
from pipetune.tasks.classification.loss import classification_loss
from pipetune.tasks.classification.model_labels import Labeller, TrainingRows
from pipetune.tasks.classification.recipe import Recipe, absent_classes, advice, choose_recipe, why_last_weights
from pipetune.tasks.classification.rejection import Rejection
from pipetune.tasks.classification.review import Review
from pipetune.tasks.classification.scaling import TargetScale
from pipetune.tasks.classification.scorer import ClassificationScorer
from pipetune.tasks.classification.teacher import Teacher
from pipetune.tasks.scorer import ScoredRows
from pipetune.tasks.task import DataAccess, Evaluation, HostEngine, OpenEngine, Task
from pipetune.tasks.truncation import warn_of_cut_rows, without_column
from pipetune.tasks.unknown_tokens import warn_of_unknown_inputs
from pipetune.utilities.analysis import TO_LABEL, ErrorAnalysis, Findings, ReportTable
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed
from pipetune.utilities.writing import whole_file, write_rows

log = logging.getLogger(__name__)

_REFITTED = (
    "These scores were taken before the head was fitted to these rows too, so they are not quite the saved model's."
)
_COARSEST_ROUNDING = 0.01  # of a regression's answers, as a share of the targets' standard deviation


def _as_digested(split: Split) -> np.ndarray | None:
    """Returns the targets with the precision that checkpoints' digests have always had."""
    targets = split.targets if split.soft_targets is None else split.soft_targets
    return targets.astype(np.float32) if targets is not None and targets.dtype == np.float64 else targets


class ClassificationTask(Task):
    """One label, several labels or a number for each text or pair."""

    def __init__(self, options: Options, pretrained: Pretrained, access: DataAccess, history: History) -> None:
        self._options = options
        self._pretrained = pretrained
        config = pretrained.encoder_config()
        checks.sequence_limit(options.max_seq_length, config, pretrained.name)
        written_layout(options, classifier_blocks(config, 1))  # before the data, which may take a while
        has_data = options.do_training and options.uses_own_data and not checks.lacks_own_data(options, access)
        self._teacher = Teacher(options) if options.teacher and has_data else None
        declared = self._teacher.declared if self._teacher else None
        dataset = load_for_model(options, access, pretrained, history, declared)
        if self._teacher:
            self._teacher.check(dataset)
        # A starting model's "other" is fitted anew, or training would unlearn it. A teacher's is learnt.
        self._rejects = bool(has_data and (options.data.other_class or (dataset.labels.other and not self._teacher)))
        if self._rejects:
            rejection.check(dataset)
        self._dataset = dataset
        self._classifier = classifier_for(options, pretrained, dataset)
        self._labels = dataset.labels if options.do_training else self._classifier.labels_as_exported
        self._fitted: LabelSpace | None = None  # with the temperature and the thresholds, once the head holds them
        self._rejection: Rejection | None = None  # once the head holds it
        self._held_out = {name: self._classifier.encode(split) for name, split in dataset.held_out.items()}

        self.name = dataset.name
        self.folds = dataset.folds
        self.reading = dataset.reading
        self.splits = list(self._held_out)
        self.metric_names = metrics.metric_names(self._labels, dataset.metrics)
        self._history = history
        self._submission = self._read_submission_template() if dataset.held_out or access == "all" else None
        self._labeller = Labeller(options, dataset, self._classifier, self._teacher) if has_data else None
        self._train_on(self._labeller.planned() if self._labeller else TrainingRows(dataset.phases))

    def label_rows(self, open_engine: OpenEngine, on_host: HostEngine) -> None:
        rows = self._labeller.labelled(self._history, open_engine, on_host) if self._labeller else None
        if rows:
            self._train_on(rows)

    def _train_on(self, rows: TrainingRows) -> None:
        """Settles all that depends on the training rows."""
        options = self._options
        dataset = self._dataset
        self._rows = rows
        phases = rows.phases if options.do_training else []
        names = checks.phase_names(len(phases))
        self._training = {name: self._classifier.encode(split) for name, split in zip(names, phases)}
        examples = self._divide_long_rows(phases)
        if phases:
            self._classifier = replace(self._classifier, groups_windows=bool(examples.segment_counts.max() > 1))
        classifier = self._classifier

        self.workload = classifier.workload([*([examples] if phases else []), *self._held_out.values()])
        self.token_lengths = Examples.concatenate(list(self._training.values())).full_lengths
        self.resolved_options: dict[str, Any] = {
            "max_seq_length": classifier.max_length,
            "long_texts": classifier.long_texts,
            "pooling": classifier.pooling,
        }
        if dataset.hub_name:
            self.resolved_options["data.hub_dataset"] = dataset.hub_name
        if dataset.validation_fraction:
            self.resolved_options["data.validation_fraction"] = dataset.validation_fraction
        if self._teacher:
            self.resolved_options["teacher"] = self._teacher.pinned_name
        self._set_up_learning(examples)
        self._recipe = Recipe()
        if phases:
            epoch_size = self.samplers[0].epoch_size
            has_guesses = bool(self._labeller and self._labeller.guesses)
            self._recipe, chosen = choose_recipe(
                options,
                classifier,
                dataset,
                examples,
                epoch_size,
                has_guesses=has_guesses,
                needs_one_epoch=rows.needs_one_epoch,
            )
            self.resolved_options.update(chosen)
            self.why_last_weights = why_last_weights(self._recipe, dataset)
        refits = self._recipe.trains_on_held_out
        self._review = Review(dataset.labels, dataset.phases if phases else [], dataset.held_out, refits)
        self._learnt_before_refit = dataset.split_record(self._history).learnt if phases else self._history.learnt
        record = dataset.split_record(self._history, trains_on_validation=refits)
        self.split_record = replace(record, computed=rows.computed)

    def _divide_long_rows(self, phases: Sequence[Split]) -> Examples:
        """Returns the training examples. A row with very many windows makes several, each with the row's label."""
        parts = []
        self._phases_by_example = []
        for phase, encoded in zip(phases, self._training.values()):
            divided, rows = encoded.divided(WINDOWS_PER_EXAMPLE)
            parts.append(divided)
            self._phases_by_example.append(phase if len(rows) == len(phase) else phase.take(rows))
        return Examples.concatenate(parts)

    def _set_up_learning(self, examples: Examples) -> None:
        """Makes the samplers, the collator and the loss."""
        options = self._options
        phases = self._phases_by_example
        targets = np.concatenate([split.targets for split in phases]) if phases else None
        self.samplers = balancing.samplers(options, self._labels, phases)
        class_weights = balancing.class_weights(options, self._labels, targets)
        example_weights = None
        label_weights = [1.0]
        if class_weights is not None and self._labels.problem == "multi_label":
            label_weights = class_weights.tolist()
        elif class_weights is not None and targets is not None:
            example_weights = class_weights[targets]
        learnt = labelling.training_targets(self._labels, phases) if phases else None
        self._scale = None
        is_scaled = self._labels.problem == "regression" and options.uses_own_data and options.data.scale_targets
        if is_scaled and learnt is not None:
            self._scale = TargetScale.of(learnt, self._classifier.head_names)
            self.changed_by_export = self._scale.head
            learnt = self._scale.standardised(learnt)
        self.collator = self._classifier.collator(examples, learnt, example_weights)
        self.loss = partial(classification_loss, self._labels.problem, label_weights)
        self.initial_weights = partial(self._classifier.initial_weights, self._scale)
        self._head = HeadFitter(self._classifier, class_weights, balancing.balanced_phases(options))

    def _read_submission_template(self) -> submissions.Submission | None:
        template = self._options.data.submission_template
        if not template or not self._options.uses_own_data or self._options.do_test is False:
            return None
        if "test" not in self._dataset.held_out:
            raise UserError("data.submission_template needs test rows to fill it with. Add --data.test-file.")
        return submissions.Submission(template, self._labels, self._dataset.held_out["test"].ids)

    def describe(self) -> None:
        encoded, phases = {**self._training, **self._held_out}, self._dataset.phases
        if not encoded:
            return
        cut = checks.log_lengths(self.name, encoded, self._classifier.max_length)
        if self._options.uses_own_data:
            warn_of_cut_rows(sum(cut.values()), self._classifier.max_length, self._classifier.remedy_for_cut_rows)
        if self._classifier.groups_windows:
            long_rows = sum(int((examples.segment_counts > 1).sum()) for examples in self._training.values())
            log.info("%s read whole, in windows (--long-texts)", counted(long_rows, "long row is", "long rows are"))
        if self._scale and self._scale.rounding > _COARSEST_ROUNDING * self._scale.deviation:
            log.warning(
                "Near %.10g a saved model's float32 answers move in steps of %g, which is coarse for these targets. "
                "Subtract that number from them",
                *(self._scale.mean, self._scale.rounding),
            )
        if phases and phases[0].targets is not None:
            log.info("%s", labelling.describe_targets(self._labels, phases[0].targets))
        if self._rows.model_labelled:
            log.info("%s model-labelled", counted(self._rows.model_labelled, "training row is", "training rows are"))
        if self._labeller:
            self._labeller.describe()
        self._review.warn_of_shared_texts()
        if self._recipe.trains_on_held_out:
            log.info("After validation the head will learn those rows too; --data.train-on-held-out false stops that")
        if self._rows.phases:
            warn_of_unknown_inputs(self._pretrained.tokenizer, self._rows.phases[0].texts, self._pretrained.name)
        tokens = phases[0].tokens if phases else None
        if tokens is not None:  # ids from another vocabulary can be in range, but they decode to nonsense
            decoded = self._pretrained.tokenizer.decode(tokens.segment(0, 0)[0][:40].tolist(), keep_special=True)
            log.info("In this model's vocabulary the first record reads: %s", decoded)

    def fingerprint(self) -> dict[str, str]:
        splits = [*zip(self._training, self._dataset.phases), *self._dataset.held_out.items()]
        encoded = {**self._training, **self._held_out}
        if self._rows.phases is not self._dataset.phases:  # a model's labels depend on the machine that made them
            encoded.update({name: self._classifier.encode(split) for name, split in splits if name in self._training})
        digests = {
            f"{name} rows": checks.digest(
                encoded[name].token_ids,
                encoded[name].segment_starts,
                _as_digested(split),
            )
            for name, split in splits
            if not name.startswith("test")
        }
        if self._dataset.unlabelled:
            digests["unlabelled rows"] = checks.digest(self._dataset.unlabelled.rows.keys.texts)
        if self._teacher:
            digests["teacher's weights"] = str(self._teacher.checksum)
        return {"label names": checks.digest(repr(self._labels.names)), **digests}

    def before_training(self, engine: Engine, start: InitialWeights, on_host: HostEngine) -> None:
        if self.collator.targets is not None:
            first = self.collator.examples.take(np.arange(len(self._phases_by_example[0])))
            targets = self.collator.targets[: len(first)]
            self._head.start(self._recipe.head_start, first, targets, engine, start, on_host, self._rows.head)

    def _logits(self, examples: Examples, engine: Engine) -> np.ndarray:
        logits = metrics.with_equal_logits(self._classifier.logits(examples, engine), examples.token_keys())
        return self._scale.in_units(logits) if self._scale else logits

    def _scored(self, split: str, logits: np.ndarray) -> Evaluation:
        rows = self._dataset.held_out[split]
        if rows.targets is None:
            return Evaluation(len(rows), {}, logits)
        targets = rows.targets[rows.labelled_rows]
        outcomes = logits[rows.labelled_rows]
        scores = metrics.score(self._labels, targets, outcomes, self.metric_names)
        return Evaluation(len(targets), scores, logits, metrics.details(self._labels, targets, outcomes), outcomes)

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        return self._scored(split, self._logits(self._held_out[split], engine))

    def scorer(self, split: str) -> ClassificationScorer:
        labelled = self._dataset.held_out[split].labelled()
        assert labelled.targets is not None
        is_validation = split == "validation"  # which is scored before any last fit of the head
        learnt = self._learnt_before_refit if is_validation else self.split_record.learnt
        contents = list(zip(*labelled.texts, outputs.decode_targets(self._labels, labelled.targets)))
        fitted = self._rejection if is_validation else None
        return ClassificationScorer(
            rows=ScoredRows.of(contents, labelled.keys, learnt),
            labels=self._labels,
            targets=labelled.targets,
            training_targets=self._review.known_targets(split),
            soft_targets=labelled.soft_targets,
            calibrates=is_validation and self._recipe.calibrates,
            other=fitted.output if fitted else None,
            features=fitted.validation_features if fitted else None,
            fits_other=bool(fitted and fitted.is_fitted_on_validation),
        )

    def input_texts(self, split: str) -> list[list[str]]:
        return self._dataset.held_out[split].texts

    def after_training(
        self, engine: Engine, validation: Evaluation | None, on_host: HostEngine
    ) -> tuple[Evaluation | None, Findings]:
        findings = Findings(advice=advice(self._classifier, self._training.values()))
        if not self._training:
            rule = labelling.decision_rule(self._labels)
            findings.recorded.update({"calibration": rule} if rule else {})
            return validation, findings
        for name, split in self._dataset.held_out.items():
            absent = absent_classes(self._dataset, split.labelled())
            if absent:
                findings.notes[name] = [f"None of these rows has {listed(absent)}, so the scores say nothing of that."]
        if self._rejects:
            validation = self._fit_rejection(engine, validation, on_host)
        if validation and self._recipe.calibrates:
            rows = self._dataset.held_out["validation"]
            assert rows.targets is not None
            self._fitted = calibration.calibrated(self._labels, rows.targets, validation.outputs, rows.soft_targets)
            findings.recorded["calibration"] = labelling.decision_rule(self._fitted)
            validation = self._scored("validation", calibration.applied(self._fitted, validation.outputs))

        if self._options.uses_own_data and self._dataset.phases:
            findings.tables["suspect_labels.csv"] = self._suspect_labels(engine, on_host)
        findings.tables["shared_texts.csv"] = self._review.shared_texts()
        if self._recipe.trains_on_held_out:
            self._refit_head(engine, on_host)
            findings.recorded["trained_on_held_out"] = True
            findings.notes.setdefault("validation", []).append(_REFITTED)
        other = self._rejection.output if self._rejection else None
        if other or self._fitted:
            self._head.fold_in(other, self._fitted, engine)
        if other:
            findings.recorded["other_class"] = {"name": self._labels.other, "threshold": other.threshold}
        self._note_model_labels(engine, on_host, findings)
        return validation, findings

    def _features(self, engine: Engine, on_host: HostEngine, rows: Split) -> np.ndarray:
        return self._head.features(self._classifier.encode(rows), engine, on_host)

    def _fit_rejection(self, engine: Engine, validation: Evaluation | None, on_host: HostEngine) -> Evaluation | None:
        """Fits the output for "none of these", and returns the validation that it makes."""
        features_of = partial(self._features, engine, on_host)
        answer_rate = self._options.data.answer_rate
        found = rejection.fit(self._dataset, self._rows.phases[0], self._head.of(engine), features_of, answer_rate)
        self._rejection = found
        if validation is None or found.validation_features is None:
            return validation
        return self._scored("validation", found.output.applied(validation.outputs, found.validation_features))

    def _rows_to_label(self, engine: Engine, on_host: HostEngine) -> ReportTable:
        dataset = self._dataset
        assert dataset.unlabelled
        head = self._head.of(engine)
        chosen = self._rows.to_label
        if chosen is None:
            features_of = partial(self._head.features, engine=engine, on_host=on_host)
            return to_label.table_from_trained_model(dataset, self._classifier.encode, features_of, head)
        features = self._features(engine, on_host, dataset.unlabelled.rows.take(chosen))
        return to_label.table(dataset, chosen, head.logits(features))

    def _note_model_labels(self, engine: Engine, on_host: HostEngine, findings: Findings) -> None:
        """Adds the rows to label next, and the comparison with a teacher. The engine has the weights to save."""
        dataset = self._dataset
        if self._rows.model_labelled:
            findings.recorded["model_labelled_rows"] = self._rows.model_labelled
        if dataset.unlabelled and self._labels.problem == "single_label":
            findings.tables[TO_LABEL] = self._rows_to_label(engine, on_host)
        if self._teacher:
            weights = ((name, np.asarray(value, np.float32)) for name, value in engine.tensors(WEIGHTS))
            findings.recorded.update(
                self._teacher.compare(self._classifier, weights, dataset, self.metric_names, on_host)
            )

    def _suspect_labels(self, engine: Engine, on_host: HostEngine) -> ReportTable:
        classifier = self._classifier

        def logits_of(rows: Split) -> np.ndarray:
            return self._logits(classifier.encode(rows), engine)

        def features_of(rows: Split) -> np.ndarray:
            return classifier.features(classifier.encode(rows), self.initial_weights(), on_host)

        # On few rows a probe is far better than words. An encoder that was fine-tuned before may have seen the labels.
        most_rows = max(len(self.token_lengths), len(self._held_out.get("validation", ())))
        is_probed = self._recipe.head_start == "probe" and most_rows <= MOST_PROBED_ROWS
        return self._review.suspect_labels(
            self._fitted or self._labels, logits_of, features_of if is_probed and not classifier.keeps_head else None
        )

    def _refit_head(self, engine: Engine, on_host: HostEngine) -> None:
        targets = labelling.training_targets(
            self._labels, [*self._phases_by_example, self._dataset.held_out["validation"]]
        )
        examples = [self.collator.examples, self._held_out["validation"]]
        self._head.refit(examples, self._scale.standardised(targets) if self._scale else targets, engine, on_host)

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        rows = self._dataset.held_out[split]
        logits = evaluation.outputs[rows.labelled_rows]
        as_trained = calibration.undone(self._fitted, logits) if self._fitted else logits
        found = analysis.analyse(self._labels, rows.labelled(), logits, as_trained)
        if rows.targets is not None:
            found.baselines = self._review.baseline_scores(split, self.metric_names)
        return found

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        logits = evaluation.outputs
        folder = run_folder / "submission"
        rows = self._dataset.held_out[split]
        is_cut = self._held_out[split].is_cut
        predictions = with_kept_columns(outputs.prediction_rows(self._labels, rows.ids, logits, is_cut), rows)
        with whole_file(run_folder / "predictions" / f"{split}.csv") as stream:
            write_rows(stream, predictions if is_cut.any() else map(without_column, predictions))
        if split.startswith("test") and not self._options.uses_own_data:
            submissions.write_glue_submission(self.name, split, self._labels, logits, folder)
        if split == "test" and self._submission:
            self._submission.write(self._labels, logits, folder / "submission.csv")

    def export(self, folder: Path, tensors: Tensors) -> None:
        settings = {
            "task": "classification",
            **self._dataset.reading.as_settings(),
            "positive_class": self._labels.positive,
            "rare_class": self._labels.rare,
            **({"other_class": self._labels.other} if self._labels.other else {}),
            "text_count": len(self._rows.phases[0].texts) or None,
        }
        self._classifier.export(folder, self._scale.exported(tensors) if self._scale else tensors, settings)
