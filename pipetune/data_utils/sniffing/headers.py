"""Where a table lies in a grid of cells: what is above it, its header and its width."""

from __future__ import annotations

import logging
from collections import Counter
from itertools import chain, islice
from statistics import multimode
from typing import AbstractSet, Iterable, Sequence

from pipetune.data_utils.readers.cells import as_number, filled_cells, word_count
from pipetune.data_utils.readers.limits import check_column_count
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import ColumnProfile, Origin, Row, empty_file
from pipetune.data_utils.schemas.usual_names import count_names
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed

log = logging.getLogger(__name__)

MAX_ROWS_ABOVE_HEADER = 20
HEAD_ROWS = 200
SENTENCE_WORDS = 3  # A cell of so many words is rather a text than a name.
_JUDGED_COLUMNS = 50
# Weights of the evidence that a row is a header.
_WEAK = 1
_CLEAR = 2
_STRONG = 3

_Grid = Sequence[Sequence[str]]


def _column(rows: _Grid, column: int, but: Sequence[str]) -> list[str]:
    return [cells[column].strip() for cells in rows if column < len(cells) and cells != but]


def _cell_evidence(cell: str, below: ColumnProfile) -> int:
    is_number = as_number(cell.split(",")[0].strip()) is not None
    if cell in below.values or (is_number and below.is_numeric):
        return -_STRONG
    if below.is_numeric:
        return _STRONG
    if is_number or word_count(cell) >= SENTENCE_WORDS:
        return -_WEAK
    return _WEAK if below.words >= SENTENCE_WORDS or (below.filled and below.repeats) else 0


def _evidence(row: Sequence[str], rows_below: _Grid) -> int:
    """Returns more than 0 if a row differs from those below it as names do from values, and less if it is like them."""
    cells = [cell.strip() for cell in row]
    counting = list(map(str, range(len(row))))
    if len(cells) > 1 and cells in (counting, ["", *counting[:-1]]):
        return _CLEAR  # a data frame's default names
    judged = [(column, cell) for column, cell in enumerate(cells[:_JUDGED_COLUMNS]) if cell]
    return sum(_cell_evidence(cell, ColumnProfile(_column(rows_below, column, row))) for column, cell in judged)


def _row_of_names(grid: _Grid, expected: AbstractSet[str]) -> int | None:
    """Returns the position of the row with the most expected names, if any has them."""
    fills = [len(filled_cells(cells)) for cells in grid]
    usual_fill = max(multimode(fills))
    best = None
    most_names = 0
    for position, cells in enumerate(grid[: MAX_ROWS_ABOVE_HEADER + 1]):
        below = grid[position + 1 :]
        # `question` is a usual name for a column, but also for a class: a name does not recur below itself.
        usual = [(column, cell.strip()) for column, cell in enumerate(cells) if count_names([cell], expected)]
        names = len({cell for column, cell in usual if cell not in _column(below, column, cells)})
        is_wide = 2 * fills[position] >= usual_fill and len(cells) >= min(usual_fill, 2)
        if is_wide and names > most_names:
            follows_titles = max(fills[:position], default=0) < usual_fill
            if names > 1 or (follows_titles and _evidence(cells, below) >= -_WEAK):
                best = position
                most_names = names
    return best


def _count_titles(grid: _Grid) -> int:
    fills = [len(filled_cells(cells)) for cells in grid]
    usual_fill = max(multimode(fills))
    for position, cells in enumerate(grid[:MAX_ROWS_ABOVE_HEADER]):
        is_title = fills[position] == 1 < usual_fill and (len(cells) == 1 or cells[0].strip())
        is_narrower = position + 1 < len(fills) and fills[position] < fills[position + 1]  # as a row of groups' names
        if not (is_title or (is_narrower and _evidence(grid[position + 1], grid[position + 2 :]) >= _CLEAR)):
            return position
    return 0  # so many titles are none


def _find_start(origin: Origin, head: list[Row], spec: ReadSpec, expected: AbstractSet[str]) -> tuple[int, ReadSpec]:
    """Returns the position of the table's first row, and the spec with whether that row is a header."""
    grid = [cells for _, cells in head]
    numbers = [number for number, _ in head]
    if spec.header is False:
        return 0, spec
    if spec.header_row:
        if spec.header_row not in numbers:
            raise UserError(f"{origin.at(spec.header_row)} holds no column names. Correct --data.header-row.")
        return numbers.index(spec.header_row), spec.choose("its row is given", header=True)
    named = _row_of_names(grid, expected)
    if named is not None:
        return named, spec.choose("the row has usual column names", header=True)
    start = 0 if spec.is_given("omit_rows") else _count_titles(grid)
    if spec.header:
        return start, spec
    evidence = _evidence(grid[start], grid[start + 1 :])
    shown = listed(filled_cells(grid[start]), 4)
    if evidence > 0:
        return start, spec.choose(f"{shown} are unlike the rows below", header=True)
    if not evidence:
        spec.doubt(
            f"{origin.at(numbers[start])}: it is unclear whether {shown} are column names or data",
            {"If they are names": {"header": True}, "If they are data": {"header": False}},
        )
    # Without a header, a first row with empty cells is an incomplete example and not a title.
    while start and len(grid[start - 1]) == len(grid[start]):
        start -= 1
    return start, spec.choose(f"{shown} are like the rows below", header=False)


