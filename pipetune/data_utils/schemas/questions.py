"""Questions about a context: SQuAD 1.1 and 2.0, their flat forms, and tables of question, context and answer."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.json_files import MISSING
from pipetune.data_utils.readers.lists import parsed_cell
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import NO_ANSWER, bind
from pipetune.data_utils.schemas.offsets import Counting, cuts_a_word, find_again, occurrences
from pipetune.data_utils.schemas.schema import Request, Schema
from pipetune.data_utils.schemas.spans import as_offset, field_of
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.schemas.usual_names import first_named, ranked
from pipetune.utilities.errors import UserError

QUESTION_NAMES = ranked("question questiontext query querytext")
CONTEXT_NAMES = ranked("context contexttext passage paragraph document text content")
ANSWER_NAMES = ranked("answers answerstext answer answertext spans text")
ANSWERING = Schema(
    "question_answering", QUESTION_NAMES + CONTEXT_NAMES, ANSWER_NAMES, ranked("id qid questionid queryid uid guid")
)
_START_NAMES = ranked("answerstart answersanswerstart answerstarts start startoffset")
# The columns that say more about a question, if a file has them.
_DETAILS = _START_NAMES, *map(ranked, ("title", "isimpossible", "answercategory", "detectedanswers"))
_YES = "true", "1", "yes"
_NO = "false", "0", "no"
_NOT_GIVEN = "NOT_GIVEN"  # Haystack's category of an answer that the context does not have


@dataclass(frozen=True)
class Question:
    """`answers` is empty if the context has none, and None if the question is not labelled."""

    id: str
    place: str
    question: str
    context: str
    answers: list[str] | None = None  # any of them is right
    starts: Sequence[int | None] = ()  # of each answer, as the file states it
    article: str = ""
    group: str | None = None  # its cell in `data.group_column`
    is_blank: bool = False  # its answer is an empty cell, which may also mean that nobody has labelled it


def detail_columns(table: Table) -> list[int | None]:
    """Returns the columns of the answers' offsets, the article, and the marks of SQuAD 2.0, Haystack and MRQA."""
    return [first_named(table, names) for names in _DETAILS]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _stated_answers(value: Any, starts: Any, context: str, place: str) -> Iterator[tuple[str, int | None]]:
    """Yields each answer and its offset, from a text, a list of texts or of objects, or an object of lists."""
    is_quote = isinstance(value, str) and value.strip() != "[]" and value in context  # such as [1]
    offsets = _as_list(parsed_cell(starts))
    for index, item in enumerate(_as_list(value if is_quote else parsed_cell(value))):
        if not isinstance(item, dict):
            yield cell_text(item), as_offset(offsets[index]) if index < len(offsets) else None
        elif item.get("answer_category") == _NOT_GIVEN:
            yield _NOT_GIVEN, None
        elif (text := field_of(item, ANSWER_NAMES[::-1])) is not None:
            yield from _stated_answers(text, field_of(item, _START_NAMES), context, place)
        elif "text" not in item:
            raise UserError(f"{place}: an answer has no 'text'. Write it as SQuAD does.")


def _detected_answers(value: Any) -> list[tuple[str, int | None]]:
    """Returns MRQA's answers, which it lists a second time with their offsets."""
    with suppress(TypeError, LookupError):
        return [(cell_text(each["text"]), as_offset(each["char_spans"][0][0])) for each in value]
    return []


def is_blank(value: Any, details: Sequence[Any]) -> bool:
    """Returns True if nothing says whether a question has an answer. SQuAD's empty list says that it has none."""
    _, _, is_impossible, category, _ = details
    return not any(cell_text(each).strip() for each in (value, is_impossible, category))


def _answers(table: Table, value: Any, details: Sequence[Any], context: str, place: str) -> dict[str, Any]:
    """Returns a question's `answers` and their `starts`, or nothing if it is not labelled."""
    spec = table.spec
    starts, _, impossible_cell, category, detected = details
    is_impossible = cell_text(impossible_cell).strip().casefold()
    if is_impossible in _YES:
        return {"answers": []}
    if value == NO_ANSWER or (spec.empty_means == "unlabelled" and is_blank(value, details)):
        return {}
    stated = [*(_detected_answers(detected) if detected else ()), *_stated_answers(value, starts, context, place)]
    is_not_given = category == _NOT_GIVEN or (_NOT_GIVEN, None) in stated
    stated = [(text, start) for text, start in stated if text.strip() and text != _NOT_GIVEN]
    if not stated:
        is_missing = is_impossible in _NO and (spec.is_format_1 or not is_not_given)
        return {} if is_missing else {"answers": [], "starts": [], "is_blank": is_blank(value, details)}
    index_of = Counting.of(spec).converter(context)
    offsets = [None if at is None else index_of(at) + len(text) - len(text.lstrip()) for text, at in stated]
    return {"answers": [text.strip() for text, _ in stated], "starts": offsets}


def bind_questions(table: Table, request: Request, first_number: int = 0) -> Iterator[Question]:
    """Yields a question for each row. One without an id is numbered from `first_number`."""
    columns, rows = bind(table, request)
    absent = None if str(table.spec.exporter).startswith("label_studio") else NO_ANSWER  # which omits empty answers
    others = [*detail_columns(table), columns.id, columns.group]
    for index, (number, cells) in enumerate(rows, first_number):
        place = table.origin.at(number)
        *details, own_id, group = (None if column is None else cells[column] for column in others)
        if isinstance(cells[columns.texts[1]], (list, dict)):
            name = table.shown(columns.texts[1:])
            raise UserError(f"{place}: {name} is a list or an object. Join its parts into one text.")
        asked, context = (cell_text(cells[column]) for column in columns.texts)
        value = next((cells[column] for column in columns.labels if cells[column] is not MISSING), absent)
        yield Question(
            cell_text(own_id).strip() or str(index),
            place,
            asked.strip(),
            context,
            article=cell_text(details[1]),
            group=None if columns.group is None else cell_text(group).strip(),
            **({} if request.labels == "ignored" else _answers(table, value, details, context, place)),
        )


def answer_span(question: Question, tally: Tally) -> tuple[int, int] | None:
    """Returns the characters of its first answer that is in the context. What is not as stated goes into `tally`."""
    context = question.context
    place = question.place
    for answer, start in zip(question.answers or (), question.starts):
        if start is not None and (found := find_again(context, answer, start)):
            if found[0] != start:
                tally.add("answer", "did not lie at the stated offset; the nearest occurrence is trained on", place)
            return found
        if start is None and (each := occurrences(context, answer)):
            if cuts_a_word(context, each[0]):
                tally.add("answer", "without an offset, found only inside a longer word, and trained on there", place)
            elif len(each) > 1:
                tally.add(
                    "answer", "without an offset, and several times in the context; the first is trained on", place
                )
            return each[0]
    tally.add("question", "whose answer is not in the context, left out of training", place)
    return None
