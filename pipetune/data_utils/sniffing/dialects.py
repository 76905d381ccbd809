"""The delimiter and the quotes of a CSV or TSV file: those under which its rows come out regular."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from itertools import chain, product
from statistics import multimode
from typing import AbstractSet, Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import filled_cells
from pipetune.data_utils.readers.delimited import CODE_FENCE, BrokenQuoteError, split_lines, split_rows
from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Row
from pipetune.data_utils.schemas.usual_names import count_names
from pipetune.data_utils.sniffing.headers import MAX_ROWS_ABOVE_HEADER
from pipetune.options.reading import named_character

DELIMITERS = ("tab", ";", "|", ",")  # Of two that fit equally well, the earlier is rarer in prose.

_DOUBLE = ("double", "double_padded", "double_backslash")
_SINGLE = ("single", "single_backslash")
_NO_QUOTES = (None,)
# A program that encloses the cells of a TSV file leaves no quote outside them, as GLUE's files do.
_ENCLOSING_LINE = re.compile(r'(?:(?: *"[^"]*(?:""[^"]*)*" *|[^"\t\n]*)(?:\t|\n|$))*')
_MOST_WORDS_IN_A_NAME = 4
_DIVIDED_SHARE = 0.8  # of the rows that a delimiter must divide
_TITLE_WEIGHT = 0.25  # A line above the first divided one counts for this much of a row.


class Fit(NamedTuple):
    """How well a delimiter divides the first lines."""

    delimiter: str
    names: int = 0  # the most expected names in one row
    regularity: float = 0.0  # the share of rows of the usual width
    width: int = 0

    def rank(self) -> tuple[int, float]:
        return self.names, self.regularity


def _fit_of_rows(delimiter: str, rows: list[list[str]], expected: AbstractSet[str]) -> Fit:
    widths = [len(cells) for cells in rows if len(cells) > 1]
    if not widths:
        return Fit(delimiter)
    titles = next(position for position, cells in enumerate(rows) if len(cells) > 1)
    body = rows[titles:]
    # Prose, cut at its commas, can leave a piece such as `question`; the other pieces are then no names.
    top = body[:MAX_ROWS_ABOVE_HEADER]
    terse = [cells for cells in top if all(len(cell.split()) <= _MOST_WORDS_IN_A_NAME for cell in cells)]
    names = max((count_names(cells, expected) for cells in terse), default=0)
    if names <= 1 and len(widths) < _DIVIDED_SHARE * (len(body) + _TITLE_WEIGHT * titles):
        return Fit(delimiter)
    width = max(multimode(widths))
    return Fit(delimiter, names, widths.count(width) / len(body), width)


def _fit(lines: list[str], delimiter: str, expected: AbstractSet[str]) -> Fit:
    """Returns the best fit under any kind of quotes."""
    fits = [Fit(delimiter)]
    for style in ("double", None, "single_backslash"):
        dialect = ReadSpec(delimiter=delimiter, quoting=bool(style), quote_style=style)
        rows: list[list[str]] = []
        with suppress(BrokenQuoteError):
            rows.extend(cells for _, cells in split_lines(lines, dialect, strict=style != "double") if any(cells))
        rows = list(filter(filled_cells, rows))
        # Unless a stray quote has swallowed the lines, all the delimiters are then inside quotes.
        if style == "double" and all(len(cells) == 1 for cells in rows) and (len(rows) > 1 or len(lines) == 1):
            break
        if style != "single_backslash" or 2 * len(rows) >= len(filled_cells(lines)):
            fits.append(_fit_of_rows(delimiter, rows, expected))
    return max(fits, key=Fit.rank)


def best_fit(lines: list[str], delimiters: Sequence[str], expected: AbstractSet[str]) -> Fit:
    return max((_fit(lines, delimiter, expected) for delimiter in delimiters), key=Fit.rank)


def quotes_enclose_tabs(path: str, spec: ReadSpec) -> bool:
    """Returns whether the file has double quotes, and only around whole cells between tabs."""
    quoted = (line for line in read_lines(path, spec.encoding) if '"' in line)
    first = next(quoted, None)
    return first is not None and all(map(_ENCLOSING_LINE.fullmatch, chain([first], quoted)))


def _likely_styles(path: str, spec: ReadSpec, head: list[str]) -> Sequence[str | None]:
    """Returns styles of quotes, the likeliest first. `head` has the first lines that are not blank."""
    if spec.quoting is False:
        return _NO_QUOTES
    if spec.quote_style or spec.quoting:
        return [spec.quote_style] if spec.quote_style else _DOUBLE + _SINGLE
    delimiter = str(named_character(spec.delimiter))
    if head and all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in head[0].split(delimiter)):
        return _DOUBLE  # so a broken cell further down is a fault
    border = re.escape(delimiter)
    in_apostrophes = re.compile(f"(?:^|{border}) ?'([^{border}]*)'(?:{border}|$)")
    enclosed = [match[1] for line in head if '"' not in line and (match := in_apostrophes.search(line))]
    if 2 * len(enclosed) > len(head) or any(re.search(r"\w''\w", cell) for cell in enclosed):
        return _SINGLE + _DOUBLE + _NO_QUOTES
    if delimiter == "\t":
        has_quotes = quotes_enclose_tabs(path, spec)
    else:
        has_quotes = any('"' in line for line in read_lines(path, spec.encoding))
    return _DOUBLE + _SINGLE + _NO_QUOTES if has_quotes else _NO_QUOTES + _DOUBLE + _SINGLE


def _looks_like_rows(cells: list[str], delimiter: str) -> bool:
    """Two stray quotes make one valid cell of all the rows between them. A comma before a space is punctuation."""
    lines = delimiter.join(cells).split("\n")
    counts = {line.count(delimiter) - line.count(f"{delimiter} ") for line in lines}
    return len(lines) > 1 and len(cells) > 1 and counts == {len(cells) - 1}


def _try_dialect(rows: Iterator[Row], width: int, delimiter: str) -> tuple[float, int | None]:
    """Returns the first line below any title that is no row of `width` cells, and the first that may be several."""
    in_table = False
    merged = None
    previous_number = 0
    previous_cells: list[str] = []
    try:
        for number, cells in chain(rows, [(-1, [])]):
            if number - previous_number != 1 and not merged and _looks_like_rows(previous_cells, delimiter):
                merged = previous_number
            previous_number = number
            previous_cells = cells
            if len(cells) == width or (len(cells) > width and not filled_cells(cells[width:])):
                in_table = True
            elif in_table and filled_cells(cells) not in ([], CODE_FENCE):
                return number, merged
    except BrokenQuoteError as error:
        return error.line, merged
    return math.inf if in_table else 0, merged


def sniff_quotes(path: str, spec: ReadSpec, head: list[str], width: int) -> ReadSpec:
    """Decides on all of the file, since one stray quote far down would swallow the rows that follow it."""
    styles = [style for style in _likely_styles(path, spec, head) if width > 1 or style not in _SINGLE]
    line_ends = ["any", "line_feed"] if width > 1 else ["line_feed"]
    reason = "the rows come out regular that way"
    trials = []
    for line_end, style in product(line_ends, styles or _SINGLE):
        dialect = spec.choose(reason, quoting=bool(style), quote_style=style, line_ends=line_end)
        reach, merged = _try_dialect(split_rows(path, dialect), width, str(named_character(spec.delimiter)))
        trials.append((reach, merged, dialect))
        if reach == math.inf:
            break
    _, merged, dialect = max(trials, key=lambda trial: trial[0])
    if merged and not spec.is_given("quoting"):
        spec.doubt(
            f"{path}, line {merged}: a quoted cell spans several lines that each look like a row",
            {"If they are one text": {"quoting": True}, "If they are rows, and quotes are text": {"quoting": False}},
        )
    return dialect
