"""Excel workbooks: which sheet holds the data, and its cells."""

from __future__ import annotations

import logging
import warnings
import zipfile
from contextlib import contextmanager
from itertools import islice
from typing import AbstractSet, Any, Iterator

from pipetune.data_utils.tables.headers import MAX_ROWS_ABOVE_HEADER, count_names, find_table, name_key
from pipetune.data_utils.tables.limits import MAX_SHEET_ROWS, check_unpacked_size
from pipetune.data_utils.tables.sources import corrupt_file, open_seekable, stored_size
from pipetune.data_utils.tables.table import Origin, Row, Table, cell_text, filled_cells
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)


@contextmanager
def _open_sheets(path: str) -> Iterator[list[Any]]:
    import openpyxl

    with open_seekable(path) as stream:
        check_unpacked_size(path, stored_size(path), sum(part.file_size for part in zipfile.ZipFile(stream).infolist()))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about styles and extensions, which are not read.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield workbook.worksheets
        except UserError:
            raise
        except Exception as error:  # openpyxl has no error class of its own for a malformed part.
            raise corrupt_file(path, f"not a readable workbook: {error}") from None


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    # Many programs write a wrong size, beyond which rows would be cut off.
    sheet.reset_dimensions()
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_SHEET_ROWS:
            raise ValueError(f"a sheet has more than {MAX_SHEET_ROWS:,} rows")
        cells = [unescape(cell_text(value)).replace("\r\n", "\n") for value in values]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _choose_sheet(path: str, sheets: list[Any], given: str | None, expected: AbstractSet[str]) -> str:
    titles = [sheet.title for sheet in sheets]
    if given is not None:
        matches = [title for title in titles if title == given]
        matches += [title for title in titles if name_key(title) == name_key(given)]
        matches += [title for number, title in enumerate(titles, 1) if str(number) == given]
        if not matches:
            raise UserError(f"{path} has no sheet {quoted(given)}. Set --data.sheet to one of {listed(titles)}.")
        return matches[0]
    tops = {
        sheet.title: [cells for _, cells in islice(_sheet_rows(sheet), MAX_ROWS_ABOVE_HEADER)]
        for sheet in sheets
        if sheet.sheet_state == "visible"
    }
    filled = [title for title, top in tops.items() if top]
    if not filled:
        raise UserError(f"{path} is empty. Export it again, or name a hidden sheet with --data.sheet.")
    tables = [title for title in filled if sum(len(filled_cells(cells)) > 1 for cells in tops[title]) > 1]
    named = [title for title in filled if any(count_names(cells, expected) for cells in tops[title])]
    candidates = [title for title in tables if title in named] or tables or named or filled
    if len(candidates) > 1:
        raise UserError(f"{path} has data on the sheets {listed(candidates)}. Choose one with --data.sheet.")
    if len(filled) > 1:
        log.info("%s: of the sheets %s, read %s (--data.sheet).", path, listed(filled), quoted(candidates[0]))
    return candidates[0]


def read_workbook(path: str, options: FileFormatOptions, expected: AbstractSet[str]) -> Table:
    with _open_sheets(path) as sheets:
        title = _choose_sheet(path, sheets, options.sheet, expected)

    def rows() -> Iterator[Row]:
        with _open_sheets(path) as sheets:
            yield from _sheet_rows(next(sheet for sheet in sheets if sheet.title == title))

    return find_table(Origin(f"{path}, sheet {quoted(title)}", "row"), rows(), options.header, expected)
