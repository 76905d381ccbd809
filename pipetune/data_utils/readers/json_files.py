"""JSON Lines and JSON, through Python's `json`, and the table of any records."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, Callable, Iterable, Iterator, Tuple

from pipetune.data_utils.readers import limits
from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.sources import read_blocks
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import SAMPLE_ROWS, Origin, Row, Table, empty_file
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

Records = Callable[[], Iterable[Tuple[int, Any]]]  # each with its number, from the start every time

# What may stand between records: spaces, commas, and whole lines of comment or code fence.
_GAP = re.compile(r"(?:[\s,]|(?://|#|```).*)*")
_CONTAINERS = frozenset((dict, list))
_LATE_COLUMNS = 10  # Of so many keys that first appear past the sample, some rows join it.
_LATE_ROWS = 100
_decode = json.JSONDecoder().raw_decode


class _Missing(str):
    """An empty cell, which can be told from one that was written as empty or as null."""


MISSING = _Missing()  # the value of a key that a record lacks


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def parse_values(text: str, path: str, line: int = 1) -> list[Any]:
    """Returns the JSON values that follow each other in a text, which begins on that `line` of the file."""
    values = []
    position = _after_gap(text, 0)
    try:
        while position < len(text):
            value, position = _decode(text, position)
            values.append(value)
            position = _after_gap(text, position)
    except RecursionError:
        raise limits.nested_too_deeply(path) from None
    except ValueError as error:
        position = min(getattr(error, "pos", position), len(text.rstrip()))
        line += text.count("\n", 0, position)
        near = quoted(text[max(0, position - 25) : position + 15])
        fix = "Names and texts need double quotes, a line break in a text is written \\n, and no comma ends a list"
        if position == len(text.rstrip()):
            fix = "A list or an object is never closed. Close it, or export the file again"
        raise UserError(f"{path}, line {line}: not valid JSON near {near}. {fix}.") from None
    return values


def load_document(path: str, encoding: str | None) -> Any:
    """Returns the file's one value, or the list of its values if several follow each other."""
    limit = limits.MAX_JSON_CHARACTERS
    blocks = []
    length = 0
    for block in read_blocks(path, encoding, 2 * limit):
        blocks.append(block)
        length += len(block)
        if length > limit:
            raise limits.exceeded(f"{path} is JSON of", limit, "Save it as JSON Lines")
    values = parse_values("".join(blocks), path)
    return values[0] if len(values) == 1 else values


def _block_values(path: str, first_line: int, lines: list[str]) -> Iterable[tuple[int, Any]]:
    """Nearly always each line holds one value, and then one call parses them all."""
    with suppress(ValueError, RecursionError):
        values = json.loads(f"[{','.join(lines)}]")
        if len(values) == len(lines):
            return enumerate(values, first_line)
    numbered = enumerate(lines, first_line)
    return ((number, value) for number, line in numbered for value in parse_values(line, path, number))


