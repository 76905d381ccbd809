"""The judgements and candidates of ranking, as TREC, BEIR and MS MARCO write them."""

from __future__ import annotations

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Dict, Iterable, Iterator, Mapping, Sequence, TextIO

from pipetune.data_utils.tables.sources import encoding_of, read_lines
from pipetune.data_utils.tables.table import name_key
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

Qrels = Dict[str, Dict[str, int]]  # query -> document -> grade
Scores = Dict[str, Dict[str, float]]  # query -> document -> score

_RUN_FORM, _QRELS_FORM = "`query Q0 document rank score tag`", "`query 0 document grade`"
_QUERY_NAMES = ("queryid", "qid", "topicid", "query", "topic", "id")
# PyTerrier has both: its `docid` is only a place in its index.
_DOCUMENT_NAMES = ("docno", "docid", "corpusid", "documentid", "passageid", "pid", "doc", "document")
_GRADE_NAMES = ("relevance", "grade", "rel", "label", "score")
_COMMA_SEPARATED = re.compile(r"[^\s,;]+(?:[,;] *[^\s,;]+)+")
_TRIPLES_FIX = "If the third field is a second document, as in MS MARCO's triples, give each `query document` a line."


def filled_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path, encoding_of(path)), 1) if line.strip())


def _split(line: str) -> list[str]:
    """At commas or semicolons if nothing else divides the line, and otherwise at spaces or tabs."""
    fields = line.split()
    if len(fields) == 1 or _COMMA_SEPARATED.fullmatch(line.strip()):
        fields = re.split("[,;] *", line.strip())
    return [field.strip('"') for field in fields] if '"' in line else fields


def _fields(path: str, value_names: Sequence[str]) -> tuple[str | None, Iterator[tuple[int, list[str]]]]:
    """A header may name the query, the document and one of `value_names`. The rows then hold those, in that order.

    Returns the name of the value, too.
    """
    lines = (entry for entry in filled_lines(path) if entry[1].strip(",; \n"))  # a spreadsheet's empty row is `,,`
    head = list(islice(lines, 2))
    first, second = [*(line.strip("\n") for _, line in head), "", ""][:2]
    sign = next((sign for sign in "\t,;" if sign in first), None)  # none is any run of spaces
    names = list(map(name_key, first.split(sign))) or [""]
    query, document, value = (
        next((name for name in usual if name in names), None) for usual in (_QUERY_NAMES, _DOCUMENT_NAMES, value_names)
    )
    body = chain(head[1:] if names[0] in _QUERY_NAMES or (query and document) else head, lines)
    if not (query and document and value and len(second.split(sign)) == len(names)):
        return None, ((number, _split(line)) for number, line in body)

    def rows() -> Iterator[tuple[int, list[str]]]:
        positions = [names.index(name) for name in (query, document, value)]
        for number, line in body:
            fields = line.split(sign) + [""] * len(names)
            used = [fields[position].strip().strip('"') for position in positions]
            if not all(used):
                lacking = quoted(first.split(sign)[positions[used.index("")]].strip())
                raise UserError(f"{path}, line {number} has nothing under {lacking}. Fill it in, or remove the line.")
            yield number, used

    return value, rows()


def _number(text: str, what: str, place: str, form: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UserError(f"{place}: the {what} is {quoted(text)}, not a number. Write each line as {form}.")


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


def _meaning_of_third_field(path: str, pairs: Sequence[tuple[str, str]], values: Sequence[float]) -> str:
    """rank or score"""
    are_whole = not any(value % 1 for value in values)
    places = {(query, value) for (query, _), value in zip(pairs, values)}
    if are_whole and len(places) == len(values) and min(values) in (0, 1):
        log.info("%s: the third field is read as the rank, lowest first.", path)
        return "rank"
    if are_whole and all(document.isdigit() for _, document in pairs):
        log.warning("%s: the third field is read as the score. %s", path, _TRIPLES_FIX)
    else:
        log.info("%s: the third field is read as the score.", path)
    return "score"


def is_run(path: str) -> bool:
    """Returns whether a text file begins with a line of a TREC run."""
    _, first_line = next(filled_lines(path), (0, ""))
    fields = _split(first_line)
    return len(fields) == 6 and fields[1] == "Q0"


def read_candidates(path: str) -> Candidates:
    """A TREC run, MS MARCO's `query document rank`, or plain pairs. As in trec_eval, a TREC run's rank is ignored."""
    seen: dict[tuple[str, str], int] = {}
    scores: list[float] = []
    width, (value_name, rows) = 0, _fields(path, ("score", "rank"))
    for number, fields in rows:
        place, width = f"{path}, line {number}", width or min(len(fields), 6)
        if min(len(fields), 6) != width or width not in (2, 3, 6):
            unlike = f", unlike line {min(seen.values())}" if seen else ""
            raise UserError(
                f"{place} has {counted(len(fields), 'field')}{unlike}. Write every line as {_RUN_FORM}, or every line "
                "as `query document rank` or `query document`, with spaces or tabs between and no title above."
            )
        query, document = pair = fields[0], fields[2 if width == 6 else 1]
        if seen.setdefault(pair, number) != number:
            other_cause = f" {_TRIPLES_FIX}" if width == 3 and not value_name else ""
            raise UserError(
                f"{place}: the document {quoted(document)} is a candidate for the query {quoted(query)} already, in "
                f"line {seen[pair]}. Remove one of the two.{other_cause}"
            )
        if width == 6:
            scores.append(_number(fields[4], "score", place, _RUN_FORM))
        elif width == 3:
            scores.append(_number(fields[2], value_name or "rank", place, "`query document rank`"))
    if not seen:
        raise UserError(f"{path} has no candidates. Write each as {_RUN_FORM}.")
    if width == 3 and (value_name or _meaning_of_third_field(path, list(seen), scores)) == "rank":
        scores = [-rank for rank in scores]
    return Candidates(path, list(seen), list(seen.values()), scores or None)


def read_qrels(path: str) -> Qrels:
    qrels: Qrels = {}
    width, (_, rows) = 0, _fields(path, _GRADE_NAMES)
    for number, fields in rows:
        place, width = f"{path}, line {number}", width or len(fields)
        if len(fields) != width or width not in (3, 4):  # BEIR leaves out the 0
            raise UserError(f"{place} has {counted(len(fields), 'field')}. Write each line as {_QRELS_FORM}.")
        query, document, grade_text = fields[0], fields[-2], fields[-1]
        grade = _number(grade_text, "grade", place, _QRELS_FORM)
        if grade % 1 or abs(grade) > 1000:
            raise UserError(f"{place}: the grade is {grade_text}. Use a small whole number, above 0 for relevant.")
        if qrels.setdefault(query, {}).setdefault(document, int(grade)) != grade:
            raise UserError(
                f"{place}: the document {quoted(document)} has another grade for the query {quoted(query)} in an "
                "earlier line. Remove one of the two."
            )
    if not qrels:
        raise UserError(f"{path} has no judgements. Write each as {_QRELS_FORM}.")
    return qrels


def ranked(scores: Scores) -> Iterator[dict[str, object]]:
    """In trec_eval's order: by score, and ties by document id, both descending."""
    for query, by_document in scores.items():
        best_first = sorted(((score, document) for document, score in by_document.items()), reverse=True)
        for rank, (score, document) in enumerate(best_first, 1):
            yield {"query": query, "document": document, "rank": rank, "score": score}


def write_run(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> int:
    """Returns the number of lines written."""
    count = 0
    for row in rows:
        stream.write(f"{row['query']} Q0 {row['document']} {row['rank']} {row['score']!r} pipetune\n")
        count += 1
    return count
