"""Answers questions with any fine-tuned Hugging Face model of the supported families."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterable, Iterator, Mapping, Sequence, TextIO

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.schemas.questions import Question
from pipetune.data_utils.schemas.rows import Split
from pipetune.data_utils.schemas.schema import Labels
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.span_files import read_questions
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import InitialWeights
from pipetune.options.inference import EvaluateOptions, LoadOptions, PredictOptions
from pipetune.tasks.question_answering import metrics, outputs
from pipetune.tasks.question_answering.collator import AnsweringCollator
from pipetune.tasks.question_answering.model import (
    PURPOSE,
    USUAL_ANSWER_LENGTH,
    USUAL_LENGTH,
    AnsweringModel,
    encode,
    warn_of_blank_answers,
)
from pipetune.tasks.task import Answers, Inference, Input, OnProgress
from pipetune.tasks.truncation import stream_dropping_if_unused
from pipetune.tasks.windowed import WindowedEncoder, in_chunks


class AnsweringInference(Inference):
    """Streams its input a chunk at a time. Of two texts, the first is the question."""

    text_count: int | None = 2
    gives_offsets = True
    output_suffixes = (*Inference.output_suffixes, ".json")
    remedy_for_cut_rows = "a question may take half of those, and comes before its context"

    def __init__(self, options: LoadOptions, pretrained: Pretrained) -> None:
        encoder, settings = (
            WindowedEncoder.of(pretrained, options, USUAL_LENGTH, with_question=True),
            pretrained.settings,
        )
        longest = options.max_answer_length or settings.get("max_answer_length", USUAL_ANSWER_LENGTH)
        given = options.no_answer_threshold
        self._model = AnsweringModel(encoder, longest, settings.get("no_answer_threshold") if given is None else given)
        self.workload, self.collator = (
            encoder.workload(self._model.blocks),
            AnsweringCollator(Examples.concatenate([])),
        )

    @staticmethod
    def recognises(options: LoadOptions, pretrained: Pretrained) -> bool:
        return pretrained.has_head_for(PURPOSE)

    def weights(self) -> InitialWeights:
        return self._model.encoder.trained_weights(self.workload.blocks)

    def open(self, options: EvaluateOptions) -> Input:
        labels: Labels = "ignored" if isinstance(options, PredictOptions) else "required"
        reading = Reading.of_model(options, self._model.encoder.pretrained.settings)
        questions = read_questions(options.input, reading, None, labels)
        chunks = in_chunks(questions, lambda each: len(each.question) + len(each.context))
        return Input(None, partial(self._predictions, chunks), partial(self._scores, chunks))

    def _answers(self, questions: Sequence[Question], engine: InferenceEngine) -> Answers:
        model = self._model
        windows = encode(model.encoder, questions)
        logits = model.logits(windows, engine)
        answers = map(model.answer, questions, model.candidates(questions, windows, logits))
        rows = outputs.prediction_rows(questions, answers, windows.is_question_cut)
        return Answers(list(rows), windows.cut_questions, logits)

    def answers(self, texts: Split, engine: InferenceEngine) -> Answers:
        rows = zip(texts.ids, *texts.texts)
        return self._answers([Question(name, texts.source, asked.strip(), text) for name, asked, text in rows], engine)

    def _answered(
        self, chunks: Iterator[list[Question]], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[tuple[Question, dict[str, Any]]]:
        cut = 0
        for questions in chunks:
            answers = self._answers(questions, engine)
            cut += answers.cut
            yield from zip(questions, answers.rows)
            on_progress(len(questions))
        self.warn_of_cut_rows(cut)

    def _predictions(
        self, chunks: Iterator[list[Question]], engine: InferenceEngine, on_progress: OnProgress
    ) -> Iterator[dict[str, Any]]:
        return stream_dropping_if_unused(row for _, row in self._answered(chunks, engine, on_progress))

    def _scores(
        self, chunks: Iterator[list[Question]], engine: InferenceEngine, on_progress: OnProgress
    ) -> dict[str, Any]:
        all_scores = []
        has_answer = []
        is_blank = []
        for question, row in self._answered(chunks, engine, on_progress):
            all_scores.append(metrics.row_scores(row["prediction"], question.answers or ()))
            has_answer.append(bool(question.answers))
            is_blank.append(question.is_blank)
        rows = self._model.scored_rows(is_blank)
        warn_of_blank_answers(len(is_blank) - len(rows), "The input")
        scores = np.array(all_scores)[rows]
        return {"rows": len(rows), **metrics.score(scores), **metrics.details(scores, np.array(has_answer)[rows])}

    def write(self, stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
        return outputs.write(stream, rows, suffix)

    def summary(self, row: Mapping[str, Any]) -> str:
        return f"{' '.join(row['prediction'].split()) or '(no answer)'} ({row['score']:.2f})"
