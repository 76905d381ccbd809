"""Predictions as rows and as files."""

from __future__ import annotations

import logging
from typing import Any, Iterable, Iterator, Mapping, Sequence, TextIO

from pipetune.data_utils.schemas.questions import Question
from pipetune.tasks.question_answering.model import Answer
from pipetune.tasks.truncation import TRUNCATED
from pipetune.utilities.writing import to_json, write_rows

log = logging.getLogger(__name__)


def prediction_rows(
    questions: Sequence[Question], answers: Iterable[Answer], is_question_cut: Sequence[bool]
) -> Iterator[dict[str, Any]]:
    for question, (text, start, end, score), is_cut in zip(questions, answers, is_question_cut):
        yield {"id": question.id, "prediction": text, "start": start, "end": end, "score": score, TRUNCATED: is_cut}


def write(stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str) -> int:
    """`.json` is SQuAD's predictions.json: one object, with each answer under its question's id."""
    if suffix != ".json":
        return write_rows(stream, rows, suffix)
    pairs = [(row["id"], row["prediction"]) for row in rows]
    by_id = dict(pairs)
    if len(by_id) < len(pairs):
        log.warning("Questions share an id, so the .json file has only the last answer of each. A .csv file has all")
    stream.write(to_json(by_id, indent=2) + "\n")
    return len(by_id)
