"""The usual names of columns, and where a table lies in a grid of cells: what is above it, its header, its width."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections import Counter
from itertools import islice
from typing import AbstractSet, Iterable, Iterator, Sequence

from pipetune.data_utils.tables.limits import check_column_count
from pipetune.data_utils.tables.table import (
    ColumnProfile,
    Origin,
    Row,
    Table,
    as_number,
    filled_cells,
    normalize_cell,
    peek,
    word_count,
)
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

MAX_ROWS_ABOVE_HEADER = 20
_CLEAR_EVIDENCE = 2


def _tiers(*tiers: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(tier.split()) for tier in tiers)


# The names that people give to columns, as `name_key` spells them. Earlier tiers outrank later ones.
ID_TIERS = _tiers("id", "idx index uid uuid guid rowid exampleid", "unnamed0 indexlevel0")
LABEL_TIERS = _tiers(
    "label labels goldlabel",
    "target targets class classes y",
    "category categories sentiment intent topic topics tag tags emotion emotions polarity score rating stars "
    "labeltext labelname kategorie klasse catégorie categoria categoría etiqueta",
)
TARGET_TIERS = _tiers(
    "target targets targettext tgt output", "summary highlights translation answer response completion"
)
TEXT_TIERS = _tiers(
    "text texts texte texto",
    "sentence content body message review reviewtext reviewbody comment commenttext tweet tweettext fulltext "
    "document description utterance question query input feedback",
)
TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question1", "question2"),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
USUAL_NAMES = frozenset().union(*ID_TIERS, *LABEL_TIERS, *TEXT_TIERS, *TEXT_PAIRS)


def name_key(name: str) -> str:
    """What is left of a name without case, spaces and punctuation: `Comment Text` is `comment_text`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def most_common(counts: Iterable[int]) -> int:
    """The most frequent of some counts; of several, the largest."""
    frequency = Counter(counts)
    return max(frequency, key=lambda count: (frequency[count], count), default=0)


def count_names(cells: Sequence[str], expected: AbstractSet[str]) -> int:
    return len({name_key(cell) for cell in cells if len(cell) < 200} & expected)


def _column_below(sample: list[list[str]], position: int, column: int) -> list[str]:
    header = sample[position]
    return [cells[column].strip() for cells in sample[position + 1 :] if column < len(cells) and cells != header]


def _header_evidence(sample: list[list[str]], position: int) -> int:
    """Positive if a row differs from those below it as names do from values, and negative if it is like them."""
    cells = [cell.strip() for cell in sample[position]]
    if len(cells) > 1 and cells in ([str(n) for n in range(len(cells))], ["", *map(str, range(len(cells) - 1))]):
        return _CLEAR_EVIDENCE  # A data frame's default names.
    evidence = 0
    for column, cell in enumerate(cells[:50]):
        below = ColumnProfile.of(_column_below(sample, position, column))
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


def _named_header(sample: list[list[str]], expected: AbstractSet[str], usual_fill: int) -> int | None:
    """The position of the row that has the most of the expected column names."""
    best, most_names = None, 0
    for position, cells in enumerate(sample[: MAX_ROWS_ABOVE_HEADER + 1]):
        # `question` is a usual name for a column, but also for a class: a name does not recur below itself.
        names = [
            cell
            for column, cell in enumerate(cells)
            if count_names([cell], expected) and cell.strip() not in _column_below(sample, position, column)
        ]
        is_wide_enough = 2 * len(filled_cells(cells)) >= usual_fill and len(cells) >= min(usual_fill, 2)
        if len(names) > most_names and is_wide_enough:
            follows_titles = all(len(filled_cells(above)) < usual_fill for above in sample[:position])
            if len(names) > 1 or (follows_titles and _header_evidence(sample, position) >= -1):
                best, most_names = position, len(names)
    return best


