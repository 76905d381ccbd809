"""Texts for token classification: words with their tags, or raw text with spans of characters."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.lists import parsed_cell
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.readers.tags import Span
from pipetune.data_utils.schemas.binding import NO_ANSWER, bind
from pipetune.data_utils.schemas.offsets import Counting
from pipetune.data_utils.schemas.schema import Request, Schema
from pipetune.data_utils.schemas.spans import SPAN_FIX, are_spans, placed_spans, stated_spans
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.schemas.usual_names import ranked
from pipetune.data_utils.schemas.words import joined, plain_words, sentence_rows, standard_tags
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

WORD_NAMES = ranked("tokens words token word form")
TEXT_NAMES = ranked("text sentence content document data body message tweet fulltext")
MARK_NAMES = ranked(
    "spans entities nertags nertag ner ne nerlabels biotags iobtags iob bio tags labels label tag wordlabels "
    "annotations annotation entity upos postags pos"
)
SENTENCE_NAMES = ranked("sentence sentenceid sentenceidx sentencenumber sentenceno sentid sent docid")
TAGGING = Schema(
    "token_classification",
    WORD_NAMES + TEXT_NAMES,
    MARK_NAMES,
    ranked("id qid questionid uid guid"),
    frozenset().union(*SENTENCE_NAMES),
)


@dataclass(frozen=True)
class Document:
    """A text, with `tags` or `spans` if it is labelled."""

    id: str
    place: str
    text: str
    words: list[tuple[int, int]] | None = None  # their characters, if the file gives words
    tags: list[str] | None = None
    spans: list[Span] | None = None  # in characters. They may overlap
    group: str | None = None  # its cell in `data.group_column`

    @property
    def is_labelled(self) -> bool:
        return self.tags is not None or self.spans is not None


def marks_in(cells: Sequence[Any], columns: Sequence[int], spec: ReadSpec, place: str) -> list[Any] | None:
    """Returns a row's tags or spans, or None if nobody has labelled it."""
    marks: list[Any] | None = None
    for column in columns:
        value = parsed_cell(cells[column])
        if value == NO_ANSWER:
            return None
        if isinstance(value, dict) and "entities" in value:  # as spaCy's examples have it
            value = value["entities"]
        if isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
            raise UserError(f"{place}: {quoted(cell_text(value), 80)} is not a list of tags or spans. {SPAN_FIX}")
        items = value if isinstance(value, (list, tuple)) else re.findall(r"[^\s,]+", cell_text(value))
        # Label Studio and Prodigy leave out a list that is empty.
        if items or isinstance(value, list) or spec.exporter not in (None, "none"):
            marks = [*(marks or ()), *items]
    return marks


def words_in(value: Any) -> list[Any]:
    items = parsed_cell(value)
    return items if isinstance(items, list) else cell_text(value).split()


def _tagged_words(value: Any, marks: list[Any] | None, spec: ReadSpec, place: str) -> dict[str, Any]:
    words = plain_words(words_in(value), spec.word_affix)
    tags = [cell_text(mark).strip() for mark in marks or ()]
    if any(tags) and (len(tags) != len(words) or not all(tags)):
        found = f"{counted(len(words), 'word')} and {counted(sum(map(bool, tags)), 'tag')}"
        raise UserError(f"{place}: this sentence has {found}. Give each word one tag; O is for a word in no entity.")
    text, places = joined(words, spec.word_separator)
    tags = standard_tags(tags, spec, place) if any(tags) else []
    if spec.word_separator == "none":  # the spaces are no words to tag
        places = [each for each, word in zip(places, words) if word]
        tags = [tag for tag, word in zip(tags, words) if word]
    return {"text": text, "words": places, "tags": tags or None}


def _text_with_spans(value: Any, marks: list[Any] | None, spec: ReadSpec, place: str, tally: Tally) -> dict[str, Any]:
    if isinstance(value, (list, dict)) or (marks and spec.row_holds == "words"):
        raise counts_words(place)
    text = cell_text(value)
    if marks is None or (not marks and spec.empty_means == "unlabelled"):
        return {"text": text}
    spans = placed_spans(text, list(stated_spans(marks, place, tally)), Counting.of(spec), place, tally)
    return {"text": text, "spans": spans}


def counts_words(place: str) -> UserError:
    return UserError(
        f"{place}: these spans seem to count words, and only characters of a text are read. Give each word a "
        'tag, as in "tags": ["B-PER", "I-PER", "O"], or give the text with offsets in characters.'
    )


def bind_documents(table: Table, request: Request, tally: Tally, first_number: int = 0) -> Iterator[Document]:
    """Yields a document for each row, or each sentence of rows. One without an id is numbered from `first_number`."""
    spec = table.spec
    columns, rows = bind(table, request)
    labels = [] if request.labels == "ignored" else columns.labels
    if spec.row_holds == "word":
        rows = sentence_rows(table, rows, columns.texts[0], next(iter(labels), None))
    for index, (number, cells) in enumerate(rows, first_number):
        place = table.origin.at(number)
        value = cells[columns.texts[0]]
        marks = marks_in(cells, labels, spec, place)
        has_words = bool(marks) or isinstance(parsed_cell(value), list)
        if spec.row_holds != "text" and has_words and not are_spans(marks):
            content = _tagged_words(value, marks, spec, place)
        else:
            content = _text_with_spans(value, marks, spec, place, tally)
        own_id = "" if columns.id is None else cell_text(cells[columns.id]).strip()
        group = None if columns.group is None else cell_text(cells[columns.group]).strip()
        yield Document(own_id or str(index), place, group=group, **content)
