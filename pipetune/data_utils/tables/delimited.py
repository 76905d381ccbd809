"""CSV, TSV and plain lines: which delimiter a file has, and whether its quotes enclose cells."""

from __future__ import annotations

import csv
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import AbstractSet, Iterable, Iterator, NamedTuple

from pipetune.data_utils.tables.headers import MAX_ROWS_ABOVE_HEADER, count_names, find_table, most_common
from pipetune.data_utils.tables.limits import MAX_CELL_CHARACTERS, oversized_cell
from pipetune.data_utils.tables.sources import read_lines, unpacked_name
from pipetune.data_utils.tables.table import Origin, Row, Table, filled_cells
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

# Where two fit equally well, the one that is rarer in prose wins.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_SINGLE_COLUMN = "\x1f"  # a delimiter that text does not hold
_SAMPLE_LINES = 500
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class _Dialect(NamedTuple):
    delimiter: str
    quoting: bool
    backslash_escapes: bool = False  # \" for a quote inside a cell, as Spark and MySQL write it


class _BrokenQuote(UserError):
    def __init__(self, origin: Origin, number: int, record: str) -> None:
        super().__init__(
            f"{origin.at(number)}: a cell opens with a double quote but does not end with one: {quoted(record)}. "
            'Enclose the whole cell in quotes and double those inside it (""), or pass --data.quoting false if the '
            "quotes of this file are plain text."
        )
        self.number = number


def _record_pattern(delimiter: str, *, allow_inner_quotes: bool) -> re.Pattern[str]:
    """Matches a record whose quoted cells are whole. `csv`'s strict mode would also reject a space after one."""
    sign = re.escape(delimiter)
    space = "" if delimiter == " " else " *"
    bare = f'[^"{sign} ][^{sign}]*' if allow_inner_quotes else f'[^"{sign} ][^"{sign}]*'
    cell = f'{space}(?:"[^"]*(?:""[^"]*)*"{space}|{bare})?'
    return re.compile(f"{cell}(?:{sign}{cell})*")


def _records(origin: Origin, lines: Iterable[str], dialect: _Dialect) -> Iterator[Row]:
    """Each record with the number of its first line."""
    if not dialect.quoting:
        yield from ((number, line.rstrip("\n").split(dialect.delimiter)) for number, line in enumerate(lines, 1))
        return
    record_lines: list[str] = []

    def tracked_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line.replace('\\"', '""') if dialect.backslash_escapes else line)
            yield record_lines[-1]

    is_whole = _record_pattern(dialect.delimiter, allow_inner_quotes=True).fullmatch
    number = 1
    try:
        for cells in csv.reader(tracked_lines(), delimiter=dialect.delimiter, skipinitialspace=True):
            if '"' in record_lines[0] and not is_whole("".join(record_lines).rstrip("\n")):
                raise _BrokenQuote(origin, number, record_lines[0].strip())
            yield number, cells
            number += len(record_lines)
            record_lines.clear()
    except csv.Error:
        if len(record_lines) > 1:
            raise _BrokenQuote(origin, number, record_lines[0]) from None
        raise oversized_cell(origin.at(number)) from None


@dataclass(frozen=True, order=True)
class _DelimiterFit:
    """How well a delimiter divides the first lines. Fits compare by names, and then by regularity."""

    names: int  # expected column names in one row
    regularity: float  # the share of rows that have the usual width
    width: int = field(compare=False)


def _delimiter_fit(lines: list[str], delimiter: str, expected: AbstractSet[str]) -> _DelimiterFit | None:
    fits = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        rows: list[list[str]] = []
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=quoting != csv.QUOTE_NONE)
            rows.extend(cells for cells in reader if "".join(cells).strip())
        start = next((position for position, cells in enumerate(rows) if len(cells) > 1), None)
        if start is None:
            # All the delimiters are inside quotes, unless a stray quote has swallowed the lines that hold them.
            if len(rows) > 1 or len(lines) == 1:
                return None
            continue
        rows, top = rows[start:], rows[start : start + MAX_ROWS_ABOVE_HEADER]
        # Prose, cut at its commas, can leave a piece such as `question`; the other pieces are then no names.
        terse = [cells for cells in top if all(len(cell.split()) <= 4 for cell in cells)]
        names = max((count_names(cells, expected) for cells in terse), default=0)
        widths = [len(cells) for cells in rows if len(cells) > 1]
        if names > 1 or len(widths) >= 0.8 * (len(rows) + start / 4):
            width = most_common(widths)
            fits.append(_DelimiterFit(names, widths.count(width) / len(rows), width))
    return max(fits, default=None)


def _given_delimiter(option: str) -> str:
    delimiter = _DELIMITER_NAMES.get(option.lower(), option)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"--data.delimiter must be one character, such as ';', or 'tab', not {option!r}.")
    return delimiter


def _detect_delimiter(
    lines: list[str], expected: AbstractSet[str], needs_labels: bool
) -> tuple[str, _DelimiterFit | None]:
    fits = {delimiter: fit for delimiter in _DELIMITERS if (fit := _delimiter_fit(lines, delimiter, expected))}
    if not fits:
        return _SINGLE_COLUMN, None
    delimiter = max(fits, key=fits.__getitem__)
    first = next(line for line in lines if line.strip())
    is_single_name = delimiter not in first and count_names([first], expected) > 0
    # Where no labels are needed, lines whose commas all come before a space are sentences.
    is_prose = not needs_labels and delimiter == "," and not any(re.search(r',(?! )|[\d"],', line) for line in lines)
    if (is_single_name and not fits[delimiter].names) or (is_prose and fits[delimiter].names < 2):
        return _SINGLE_COLUMN, None
    return delimiter, fits[delimiter]


