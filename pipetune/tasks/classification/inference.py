"""Applies any fine-tuned Hugging Face classifier of the supported families to files or to texts."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import Any, Iterator

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.sniffing.formats import expected_rows
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.kept_columns import with_kept_columns
from pipetune.data_utils.splits.streaming import stream_split
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EvaluateOptions, LoadOptions, PredictOptions
from pipetune.tasks.checks import sequence_limit
from pipetune.tasks.classification import metrics, outputs
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.labels import labels_of_model, with_decision_rule
from pipetune.tasks.task import Answers, Inference, Input, OnProgress
from pipetune.tasks.truncation import stream_dropping_if_unused, without_column
from pipetune.utilities.errors import UserError


class ClassificationInference(Inference):
    """Streams its input a chunk at a time."""

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        config, labels = pretrained.encoder_config(), labels_of_model(pretrained.config, options.problem)
        if labels is None:
            raise UserError(
                f"{pretrained.name} has no classification head, so it cannot predict labels. Fine-tune it with "
                "`pipetune train`, and give --model the folder that the run prints."
            )
        if options.problem not in (None, labels.problem) or (labels.problem == "regression" and len(labels.names) > 1):
            raise UserError(f"--problem {options.problem} does not fit the config of {pretrained.name}. Leave it out.")
        settings = pretrained.settings
        labels = with_decision_rule(labels, settings, pretrained.name)
        max_length = sequence_limit(options.max_seq_length or settings.get("max_seq_length"), config, pretrained.name)
        long_texts = options.long_texts or settings.get("long_texts", "head")
        max_windows = options.max_windows or settings.get("max_windows")
        pooling = pretrained.head_pooling
        self.classifier = Classifier(pretrained, config, labels, max_length, long_texts, pooling, max_windows)
        self.remedy_for_cut_rows = self.classifier.remedy_for_cut_rows
        self.workload = self.classifier.workload()
        self.collator = self.classifier.collator(Examples.concatenate([]))
        self.gives_plain_predictions = labels.problem == "regression"
        self.text_count = settings.get("text_count")

    def weights(self) -> InitialWeights:
        weights, name = self.classifier.initial_weights(), self.classifier.pretrained.name
        if weights.new:
            raise UserError(f"{name} lacks {', '.join(weights.new)}. Give --model a fine-tuned model.")
        return weights

    def open(self, options: EvaluateOptions) -> Input:
        labels = None if isinstance(options, PredictOptions) else self.classifier.labels
        reading = Reading.of_model(options, self.classifier.pretrained.settings)
        kept = options.keep_columns if isinstance(options, PredictOptions) else []
        stream = stream_split(options.input, reading, text_count=self.text_count, labels=labels, keep_columns=kept)
        chunks = chain([next(stream)], stream)
        return Input(expected_rows(options.input), partial(self._predictions, chunks), partial(self._scores, chunks))

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        examples = self.classifier.encode(texts)
        logits = self.classifier.logits(examples, engine)
        rows = outputs.prediction_rows(self.classifier.labels, texts.ids, logits, examples.is_cut)
        return Answers(list(rows), examples.cut_rows, logits)

    def _logits(
        self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[tuple[Split, Examples, np.ndarray]]:
        cut = 0
        for chunk in chunks:
            examples = self.classifier.encode(chunk)
            cut += examples.cut_rows
            yield chunk, examples, self.classifier.logits(examples, engine)
            on_progress(len(chunk))
        self.warn_of_cut_rows(cut)

    def _predictions(
        self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[dict[str, Any]]:
        classifier = self.classifier
        rows = (
            row
            for chunk, examples, logits in self._logits(chunks, engine, on_progress)
            for row in with_kept_columns(
                outputs.prediction_rows(classifier.labels, chunk.ids, logits, examples.is_cut), chunk
            )
        )
        reads_whole = classifier.long_texts == "windows" and classifier.max_windows is None
        return map(without_column, rows) if reads_whole else stream_dropping_if_unused(rows)

    def _scores(self, chunks: Iterator[Split], engine: InferenceEngine, on_progress: OnProgress) -> dict[str, Any]:
        labels = self.classifier.labels
        parts = [
            (chunk.targets, examples.token_keys(), logits)
            for chunk, examples, logits in self._logits(chunks, engine, on_progress)
        ]
        targets, inputs, logits = (np.concatenate(column) for column in zip(*parts))
        logits = metrics.with_equal_logits(logits, inputs)
        scores = metrics.score(labels, targets, logits, metrics.metric_names(labels))
        return {"rows": len(targets), **scores, **metrics.details(labels, targets, logits)}
