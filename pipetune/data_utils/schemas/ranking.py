"""The candidates, judgements and texts of ranking, as TREC, CEDR, BEIR and MS MARCO write them."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Dict, Iterable, Iterator, NamedTuple

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import bind
from pipetune.data_utils.schemas.schema import Request, Schema
from pipetune.data_utils.schemas.usual_names import names, tiers
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

Qrels = Dict[str, Dict[str, int]]  # query -> document -> grade
Scores = Dict[str, Dict[str, float]]  # query -> document -> score

QUERY_IDS = tiers("queryid", "qid", "topicid", "query", "topic", "id")
# PyTerrier has both `docno` and `docid`, which is only a place in its index.
DOCUMENT_IDS = tiers("docno", "docid", "corpusid", "documentid", "passageid", "pid", "doc", "document")
QUERY_TEXTS = tiers("query", "question", "text", "contents")
DOCUMENT_TEXTS = tiers("text", "contents", "body", "content", "abstract", "passage", "document", "description")
_TEXT_IDS = tiers("id", "docid", "qid", "queryid", "documentid", "docno", "pid", "passageid", "corpusid", "topicid")
_GRADES = tiers("relevance", "grade", "rel", "label", "score")

CANDIDATES = Schema("ranking", QUERY_IDS + DOCUMENT_IDS, tiers("score", "rank"), ids=(), part="candidates")
JUDGEMENTS = Schema("ranking", QUERY_IDS + DOCUMENT_IDS, _GRADES, ids=(), part="judgements")
TEXTS = Schema("ranking", QUERY_TEXTS + DOCUMENT_TEXTS, ids=_TEXT_IDS, other_names=names("title"), part="texts")

KINDS = ("query", "doc")
RUN_FIELDS = 6
LINE_FORMS = {
    "candidates": "`query Q0 document rank score tag`, or every line as `query document rank` or `query document`",
    "judgements": "`query 0 document grade`",
}
TRIPLES_FIX = "If the third field is a second document, as in MS MARCO's triples, give each `query document` a line"
_HIGHEST_GRADE = 1000


@dataclass(frozen=True)
class Candidates:
    """The documents to rank for each query, in the file's order."""

    path: str
    pairs: list[tuple[str, str]]  # (query, document)
    lines: list[int]
    first_stage: list[float] | None  # None for a file of plain pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def scored(self, scores: Iterable[float]) -> Scores:
        by_query: Scores = {}
        for (query, document), score in zip(self.pairs, scores):
            by_query.setdefault(query, {})[document] = float(score)
        return by_query


class Text(NamedTuple):
    """One line of a data file."""

    line: int
    kind: str  # query or doc
    id: str
    text: str


def wrong_fields(place: str, count: int, schema: Schema, unlike: str = "") -> UserError:
    form = LINE_FORMS[schema.part]
    return UserError(f"{place} has {counted(count, 'field')}{unlike}. Write every line as {form}, with no title above.")


def _number(text: str, what: str, place: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UserError(f"{place}: the {what} is {quoted(text)}, not a number. Correct it, or remove the line.")


def _fields(table: Table, schema: Schema) -> Iterator[tuple[int, list[str]]]:
    """Yields each line's query and document, and its value if the file has values."""
    columns, rows = bind(table, Request(schema))
    used = [*columns.texts, *columns.labels]
    width = len(table.names)
    for number, values in rows:
        has_spaces_in_its_tag = len(values) >= RUN_FIELDS and width >= RUN_FIELDS
        if len(values) != width and not has_spaces_in_its_tag:
            raise wrong_fields(table.origin.at(number), len(values), schema, f", unlike line {table.sample[0][0]}")
        fields = [cell_text(values[column]).strip() for column in used]
        if not all(fields):
            lacking = table.shown([used[fields.index("")]])
            raise UserError(f"{table.origin.at(number)} has nothing under {lacking}. Fill it in, or remove the line.")
        yield number, fields


def candidates_of(table: Table) -> Candidates:
    """Binds a run, or plain pairs. As in trec_eval, the rank in a TREC run is ignored."""
    meaning = table.spec.run_values or "score"
    lines: dict[tuple[str, str], int] = {}
    scores = []
    for number, (query, document, *value) in _fields(table, CANDIDATES):
        if lines.setdefault((query, document), number) != number:
            other_cause = f" {TRIPLES_FIX}." if len(table.names) == 3 and not table.has_header else ""
            raise UserError(
                f"{table.origin.at(number)}: the document {quoted(document)} is a candidate for the query "
                f"{quoted(query)} already, in line {lines[query, document]}. Remove one of the two.{other_cause}"
            )
        if value:
            score = _number(value[0], meaning, table.origin.at(number))
            scores.append(-score if meaning == "rank" else score)
    return Candidates(table.spec.file, list(lines), list(lines.values()), scores or None)


def qrels_of(table: Table) -> Qrels:
    qrels: Qrels = {}
    for number, (query, document, written) in _fields(table, JUDGEMENTS):
        place = table.origin.at(number)
        grade = _number(written, "grade", place)
        if grade % 1 or abs(grade) > _HIGHEST_GRADE:
            raise UserError(f"{place}: the grade is {written}. Use a small whole number, above 0 for relevant.")
        if qrels.setdefault(query, {}).setdefault(document, int(grade)) != grade:
            raise UserError(
                f"{place}: the document {quoted(document)} has another grade for the query {quoted(query)} in an "
                "earlier line. Remove one of the two."
            )
    return qrels


def _rest_of_line(table: Table, number: int, cells: list[str], start: int) -> str:
    """Returns the text after an id, which no option has cut down to some of its cells."""
    text = "\t".join(cells[start:])
    if "\t" in text.strip():
        filled = [str(column + 1) for column in range(start, len(cells)) if cells[column].strip()]
        longest = max(filled, key=lambda title: len(cells[int(title) - 1]))
        table.spec.doubt(
            f"{table.origin.at(number)} has several cells after its id: {listed(cells[start:], 3)}",
            {
                f"If cell {longest} is the text": {"text_columns": [longest]},
                "If the first two are its title and its text": {"text_columns": filled[:2]},
            },
        )
    return text


def texts_of(table: Table) -> Iterator[Text]:
    """Binds a data file. A title and a text are joined by a space."""
    holds = table.spec.holds
    columns, rows = bind(table, Request(TEXTS, "ignored"))
    id_column = columns.id or 0
    kind = "query" if holds == "queries" else "doc"
    for number, values in rows:
        cells = [*map(cell_text, values), *[""] * (len(table.names) - len(values))]  # an editor may drop a last tab
        if holds == "both":
            kind = cells[0].strip().casefold()
        name = cells[id_column].strip()
        if kind not in KINDS or (table.spec.format == "trec" and len(name.split()) != 1):
            raise UserError(
                f"{table.origin.at(number)} begins with {quoted(' '.join(cells).strip(), 30)}. Write every line as an "
                "id without spaces, a tab and the text; or every line with `query` or `doc` and a tab before those."
            )
        # The columns are those of the documents, so a query among them has fewer.
        if columns.texts and not (holds == "both" and kind == "query" and len(values) < len(table.names)):
            yield Text(number, kind, name, " ".join(cells[column] for column in columns.texts))
        else:
            yield Text(number, kind, name, _rest_of_line(table, number, cells, id_column + 1))
