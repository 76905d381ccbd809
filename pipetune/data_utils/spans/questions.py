"""Questions about a context: SQuAD 1.1 and 2.0, their flat forms, and tables of question, context and answer."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Iterable, Iterator, Sequence

from pipetune.data_utils.readers.cells import as_number, cell_text
from pipetune.data_utils.spans.offsets import cuts_a_word, find_again, occurrences
from pipetune.data_utils.spans.records import Record, read_records, structured
from pipetune.data_utils.spans.tally import Tally
from pipetune.options.reading import FileFormatOptions
from pipetune.utilities.errors import UserError

_QUESTIONS = "question", "questiontext", "query"
_CONTEXTS = "context", "passage", "paragraph", "document", "text", "content"
_ANSWERS = "answers", "answerstext", "answer", "answertext", "spans", "text"
_STARTS = "answerstart", "answersanswerstart", "answerstarts", "start", "startoffset"
_YES, _NO = ("true", "1", "yes"), ("false", "0", "no")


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


def _parts(record: Record, name: str) -> list[dict[str, Any]]:
    parts = structured(record.fields[name])
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise UserError(f"{record.place}: '{name}' is not a list of objects, as it is in SQuAD. Correct the record.")
    return parts


def is_header(record: Record) -> bool:
    """The first line of MRQA's files."""
    return list(record.fields) == ["header"] and isinstance(record.fields["header"], dict)


def flattened(records: Iterable[Record], group_column: str | None = None) -> Iterator[Record]:
    """One for each question, where SQuAD has articles of paragraphs of questions."""
    for record in records:
        name = record.name(("paragraphs", "qas"))
        if name is None:
            yield record
            continue
        inherited = ["title", "context", record.name((), [group_column]) if group_column else None]
        shared = {key: value for key, value in record.fields.items() if key in inherited}
        unit = "question" if name.casefold() == "qas" else "paragraph"
        parts = enumerate(_parts(record, name), 1)
        inner = (Record(f"{record.place}, {unit} {number}", {**shared, **part}) for number, part in parts)
        yield from flattened(inner, group_column)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _stated_answers(record: Record, value: Any, context: str) -> list[tuple[Any, Any]]:
    """(text, start), from a text, a list of texts or of objects, or an object of lists."""
    is_quote = isinstance(value, str) and value.strip() != "[]" and value in context  # such as [1]
    items = _as_list(value if is_quote else structured(value))
    starts = _as_list(structured(record.get(_STARTS)))
    stated = []
    for index, item in enumerate(items):
        if isinstance(item, dict):
            inner = Record(record.place, item)
            if inner.name(("text", "answer", "answertext")) is None:
                raise UserError(f"{record.place}: an answer has no 'text'. Write it as SQuAD does.")
            stated += _stated_answers(inner, inner.get(("text", "answer", "answertext")), context)
        else:
            stated.append((item, starts[index] if index < len(starts) else None))
    return stated


def _detected_answers(record: Record) -> list[tuple[Any, Any]]:
    """MRQA keeps the offsets apart from the answers."""
    with suppress(TypeError, LookupError):
        return [(each["text"], each["char_spans"][0][0]) for each in record.fields["detected_answers"]]
    return []


def _text_names(record: Record, options: FileFormatOptions) -> tuple[str | None, str | None]:
    return record.name(_QUESTIONS, options.text_columns[:1]), record.name(_CONTEXTS, options.text_columns[1:])


def question_of(record: Record, number: int, options: FileFormatOptions, *, labels: bool) -> Question:
    """`number` is the id of a record that has none."""
    if len(options.text_columns) == 1:
        raise UserError("--data.text-columns needs two columns here: the question's, and then the context's.")
    names = _text_names(record, options)
    if names[0] is None or names[1] is None:
        raise record.lacks("question" if names[0] is None else "context", "--data.text-columns QUESTION CONTEXT")
    if isinstance(record.fields[names[1]], (list, dict)):
        raise UserError(f"{record.place}: '{names[1]}' is a list or an object. Join its parts into one text.")
    asked, context = cell_text(record.fields[names[0]]).strip(), cell_text(record.fields[names[1]])
    article = cell_text(record.get(("title",)))
    question = Question(record.own_id(options) or str(number), record.place, asked, context, article=article)
    is_impossible = cell_text(record.get(("isimpossible",))).strip().casefold()
    if labels and is_impossible in _YES:
        return replace(question, answers=[])
    name = record.name(_ANSWERS, options.label_column)
    if not labels or name is None or name in names:
        return question
    answers, starts = [], []
    for answer, start in _detected_answers(record) + _stated_answers(record, record.fields[name], context):
        text, offset = cell_text(answer), as_number(cell_text(start).strip())
        if text.strip():
            answers.append(text.strip())
            starts.append(None if offset is None else int(offset) + len(text) - len(text.lstrip()))
    is_missing = not answers and is_impossible in _NO
    if is_missing:
        return question
    cell = record.fields[name]
    is_blank = not (answers or isinstance(cell, (list, tuple, dict)) or cell_text(cell).strip())
    return replace(question, answers=answers, starts=starts, is_blank=is_blank)


def answer_span(question: Question, tally: Tally) -> tuple[int, int] | None:
    """The characters of its first answer that is in the context. All that is not as stated goes into `tally`."""
    context, place = question.context, question.place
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


def read_questions(
    paths: Sequence[str], options: FileFormatOptions, split: str | None, *, labels: str, group_column: str | None = None
) -> Iterator[Question]:
    """`labels` is required, optional or ignored. If they are required, a question without any is left out."""
    tally, kept, last = Tally(), 0, None
    records = (record for path in paths for record in read_records(path, options, split, of_words=False))
    for number, last in enumerate(flattened(records, group_column)):
        if is_header(last) or (labels == "required" and not any(map(cell_text, last.fields.values()))):
            continue
        question = question_of(last, number, options, labels=labels != "ignored")
        if labels == "required" and not (
            question.answers is not None and question.question and question.context.strip()
        ):
            tally.add("row", "without a question, a context or an answer, left out", last.place)
        else:
            kept += 1
            if labels == "required":
                used = [*_text_names(last, options), last.name(_ANSWERS, options.label_column), group_column]
                last.count_unused_prose(used, tally)
            yield replace(question, group=last.group(group_column))
    if last is None:
        raise UserError(f"{', '.join(paths)} has no questions. Export it again, or name another file.")
    if not kept:
        raise last.lacks("answer, like every other row,", "--data.label-column")
    tally.report()
