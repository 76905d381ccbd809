"""One word in each line, with its tags beside it: CoNLL's columns and CoNLL-U."""

from __future__ import annotations

import logging
import re
from collections import Counter
from itertools import chain, islice, takewhile
from statistics import mode
from typing import Iterable, Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.sources import read_lines, unpacked_name
from pipetune.data_utils.readers.table import ColumnProfile, Origin
from pipetune.data_utils.spans.tags import OUTSIDE, are_entity_tags, is_entity_tag
from pipetune.data_utils.spans.word_columns import (
    DOCUMENT_MARKER,
    SAMPLED_LINES,
    TAG_NAMES,
    TEXT_NAMES,
    WORD_NAMES,
    WORD_NUMBER,
    Sentence,
    are_words,
    column_roles,
    named,
)
from pipetune.options.reading import FileFormatOptions, named_character
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)


_SUFFIX = re.compile(r"\.(conll\w*|iob\d?|bio(es)?|bmes)", re.IGNORECASE)
_QUOTED = re.compile('"(.+)"')
_SIGN_AND_TAG = re.compile(r"\S+([,;])([^\s,;]+)")
_MOST_TITLES = 5
_CONLLU_COLUMNS, _UPOS = 10, 3


def has_conll_name(path: str) -> bool:
    return bool(_SUFFIX.fullmatch(unpacked_name(path).suffix))


def _cells_between_signs(line: str, sign: str) -> list[str]:
    """The word may be that sign or a quote, which a spreadsheet encloses in quotes and a script leaves bare."""
    if not line.strip(f"{sign} "):
        return []
    found = re.findall(f'"((?:[^"]|"")+)"(?={sign}|$)|(^{sign}(?={sign})|[^{sign}]+)', line)
    return [enclosed.replace('""', '"') or bare.strip(" ") for enclosed, bare in found]


