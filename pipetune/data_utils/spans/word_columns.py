"""Which columns hold the words, their tags and their sentences, where each line or row has one word."""

from __future__ import annotations

import re
from operator import eq
from typing import List, Optional, Sequence, Tuple

from pipetune.data_utils.readers.cells import find_name, name_key, word_count
from pipetune.data_utils.spans.tags import are_entity_tags, tag_every_word, type_of
from pipetune.options.reading import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

Sentence = Tuple[int, List[str], Optional[List[str]]]  # its first line, its words, and their tags

SAMPLED_LINES = 2000
DOCUMENT_MARKER = re.compile(r"\s*(-docstart-|#(begin|end) document)", re.IGNORECASE)
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has 3-4 for a contraction of two words, and 8.1 for a gap
WORD_NAMES = "word", "token", "form", "words", "tokens"
TAG_NAMES = "nertag", "nertags", "ner", "ne", "iob", "bio", "tag", "tags", "label", "labels", "entity", "upos", "pos"
_SENTENCE_NAMES = "sentence", "sentenceid", "sentenceidx", "sentencenumber", "sentenceno", "sentid", "sent", "docid"
TEXT_NAMES = "text", "context", "content", *_SENTENCE_NAMES


def named(names: Sequence[str], usual: Sequence[str]) -> list[int]:
    keys = list(map(name_key, names))
    return [keys.index(name) for name in usual if name in keys]


def are_words(cells: Sequence[str]) -> bool:
    """In Chinese, a whole sentence has no space either."""
    return sum(word_count(cell) > 2 for cell in cells) <= 0.1 * len(cells)


def _entity_column(columns: Sequence[Sequence[str]]) -> int | None:
    """The last that marks entities."""
    chosen: int | None = None
    for index, column in enumerate(columns):
        if are_entity_tags(column):
            # A further column of fewer entities of the same types is an inner layer, or a system's output.
            before = column if chosen is None else columns[chosen]
            own, earlier = ([type_of(tag) for tag in tags if type_of(tag)] for tags in (column, before))
            chosen = chosen if len(own) < len(earlier) and set(own) <= set(earlier) else index
    return chosen


def has_runs(column: Sequence[str]) -> bool:
    return 2 * sum(map(eq, column, column[1:])) > len(column)


def _given_column(path: str, names: Sequence[str], given: str, flag: str) -> int:
    found = find_name(names, given)
    if not found:
        raise UserError(f"{flag}: {path} has no column {quoted(given)}. Give a number from 1 to {len(names)}.")
    return found[0]


def column_roles(
    path: str, names: Sequence[str], columns: Sequence[Sequence[str]], options: FileFormatOptions
) -> tuple[int, int | None, int | None]:
    """The columns of the words, the tags and the sentences: by their names, or else by what they hold."""
    tag, entities = next(iter(named(names, TAG_NAMES)), None), _entity_column(columns)
    if entities is not None and len(columns) > 1 and (tag is None or tag_every_word(columns[tag])):
        tag = entities
    if options.label_column and (tag is not None or find_name(names, options.label_column[0])):
        tag = _given_column(path, names, options.label_column[0], "--data.label-column")
    # Before the words there may be their numbers, and those of their sentence or document.
    others = [index for index in range(len(columns)) if index != tag] or [0]
    wordy = [index for index in others if not all(map(WORD_NUMBER.fullmatch, columns[index]))] or others
    varied = [index for index in wordy[: -1 if tag is None else None] if not has_runs(columns[index])]
    word = [*named(names, (*WORD_NAMES, "text")), *varied, *wordy][0]
    if options.text_columns:
        word = _given_column(path, names, options.text_columns[0], "--data.text-columns")
    unnamed = [index for index in reversed(others) if index < word and not names[index] and has_runs(columns[index])]
    return word, tag, next(iter(named(names, _SENTENCE_NAMES) or unnamed), None)
