"""Excel workbooks, through openpyxl."""

from __future__ import annotations

import warnings
import zipfile
from contextlib import contextmanager
from itertools import islice
from typing import Any, Iterator

import openpyxl

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.delimited import grid_table
from pipetune.data_utils.readers.limits import MAX_SHEET_ROWS, check_unpacked_size
from pipetune.data_utils.readers.sources import corrupt_file, open_seekable
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    with open_seekable(path) as stream:
        check_unpacked_size(path, sum(part.file_size for part in zipfile.ZipFile(stream).infolist()))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they are about styles and extensions, which are not read
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield workbook
        except UserError:
            raise
        except Exception as error:  # openpyxl has no error class of its own for a malformed part
            raise corrupt_file(path, f"not a readable workbook: {error}") from None


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # many programs write a wrong size, beyond which rows would be cut off
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_SHEET_ROWS:
            raise ValueError(f"a sheet has more than {MAX_SHEET_ROWS:,} rows")
        cells = [openpyxl.utils.escape.unescape(cell_text(value)).replace("\r\n", "\n") for value in values]
        while cells and not cells[-1].strip():
            cells.pop()
        yield number, cells


def sheet_tops(path: str, count: int) -> dict[str, tuple[bool, list[Row]]]:
    """Returns, by each sheet's title, whether it is visible and its first `count` rows that are not empty."""
    with _opened(path) as workbook:
        return {
            sheet.title: (sheet.sheet_state == "visible", list(islice((row for row in _rows(sheet) if row[1]), count)))
            for sheet in workbook.worksheets
        }


def sheet_origin(path: str, spec: ReadSpec) -> Origin:
    return Origin(f"{path}, sheet {quoted(str(spec.sheet))}", "row")


def _sheet_rows(path: str, title: str | None) -> Iterator[Row]:
    with _opened(path) as workbook:
        yield from _rows(workbook[title])


def read_workbook(path: str, spec: ReadSpec) -> Table:
    return grid_table(sheet_origin(path, spec), spec, _sheet_rows(path, spec.sheet))
