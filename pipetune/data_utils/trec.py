"""The files of ranking: texts, judgements, and candidates as TREC runs or plain pairs. Ids are text."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import AbstractSet, Dict, Iterable, Iterator, Mapping, Sequence, TextIO

from pipetune.data_utils.tables.sources import detect_encoding, read_lines
from pipetune.data_utils.tables.table import normalize_cell
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

Qrels = Dict[str, Dict[str, int]]  # query -> document -> grade
Scores = Dict[str, Dict[str, float]]  # query -> document -> score

_RUN_FORM, _QRELS_FORM = "`query Q0 document rank score tag`", "`query 0 document grade`"


def _lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path, detect_encoding(path)), 1) if line.strip())


def _number(text: str, what: str, place: str, form: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UserError(f"{place}: the {what} is {quoted(text)}, not a number. Write each line as {form}, with no header.")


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


def read_candidates(path: str) -> Candidates:
    """A TREC run, or lines of `query document`. As in trec_eval, the rank and whatever follows the tag are ignored."""
    seen: dict[tuple[str, str], int] = {}
    scores: list[float] = []
    is_run = None
    for number, line in _lines(path):
        fields, place = line.split(), f"{path}, line {number}"
        is_run = len(fields) != 2 if is_run is None else is_run
        if len(fields) < 6 if is_run else len(fields) != 2:
            raise UserError(
                f"{place} has {counted(len(fields), 'field')}. Write every line as {_RUN_FORM}, or every line as "
                "`query document`, with spaces or tabs between."
            )
        query, document = pair = fields[0], fields[2 if is_run else 1]
        if seen.setdefault(pair, number) != number:
            raise UserError(
                f"{place}: the document {quoted(document)} is a candidate for the query {quoted(query)} already, in "
                f"line {seen[pair]}. Remove one of the two."
            )
        if is_run:
            scores.append(_number(fields[4], "score", place, _RUN_FORM))
    if not seen:
        raise UserError(f"{path} has no candidates. Write each as {_RUN_FORM}.")
    return Candidates(path, list(seen), list(seen.values()), scores if is_run else None)


def read_qrels(path: str) -> Qrels:
    qrels: Qrels = {}
    for number, line in _lines(path):
        fields, place = line.split(), f"{path}, line {number}"
        if len(fields) != 4:
            raise UserError(f"{place} has {counted(len(fields), 'field')}. Write each line as {_QRELS_FORM}.")
        query, _, document, grade_text = fields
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


def _read_texts(paths: Sequence[str], wanted: Mapping[str, AbstractSet[str]]) -> dict[str, dict[str, str]]:
    """kind -> id -> text. Only the wanted ones are kept, so the collection may be larger than memory."""
    texts: dict[str, dict[str, str]] = {kind: {} for kind in wanted}
    replaced = []
    for path in paths:
        for number, line in _lines(path):
            kind, name, text = [*line.rstrip("\n").split("\t", 2), "", ""][:3]  # an editor may drop an empty text's tab
            kind, name, text = kind.strip().casefold(), name.strip(), normalize_cell(text)
            if kind not in wanted or len(name.split()) != 1:
                raise UserError(
                    f"{path}, line {number} begins with {quoted(line.strip(), 30)}. Write each line as `query` or "
                    "`doc`, a tab, an id without spaces, a tab and the text, with no header."
                )
            if name in wanted[kind]:
                if texts[kind].get(name, text) != text:
                    replaced.append(f"{path}, line {number}")
                texts[kind][name] = text
    if replaced:
        log.warning(
            "%s with an earlier line's id replace its text, first %s", counted(len(replaced), "line"), replaced[0]
        )
    return texts


def read_texts(paths: Sequence[str], lists: Sequence[Candidates]) -> tuple[dict[str, str], dict[str, str]]:
    """The text of every query and of every document in `lists`."""
    pairs = [pair for candidates in lists for pair in candidates.pairs]
    texts = _read_texts(paths, {"query": {query for query, _ in pairs}, "doc": {document for _, document in pairs}})
    for candidates in lists:
        for pair, number in zip(candidates.pairs, candidates.lines):
            for kind, name in zip(("query", "doc"), pair):
                if name not in texts[kind]:
                    raise UserError(
                        f"{candidates.path}, line {number}: no data file has the {kind} {quoted(name)}. Add a line for "
                        f"it to {', '.join(paths)}, or name its file in --datafiles."
                    )
    return texts["query"], texts["doc"]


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
