"""BEIR's folders and LlamaIndex's JSON, as tables with a row for each judgement.

A passage that answers no query has a row with no query, and a query that lacks its passage has one with no passage.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, Mapping, Tuple

from pipetune.data_utils.readers.cells import as_number, cell_text
from pipetune.data_utils.readers.json_files import line_values, load_document
from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Table
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

LLAMA_INDEX_KEYS = ("queries", "corpus", "relevant_docs")
BEIR_CORPUS = "corpus.jsonl"
BEIR_QUERIES = "queries.jsonl"
BEIR_JUDGEMENTS = "qrels"

_COLUMNS = ("query_id", "query", "passage_id", "passage", "relevance")

_Texts = Mapping[str, Any]  # by id
_Judgement = Tuple[str, str, float]  # a query's id, a passage's id and a grade


def titled_text(record: Mapping[str, Any]) -> str:
    """Joins a record's title and text with a space, as BEIR does."""
    return " ".join(filter(None, (cell_text(record.get(key)).strip() for key in ("title", "text"))))


def _table(origin: Origin, spec: ReadSpec, queries: _Texts, corpus: _Texts, judgements: list[_Judgement]) -> Table:
    def rows() -> Iterator[list[Any]]:
        for query, passage, grade in judgements:
            yield [query, queries.get(query, ""), passage, corpus.get(passage, ""), grade]
        judged = {passage for _, passage, _ in judgements}
        for passage, text in corpus.items():
            if passage not in judged:
                yield ["", "", passage, text, ""]

    return Table(origin, spec, _COLUMNS, enumerate(rows(), 1))


def read_llama_index(path: str, spec: ReadSpec) -> Table:
    document = load_document(path, spec.encoding)
    if not (isinstance(document, dict) and all(isinstance(document.get(key), dict) for key in LLAMA_INDEX_KEYS)):
        raise UserError(
            f"{path} must hold the objects queries, corpus and relevant_docs, each by id, as LlamaIndex saves them. "
            "Save it again with `save_json`."
        )
    queries, corpus, relevant = (document[key] for key in LLAMA_INDEX_KEYS)
    judgements: list[_Judgement] = []
    for query in {**queries, **relevant}:
        passages = relevant.get(query) or [""]
        judgements += [(query, cell_text(each), 1) for each in (passages if isinstance(passages, list) else [passages])]
    return _table(Origin(path, "pair"), spec, queries, corpus, judgements)


def _beir_texts(path: Path, encoding: str | None) -> dict[str, str]:
    texts = {}
    for number, record in line_values(str(path), encoding):
        if not (isinstance(record, dict) and "_id" in record and "text" in record):
            raise UserError(f'{path}, line {number}: write each line as an object with an "_id" and a "text".')
        texts[cell_text(record["_id"])] = titled_text(record)
    return texts


def _beir_judgements(path: Path, encoding: str | None, queries: _Texts) -> Iterator[_Judgement]:
    for number, line in enumerate(read_lines(str(path), encoding), 1):
        fields = [field.strip() for field in line.split("\t")]
        grade = as_number(fields[-1])
        is_header = number == 1 and grade is None
        if is_header or not line.strip():
            continue
        if len(fields) != 3 or grade is None:
            raise UserError(
                f"{path}, line {number}: write a query's id, a passage's id and a grade, with tabs between."
            )
        if fields[0] not in queries:
            raise UserError(f"{path}, line {number}: {BEIR_QUERIES} has no query {quoted(fields[0])}. Add it there.")
        yield fields[0], fields[1], grade


def read_beir(path: str, spec: ReadSpec) -> Table:
    """Reads the folder at `path`. `spec.sheet` names its file of judgements, such as `train`."""
    folder = Path(os.path.expanduser(path))
    queries = _beir_texts(folder / BEIR_QUERIES, spec.encoding)
    corpus = _beir_texts(folder / BEIR_CORPUS, spec.encoding)
    judged = folder / BEIR_JUDGEMENTS / f"{spec.sheet}.tsv"
    judgements = list(_beir_judgements(judged, spec.encoding, queries))
    return _table(Origin(str(judged), "judgement"), spec, queries, corpus, judgements)