def _cells(line: str, options: FileFormatOptions, *, keeps_empty: bool = False) -> list[str]:
    """Between tabs a word may hold a space, or be one."""
    line = line.rstrip(" \t\n")
    delimiter = named_character(options.delimiter) or ("\t" if "\t" in line else " ")
    if delimiter in (",", ";"):
        return _cells_between_signs(line, delimiter)
    first, *others = (cell.strip(" ") for cell in (line.lstrip(" ") if delimiter == " " else line).split(delimiter))
    cells = [first, *(cell for cell in others if cell or keeps_empty)] if line.strip() else []
    if (others and all(map(_QUOTED.fullmatch, cells))) or '""""' in cells:  # as R and pandas write them
        return [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
    return cells


def _is_header(cells: Sequence[str]) -> bool:
    return bool(named(cells, (*WORD_NAMES, "text")) and named(cells, TAG_NAMES))


def begins_with_table_header(path: str, encoding: str) -> bool:
    first = next((line for line in read_lines(path, encoding) if line.strip()), "")
    names = re.split("[\t,;|]", first)
    return len(names) > 1 and bool(named(names, TEXT_NAMES) or _is_header(names))


def _word_lines(lines: Iterable[list[str]]) -> list[list[str]]:
    """Those that cannot be comments."""
    return [cells for cells in lines if cells and not cells[0].startswith(("#", "-DOCSTART-"))]


def sign_before_tags(path: str, encoding: str) -> str | None:
    """The comma or semicolon, if one stands before each tag."""
    sample = islice(read_lines(path, encoding), SAMPLED_LINES)
    lines = [line.strip() for line in sample if line.strip(",; \n") and not line.startswith("#")]
    matches = [_SIGN_AND_TAG.fullmatch(line) for line in lines]
    has_tags = are_entity_tags([match[2] if match else "" for match in matches])
    return mode(match[1] for match in matches if match) if has_tags else None


def is_conll(path: str, encoding: str, options: FileFormatOptions) -> bool:
    if has_conll_name(path):
        return True
    lines = [_cells(line, options) for line in islice(read_lines(path, encoding), SAMPLED_LINES)]
    words = _word_lines(lines)
    if not words or unpacked_name(path).suffix.lower() == ".csv":
        return False
    (width, count), *_ = Counter(map(len, words)).most_common()
    has_sentence_column = width > 1 and not is_entity_tag(words[0][-1]) and named(words[0], TEXT_NAMES)
    has_spaces = sum(any(" " in cell for cell in cells) for cells in words) > 0.1 * len(words)
    if has_sentence_column or has_spaces or count < 0.8 * len(words):
        return False
    columns = list(zip(*(cells for cells in words if len(cells) == width)))
    if width > 1 and (any(map(are_entity_tags, columns)) or columns[-1].count(OUTSIDE) > 0.3 * count):
        return True
    breaks = sum(bool(before and not cells) for before, cells in zip(lines, lines[1:]))
    has_tags = any(ColumnProfile(column).repeats for column in columns)  # as short lines of text do not
    return (has_tags if width > 1 else are_words(columns[0])) and 0 < 2 * breaks <= len(words)


class _Layout(NamedTuple):
    width: int
    word: int
    tag: int | None
    sentence: int | None  # a column that names each word's sentence or document
    is_numbered: bool
    known_tags: frozenset[str]

    def is_tag(self, cell: str) -> bool:
        return cell in self.known_tags or is_entity_tag(cell)


def _layout(path: str, lines: Sequence[list[str]], header: Sequence[str], options: FileFormatOptions) -> _Layout:
    words = _word_lines(lines) or [cells for cells in lines if cells]
    if not words:
        raise UserError(f"{path} is empty. Export it again, or name another file.")
    (width, _), *_ = Counter(map(len, words)).most_common()
    columns = list(zip(*(cells for cells in words if len(cells) == width)))
    is_numbered = width > 1 and all(map(WORD_NUMBER.fullmatch, columns[0]))
    word, tag, sentence = column_roles(path, header if len(header) == width else [""] * width, columns, options)
    if tag is None and width > word + 1:
        is_conllu = width == _CONLLU_COLUMNS or (width > _UPOS and unpacked_name(path).suffix.lower() == ".conllu")
        tag = _UPOS if is_conllu and word == 1 else width - 1
    found = "no tags"
    if tag is not None:
        found = f"tags such as {listed(list(dict.fromkeys(columns[tag])), 3)} in column {tag + 1}"
    choice = " --data.text-columns and --data.label-column choose others." if width > 2 else ""
    log.info("%s: a word a line, in column %d, and %s.%s", path, word + 1, found, choice)
    return _Layout(width, word, tag, sentence, is_numbered, frozenset(() if tag is None else columns[tag]))


def _is_comment(cells: Sequence[str], layout: _Layout) -> bool:
    """A word may begin with # too."""
    if not cells[0].startswith("#"):
        return False
    has_tag = layout.tag is None or (layout.tag < len(cells) and layout.is_tag(cells[layout.tag]))
    return layout.is_numbered or len(cells) != layout.width or not has_tag


def _fitted(cells: list[str], line: str, layout: _Layout) -> list[str] | None:
    """The cells of a line that has another number of them than most do, if it is plain what they are."""
    if layout.tag is None:
        return cells if len(cells) > layout.word else None
    spaced = line.split()
    for candidate in (cells, spaced):
        is_whole = len(candidate) > max(layout.word, layout.tag)
        if is_whole and layout.is_tag(candidate[layout.tag]):  # with more or fewer after the tag
            return candidate
    extra = len(spaced) - layout.width
    if extra == -1 and line[0].isspace():  # the word is a space
        return ["", *spaced]
    if extra > 0 and layout.is_tag(spaced[layout.tag + extra]):  # the word has spaces in it
        stop = layout.word + extra + 1
        return [*spaced[: layout.word], " ".join(spaced[layout.word : stop]), *spaced[stop:]]
    return None


def _has_fixed_tabs(lines: Sequence[str]) -> bool:
    """Then two in a row have an empty cell between them, and do not just align the columns."""
    lines = [line.rstrip() for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    return len({line.count("\t") for line in lines}) == 1 and "\t" in lines[0]


def _has_a_sentence_a_line(lines: Sequence[str]) -> bool:
    """As spaCy's .iob files do: Ada|NNP|B-PER sings|VBZ|O."""
    items = [item for line in lines for item in line.split()]
    return all("|" in item for item in items) and are_entity_tags([item.rpartition("|")[2] for item in items])


def _sentence_lines(path: str, encoding: str) -> Iterator[Sentence]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if items := [item.split("|") for item in line.split()]:
            yield number, [parts[0] or "|" for parts in items], [parts[-1] if parts[1:] else "" for parts in items]


def _count_titles(lines: Sequence[tuple[str, list[str]]]) -> int:
    """Those above the header or the first word, which lack the tags or the tabs of the rest."""
    words = [(line, cells) for line, cells in lines if _word_lines([cells])]
    has_entities = any(are_entity_tags([cells[column] for _, cells in words[1:]]) for column in (0, -1))
    has_tabs = len(words) > 1 and all("\t" in line for line, _ in words[min(_MOST_TITLES, len(words) // 2) :])

    def is_title(line: str, cells: list[str]) -> bool:
        if _is_header(cells) or any(map(is_entity_tag, cells)):
            return False
        return has_entities or (has_tabs and "\t" not in line)

    titles = list(takewhile(lambda entry: is_title(*entry), words))
    return lines.index(titles[-1]) + 1 if 0 < len(titles) <= _MOST_TITLES else 0


def read_conll(path: str, encoding: str, options: FileFormatOptions) -> Iterator[Sentence]:
    sample = list(islice(read_lines(path, encoding), SAMPLED_LINES))
    if not options.delimiter and _has_a_sentence_a_line(sample):
        yield from _sentence_lines(path, encoding)
        return
    keeps_empty, numbered = _has_fixed_tabs(sample), enumerate(read_lines(path, encoding), 1)
    lines = ((number, line, _cells(line, options, keeps_empty=keeps_empty)) for number, line in numbered)
    head = list(islice(lines, SAMPLED_LINES))
    titles = _count_titles([(line, cells) for _, line, cells in head]) if options.header is None else 0
    if titles:
        shown = listed([line.strip() for _, line, cells in head[:titles] if cells], 3)
        log.warning("%s: %s is read as a title, and left out. If these are words, give each its tag.", path, shown)
        head = head[titles:]
    first = next((entry for entry in head if _word_lines([entry[2]])), None)
    header = first[2] if first and (_is_header(first[2]) if options.header is None else options.header) else []
    head = [entry for entry in head if not (header and entry is first)]
    layout = _layout(path, [cells for _, _, cells in head], header, options)

    start = 0
    rows: list[list[str]] = []
    for number, line, cells in chain(head, lines, [(0, "", [])]):
        is_break = not cells or bool(DOCUMENT_MARKER.match(line))
        mark = slice(0) if layout.sentence is None else slice(layout.sentence, layout.sentence + 1)
        if rows and (is_break or (len(cells) == layout.width and cells[mark] not in ([""], rows[0][mark]))):
            tags = None if layout.tag is None else [row[layout.tag] for row in rows]
            yield start, [row[layout.word] for row in rows], tags
            rows = []
        if is_break or (_is_comment(cells, layout) and (not rows or layout.is_numbered or line.startswith("# "))):
            continue
        if layout.is_numbered and not cells[0].isdigit() and WORD_NUMBER.fullmatch(cells[0]):
            continue
        fitted = cells if len(cells) == layout.width else _fitted(cells, line, layout)
        if fitted is None:
            raise UserError(
                f"{Origin(path).at(number)}: {quoted(line.strip())} has {counted(len(cells), 'column')}, where the "
                f"other lines have {layout.width}. Give each word its tag, and leave an empty line after a sentence."
            )
        start = start if rows else number
        rows.append(fitted)
