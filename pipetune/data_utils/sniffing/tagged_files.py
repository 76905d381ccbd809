"""Recognises the formats that only tagged text has, and settles the layout of a CoNLL file."""

from __future__ import annotations

import os
import re
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import AbstractSet, Sequence

from pipetune.data_utils.readers.brat import annotation_files
from pipetune.data_utils.readers.conll import SAMPLED_LINES, SIGNS, is_word_line, line_cells
from pipetune.data_utils.readers.sentence_lines import file_pairs, spaced_lines
from pipetune.data_utils.readers.sources import folder_entries, read_lines, unpacked_name
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import ColumnProfile, Origin, Row, Table, empty_file
from pipetune.data_utils.readers.tags import OUTSIDE, TaggedFileError, is_entity_tag
from pipetune.data_utils.schemas.usual_names import SPLIT_NAMES, count_names
from pipetune.data_utils.sniffing.encodings import sniff_encoding
from pipetune.data_utils.sniffing.headers import sniff_header
from pipetune.data_utils.sniffing.tags import marks_entities, usual_tags
from pipetune.data_utils.sniffing.word_rows import WHOLE_TEXT_NAMES, are_words, sniff_word_columns

_SUFFIX = re.compile(r"\.(conll\w*|iob\d?|bio(es)?|bmes)", re.IGNORECASE)
_MOST_TITLES = 5
_USUAL_WIDTH_FRACTION = 0.8  # of the lines of a CoNLL file, which have the same number of columns
_OUTSIDE_FRACTION = 0.3  # of the words, which have the tag O where plain tags mark entities


def has_conll_name(path: str) -> bool:
    return bool(_SUFFIX.fullmatch(unpacked_name(path).suffix))


def _has_file_of_tags(path: str, spec: ReadSpec) -> bool:
    """Returns True for a pair such as seq.in and seq.out. A pair of translations has no tags."""
    for _, tags_file in file_pairs(path):
        lines = islice(spaced_lines(str(tags_file), spec), SAMPLED_LINES)
        sentences = [tags for _, tags in lines if tags]
        tags = [tag for sentence in sentences for tag in sentence]
        if len(tags) > 2 * len(sentences) and (marks_entities(tags) or tags_file.name == "seq.out"):
            return True
    return False


def _refuse_several_splits(path: str, spec: ReadSpec) -> None:
    folder = Path(os.path.expanduser(path))
    named = [str(entry) for entry in folder_entries(folder) if entry.is_dir() and entry.name.casefold() in SPLIT_NAMES]
    splits = [each for each in named if annotation_files(each) or _has_file_of_tags(each, spec)]
    if len(splits) > 1:
        fix = "Name each with its own option: --data.train-file, --data.validation-file or --data.test-file"
        raise TaggedFileError(f"{path} holds several splits: {', '.join(splits)}. {fix}.")


def sniff_several_files(path: str, spec: ReadSpec, trained_encoding: str | None) -> ReadSpec | None:
    """Returns how to read brat's files, or sentences beside their tags; or None if `path` is neither."""
    if os.path.isdir(os.path.expanduser(path)):
        _refuse_several_splits(path, spec)
    annotations = annotation_files(path) if spec.format in (None, "brat") else []
    if annotations:
        files = [file for each in annotations for file in (each.with_suffix(".txt"), each) if file.is_file()]
        spec = spec.choose("it has brat's .ann files", format="brat")
    elif spec.format == "two_files" or (not spec.format and _has_file_of_tags(path, spec)):
        files = [file for pair in file_pairs(path) for file in pair]
        spec = spec.choose("a file of sentences lies beside a file of their tags", format="two_files")
    else:
        return None
    return sniff_encoding(list(map(str, files)), spec, trained_encoding)


def _delimiter(lines: Sequence[str]) -> str:
    words = [line.strip() for line in lines if line.strip(",; \t\n") and is_word_line([line])]
    if 2 * sum("\t" in line for line in words) > len(words):
        return "tab"
    for sign in SIGNS:
        tags = [line.rpartition(sign)[2].strip(' "') for line in words if sign in line]
        if len(tags) > _USUAL_WIDTH_FRACTION * len(words) and marks_entities(tags):
            return sign
    return "space"


def _width(words: Sequence[list[str]]) -> int:
    """Where the lines differ in their number of cells, tabs only align the columns."""
    widths = [len(cells) for cells in words]
    has_fixed_width = widths.count(mode(widths)) >= len(widths) - _MOST_TITLES and len(widths) > 2 * _MOST_TITLES
    return mode(widths if has_fixed_width else [sum(map(bool, cells)) for cells in words])


