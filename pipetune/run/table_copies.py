"""A run's copies of the tables that it was given in memory, with only the columns that it reads or keeps."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

from pipetune.data_utils.readers.cells import find_name
from pipetune.data_utils.readers.formats import read
from pipetune.data_utils.readers.in_memory import numbered_records
from pipetune.data_utils.readers.json_files import MISSING
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Row, Table
from pipetune.data_utils.schemas.binding import bind
from pipetune.data_utils.schemas.pairs import passage_id_column
from pipetune.data_utils.schemas.questions import ANSWERING, detail_columns
from pipetune.data_utils.schemas.schema import CLASSIFICATION, TEXT_TO_TEXT, Request
from pipetune.data_utils.schemas.tagging import TAGGING
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.options.fields import PAIR_TASKS, SPAN_TASKS
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import Options
from pipetune.utilities import terminal
from pipetune.utilities.writing import whole_file

_COPIES = "data"  # the folder, in a run's
_MARK_OF_EXPORTER = {
    "prodigy": "answer",
    "label_studio": "annotation_id",
    "label_studio_short": "annotation_id",
}


def with_read_columns(config: Mapping[str, Any], options: Options, reading: Reading | None) -> dict[str, Any]:
    """Returns `config` with tables that give the same examples, and hold nothing else.

    `reading` has the columns that the task chose, if its examples are the rows of a table.
    """

    def cut_down(table: MemoryTable) -> MemoryTable:
        with terminal.logging_to(sys.stderr, "CRITICAL"):  # the task has already said what is odd about the rows
            if options.task in SPAN_TASKS:
                return table.with_content(_read_fields(table, options, reading or Reading()))
            return table.with_content(_read_cells(table, options, reading or Reading()))

    return map_tables(config, cut_down)


def _named_in(options: Options) -> list[str]:
    """Returns the columns that the options ask for, by name or by number. One word may list several."""
    data = options.data
    words = [*data.text_columns, *data.test_text_columns, *data.label_column, *options.keep_columns]
    words += data.negative_columns
    words += filter(None, [data.id_column, data.group_column])
    return [name for word in words for name in (word, *word.split(","))]


def _positions(names: Sequence[str], wanted: Iterable[str | None]) -> list[int]:
    return [position for name in wanted if name for position in find_name(names, name)]


def _only(fields: Mapping[str, Any], wanted: Collection[str], options: Options) -> dict[str, Any]:
    """Returns the `wanted` fields. Where an option counts columns, an empty one takes the place of each other."""
    counts_columns = any(name.strip().isdigit() and name not in fields for name in _named_in(options))
    kept = {}
    for number, (name, value) in enumerate(fields.items(), 1):
        if name in wanted and value is not MISSING:
            kept[name] = value
        elif counts_columns:
            kept[f"unused_{number}"] = None
    return kept


def _read_cells(source: MemoryTable, options: Options, reading: Reading) -> list[Any]:
    """Returns the rows of a table of texts, with any labelling tool's verdicts and votes applied."""
    schema = CLASSIFICATION if options.task == "classification" else TEXT_TO_TEXT
    request = Request(schema, "optional" if source in options.data.test_file else "required")
    if source in options.data.unlabelled_file:
        request = Request(schema, "ignored")
    spec = next((spec for spec in reading.specs if spec.file == source), None)
    if spec:
        table = read(source, spec.model_copy(update={"join_label_columns": None, "repeated_texts": None}))
        _, rows = bind(table, request)
    else:  # A table that was not read, such as one of tests that are turned off, may still be after a resume.
        table = read(source, ReadSpec(header=options.data.header))
        rows = table.rows
    names = table.names
    specs = [spec] if spec else reading.specs
    titles = [title for each in specs for title in (*each.text_columns, *each.label_column, each.id_column)]
    if options.task in PAIR_TASKS:
        titles += [title for each in specs for title in each.negative_columns]
        passage_ids = passage_id_column(table, [])
        titles += [] if passage_ids is None else [names[passage_ids]]
    return _with_only(table, rows, set(_positions(names, [*titles, *_named_in(options)])), options)


def _with_only(table: Table, rows: Iterable[Row], wanted: Collection[int], options: Options) -> list[Any]:
    names = table.names
    if all(names) and len(set(names)) == len(names):
        wanted_names = {names[position] for position in wanted}
        return [_only(dict(zip(names, values)), wanted_names, options) for _, values in rows]
    # Columns without names of their own are known by their positions.
    header = [names] if table.has_header else []
    return header + [[value if at in wanted else "" for at, value in enumerate(values)] for _, values in rows]


def _read_fields(source: MemoryTable, options: Options, reading: Reading) -> list[Any]:
    """Returns the rows of a table of tags or answers, with a labelling tool's mark of those that count."""
    spec = next((spec for spec in reading.specs if spec.file == source), None)
    if spec is None:
        schema = TAGGING if options.task == "token_classification" else ANSWERING
        spec = Reading(options.data).open(source, Request(schema, "optional")).spec
    table = read(source, spec)
    titles = [*spec.text_columns, *spec.label_column, spec.id_column, spec.sentence_column, *_named_in(options)]
    wanted = set(_positions(table.names, [*titles, _MARK_OF_EXPORTER.get(str(spec.exporter))]))
    if options.task == "question_answering":
        wanted.update(column for column in detail_columns(table) if column is not None)
    return _with_only(table, table.rows, wanted, options)


def map_tables(config: Any, change: Callable[[MemoryTable], Any]) -> Any:
    """Returns nested options with each table replaced by what `change` makes of it."""
    if isinstance(config, Mapping):
        return {name: map_tables(value, change) for name, value in config.items()}
    if isinstance(config, list):
        return [map_tables(value, change) for value in config]
    return change(config) if isinstance(config, MemoryTable) else config


def with_tables_saved(config: Any, run_folder: Path) -> Any:
    """Writes each table in `config` into the run folder, and puts its path from there in its place."""

    def saved(table: MemoryTable) -> str:
        stem = "-".join(re.findall(r"\w+", table))
        path = f"{_COPIES}/{stem}.json"
        with whole_file(run_folder / path) as stream:
            for number, record in numbered_records(table):
                # In ASCII, which reads the same under any data.encoding that the run's files need.
                stream.write((",\n" if number else "[") + json.dumps(record))
            stream.write("]\n")
        return path

    return map_tables(config, saved)


def with_copies_named(config: Any, run_folder: Path) -> Any:
    """Names each table's copy by its content, as in `<table 3f2a91c0>`, since its path is the same in every run."""
    if isinstance(config, Mapping):
        return {name: with_copies_named(value, run_folder) for name, value in config.items()}
    if isinstance(config, list):
        return [with_copies_named(value, run_folder) for value in config]
    if not (isinstance(config, str) and re.search(rf"\b{_COPIES}/[\w-]+\.json$", config)):
        return config
    path = run_folder / config  # absolute, once the run has been resumed
    if not (path.is_file() and path.resolve().parent == (run_folder / _COPIES).resolve()):
        return config
    return f"<table {hashlib.sha256(path.read_bytes()).hexdigest()[:8]}>"
