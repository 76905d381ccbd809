"""A table with one word in each row."""

from __future__ import annotations

import logging
import re
from itertools import chain, islice
from typing import Any, Iterator, Sequence

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.table import ColumnProfile, Origin
from pipetune.data_utils.spans.tags import OUTSIDE, are_entity_tags
from pipetune.data_utils.spans.word_columns import (
    DOCUMENT_MARKER,
    SAMPLED_LINES,
    TEXT_NAMES,
    WORD_NAMES,
    Sentence,
    are_words,
    column_roles,
    has_runs,
    named,
)
from pipetune.options.reading import FileFormatOptions

log = logging.getLogger(__name__)


def _are_single(cells: Sequence[str]) -> bool:
    return sum(not re.search(r"\S\s+\S|^\[.", cell) for cell in cells) > 0.9 * len(cells)


def _columns(records: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Their names, and their cells in the rows that are not empty."""
    names = list(records[0]) if records else []
    rows = [[cell_text(record.get(name)).strip() for name in names] for record in records]
    return names, [[row[index] for row in rows if any(row)] for index in range(len(names))]


def has_a_word_a_row(records: Sequence[dict[str, Any]]) -> bool:
    """Of a table whose rows may also hold whole sentences."""
    names, columns = _columns(records)
    texts = [columns[index] for index in named(names, TEXT_NAMES)]
    if any(ColumnProfile(column).words > 2 and not has_runs(column) for column in texts):
        return False  # beside a text of its own in each row, `words` is a count, or `word` a keyword
    found = named(names, WORD_NAMES)
    if found:
        return _are_single(columns[found[0]])
    has_tags = any(OUTSIDE in column and are_entity_tags(column) and _are_single(column) for column in columns)
    word = columns[column_roles("", names, columns, FileFormatOptions())[0]] if has_tags and len(names) > 1 else []
    return _are_single(word) and are_words(word) and not has_runs(word)


def read_word_rows(
    origin: Origin, rows: Iterator[tuple[int, dict[str, Any]]], options: FileFormatOptions
) -> Iterator[tuple[Sentence, dict[str, Any]]]:
    """Yields each sentence with the cells of its first row.

    A sentence ends where a column that numbers them has a new value, or else at an empty row.
    """
    head = list(islice(rows, SAMPLED_LINES))
    names, columns = _columns([fields for _, fields in head])
    given = [name * (name != str(number)) for number, name in enumerate(names, 1)]  # a number stands in for none
    roles = column_roles(origin.name, given, columns, options)
    word, tag, sentence = (None if at is None else names[at] for at in roles)
    log.info("%s: a word a row, in %r; tags in %r; sentences by %r.", origin.name, word, tag, sentence or "empty rows")
    has_gaps = sentence is None or name_key(sentence) == "docid"

    start, previous, current = 0, head[0][0], ""
    words: list[str] = []
    tags: list[str] = []
    first_row: dict[str, Any] = {}
    for number, fields in chain(head, rows):
        own_word, own_tag, mark = (cell_text(fields.get(name or "")).strip() for name in (word, tag, sentence))
        is_empty = not (own_word or own_tag) or bool(DOCUMENT_MARKER.match(own_word))
        if words and (mark not in ("", current) or (has_gaps and (is_empty or number > previous + 1))):
            yield (start, words, tags if tag else None), first_row
            words, tags = [], []
        previous, current = number, mark or current
        if not is_empty:
            if not words:
                start = number
                first_row = fields
            words.append(own_word)
            tags.append(own_tag)
    if words:
        yield (start, words, tags if tag else None), first_row
