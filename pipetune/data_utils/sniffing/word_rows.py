"""Files with one word in each line or row: whether a file is one, and which columns hold words, tags and sentences."""

from __future__ import annotations

import re
from operator import eq
from typing import Sequence

from pipetune.data_utils.readers.cells import word_count
from pipetune.data_utils.readers.conll import WORD_NUMBER
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.readers.tags import OUTSIDE, tag_every_word, type_of
from pipetune.data_utils.schemas.tagging import MARK_NAMES, SENTENCE_NAMES, WORD_NAMES
from pipetune.data_utils.schemas.usual_names import first_named, ranked
from pipetune.data_utils.sniffing.tags import entity_key, is_entity_key, marks_entities, usual_tags
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

WHOLE_TEXT_NAMES = ranked("text context content") + SENTENCE_NAMES
_MOST_PHRASES = 0.1  # the fraction of a column of words that may hold several
_PHRASE_OR_LIST = re.compile(r"\S\s+\S|^\[.")
CONLLU_WIDTH = 10
_CONLLU_UPOS = 3


def _filled_columns(table: Table) -> list[list[str]]:
    """Returns the cells of each column in the first rows that are not empty."""
    rows = [row for row in zip(*map(table.cells, table.columns)) if any(row)]
    return [[row[column] for row in rows] for column in table.columns]


def are_words(cells: Sequence[str]) -> bool:
    """Returns False for lists and for sentences, also in Chinese, where those have no spaces."""
    phrases = sum(bool(_PHRASE_OR_LIST.search(cell)) or word_count(cell) > 2 for cell in cells)
    return phrases <= _MOST_PHRASES * len(cells)


def _has_runs(cells: Sequence[str]) -> bool:
    return 2 * sum(map(eq, cells, cells[1:])) > len(cells)


def _entity_column(columns: Sequence[Sequence[str]]) -> int | None:
    """Returns the last that marks entities, unless it only has fewer of the same types, as an inner layer does."""
    chosen = None
    chosen_types: list[str] = []
    for index, cells in enumerate(columns):
        if len(columns) > 1 and are_words(cells) and marks_entities(cells):
            types = [type_of(tag) for tag in usual_tags(cells) if type_of(tag)]
            if not (len(types) < len(chosen_types) and set(types) <= set(chosen_types)):
                chosen = index
                chosen_types = types
    return chosen


def _tag_column(table: Table, columns: Sequence[Sequence[str]]) -> int | None:
    named = first_named(table, MARK_NAMES)
    entities = _entity_column(columns)
    tag = entities if entities is not None and (named is None or tag_every_word(usual_tags(columns[named]))) else named
    given = table.spec.label_column
    if given and (tag is not None or table.find(given[0])):
        return table.find_all(given[:1], "--data.label-column")[0]
    return tag


def _word_column(table: Table, columns: Sequence[Sequence[str]], tag: int | None) -> int:
    """Returns the column of the words. Numbers of words, sentences or documents may stand before it."""
    if table.spec.text_columns:
        return table.find_all(table.spec.text_columns[:1], "--data.text-columns")[0]
    named = first_named(table, WORD_NAMES + ranked("text"))
    others = [index for index in range(len(columns)) if index != tag] or [0]
    wordy = [index for index in others if not all(map(WORD_NUMBER.fullmatch, columns[index]))] or others
    varied = [index for index in (wordy[:-1] if tag is None else wordy) if not _has_runs(columns[index])]
    return [*varied, *wordy][0] if named is None else named


def _last_resort_tags(table: Table, columns: Sequence[Sequence[str]], word: int) -> tuple[int, str]:
    """Returns the column of tags, with the reason, in a CoNLL file where no column plainly marks entities."""
    last = len(columns) - 1
    is_conllu = len(columns) == CONLLU_WIDTH or (last >= _CONLLU_UPOS and ".conllu" in table.origin.name.lower())
    if not (is_conllu and word == 1):
        return last, "the tags are in the last column"
    key = table.spec.tag_key or entity_key(columns[last])
    if key and not (table.spec.tag_key or is_entity_key(key)):
        readings = {f"To learn {key}": last, "To learn the parts of speech": _CONLLU_UPOS}
        flags = {reading: {"label_column": [table.title(column)]} for reading, column in readings.items()}
        table.spec.doubt(f"{table.origin.name} has parts of speech, and tags under {quoted(key)} in MISC", flags)
    if key and not table.spec.is_format_1:
        return last, "CoNLL-U's last column marks entities"
    return _CONLLU_UPOS, "these are CoNLL-U's parts of speech"


def sniff_word_columns(table: Table) -> ReadSpec:
    """Chooses the columns of the words, the tags and the sentences: by their names, or else by what they hold."""
    columns = _filled_columns(table)
    tag = _tag_column(table, columns)
    word = _word_column(table, columns, tag)
    spec = table.spec.choose("it has one word in each row", row_holds="word", text_columns=[table.title(word)])
    reason = "its name or its cells are those of tags"
    if tag is None and spec.format == "conll" and word + 1 < len(columns):
        tag, reason = _last_resort_tags(table, columns, word)
    if tag == word:
        raise UserError(f"{table.origin.name} has tags, but no words. Write a word and its tag in each line.")
    titles = [] if tag is None else [table.title(tag)]  # a file to be tagged lacks the column that an option names
    spec = spec.choose(reason, label_column=titles).model_copy(update={"label_column": titles})

    unnamed = [index for index in range(word) if index != tag and not table.names[index] and _has_runs(columns[index])]
    sentence = first_named(table, SENTENCE_NAMES)
    if sentence is None and unnamed:
        sentence = unnamed[-1]
    return spec if sentence is None else spec.choose("it names the sentences", sentence_column=table.title(sentence))


def has_a_word_a_row(table: Table) -> bool:
    """Returns False for a table whose rows hold whole sentences, also where `words` counts them."""
    columns = _filled_columns(table)
    texts = {first_named(table, [tier]) for tier in WHOLE_TEXT_NAMES} - {None}
    if any(table.profile(index).words > 2 and not _has_runs(columns[index]) for index in texts if index is not None):
        return False
    named = first_named(table, WORD_NAMES)
    if named is not None:
        return are_words(columns[named])
    tag = _entity_column(columns)
    if tag is None or OUTSIDE not in usual_tags(columns[tag]):
        return False
    words = columns[_word_column(table, columns, tag)]
    return are_words(words) and not _has_runs(words)
