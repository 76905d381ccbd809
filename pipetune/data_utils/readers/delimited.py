"""Lines cut into cells, through Python's `csv`, and the table in such a grid of cells."""

from __future__ import annotations

import csv
import logging
import re
from functools import partial
from itertools import chain, dropwhile, islice, tee
from typing import Iterable, Iterator

from pipetune.data_utils.readers.cells import filled_cells
from pipetune.data_utils.readers.limits import MAX_LINE_CHARACTERS
from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.options.reading import NO_CHARACTER, named_character
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

EXCEL_HINT = re.compile(r'(?i)"?sep=(.)"?\s*')  # a first line that names the delimiter
CODE_FENCE = ["```"]


class BrokenQuoteError(UserError):
    """A cell whose opening quote is never closed, or is closed before the cell ends."""

    line: int


def _repaired(lines: Iterable[str], style: str, delimiter: str) -> Iterable[str]:
    """Returns lines in one of the styles that `csv` refuses, in the style that it reads."""
    if style == "double_padded":
        spaces_after_a_quote = re.compile(f'(?<!")((?:"")*") +(?={re.escape(delimiter)}|$)')
        return map(partial(spaces_after_a_quote.sub, r"\1"), lines)
    if style == "double_backslash":  # as Spark and MySQL write
        return (line.replace('\\"', '""') for line in lines)
    if style == "single_backslash":  # as Weka writes
        return (line.replace("\\'", "''") for line in lines)
    return lines


def split_lines(lines: Iterable[str], spec: ReadSpec, *, strict: bool = True) -> Iterator[Row]:
    """Yields the cells of each record, with the number of its first line. A blank line has no cells."""
    delimiter = named_character(spec.delimiter) or NO_CHARACTER
    if not spec.quoting:
        cut_at = None if delimiter == " " else delimiter
        yield from enumerate(([] if line.isspace() else line.rstrip("\n").split(cut_at) for line in lines), 1)
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    style = spec.quote_style or "double"
    quote = "'" if style.startswith("single") else '"'
    lines = _repaired(lines, style, delimiter)
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        error = BrokenQuoteError(
            f"{spec.file}, line {number}: a cell opens with a double quote but does not end with one. Enclose the "
            'whole cell in quotes and double those inside it (""), or pass --data.quoting false if quotes are text.'
        )
        error.line = number
        raise error from None


def split_rows(path: str, spec: ReadSpec) -> Iterator[Row]:
    """Yields the cells of each record of a file."""
    lines = read_lines(path, spec.encoding, returns_end_lines=spec.line_ends == "any")
    first = ["\n" if EXCEL_HINT.fullmatch(line) else line for line in islice(lines, 1)]
    return split_lines(chain(first, lines), spec)


def _fitted(place: str, cells: list[str], width: int, delimiter: str | None) -> list[str]:
    """Returns a row with `width` cells. A sheet has no delimiter, and its rows may have any length."""
    if delimiter and (len(cells) < width or filled_cells(cells[width:])):
        raise UserError(
            f"{place} has {counted(len(cells), 'cell')}, but the table has {counted(width, 'column')}: "
            f"{quoted(delimiter.join(cells))}. Give each row all its cells, with double quotes around one that holds "
            f"{delimiter!r} or a line break. If the file is sound, set --data.delimiter or --data.quoting."
        )
    return cells[:width] + [""] * (width - len(cells))


def _body(origin: Origin, spec: ReadSpec, rows: Iterator[Row], header: list[str] | None, width: int) -> Iterator[Row]:
    delimiter = named_character(spec.delimiter) if spec.format == "delimited" else None
    omitted = set(spec.omit_rows or ())
    blanks: list[Row] = []  # in a single column they are empty texts, so that the nth prediction is the nth line's
    spills = []
    for row in rows:
        number, cells = row
        if len(cells) == width > 1 and cells[0].strip() and cells != header and number not in omitted:
            yield row  # as nearly every row is
            continue
        if number in omitted or cells == header:
            blanks = []
            continue
        is_empty_text = width == 1 and cells == [""]  # written as "", which is a row even at the end
        if not (any(map(str.strip, cells)) or is_empty_text) or cells == CODE_FENCE:
            blanks += [(number, [""])] if width == 1 else []
            continue
        if len(cells) != width:
            if delimiter and spec.join_spills and filled_cells(cells[width:]):
                cells = [*cells[: width - 1], delimiter.join(cells[width - 1 :]).rstrip(delimiter)]
                spills.append(number)
            cells = _fitted(origin.at(number), cells, width, delimiter)
        if blanks:
            yield from blanks
            blanks = []
        yield number, cells
    if spills:
        problem = f"{origin.at(spills[0])}: a text spills into columns without a name ({counted(len(spills), 'row')})"
        log.warning("%s. Its pieces are joined; if they are something else, name those columns.", problem)


def grid_table(origin: Origin, spec: ReadSpec, rows: Iterator[Row]) -> Table:
    """Returns the table in a grid of text cells. Rows that repeat its header are left out."""
    rows, ahead = tee(dropwhile(lambda row: not filled_cells(row[1]), rows))
    header = next((cells for number, cells in ahead if number == spec.header_row), None) if spec.header else None
    width = spec.column_count or 1
    names = [*(header or ()), *[""] * width][:width]
    return Table(origin, spec, names, _body(origin, spec, rows, header, width))


def read_delimited(path: str, spec: ReadSpec) -> Table:
    return grid_table(Origin(path), spec, split_rows(path, spec))


def filled_rows(path: str, spec: ReadSpec) -> Iterator[Row]:
    """Yields the rows that are neither empty nor omitted, each with as many cells as it has."""
    omitted = set(spec.omit_rows or ())
    return (row for row in split_rows(path, spec) if row[0] not in omitted and any(map(str.strip, row[1])))


def read_trec(path: str, spec: ReadSpec) -> Table:
    """Reads the lines of a ranking file. They have no header, and each keeps its own number of cells."""
    return Table(Origin(path), spec, [""] * (spec.column_count or 1), filled_rows(path, spec))