def _are_examples(above: _Grid, body: _Grid) -> bool:
    """Returns whether one of the rows `above` the header is like the others, and like the `body` below it."""
    others = [*above, *body]
    for cells in above:
        columns = [_column(body, column, cells) for column in range(len(cells))]
        # Where every value of a column recurs, they are classes, and an example shares its class with another row.
        classes = [column for column, values in enumerate(columns) if min(Counter(values).values(), default=0) > 1]
        has_class = all(cells[column].strip() in _column(others, column, cells) for column in classes)
        # Above regression targets, one phrase with a number is more often their mean than one of them.
        is_mean = len(above) == 1 and any((as_number(value) or 0) % 1 for value in chain(*columns))
        if has_class and not is_mean and _evidence(cells, others) <= -_CLEAR:
            return True
    return False


def _titles_above(origin: Origin, head: list[Row], start: int) -> list[int]:
    """Sorting or shuffling a file moves its header in among the examples. Whatever else is above it is a title."""
    number, first = head[start]
    full = [row for row in head[:start] if len(row[1]) == len(first) > 1 and all(map(str.strip, row[1][:2]))]
    are_examples = _are_examples([cells for _, cells in full], [cells for _, cells in head[start + 1 :]])
    titles = [row for row in head[:start] if not (are_examples and row in full)]
    if start:
        shown = listed([" ".join(filled_cells(cells)) for _, cells in titles], 3) or "nothing"
        what = f"kept as examples: {counted(start - len(titles), 'row')}; left out: {shown}"
        level = logging.WARNING if full else logging.INFO
        log.log(level, "%s: the table starts here. Of what is above, %s.", origin.at(number), what)
    return [number for number, _ in titles]


def _stray_headers(origin: Origin, rows: Iterable[Row], expected: AbstractSet[str]) -> list[int]:
    """Shuffling a file can move its header far down among the examples."""
    numbers = []
    for number, cells in rows:
        if len(cells) > 1 and cells[0].lower() in expected and count_names(cells, expected) == len(cells):
            log.warning("%s holds column names, and is left out. Move it to the top to use them.", origin.at(number))
            numbers.append(number)
    return numbers


def _with_width(spec: ReadSpec, first: list[str], body: _Grid) -> ReadSpec:
    named, *used = (max(count for count, cell in enumerate(cells, 1) if cell.strip()) for cells in [first, *body])
    if spec.format == "workbook":
        width = max([named, *used])
    elif spec.header:  # columns past the last name count if they are in use, as a delimiter there is often stray
        width = max(named, min(len(first), max(multimode(used), default=0)))
    else:
        width = len(first)
    spec = spec.choose("so many are in use in the first rows", column_count=width)
    if len(first) > width and ColumnProfile(_column(body, width - 1, first)).words >= SENTENCE_WORDS:
        return spec.choose("the last column is text, and columns without names follow it", join_spills=True)
    return spec


def sniff_header(origin: Origin, rows: Iterable[Row], spec: ReadSpec, expected: AbstractSet[str]) -> ReadSpec:
    """Settles the header, the titles and the width of a grid. `expected` holds the keys of likely column names."""
    rows = iter(rows)
    filled = (row for row in rows if filled_cells(row[1]) and row[0] not in (spec.omit_rows or ()))
    head = list(islice(filled, HEAD_ROWS + (spec.header_row or 0)))
    if not head:
        raise empty_file(origin.name)
    check_column_count(origin.name, max(len(cells) for _, cells in head))
    may_have_strays = spec.header is None
    start, spec = _find_start(origin, head, spec, expected)
    if spec.header:
        spec = spec.choose("the table starts there", header_row=head[start][0])
    if not spec.is_given("omit_rows"):
        omitted = _titles_above(origin, head, start)
        if may_have_strays and not spec.header:
            omitted += _stray_headers(origin, chain(head, rows), expected)
        spec = spec.choose("they are titles or column names", omit_rows=omitted or None)
    return _with_width(spec, head[start][1], [cells for _, cells in head[start + 1 :]])