def _first_table_row(sample: list[list[str]], usual_fill: int) -> int:
    for position, cells in enumerate(sample[: min(MAX_ROWS_ABOVE_HEADER, len(sample) - 1)]):
        fill, next_fill = len(filled_cells(cells)), len(filled_cells(sample[position + 1]))
        is_title = fill == 1 < usual_fill and (len(cells) == 1 or bool(cells[0].strip()))
        is_group_names = fill < next_fill and _header_evidence(sample, position + 1) >= _CLEAR_EVIDENCE
        if not (is_title or is_group_names):
            return position
    return len(sample) - 1 if len(sample) <= MAX_ROWS_ABOVE_HEADER else 0


def _find_start(
    sample: list[list[str]], places: list[str], header: bool | None, expected: AbstractSet[str]
) -> tuple[int, bool]:
    """The position of the table's first row, and whether that row is a header."""
    if header is False:
        return 0, False
    usual_fill = most_common(len(filled_cells(cells)) for cells in sample)
    named = _named_header(sample, expected, usual_fill)
    if named is not None:
        return named, True
    start = _first_table_row(sample, usual_fill)
    if header:
        return start, True
    evidence = _header_evidence(sample, start)
    place, shown = places[start], listed(filled_cells(sample[start]), 4)
    if evidence == 0:
        raise UserError(
            f"{place}: it is unclear whether {shown} are column names or data. "
            "Pass --data.header true if they are names, or --data.header false."
        )
    level = logging.INFO if abs(evidence) >= _CLEAR_EVIDENCE else logging.WARNING
    reading = "column names" if evidence > 0 else "data, not as a header"
    log.log(level, "%s: read %s as %s; --data.header overrides that.", place, shown, reading)
    # Without a header, a first row with empty cells is an incomplete example and not a title.
    while evidence < 0 and start and len(sample[start - 1]) == len(sample[start]):
        start -= 1
    return start, evidence > 0


def _width(first: list[str], body: list[list[str]], delimiter: str | None) -> int:
    """The number of columns. Those past the last name count if they are in use, as a delimiter there is often stray."""
    named = max(column + 1 for column, cell in enumerate(first) if cell.strip())
    used = [max(column + 1 for column, cell in enumerate(cells) if cell.strip()) for cells in body]
    if delimiter is None:
        return max([named, *used])
    return max(named, min(len(first), most_common(used)))


def _ragged_row(place: str, cells: list[str], width: int, delimiter: str) -> UserError:
    name = "tab" if delimiter == "\t" else repr(delimiter)
    if len(cells) > width:
        fix = f"Put double quotes around a cell that holds a {name}"
    else:
        fix = "Add the missing cells, or put double quotes around a cell that holds a line break"
    return UserError(
        f"{place} has {counted(len(cells), 'cell')}, but the table has {counted(width, 'column')}: "
        f"{quoted(delimiter.join(cells))}. {fix}. If the file is sound, set --data.delimiter or --data.quoting."
    )


def _body(
    origin: Origin, rows: Iterator[Row], header: list[str] | None, width: int, delimiter: str | None
) -> Iterator[Row]:
    for number, cells in rows:
        if cells == header:
            log.info("%s repeats the header and is left out.", origin.at(number))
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
    head, rows = peek(((number, cells) for number, cells in rows if "".join(cells).strip()), 200)
    if not head:
        raise UserError(f"{origin.name} is empty. Export it again, or name another file.")
    sample, places = [cells for _, cells in head], [origin.at(number) for number, _ in head]
    for place, cells in zip(places, sample):
        check_column_count(place, len(cells))
    start, has_header = _find_start(sample, places, header, expected)
    first = sample[start]
    if start:
        above = listed([" ".join(filled_cells(cells)) for cells in sample[:start]], 3)
        could_be_data = any(len(filled_cells(cells)) >= len(filled_cells(first)) for cells in sample[:start])
        level = logging.WARNING if could_be_data else logging.INFO
        log.log(level, "%s: the table starts here; left out above it: %s.", places[start], above)
    width = _width(first, sample[start + 1 :], delimiter) if has_header or not delimiter else len(first)
    names = [normalize_cell(cell) for cell in first[:width]] if has_header else []
    rows = islice(rows, start + 1 if has_header else start, None)
    body = _body(origin, rows, first if has_header else None, width, delimiter)
    return Table(origin, names + [""] * (width - len(names)), body, has_header=has_header)
