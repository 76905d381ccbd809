"""A question-answering model's mistakes as highlighted text."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from pipetune.data_utils.schemas.questions import Question
from pipetune.tasks.highlighting import highlighted
from pipetune.tasks.question_answering import metrics
from pipetune.tasks.question_answering.model import Answer
from pipetune.utilities.analysis import ErrorAnalysis, Highlighted, Mark, ReportTable
from pipetune.utilities.wording import shortened

_IN_TERMINAL, _IN_TABLES = 3, 30
_NONE = "(no answer)"


def row_scores(questions: Sequence[Question], texts: Sequence[str]) -> np.ndarray:
    return np.array([metrics.row_scores(text, each.answers or ()) for each, text in zip(questions, texts)])


def _in_context(question: Question, answer: Answer, *, is_wrong: bool) -> Highlighted | str:
    if answer.start is None or answer.end is None:
        return _NONE
    return highlighted(
        question.context, [Mark(answer.start, answer.end, "wrong" if is_wrong else "right")], answer.start
    )


def _spread(rows: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, rows - 1, count).astype(int)).tolist()


def analyse(questions: Sequence[Question], answers: Sequence[Answer], *, is_scored: bool) -> ErrorAnalysis:
    samples = [
        [shortened(questions[row].question, 70), shortened(answers[row].text, 40) or _NONE]
        for row in _spread(len(questions), _IN_TERMINAL)
    ]
    analysis = ErrorAnalysis(samples=ReportTable("A few predictions", ["question", "prediction"], samples))
    if not is_scored:
        shown = [(questions[row], answers[row]) for row in _spread(len(questions), _IN_TABLES)]
        rows = [[each.id, each.question, _in_context(each, answer, is_wrong=False)] for each, answer in shown]
        analysis.tables.append(ReportTable("Samples", ["id", "question", "predicted"], rows))
        return analysis
    scores = row_scores(questions, [answer.text for answer in answers])
    if not all(each.answers for each in questions):
        analysis.baselines["Never answering"] = metrics.score(row_scores(questions, [""] * len(questions)))
    wrong = sorted(np.flatnonzero(scores[:, 0] < 1).tolist(), key=lambda row: (scores[row, 0], -answers[row].score))
    mistakes = [
        [
            *(questions[row].id, questions[row].question, next(iter(questions[row].answers or ()), _NONE)),
            *(_in_context(questions[row], answers[row], is_wrong=True), answers[row].score),
        ]
        for row in wrong[:_IN_TABLES]
    ]
    analysis.tables.append(
        ReportTable("The surest mistakes", ["id", "question", "answer", "predicted", "score"], mistakes)
    )
    return analysis