def _titles(words: Sequence[Row], spec: ReadSpec, expected: AbstractSet[str]) -> list[int]:
    """Returns the lines above the header or the first word, which lack the tags or the tabs of the rest."""
    below = [cells for _, cells in words[min(_MOST_TITLES, len(words) // 2) :]]
    edges = [[cells[column] for cells in below] for column in (0, -1)]
    known_tags = {tag for tags in edges if marks_entities(tags) for tag in tags}
    has_tabs = spec.delimiter == "tab" and all(len(cells) > 1 for cells in below)
    for index, (_, cells) in enumerate(words[: _MOST_TITLES + 1]):
        has_tag = any(cell in known_tags or is_entity_tag(cell) or marks_entities([cell]) for cell in cells)
        if count_names(cells, expected) > 1 or has_tag or not (known_tags or (has_tabs and len(cells) == 1)):
            return [number for number, _ in words[:index]]
    return []


def _looks_like_conll(lines: Sequence[Row], words: Sequence[Row], width: int) -> bool:
    columns = list(zip(*(cells for _, cells in words if len(cells) == width)))
    if not columns or len(columns[0]) < _USUAL_WIDTH_FRACTION * len(words) or not all(map(are_words, columns)):
        return False
    has_outside = usual_tags(columns[-1]).count(OUTSIDE) > _OUTSIDE_FRACTION * len(words)
    if width > 1 and (has_outside or any(map(marks_entities, columns))):
        return True
    breaks = sum(bool(before and not cells) for (_, before), (_, cells) in zip(lines, lines[1:]))
    has_tags = any(ColumnProfile(column).repeats for column in columns)  # as short lines of text do not
    return (has_tags or width == 1) and 0 < 2 * breaks <= len(words)


def _is_table(path: str, first: Sequence[str]) -> bool:
    """Returns True for a header that names sentences, or that of a CSV file, whose quotes follow stricter rules."""
    if any(map(is_entity_tag, first)):
        return False
    names_sentences = len(first) > 1 and count_names(first, frozenset().union(*WHOLE_TEXT_NAMES)) > 0
    return names_sentences or unpacked_name(path).suffix.lower() == ".csv"


def _sniff_conll(path: str, spec: ReadSpec, expected: AbstractSet[str]) -> ReadSpec | None:
    lines = list(islice(line_cells(path, spec), SAMPLED_LINES))
    words = [line for line in lines if is_word_line(line[1])] or [line for line in lines if line[1]]
    if not words:
        raise empty_file(path)
    if spec.header is None and spec.omit_rows is None:
        spec = spec.choose("they stand above the words, without tags", omit_rows=_titles(words, spec, expected) or None)
    words = [line for line in words if line[0] not in (spec.omit_rows or ())] or words
    first = words[0][1]
    width = spec.column_count or _width([cells for _, cells in words])
    filled = [(number, cells if len(cells) == width else list(filter(None, cells))) for number, cells in words]
    is_declared = spec.format == "conll" or has_conll_name(path)
    if not is_declared and (_is_table(path, first) or not _looks_like_conll(lines, filled, width)):
        return None

    names = [""] * width
    if spec.header or spec.header_row or (spec.header is None and count_names(first, expected) > 1):
        titles = spec.omit_rows
        spec = sniff_header(Origin(path), words, spec, expected)
        spec = spec.choose("they stand above the header", omit_rows=[*(titles or ()), *(spec.omit_rows or ())] or None)
        names = [*dict(words).get(spec.header_row or 0, []), *names][:width]
    spec = spec.choose("it has a word in each line", format="conll", column_count=width)
    rows = (line for line in filled if len(line[1]) == width and line[0] != spec.header_row)
    return sniff_word_columns(Table(Origin(path), spec, names, rows))


def sniff_word_lines(path: str, spec: ReadSpec, expected: AbstractSet[str]) -> ReadSpec | None:
    """Returns how to read a text file as CoNLL or as spaCy's sentences, or None if it is neither."""
    lines = list(islice(read_lines(path, spec.encoding), SAMPLED_LINES))
    items = [item for line in lines for item in line.split()]
    has_bars = all("|" in item for item in items) and marks_entities([item.rpartition("|")[2] for item in items])
    if has_bars and len(items) > len(lines) and not (spec.format or spec.delimiter):
        return spec.choose("each word has its tag after a bar", format="iob")
    spec = spec.choose("it stands between each word and its tag", delimiter=_delimiter(lines))
    return _sniff_conll(path, spec, expected)
