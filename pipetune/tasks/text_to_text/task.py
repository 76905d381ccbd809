"""Fine-tuning T5 on pairs of texts, and scoring what it generates."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils.batches import Batching, Collator
from pipetune.data_utils.dataset import Dataset, LabelSpace
from pipetune.data_utils.order import Sampler, Shuffled
from pipetune.data_utils.text_pairs import load_text_pairs
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import StartingWeights
from pipetune.options.training import DEFAULT_T5, Options
from pipetune.tasks import checks
from pipetune.tasks.task import Findings, Reading, Scored
from pipetune.tasks.text_to_text import findings, metrics
from pipetune.tasks.text_to_text.writer import SOURCE_LENGTH, Writer, t5_spec
from pipetune.utilities.writing import whole_file, write_rows

if TYPE_CHECKING:
    from pipetune.model.block import BlockFactory

log = logging.getLogger(__name__)

_DEFAULT_RATE = 3e-4
_WORDS_OF_A_LABEL = 3  # BLEU counts runs of four words, so it cannot score shorter targets


def _read(options: Options, reading: Reading) -> Dataset:
    files_absent = reading == "shapes" and not all(map(os.path.exists, options.data.train_file))
    if files_absent or (options.data.hub_dataset and reading != "all"):
        return Dataset("data", LabelSpace("single_label", ()), [], {})
    return load_text_pairs(options)


class TextToTextTask:
    def __init__(self, options: Options, reading: Reading, evaluator: metrics.Evaluator | None = None) -> None:
        self.pretrained = Pretrained(options, DEFAULT_T5)
        t5_spec(self.pretrained, reads_weights=False)  # a wrong model is refused before the data is read
        self._dataset = dataset = _read(options, reading)
        self._evaluator = evaluator
        self._writer = writer = Writer(
            self.pretrained,
            t5_spec(self.pretrained, options.dropout, reads_weights=reading == "all"),
            self.pretrained.settings.get("prefix", "") if options.prefix is None else options.prefix,
            options.max_seq_length or SOURCE_LENGTH,
            options.max_target_length,
            options.long_texts,
            options.num_beams,
        )
        self._phases = dict(zip(checks.phase_names(len(dataset.phases)), dataset.phases))
        self._splits = {**self._phases, **dataset.held_out}
        self._sources = {name: writer.encode_sources(split.texts[0]) for name, split in self._splits.items()}
        self._targets = {name: writer.encode_targets(split.texts[1]) for name, split in self._phases.items()}
        collator = writer.collator([self._sources[name] for name in self._phases], list(self._targets.values()))

        self.name, self.splits = dataset.name, list(dataset.held_out)
        self.collator: Collator = collator
        self.token_lengths = collator.sources.full_lengths
        ends = np.cumsum([len(split) for split in dataset.phases])
        self.samplers: Sequence[Sampler] = [
            Shuffled(np.arange(end - len(own), end)) for end, own in zip(ends, dataset.phases)
        ]
        self.workload = writer.workload
        if dataset.phases:
            sources, targets = collator.sources.lengths, collator.targets.lengths
            room = np.maximum(sources, -(-targets * writer.max_source // writer.max_target))
            self.workload = replace(
                self.workload,
                segment_lengths=(int(room.min()), int(room.max())),
                tokens_per_example=float(np.mean(sources + targets)),
            )

        sample: list[list[str]] = next(
            (split.texts for split in self._splits.values() if len(split.texts) == 2), [[], []]
        )
        self._as_labels = all(len(text.split()) <= _WORDS_OF_A_LABEL for text in sample[1][:1000])
        # Tried on a few rows, so that its names are known, and its faults are found, before training.
        trial = [column[:2] for column in (sample[0], sample[1], sample[1])]
        own_names = list(metrics.own_scores(evaluator, *trial)) if evaluator and sample[1] else []
        has_bleu = not self._as_labels or options.validation.metric == "bleu"
        self.metric_names = list(dict.fromkeys([*own_names, *["bleu"] * has_bleu, "exact_match"]))
        self.resolved_options: dict[str, Any] = {"max_seq_length": writer.max_source, "prefix": writer.prefix}
        if options.do_training and not options.optimizer_opts.learning_rate.max_learning_rate:
            self.resolved_options["optimizer_opts.learning_rate.max_learning_rate"] = _DEFAULT_RATE
        if own_names and not options.validation.metric:  # so that a resume without the function is refused
            self.resolved_options["validation.metric"] = own_names[0]

    def describe(self) -> None:
        if not self._splits:
            return
        targets = {f"{name} targets": examples for name, examples in self._targets.items()}
        limits = f"{self._writer.max_source}, targets at {self._writer.max_target}"
        cut = checks.log_lengths(self.name, {**self._sources, **targets}, limits)
        if any(cut[name] for name in targets):
            log.warning("Targets that are cut teach the model to stop short; --max-target-length keeps more")
        for name, split in self._dataset.held_out.items():
            if len(split.texts) == 2:
                checks.warn_of_shared_rows(name, split, self._dataset.phases)

    def fingerprint(self) -> dict[str, str]:
        return {
            f"{name} rows": checks.digest(np.frombuffer(repr(split.texts).encode(), np.uint8))
            for name, split in self._splits.items()
            if not name.startswith("test")
        }

    def starting_weights(self) -> StartingWeights:
        return self._writer.starting_weights()

    def build_model(self, factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]) -> Any:
        return self._writer.build_model(factory, input_shapes)

    def objective(self, targets: Any, outputs: Any, weights: Any) -> Mapping[str, Any]:
        from pipetune.tasks.text_to_text.objective import token_objective

        return token_objective(targets, outputs, weights)

    def compile_scoring(self, engine: Engine, batching: Batching) -> None:
        self._writer.generator  # noqa: B018 - making it traces its graphs

    def score(self, split: str, engine: Engine, batching: Batching) -> Scored:
        sources, *references = self._splits[split].texts
        predictions, scores = self._writer.write(self._sources[split], engine), {}
        if references:
            scores = metrics.score(metrics.row_statistics(predictions, references[0]))
            if self._evaluator:
                scores.update(metrics.own_scores(self._evaluator, sources, predictions, references[0]))
        return Scored(len(sources), {name: scores[name] for name in self.metric_names if name in scores}, predictions)

    def findings(self, split: str, scored: Scored) -> Findings:
        training_targets = self._dataset.phases[0].texts[1] if self._phases else []
        return findings.explain(self._splits[split], scored.outputs, training_targets, as_labels=self._as_labels)

    def write_predictions(self, split: str, scored: Scored, run_folder: Path) -> None:
        with whole_file(run_folder / "predictions" / f"{split}.csv") as stream:
            write_rows(
                stream, ({"id": i, "prediction": text} for i, text in zip(self._splits[split].ids, scored.outputs))
            )

    def export(self, folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        writer = self._writer
        self.pretrained.export(
            folder,
            tensors,
            config={
                "architectures": ["T5ForConditionalGeneration"],
                "scale_decoder_outputs": writer.spec.scales_output,
                "tie_word_embeddings": writer.spec.scales_output,  # which is where transformers reads the scaling
                "decoder_start_token_id": writer.spec.start_id,
                "eos_token_id": writer.spec.end_id,
            },
            settings={
                "task": "text_to_text",
                "prefix": writer.prefix,
                "max_seq_length": writer.max_source,
                "max_target_length": writer.max_target,
                "long_texts": writer.long_texts,
                "num_beams": writer.beams,
                "text_columns": self._dataset.text_columns,
            },
            model_limit=max(SOURCE_LENGTH, writer.max_source),
        )
