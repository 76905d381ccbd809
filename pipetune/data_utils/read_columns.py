"""Cuts the tables that a run was given in memory down to the columns that it reads or keeps, before they are stored."""

from __future__ import annotations

import sys
from typing import Any, Collection, Iterable, Mapping, Sequence

from pipetune.data_utils.formats.in_memory import map_tables
from pipetune.data_utils.formats.labelling_tools import accepted_rows, one_row_a_task
from pipetune.data_utils.formats.opening import open_table
from pipetune.data_utils.labels.columns import Columns
from pipetune.data_utils.reading import Reading, header_digest
from pipetune.data_utils.spans.documents import document_of
from pipetune.data_utils.spans.questions import flattened, is_header, question_of
from pipetune.data_utils.spans.records import Record, read_records
from pipetune.data_utils.spans.tally import Tally
from pipetune.data_utils.tables.table import find_name
from pipetune.options.fields import SPAN_TASKS
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import Options
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError

_REFUSALS = "reject", "ignore"  # Prodigy's answers for a row whose labels do not count


def with_read_columns(config: Mapping[str, Any], options: Options, reading: Reading | None) -> dict[str, Any]:
    """Returns `config` with tables that give the same examples, and hold nothing else.

    `reading` has the columns that the task chose, if its examples are the rows of a table.
    """

    def cut_down(table: MemoryTable) -> MemoryTable:
        with terminal.logging_to(sys.stderr, "CRITICAL"):  # the task has already said what is odd about the rows
            if options.task in SPAN_TASKS:
                return table.with_content(_read_fields(table, options))
            return table.with_content(_read_cells(table, options, reading or Reading()))

    return map_tables(config, cut_down)


def _named_in(options: Options) -> list[str]:
    """Returns the columns that the options ask for, by name or by number. One word may list several."""
    data = options.data
    words = [*data.text_columns, *data.test_text_columns, *data.label_column, *options.keep_columns]
    words += filter(None, [data.id_column, data.group_column])
    return [name for word in words for name in (word, *word.split(","))]


def _positions(names: Sequence[str], wanted: Iterable[str | None]) -> list[int]:
    return [position for name in wanted if name for position in find_name(names, name)]


def _only(fields: Mapping[str, Any], wanted: Collection[str], options: Options) -> dict[str, Any]:
    """Returns the `wanted` fields. Where an option counts columns, an empty one takes the place of each other."""
    counts_columns = any(name.strip().isdigit() and name not in fields for name in _named_in(options))
    kept = {}
    for number, (name, value) in enumerate(fields.items(), 1):
        if name in wanted:
            kept[name] = value
        elif counts_columns:
            kept[f"unused_{number}"] = None
    return kept


def _read_cells(source: MemoryTable, options: Options, reading: Reading) -> list[Any]:
    """Returns the rows of a classifier's or a T5's table, with any labelling tool's verdicts and votes applied."""
    table = open_table(source, options.data, reading.column_names)
    names = table.names
    choices = [choice for choice in reading.tables if choice.header == header_digest(names)]
    # A table that was not read, such as one of tests that are turned off, may still be after a resume.
    choices = choices or [choice for choice in reading.tables if choice.by_name]
    texts = _positions(names, [name for choice in choices for name in choice.texts])
    labels = _positions(names, [name for choice in choices for name in choice.labels])
    wanted = {*texts, *labels, *_positions(names, [*(choice.id for choice in choices), *_named_in(options)])}

    rows = accepted_rows(table, labels, keeps_all=source in options.data.test_file)
    if options.task == "classification":
        rows = one_row_a_task(table, Columns(texts, labels, None), rows)
    if all(names) and len(set(names)) == len(names):
        wanted_names = {names[position] for position in wanted}
        return [_only(dict(zip(names, cells)), wanted_names, options) for _, cells in rows]
    # Columns without names of their own are known by their positions.
    header = [names] if table.has_header else []
    return header + [[cell if at in wanted else "" for at, cell in enumerate(cells)] for _, cells in rows]


def _example(fields: Mapping[str, Any], options: Options) -> object:
    """Returns what the task reads from a record with these fields, or None if it cannot read it."""
    record = Record("", dict(fields))
    try:
        if options.task == "question_answering":
            return is_header(record) or question_of(record, 0, options.data, labels=True)
        is_refused = fields.get("answer") in _REFUSALS
        return is_refused, document_of(record, 0, options.data, Tally(), labels=not is_refused)
    except UserError:
        return None


def _read_fields(source: MemoryTable, options: Options) -> list[dict[str, Any]]:
    """Returns the records of a table of tags or answers.

    Each record may have its own fields, so a field counts as read if some example would be another without it.
    """
    has_tags = options.task == "token_classification"
    records = read_records(source, options.data, None, of_words=has_tags)
    rows = [record.fields for record in (records if has_tags else flattened(records))]
    wanted: set[str] = set()
    for fields in rows:
        names = list(fields)
        wanted.update(names[position] for position in _positions(names, _named_in(options)))
        example = _example(fields, options)
        if example is None or _example(_only(fields, wanted, options), options) == example:
            continue
        needed = set(names)
        for name in reversed(names):
            if name not in wanted and _example(_only(fields, needed - {name}, options), options) == example:
                needed.remove(name)
        wanted |= needed
    return [_only(fields, wanted, options) for fields in rows]
