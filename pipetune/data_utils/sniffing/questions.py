"""Which columns hold the questions, the contexts and the answers, and what a blank answer means."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns
from pipetune.data_utils.schemas.offsets import occurrences
from pipetune.data_utils.schemas.questions import (
    ANSWER_NAMES,
    CONTEXT_NAMES,
    QUESTION_NAMES,
    Question,
    bind_questions,
    detail_columns,
    is_blank,
)
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.spans import StatedSpan
from pipetune.data_utils.schemas.usual_names import first_named, ranked
from pipetune.data_utils.sniffing.columns import known_columns, with_columns
from pipetune.data_utils.sniffing.empty_rows import check_empty_rows
from pipetune.data_utils.sniffing.exporters import sniff_annotations
from pipetune.data_utils.sniffing.offsets import MarkedText, sniff_counting
from pipetune.data_utils.sniffing.tagging import announce_other_prose, lacks, sample_of
from pipetune.utilities.errors import UserError

_JUDGED_QUESTIONS = 200
_FEWEST_TO_JUDGE = 10


def question_columns(table: Table, request: Request) -> Columns:
    known = known_columns(table, request)
    if len(known.texts) == 1:
        raise UserError("--data.text-columns needs two columns here: the question's, and then the context's.")
    texts = known.texts
    for what, names in [] if texts else [("question", QUESTION_NAMES), ("context", CONTEXT_NAMES)]:
        column = first_named(table, names, but=[*texts, *known.labels])
        if column is None:
            raise lacks(table, what, "--data.text-columns QUESTION CONTEXT")
        texts = [*texts, column]
    named = first_named(table, ANSWER_NAMES, but=texts)
    labels = known.labels or ([] if named is None else [named]) or table.answers[:1]
    # MRQA's scorer goes by `qid`, though a question may keep its source's `id` too.
    id_names = ranked("qid id") if table.find("detected_answers") else request.schema.ids
    return Columns(texts, labels, first_named(table, id_names) if known.id is None else known.id, known.group)


def first_questions(table: Table, request: Request) -> list[Question]:
    return list(bind_questions(sample_of(table, _JUDGED_QUESTIONS), replace(request, labels="optional")))


def count_quotes(answered: Sequence[Question]) -> int:
    """Counts the questions that have an answer which is in their context."""
    return sum(any(occurrences(each.context, answer) for answer in each.answers or ()) for each in answered)


def _check_quotes(table: Table, answered: Sequence[Question]) -> None:
    if table.spec.is_given("label_column") or len(answered) < _FEWEST_TO_JUDGE:
        return
    missing = len(answered) - count_quotes(answered)
    if 2 * missing > len(answered):
        table.spec.doubt(
            f"{table.origin.name}: {missing} of the first {len(answered)} answers are not in their context, where this "
            "model must find them. Answers in free words are for --task text_to_text",
            {"To go on with the answers that are there": {"label_column": table.spec.label_column}},
        )


def _check_blank_answers(table: Table, label: int) -> None:
    others = detail_columns(table)
    numbers = []
    blanks = []
    for number, cells in table.look_ahead():
        if any(cells):
            numbers.append(number)
            blanks.append(is_blank(cells[label], [None if column is None else cells[column] for column in others]))
    check_empty_rows(table.spec, table.origin, numbers, blanks)


def sniff_questions(table: Table, request: Request) -> ReadSpec:
    columns = question_columns(table, request)
    table.spec = with_columns(table, request, columns)
    table.spec = sniff_annotations(table, request)  # which refuses addresses in the place of texts
    if request.labels == "required" and not columns.labels:
        raise lacks(table, "answers", "--data.label-column")
    if request.labels == "ignored" or not columns.labels:
        return table.spec
    announce_other_prose(table, [*columns.texts, *columns.labels, columns.group, *detail_columns(table)])
    answered = [each for each in first_questions(table, request) if each.answers]
    if request.split == "train":
        _check_quotes(table, answered)
    if not str(table.spec.exporter).startswith("label_studio"):  # whose rows say whether they are annotated
        _check_blank_answers(table, columns.labels[0])
    if table.spec.offsets or table.spec.line_breaks:
        return table.spec
    marked = [
        MarkedText(each.place, each.context, [StatedSpan(start, None, quote=answer)])
        for each in answered
        for answer, start in zip(each.answers or (), each.starts[:1])
        if start is not None
    ]
    return sniff_counting(table.spec, marked, may_be_from_browser=False)
