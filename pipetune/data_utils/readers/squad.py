"""SQuAD's articles of paragraphs of questions, which MRQA, CMRC and Haystack's annotation tool write too."""

from __future__ import annotations

from typing import Any, Iterator

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.json_files import records_table
from pipetune.data_utils.readers.lists import parsed_cell
from pipetune.data_utils.readers.table import Origin, Table
from pipetune.utilities.errors import UserError

PART_NAMES = "paragraphs", "qas"


def _questions(record: dict[str, Any], place: str) -> Iterator[dict[str, Any]]:
    """Yields each question with the fields of its paragraph and its article, apart from their ids."""
    name = next((key for key in record if name_key(str(key)) in PART_NAMES), None)
    if name is None:
        yield record
        return
    parts = parsed_cell(record[name]) or []  # MRQA's first line is a header, which has none
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise UserError(f"{place}: '{name}' is not a list of objects, as it is in SQuAD. Correct the record.")
    shared = {key: value for key, value in record.items() if key != name and name_key(str(key)) != "id"}
    for part in parts:
        yield from _questions({**shared, **part}, place)


def unwrap_squad(table: Table) -> Table:
    """Returns a table with a row for each question."""
    records = [(table.origin.at(number), dict(zip(table.names, cells))) for number, cells in table.rows]
    questions = [question for place, record in records for question in _questions(record, place)]
    return records_table(Origin(table.origin.name, "question"), table.spec, lambda: enumerate(questions, 1))
