"""Fine-tuning T5 on pairs of texts, and scoring what it generates."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils.batching.order import ShuffleSampler
from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors
from pipetune.options.training import MULTILINGUAL_T5, Options
from pipetune.tasks import checks
from pipetune.tasks.scorer import ScoredRows
from pipetune.tasks.task import DataAccess, Evaluation, Evaluator, Task
from pipetune.tasks.text_to_text import analysis, generation, metrics, outputs
from pipetune.tasks.text_to_text.default_model import suit_the_languages
from pipetune.tasks.text_to_text.loss import token_loss
from pipetune.tasks.text_to_text.scorer import TextScorer
from pipetune.tasks.text_to_text.seq2seq import SETTINGS, Seq2SeqModel, t5_config
from pipetune.tasks.truncation import drop_if_unused, warn_of_cut_rows
from pipetune.tasks.unknown_tokens import warn_of_unknown_inputs, warn_of_unknown_targets
from pipetune.utilities.analysis import ErrorAnalysis
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import whole_file, write_json, write_rows

log = logging.getLogger(__name__)

_NO_DATA = Dataset("data", LabelSpace("single_label", ()), [], {})
_DEFAULT_RATE = 3e-4
_WORDS_OF_A_LABEL = 3  # BLEU counts runs of four words, so it cannot score shorter targets


class TextToTextTask(Task):
    """Learns each target by teacher forcing, and is evaluated on what it generates."""

    def __init__(
        self,
        options: Options,
        pretrained: Pretrained,
        access: DataAccess,
        history: History,
        evaluator: Evaluator | None = None,
    ) -> None:
        if not options.uses_own_data:
            raise UserError("text_to_text needs your texts. Pass --data.train-file (docs/text_to_text.md).")
        t5_config(pretrained, reads_weights=False)  # a wrong model is refused before the data is read
        dataset = _NO_DATA if checks.lacks_own_data(options, access) else load_text_pairs(options, history)
        self._dataset = dataset
        self._evaluator = evaluator
        if dataset.phases:
            suit_the_languages(pretrained, *dataset.phases[0].texts)
        config = t5_config(pretrained, options.dropout, reads_weights=access == "all")
        self._phases = dict(zip(checks.phase_names(len(dataset.phases)), dataset.phases))
        self._splits = {**self._phases, **dataset.held_out}
        # Without training, a saved model reads and writes as much as it does in `predict`.
        stored = {"prefix": pretrained.settings.get("prefix", "")} if options.do_training else pretrained.settings
        model = Seq2SeqModel.of(pretrained, config, options, stored)
        known_targets = [text for split in self._splits.values() for column in split.texts[1:] for text in column]
        if options.do_training and not options.max_target_length:
            model = model.with_room_for(known_targets or [""])
        self._model = model
        self._sources = {name: model.encode_sources(split.texts[0]) for name, split in self._splits.items()}
        self._targets = {name: model.encode_targets(split.texts[1]) for name, split in self._phases.items()}
        source_lengths = [int(sources.lengths.max()) for sources in self._sources.values()]
        planned = model.with_rows_for(max(source_lengths, default=options.max_seq_length or 0))
        collator = planned.collator([self._sources[name] for name in self._phases], list(self._targets.values()))

        self.name, self.splits = dataset.name, list(dataset.held_out)
        self.folds = dataset.folds
        self.split_record = dataset.split_record(history)
        self.reading = dataset.reading
        self.collator, self.loss, self.initial_weights = collator, token_loss, model.initial_weights
        self.token_lengths = collator.sources.full_lengths
        ends = np.cumsum([len(split) for split in dataset.phases])
        self.samplers = [ShuffleSampler(np.arange(end - len(split), end)) for end, split in zip(ends, dataset.phases)]
        self.workload = planned.workload
        if dataset.phases:
            sources, targets = collator.sources.lengths, collator.targets.lengths
            room = np.maximum(sources, ceil_div(targets * planned.max_seq_length, model.max_target_length))
            extremes, mean = (int(room.min()), int(room.max())), float(np.mean(sources + targets))
            sides = collator.measure_sides()
            self.workload = replace(self.workload, segment_lengths=extremes, tokens_per_example=mean, sides=sides)

        labelled = [split.labelled().texts for split in self._splits.values() if len(split.texts) == 2]
        sample_sources, sample_targets = labelled[0] if labelled else ([], [])
        self._as_labels = all(len(text.split()) <= _WORDS_OF_A_LABEL for text in sample_targets[:1000])
        # Tried on a few rows, so that its names are known, and its faults are found, before training.
        trial = sample_sources[:2], sample_targets[:2], sample_targets[:2]
        evaluator_names = list(metrics.evaluator_scores(evaluator, *trial)) if evaluator and sample_targets else []
        has_bleu = not self._as_labels or options.validation.metric == "bleu"
        built_in = ["bleu", "exact_match"] if has_bleu else ["exact_match"]
        self.metric_names = list(dict.fromkeys([*evaluator_names, *built_in]))
        self.resolved_options = {name: getattr(model, name) for name in SETTINGS}
        if dataset.hub_name:
            self.resolved_options["data.hub_dataset"] = dataset.hub_name
        if options.do_training and not options.optimizer_opts.learning_rate.max_learning_rate:
            self.resolved_options["optimizer_opts.learning_rate.max_learning_rate"] = _DEFAULT_RATE
        if evaluator_names and not options.validation.metric:  # so that a resume without the function is refused
            self.resolved_options["validation.metric"] = evaluator_names[0]

    def describe(self) -> None:
        if not self._splits:
            return
        targets = {f"{name} targets": examples for name, examples in self._targets.items()}
        limits = f"{self._model.max_seq_length}, targets at {self._model.max_target_length}"
        cut = checks.log_lengths(self.name, {**self._sources, **targets}, limits)
        cut_sources = sum(cut[name] for name in self._sources)
        warn_of_cut_rows(cut_sources, self._model.max_seq_length, "--max-seq-length keeps more")
        if any(cut[name] for name in targets):
            log.warning("Targets that are cut teach the model to stop short; --max-target-length keeps more")
        pretrained = self._model.pretrained
        for sources, target_texts in (split.texts for split in self._dataset.phases):
            warn_of_unknown_inputs(pretrained.tokenizer, [sources], pretrained.name, MULTILINGUAL_T5)
            warn_of_unknown_targets(pretrained.tokenizer, target_texts, pretrained.name)
        for name, split in self._dataset.held_out.items():
            if len(split.texts) == 2:
                checks.warn_of_shared_rows(name, split.labelled(), self._dataset.phases)

    def fingerprint(self) -> dict[str, str]:
        return {
            f"{name} rows": checks.digest(repr(split.texts))
            for name, split in self._splits.items()
            if not name.startswith("test")
        }

    def compile_evaluation(self, engine: Engine) -> None:
        model = self._model
        splits = [self._sources[name].lengths.tolist() for name in self.splits]
        for lengths in splits or [[self.workload.max_length] * generation.MOST_ROWS]:
            generation.compile_ahead(engine, model.config, lengths, model.max_target_length, model.num_beams)

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        rows = self._splits[split]
        generated = self._model.generate(self._sources[split], engine)
        if len(rows.texts) == 1:
            return Evaluation(len(rows), {}, generated)
        outcomes = np.array(generated.texts)[rows.labelled_rows]
        scores = self.scorer(split).scores(outcomes, np.arange(len(outcomes)), self.metric_names)
        return Evaluation(len(outcomes), scores, generated, outcomes=outcomes)

    def scorer(self, split: str) -> TextScorer:
        labelled = self._splits[split].labelled()
        sources, references = labelled.texts
        known_targets = self._dataset.phases[0].texts[1] if self._phases else references
        commonest = Counter(known_targets).most_common(1)[0][0] if self._as_labels else None
        rows = ScoredRows.of(list(zip(sources, references)), labelled.keys, self.split_record.learnt)
        return TextScorer(rows, sources, references, commonest, self._evaluator)

    def input_texts(self, split: str) -> list[list[str]]:
        return self._splits[split].texts[:1]

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        rows = self._splits[split]
        found = analysis.analyse(rows.labelled(), [evaluation.outputs.texts[row] for row in rows.labelled_rows])
        if evaluation.metrics:
            trivial = self.scorer(split).trivial()
            found.baselines[trivial.name] = dict(trivial.scores)
        return found

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        rows = outputs.prediction_rows(self._splits[split], self._sources[split].is_cut, evaluation.outputs)
        with whole_file(run_folder / "predictions" / f"{split}.csv") as stream:
            write_rows(stream, drop_if_unused(list(rows)))
        self._model.warn_of_unfinished(sum(evaluation.outputs.is_unfinished))

    def export(self, folder: Path, tensors: Tensors) -> None:
        model = self._model
        config = {
            "architectures": [model.config.architecture],
            "scale_decoder_outputs": model.config.scales_output,
            "tie_word_embeddings": model.config.scales_output,  # which is where transformers reads the scaling
            "decoder_start_token_id": model.config.start_id,
            "eos_token_id": model.config.end_id,
        }
        chosen = {name: getattr(model, name) for name in SETTINGS}
        settings = {"task": "text_to_text", **chosen, **self._dataset.reading.as_settings()}
        model.pretrained.export(folder, tensors, config, settings, model.max_seq_length)
        # What transformers' `generate` needs to give our texts. Its own default stops at 20 tokens.
        generating = {
            "decoder_start_token_id": model.config.start_id,
            "eos_token_id": model.config.end_id,
            "pad_token_id": model.pretrained.config.get("pad_token_id") or 0,
            "max_length": model.max_target_length + 1,  # with the start token
            "num_beams": model.num_beams,
        }
        write_json(folder / "generation_config.json", generating)