def line_values(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    first_line = 1
    for block in read_blocks(path, encoding, limits.MAX_JSON_CHARACTERS):
        yield from _block_values(path, first_line, block.rstrip("\n").split("\n"))
        first_line += block.count("\n")


def _records_in(document: Any) -> list[Any]:
    """Returns the records of a list, of an object of columns, or of an object of records by id."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = [cell_text(name) for name in document["columns"]]
        if all(isinstance(row, list) and len(row) == len(names) for row in document["data"]):
            return [dict(zip(names, row)) for row in document["data"]]
    if parts and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(document, row)) for row in zip(*parts)]
    if parts and all(isinstance(part, dict) for part in parts):
        if all(key.isdigit() for key in parts[0]):
            rows = dict.fromkeys(chain.from_iterable(parts))
            return [{name: part.get(row) for name, part in document.items()} for row in rows]
        return [{"id": key, **part} for key, part in document.items()]
    return [document]


def _list_depth(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [part for part in level if isinstance(part, list)]:
        level = list(chain.from_iterable(level))
        depth += 1
    return depth


def _flattened(origin: Origin, number: int, record: Any, prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Returns a record with a key `a.b` for each value of an object inside it."""
    if not isinstance(record, dict):
        if record is None or isinstance(record, str):  # some tools write null for a text that was skipped
            return {} if record is None else {"text": record}
        fix = 'Write each record as an object, such as {"text": "...", "label": "..."}.'
        raise UserError(f"{origin.at(number)}: {quoted(cell_text(record))} is not a record. {fix}")
    if not prefix and _CONTAINERS.isdisjoint(map(type, record.values())):
        return record
    values: dict[str, Any] = {}
    for key, value in record.items():
        if depth + _list_depth(value) > limits.MAX_NESTING:
            raise limits.nested_too_deeply(origin.at(number))
        if isinstance(value, dict) and list(value) == ["choices"]:  # Label Studio's wrapping of several choices
            value = value["choices"]
        if isinstance(value, dict):
            values.update(_flattened(origin, number, value, f"{prefix}{key}.", depth + 1))
        else:
            values[prefix + key] = value
    return values


class _Keys:
    """The keys of all the records, as columns. `Text` in one record is `text` in another, unless a record has both."""

    def __init__(self, origin: Origin, records: Records) -> None:
        self.names: list[str] = []
        self.column_of: dict[str, int] = {}
        self.late_records: list[int] = []  # the first to have each key that the usual sample lacks
        self.are_flat = True
        column_of_key: dict[str, int] = {}
        known = self.column_of.keys()
        for count, (number, record) in enumerate(records()):
            values = _flattened(origin, number, record)
            if values is not record:
                self.are_flat = False
            if values.keys() <= known:
                continue
            for name in [name for name in values if name not in known]:
                column = column_of_key.setdefault(name_key(name), len(self.names))
                if column == len(self.names) or self.names[column] in values:
                    column = len(self.names)
                    self.names.append(name)
                    self.late_records += [count] if count >= SAMPLE_ROWS else []
                self.column_of[name] = column
            limits.check_column_count(origin.name, len(self.names))


def _keyed_rows(origin: Origin, records: Records, keys: _Keys) -> Iterator[Row]:
    for number, record in records():
        values = record if keys.are_flat else _flattened(origin, number, record)
        if list(values) == keys.names:
            yield number, list(values.values())
            continue
        row: list[Any] = [MISSING] * len(keys.names)
        for name, value in values.items():
            if row[keys.column_of[name]] in (None, ""):
                row[keys.column_of[name]] = value
        yield number, row


def _listed_rows_table(origin: Origin, spec: ReadSpec, records: Records) -> Table:
    rows = ((number, row if isinstance(row, list) else [row]) for number, row in records() if row)
    head = list(islice(rows, SAMPLE_ROWS))
    width = max(len(row) for _, row in head)
    limits.check_column_count(origin.name, width)
    padded = ((number, [*row, *[None] * width][:width]) for number, row in chain(head, rows))
    names = list(map(cell_text, next(padded)[1])) if spec.header else [""] * width
    return Table(origin, spec, names, padded)


def records_table(origin: Origin, spec: ReadSpec, records: Records) -> Table:
    """Records may be objects, lists of values or texts. They are read twice, as a key may first appear in the last."""
    _, first = next(iter(records()), (0, None))
    if isinstance(first, list) and first:
        return _listed_rows_table(origin, spec, records)
    keys = _Keys(origin, records)
    if not keys.names:
        raise empty_file(origin.name)
    table = Table(origin, spec, keys.names, _keyed_rows(origin, records, keys))
    late = {count + offset for count in keys.late_records[:_LATE_COLUMNS] for offset in range(_LATE_ROWS)}
    counted_rows = zip(range(max(late, default=-1) + 1), _keyed_rows(origin, records, keys))
    table.sample += [row for count, row in counted_rows if count in late]
    return table


def read_json_lines(path: str, spec: ReadSpec) -> Table:
    return records_table(Origin(path), spec, partial(line_values, path, spec.encoding))


def read_json(path: str, spec: ReadSpec) -> Table:
    """Reads a file that is parsed whole. `spec.sheet` is the key of its records, with dots for nesting."""
    document = load_document(path, spec.encoding)
    origin = Origin(path, "record")
    if spec.sheet and isinstance(document, dict):
        document = document.get(spec.sheet, nested.get(document, spec.sheet))
        origin = Origin(f"{path}, under {quoted(spec.sheet)}", "record")
    return records_table(origin, spec, partial(enumerate, _records_in(document), 1))
