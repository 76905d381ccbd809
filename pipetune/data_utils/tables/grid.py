"""Finds the table in the cells of a delimited file or a sheet: what stands above it, its header and its width."""

from __future__ import annotations

import logging
from collections import Counter
from typing import AbstractSet, Iterable, Iterator, Sequence

from pipetune.data_utils.tables.cells import as_number, tidy
from pipetune.data_utils.tables.column_names import name_key
from pipetune.data_utils.tables.limits import check_column_count
from pipetune.data_utils.tables.table import Origin, Profile, Row, Table, peek, word_count
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

logger = logging.getLogger(__name__)

MOST_ROWS_ABOVE_HEADER = 20
_CLEAR_EVIDENCE = 2


def commonest(counts: Iterable[int]) -> int:
    """The most frequent of some counts; of several, the largest."""
    frequency = Counter(counts)
    return max(frequency, key=lambda count: (frequency[count], count), default=0)


def filled_cells(cells: Sequence[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def count_names(cells: Sequence[str], expected: AbstractSet[str]) -> int:
    return len({name_key(cell) for cell in cells if len(cell) < 200} & expected)


def _column_below(sample: list[Row], position: int, column: int) -> list[str]:
    header = sample[position][1]
    return [cells[column].strip() for _, cells in sample[position + 1 :] if column < len(cells) and cells != header]


def _header_evidence(sample: list[Row], position: int) -> int:
    """Positive if a row differs from those below it as names do from values, and negative if it is like them."""
    cells = [cell.strip() for cell in sample[position][1]]
    if len(cells) > 1 and cells in ([str(n) for n in range(len(cells))], ["", *map(str, range(len(cells) - 1))]):
        return _CLEAR_EVIDENCE  # A data frame's default names.
    evidence = 0
    for column, cell in enumerate(cells[:50]):
        below = Profile.of(_column_below(sample, position, column))
        if not cell:
            continue
        if cell in below.values:
            evidence -= 3
        elif as_number(cell.split(",")[0]) is not None:
            evidence -= 3 if below.is_numeric else 1
        elif below.is_numeric:
            evidence += 3
        elif word_count(cell) >= 3:
            evidence -= 1
        elif below.words >= 3 or (below.filled and below.repeats):
            evidence += 1
    return evidence


def _named_header(sample: list[Row], expected: AbstractSet[str], usual_fill: int) -> int | None:
    """The position of the row that has the most of the expected column names."""
    best, most_names = None, 0
    for position, (_, cells) in enumerate(sample[: MOST_ROWS_ABOVE_HEADER + 1]):
        # `question` is a usual name for a column, but also for a class: a name does not recur below itself.
        names = [
            cell
            for column, cell in enumerate(cells)
            if count_names([cell], expected) and cell.strip() not in _column_below(sample, position, column)
        ]
        is_wide_enough = 2 * len(filled_cells(cells)) >= usual_fill and len(cells) >= min(usual_fill, 2)
        if len(names) > most_names and is_wide_enough:
            follows_titles = all(len(filled_cells(above)) < usual_fill for _, above in sample[:position])
            if len(names) > 1 or (follows_titles and _header_evidence(sample, position) >= -1):
                best, most_names = position, len(names)
    return best


def _first_table_row(sample: list[Row], usual_fill: int) -> int:
    for position, (_, cells) in enumerate(sample[: min(MOST_ROWS_ABOVE_HEADER, len(sample) - 1)]):
        fill, next_fill = len(filled_cells(cells)), len(filled_cells(sample[position + 1][1]))
        is_title = fill == 1 < usual_fill and (len(cells) == 1 or bool(cells[0].strip()))
        is_group_names = fill < next_fill and _header_evidence(sample, position + 1) >= _CLEAR_EVIDENCE
        if not (is_title or is_group_names):
            return position
    return len(sample) - 1 if len(sample) <= MOST_ROWS_ABOVE_HEADER else 0


def _find_start(origin: Origin, sample: list[Row], header: bool | None, expected: AbstractSet[str]) -> tuple[int, bool]:
    """The position of the table's first row, and whether that row is a header."""
    if header is False:
        return 0, False
    usual_fill = commonest(len(filled_cells(cells)) for _, cells in sample)
    named = _named_header(sample, expected, usual_fill)
    if named is not None:
        return named, True
    start = _first_table_row(sample, usual_fill)
    if header:
        return start, True
    evidence = _header_evidence(sample, start)
    place, shown = origin.at(sample[start][0]), listed(filled_cells(sample[start][1]), 4)
    if evidence == 0:
        raise UserError(
            f"{place}: it is unclear whether {shown} are column names or data. "
            "Pass --data.header true if they are names, or --data.header false."
        )
    logger.log(
        logging.INFO if abs(evidence) >= _CLEAR_EVIDENCE else logging.WARNING,
        "%s: read %s as %s; --data.header overrides that.",
        *(place, shown, "column names" if evidence > 0 else "data, not as a header"),
    )
    # Without a header, a first row with empty cells is an incomplete example and not a title.
    while evidence < 0 and start and len(sample[start - 1][1]) == len(sample[start][1]):
        start -= 1
    return start, evidence > 0


def _width(first: list[str], body: list[Row], delimiter: str | None) -> int:
    """The number of columns. Those past the last name count if they are in use, as a delimiter there is often stray."""
    named = max(column + 1 for column, cell in enumerate(first) if cell.strip())
    used = [max(column + 1 for column, cell in enumerate(cells) if cell.strip()) for _, cells in body]
    if delimiter is None:
        return max([named, *used])
    return max(named, min(len(first), commonest(used)))


def _ragged_row(place: str, cells: list[str], width: int, delimiter: str) -> UserError:
    name = "tab" if delimiter == "\t" else repr(delimiter)
    fix = (
        f"Put double quotes around a cell that holds a {name}"
        if len(cells) > width
        else "Add the missing cells, or put double quotes around a cell that holds a line break"
    )
    return UserError(
        f"{place} has {counted(len(cells), 'cell')}, but the table has {counted(width, 'column')}: "
        f"{quoted(delimiter.join(cells))}. {fix}. If the file is sound, set --data.delimiter or --data.quoting."
    )


def _body(
    origin: Origin, rows: Iterator[Row], header: list[str] | None, width: int, delimiter: str | None
) -> Iterator[Row]:
    for number, cells in rows:
        if cells == header:
            logger.info("%s repeats the header and is left out.", origin.at(number))
            continue
        if len(cells) != width:
            if len(cells) == 1 and cells[0].strip() == "```":
                continue
            if delimiter and (len(cells) < width or filled_cells(cells[width:])):
                raise _ragged_row(origin.at(number), cells, width, delimiter)
            cells = cells[:width] + [""] * (width - len(cells))
        yield number, cells


def find_table(
    origin: Origin, rows: Iterator[Row], header: bool | None, expected: AbstractSet[str], delimiter: str | None = None
) -> Table:
    """The table in `rows`. `expected` holds the keys of likely column names.

    A sheet has no `delimiter`, and its rows may be of any length. In delimited text such a row means that cells have
    slipped into the wrong column, which is an error.
    """
    sample, rows = peek((row for row in rows if "".join(row[1]).strip()), 200)
    if not sample:
        raise UserError(f"{origin.name} is empty. Export it again, or name another file.")
    for number, cells in sample:
        check_column_count(origin.at(number), len(cells))
    start, has_header = _find_start(origin, sample, header, expected)
    if start:
        above = listed([" ".join(filled_cells(cells)) for _, cells in sample[:start]], 3)
        could_be_data = any(
            len(filled_cells(cells)) >= len(filled_cells(sample[start][1])) for _, cells in sample[:start]
        )
        logger.log(
            logging.WARNING if could_be_data else logging.INFO,
            "%s: the table starts here; left out above it: %s.",
            *(origin.at(sample[start][0]), above),
        )
    for _ in range(start + has_header):
        next(rows)
    first = sample[start][1]
    width = _width(first, sample[start + 1 :], delimiter) if has_header or not delimiter else len(first)
    names = [tidy(cell) for cell in first[:width]] if has_header else []
    body = _body(origin, rows, first if has_header else None, width, delimiter)
    return Table(origin, names + [""] * (width - len(names)), body, has_header=has_header)
