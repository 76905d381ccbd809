"""Fine-tuning an encoder to find the answer to a question in a context."""

from __future__ import annotations

import logging
import math
from functools import partial
from pathlib import Path

import numpy as np

from pipetune.backends.engine import Engine
from pipetune.data_utils.batching.order import ShuffleSampler
from pipetune.data_utils.history import History
from pipetune.data_utils.schemas.questions import Question
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.splits.spans import cluster_keys
from pipetune.model.blocks import model_width
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors
from pipetune.options.training import Options
from pipetune.tasks import checks, small_sets
from pipetune.tasks.question_answering import analysis, metrics, outputs
from pipetune.tasks.question_answering.collator import AnsweringCollator, answering_loss
from pipetune.tasks.question_answering.loading import clusters, load_questions, question_keys
from pipetune.tasks.question_answering.model import (
    PURPOSE,
    USUAL_ANSWER_LENGTH,
    USUAL_LENGTH,
    Answer,
    AnsweringModel,
    Candidate,
    encode,
    warn_of_blank_answers,
)
from pipetune.tasks.question_answering.scorer import AnsweringScorer
from pipetune.tasks.question_answering.targets import find_targets
from pipetune.tasks.scorer import ScoredRows
from pipetune.tasks.task import DataAccess, Evaluation, HostEngine, Task
from pipetune.tasks.truncation import drop_if_unused
from pipetune.tasks.windowed import WindowedEncoder
from pipetune.utilities.analysis import ErrorAnalysis, Findings
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import whole_file

log = logging.getLogger(__name__)


