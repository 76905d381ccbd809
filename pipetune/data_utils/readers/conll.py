"""One word in each line, with its tags beside it: CoNLL's columns and CoNLL-U."""

from __future__ import annotations

import re
from itertools import chain, islice
from typing import Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import find_name
from pipetune.data_utils.readers.delimited import split_rows
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.data_utils.readers.tags import TaggedFileError, is_entity_tag
from pipetune.options.reading import named_character
from pipetune.utilities.wording import counted, quoted

SAMPLED_LINES = 2000
DOCUMENT_MARKER = re.compile(r"\s*(-docstart-|#(begin|end) document)", re.IGNORECASE)
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has 3-4 for a contraction of two words, and 8.1 for a gap
SIGNS = ",", ";", "|"  # the delimiters that a word may also hold


def _unquoted(cell: str) -> str:
    is_enclosed = len(cell) > 2 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_enclosed else cell


def line_cells(path: str, spec: ReadSpec) -> Iterator[Row]:
    """Yields each line's cells. A quote is often a word here, so it never carries a cell over to the next line."""
    for number, raw_cells in split_rows(path, spec.model_copy(update={"quoting": False})):
        cells = [cell.strip(" ") for cell in raw_cells]
        while cells and not cells[-1].strip():
            cells.pop()
        if '""""' in cells or (len(cells) > 1 and all(cell != _unquoted(cell) for cell in cells)):
            cells = list(map(_unquoted, cells))  # as pandas and R write them
        yield number, cells


def is_word_line(cells: Sequence[str]) -> bool:
    """Returns True for a line that can be neither a comment nor the start of a document."""
    return bool(cells) and not cells[0].startswith("#") and not DOCUMENT_MARKER.match(cells[0])


class _Layout(NamedTuple):
    """What most lines of a file look like."""

    width: int
    word: int
    tag: int | None
    sign: str | None  # the delimiter, if it is one of `SIGNS`
    is_numbered: bool
    known_tags: frozenset[str]

    def has_tag(self, cells: Sequence[str]) -> bool:
        if len(cells) <= max(self.word, self.tag or 0):
            return False
        return self.tag is None or cells[self.tag] in self.known_tags or is_entity_tag(cells[self.tag])

    def is_comment(self, cells: Sequence[str], *, is_in_sentence: bool) -> bool:
        """A word may begin with # too, so a line that does is a comment only if it does not look like the others."""
        if self.is_numbered:
            return cells[0].startswith("#") or (not cells[0].isdigit() and bool(WORD_NUMBER.fullmatch(cells[0])))
        if not cells[0].startswith("#") or (len(cells) == self.width and self.has_tag(cells)):
            return False
        return not is_in_sentence or cells[0].split()[0] == "#"

    def _with_whole_word(self, cells: list[str], separator: str) -> list[str]:
        stop = self.word + 1 + max(len(cells) - self.width, 0)
        return [*cells[: self.word], separator.join(cells[self.word : stop]), *cells[stop:]]

    def fitted(self, cells: list[str]) -> list[str] | None:
        """Returns a cell for each column, or None if it is not plain which of a line's cells is the tag."""
        if self.sign:
            whole = list(map(_unquoted, self._with_whole_word(cells, self.sign)))
            cells = whole if len(cells) == self.width or self.has_tag(whole) else cells
        if len(cells) == self.width:
            return cells
        spaced = " ".join(cells).split()
        readings = [cells, [cell for cell in cells if cell], spaced, self._with_whole_word(spaced, " ")]
        if len(spaced) == self.width - 1:
            readings.append(["", *spaced])  # the word is a space
        return next(([*each, *[""] * self.width][: self.width] for each in readings if self.has_tag(each)), None)


def _layout(names: Sequence[str], head: Sequence[Row], spec: ReadSpec) -> _Layout:
    words = [cells for _, cells in head if len(cells) == len(names) and is_word_line(cells)]
    word = find_name(names, spec.text_columns[0])[0]
    tag = next(iter(find_name(names, spec.label_column[0])), None) if spec.label_column else None
    is_numbered = word > 0 and all(WORD_NUMBER.fullmatch(cells[0]) for cells in words)
    known_tags = frozenset() if tag is None else frozenset(cells[tag] for cells in words)
    sign = named_character(spec.delimiter)
    return _Layout(len(names), word, tag, sign if sign in SIGNS else None, is_numbered, known_tags)


def _word_rows(origin: Origin, lines: Iterator[Row], layout: _Layout) -> Iterator[Row]:
    is_in_sentence = False
    for number, cells in lines:
        if not cells or DOCUMENT_MARKER.match(" ".join(cells[:2])):
            is_in_sentence = False
            yield number, [""] * layout.width
        elif not layout.is_comment(cells, is_in_sentence=is_in_sentence):
            is_in_sentence = True
            fitted = layout.fitted(cells)
            if fitted is None:
                raise TaggedFileError(
                    f"{origin.at(number)}: {quoted(' '.join(cells))} has {counted(len(cells), 'column')}, where the "
                    f"other lines have {layout.width}. Give each word its tag, and end a sentence with an empty line."
                )
            yield number, fitted


def read_conll(path: str, spec: ReadSpec) -> Table:
    """Returns a row for each word, and an empty one wherever a sentence ends."""
    omitted = {*(spec.omit_rows or ()), spec.header_row if spec.header else None}
    lines = line_cells(path, spec)
    head = list(islice(lines, SAMPLED_LINES))
    header = dict(head).get(spec.header_row or 0, []) if spec.header else []
    width = spec.column_count or 1
    names = [*header, *[""] * width][:width]
    head = [(number, cells) for number, cells in head if number not in omitted]
    rows = _word_rows(Origin(path), chain(head, lines), _layout(names, head, spec))
    return Table(Origin(path), spec, names, rows)
