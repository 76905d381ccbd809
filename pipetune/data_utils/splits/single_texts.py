"""The texts that `pipetune embed` reads, a chunk at a time."""

from __future__ import annotations

import os
import sys
from typing import Iterator, Sequence

from pipetune.data_utils.readers.retrieval_sets import BEIR_CORPUS, BEIR_QUERIES
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.pairs import PASSAGE_NAMES, QUERY_NAMES
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.usual_names import best_named
from pipetune.data_utils.sniffing.pairs import RETRIEVAL_FORMATS
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.splits.streaming import row_chunks
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError

_CHUNK_ROWS = 4096


def _text_columns(table: Table, kind: str | None) -> list[str]:
    """Returns the columns that the kind of text settles. Any other file is read as a classifier's is."""
    if table.spec.format in RETRIEVAL_FORMATS:
        path = table.spec.file
        inside = f", such as {os.path.join(path, BEIR_CORPUS)} or {BEIR_QUERIES}" if os.path.isdir(path) else ""
        raise UserError(f"{path} holds both queries and passages. Give --input a file with one text in a row{inside}.")
    if all(name in table.names for name in ("_id", "title", "text")):  # BEIR's corpus, as training reads it
        return ["title", "text"]
    queries = best_named(table, table.columns, QUERY_NAMES)[:1]
    passages = best_named(table, table.columns, PASSAGE_NAMES)[:1]
    if not (queries and passages):
        return []
    if kind is None:
        raise UserError(
            f"{table.origin.name} has both {table.shown(queries)} and {table.shown(passages)}. Choose with --kind "
            "query or --kind document, or with --text-columns."
        )
    return table.titles(queries if kind == "query" else passages)


def stream_texts(paths: Sequence[str], reading: Reading, kind: str | None) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the ids and the texts of every row, in order. Two columns, such as a title and a body, are joined."""
    columns = reading.options.text_columns
    if not columns:
        with terminal.logging_to(sys.stderr, "ERROR"):  # reading it again says the same
            columns = _text_columns(reading.preview(paths[0], Request(CLASSIFICATION, "ignored", text_count=1)), kind)
    request = Request(CLASSIFICATION, "ignored", text_count=len(columns) or 1)
    chosen = {"text_columns": columns} if columns else {}
    for rows in row_chunks(paths, reading, request, KeptColumns(()), _CHUNK_ROWS, **chosen):
        if not rows.texts:
            raise UserError(f"{rows.source} holds token ids, and no texts. Give --input a file of texts.")
        yield rows.ids, [" ".join(filter(None, cells)) for cells in zip(*rows.texts)]