class AnsweringTask(Task):
    """Learns each window's answer, or that it has none, and is scored on the best span of the whole context."""

    def __init__(self, options: Options, pretrained: Pretrained, access: DataAccess, history: History) -> None:
        WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=True)  # mistakes here come before the data
        self._data = data = load_questions(options, access, history)
        self.split_record = data.record
        self.reading = data.reading
        checks.suit_the_language(pretrained, [each.context for each in data.train] if options.uses_own_data else [])
        encoder = WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=True)
        self._windows = {name: encode(encoder, questions) for name, questions in data.by_name.items()}
        train, self._tally = self._windows.get("train") or encode(encoder, []), Tally()
        targets = find_targets(data.train, train, self._tally)
        if data.train and not targets.lengths:
            self._tally.report()
            raise UserError(
                f"No question of {', '.join(options.data.train_file) or data.name} has an answer that is a part of its "
                "context. Name their column with --data.label-column; to learn free text, use --task text_to_text."
            )

        keeps_head = pretrained.has_head_for(PURPOSE)
        stored = (pretrained.head_config.get(SETTINGS_KEY) or {}) if keeps_head else {}
        needed = math.ceil(np.percentile(targets.lengths, 99)) if targets.lengths else 0
        longest = options.max_answer_length or max(needed, stored.get("max_answer_length", USUAL_ANSWER_LENGTH))
        self._learns_to_abstain = not all(each.answers for each in data.train)
        threshold = (0.0 if self._learns_to_abstain else None) if data.train else stored.get("no_answer_threshold")
        self._model = AnsweringModel(encoder, longest, threshold)

        self.name, self.splits, self.metric_names = data.name, list(data.held_out), metrics.NAMES
        self.workload = encoder.workload(self._model.blocks, list(self._windows.values()))
        self.initial_weights = partial(encoder.initial_weights, self._model.blocks, keeps_head=keeps_head)
        self.loss, self.collator = answering_loss, AnsweringCollator(train.examples, targets.answers)
        self.samplers = [ShuffleSampler(targets.usable)] if data.train else []
        self.token_lengths = np.array(list(map(len, train.tokens)), np.int64)
        self.resolved_options = {**encoder.settings, "max_answer_length": longest}
        if data.hub_name:
            self.resolved_options["data.hub_dataset"] = data.hub_name
        if data.train and options.uses_own_data:
            self._choose_recipe(options, len(targets.usable), keeps_head=keeps_head)

    def _choose_recipe(self, options: Options, windows: int, *, keeps_head: bool) -> None:
        """A model that already answers questions keeps the usual, gentler recipe."""
        if small_sets.is_small(windows) and not keeps_head:
            width = model_width(self.workload.blocks)
            self.resolved_options.update(small_sets.small_set_options(options, windows, width))
        if "validation" in self._data.held_out:
            questions = len(self._data.held_out["validation"])
            self.why_last_weights = small_sets.why_last_weights(windows, questions, "question", "questions")

    def describe(self) -> None:
        if not self._windows:
            return
        data, encoder = self._data, self._model.encoder
        encoder.describe(self.name, self._windows, [each.context for each in data.train])
        self._tally.report()
        cut = sum(windows.cut_questions for windows in self._windows.values())
        if cut:
            log.warning("%s cut at half of --max-seq-length", counted(cut, "question was", "questions were"))
        if self._learns_to_abstain:
            without = counted(
                sum(not each.answers for each in data.train), "training question has", "training questions have"
            )
            log.info("%s no answer, so the model learns to give none", without)
        trained = {(each.question, each.context) for each in data.train}
        for name, questions in data.held_out.items():
            labelled = self._labelled_questions(name)
            if labelled and not any(each.is_blank for each in labelled):
                warn_of_blank_answers(sum(each.is_blank for each in questions), name)
            has_unanswerable = not all(each.answers for each in labelled)
            if has_unanswerable and self._model.threshold is None:
                log.warning("%s has questions without an answer, but this model has not learnt to give none", name)
            shared = sum((each.question, each.context) in trained for each in questions)
            checks.warn_of_shared_count(name, shared, len(questions))

    def fingerprint(self) -> dict[str, str]:
        return {
            f"{name} rows": checks.digest(
                self._windows[name].examples.token_ids, ascii([(each.answers, each.starts) for each in questions])
            )
            for name, questions in self._data.by_name.items()
            if not name.startswith("test")
        }

    def _labelled_rows(self, split: str) -> list[int]:
        """Returns the numbers of the questions to score. A test file's column of answers may be there, and empty."""
        questions = self._data.held_out[split]
        if split.startswith("test") and not any(each.answers for each in questions):
            return []
        rows = [row for row, each in enumerate(questions) if each.answers is not None]
        return [rows[index] for index in self._model.scored_rows([questions[row].is_blank for row in rows])]

    def _labelled_questions(self, split: str) -> list[Question]:
        return [self._data.held_out[split][row] for row in self._labelled_rows(split)]

    def _answers(self, split: str, candidates: list[Candidate]) -> list[Answer]:
        return list(map(self._model.answer, self._data.held_out[split], candidates))

    def scorer(self, split: str) -> AnsweringScorer:
        questions = self._labelled_questions(split)
        contents = [(each.question, each.context, each.answers) for each in questions]
        keys = question_keys(questions)
        rows = ScoredRows.of(contents, keys, self.split_record.learnt, cluster_keys(clusters(questions)))
        return AnsweringScorer(rows, questions)

    def input_texts(self, split: str) -> list[list[str]]:
        questions = self._data.held_out[split]
        return [[each.question for each in questions], [each.context for each in questions]]

    def evaluate(self, split: str, engine: Engine) -> Evaluation:
        windows = self._windows[split]
        logits = self._model.logits(windows, engine)
        candidates = self._model.candidates(self._data.held_out[split], windows, logits)
        questions = self._labelled_questions(split)
        if not questions:
            return Evaluation(len(candidates), {}, candidates)
        answers = self._answers(split, candidates)
        scores = analysis.row_scores(questions, [answers[row].text for row in self._labelled_rows(split)])
        details = metrics.details(scores, np.array([bool(each.answers) for each in questions]))
        return Evaluation(len(questions), metrics.score(scores), candidates, details, scores)

    def after_training(
        self, engine: Engine, validation: Evaluation | None, on_host: HostEngine
    ) -> tuple[Evaluation | None, Findings]:
        findings = Findings()
        if self._model.threshold is not None:
            findings.recorded["no_answer_threshold"] = self._model.threshold
        return validation, findings

    def analyse(self, split: str, evaluation: Evaluation) -> ErrorAnalysis:
        answers = self._answers(split, evaluation.outputs)
        rows = self._labelled_rows(split) or range(len(answers))
        questions = [self._data.held_out[split][row] for row in rows]
        return analysis.analyse(questions, [answers[row] for row in rows], is_scored=bool(evaluation.metrics))

    def write_predictions(self, split: str, evaluation: Evaluation, run_folder: Path) -> None:
        answers = self._answers(split, evaluation.outputs)
        is_cut = self._windows[split].is_question_cut
        rows = drop_if_unused(list(outputs.prediction_rows(self._data.held_out[split], answers, is_cut)))
        for suffix in (".csv", ".json"):
            with whole_file(run_folder / "predictions" / f"{split}{suffix}") as stream:
                outputs.write(stream, rows, suffix)

    def export(self, folder: Path, tensors: Tensors) -> None:
        model = self._model
        settings = {
            "task": "question_answering",
            "max_answer_length": model.max_answer_length,
            "no_answer_threshold": model.threshold,
            **self._data.reading.as_settings(),
        }
        model.encoder.export(folder, tensors, PURPOSE, ["start", "end"], settings)