def _first_bad_line(origin: Origin, lines: Iterable[str], dialect: _Dialect, width: int) -> float:
    """The first line, below any title, that a dialect cannot read as a row of `width` cells; infinite if none."""
    in_table = False
    try:
        for number, cells in _records(origin, lines, dialect):
            if len(cells) == width or (len(cells) > width and not filled_cells(cells[width:])):
                in_table = True
            elif in_table and filled_cells(cells) not in ([], ["```"]):
                return number
    except _BrokenQuote as error:
        return error.number
    return math.inf if in_table else 0


def _detect_dialect(origin: Origin, encoding: str, delimiter: str, width: int) -> _Dialect:
    """Decides on all of the file, since one stray quote far down would swallow the rows that follow it."""

    def lines() -> Iterator[str]:
        return read_lines(origin.name, encoding)

    plain, enclosing = _Dialect(delimiter, quoting=False), _Dialect(delimiter, quoting=True)
    escaping = _Dialect(delimiter, quoting=True, backslash_escapes=True)
    if not any('"' in line for line in lines()):
        return plain
    reach = {enclosing: _first_bad_line(origin, lines(), enclosing, width)}
    if reach[enclosing] == math.inf and delimiter != "\t":
        return enclosing
    if reach[enclosing] < math.inf and any('\\"' in line for line in lines()):
        reach[escaping] = _first_bad_line(origin, lines(), escaping, width)
    plain_reach = _first_bad_line(origin, lines(), plain, width)
    best = max(reach, key=reach.__getitem__)
    if plain_reach == reach[enclosing] == math.inf:
        # Both readings fit. A program that encloses cells leaves no quote outside them.
        is_enclosed = _record_pattern(delimiter, allow_inner_quotes=False).fullmatch
        return enclosing if all(is_enclosed(line.rstrip("\n")) for line in lines() if '"' in line) else plain
    # A file that encloses the cells of its first line has a broken cell further down, not plain quotes.
    first = next(line for line in lines() if line.strip()).strip()
    encloses_all = all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in first.split(delimiter))
    return plain if plain_reach > reach[best] and not encloses_all else best


def _warn_of_merged_rows(origin: Origin, rows: Iterator[Row], delimiter: str) -> Iterator[Row]:
    """Two stray quotes make one valid cell of all that lies between them. Its lines then look like rows."""
    for number, cells in rows:
        yield number, cells
        record = delimiter.join(cells)
        if "\n" not in record:
            continue
        # A comma before a space is punctuation.
        counts = [line.count(delimiter) - line.count(f"{delimiter} ") for line in record.split("\n")]
        if len(cells) > 1 and set(counts) == {len(cells) - 1}:
            problem = f"a quoted cell spans {len(counts)} lines that each look like a row"
            fix = "If they are rows, remove the quotes or pass --data.quoting false"
            log.warning("%s: %s. %s.", origin.at(number), problem, fix)
            break
    yield from rows


def _plain_lines(path: str, encoding: str) -> Iterator[Row]:
    """Blank lines between texts are kept, so that the nth prediction belongs to the nth line."""
    last = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield from ((blank, [""]) for blank in range(last + 1, number))
            yield number, [line]
            last = number


def read_delimited(
    path: str, encoding: str, options: FileFormatOptions, expected: AbstractSet[str], *, needs_labels: bool
) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    origin = Origin(path)
    lines = list(islice(read_lines(path, encoding), _SAMPLE_LINES))
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    given = options.delimiter or (hint[1] if hint else None)
    skipped = 1 if hint else 0
    lines = lines[skipped:]
    if given:
        delimiter = _given_delimiter(given)
        fit = _delimiter_fit(lines, delimiter, expected)
    else:
        delimiter, fit = _detect_delimiter(lines, expected, needs_labels)
        is_table = fit is not None and (needs_labels or fit.names > 1 or (delimiter == "\t" and fit.regularity > 0.9))
        if unpacked_name(path).suffix.lower() in (".txt", ".text") and not is_table and not options.header:
            log.info("%s: one text in each line; for a table, pass --data.delimiter.", path)
            return Table(origin, [""], _plain_lines(path, encoding), has_header=False)
    if options.quoting is None:
        dialect = _detect_dialect(origin, encoding, delimiter, fit.width if fit else 1)
    else:
        dialect = _Dialect(delimiter, options.quoting)
    if delimiter == _SINGLE_COLUMN and all("," in line for line in lines) and not dialect.quoting:
        log.warning("%s: read as one column of sentences. If its commas divide cells, set --data.delimiter.", path)
    elif not given and delimiter not in ",\t":
        reading = f"cells are separated by {delimiter!r}" if fit else "one column; --data.delimiter overrides that"
        log.info("%s: %s.", path, reading)
    rows: Iterator[Row] = islice(_records(origin, read_lines(path, encoding), dialect), skipped, None)
    if dialect.quoting and options.quoting is None:
        rows = _warn_of_merged_rows(origin, rows, delimiter)
    return find_table(origin, rows, options.header, expected, delimiter)
