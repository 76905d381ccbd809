"""Tells a file that `predict` wrote from one that holds a user's own work, which must not be replaced unasked."""

from __future__ import annotations

import csv
import json
import os
import sys
from pathlib import Path
from typing import Any, Iterable, Sequence, TextIO

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.limits import MAX_LINE_CHARACTERS
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.span_files import read_questions
from pipetune.options.inference import PredictOptions
from pipetune.tasks.truncation import TRUNCATED
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import to_json

_PROBABILITY_PREFIX = "prob_"
_ENTITY_COLUMNS = ["text", "label", "start", "end", "score"]
# What follows the id and any kept columns, for the tasks whose columns do not depend on the model's labels.
_FIXED_COLUMNS = (["prediction", "start", "end", "score"], _ENTITY_COLUMNS, ["text", "entities"])
_NUMBER_COLUMNS = ("start", "end", "score")
_RUN_FIELDS = 6
_RUN_TAG = "pipetune"


def _are_kept(columns: Sequence[str], asked_for: Sequence[str]) -> bool:
    """Returns True if this job keeps these columns too. Any other may be one that the user has added."""
    names = [name for given in asked_for for name in {given, *given.split(",")}]
    keys = {name_key(name) for name in names}
    kept_by_number = sum(name.strip().isdigit() for name in names)
    return sum(name_key(column) not in keys for column in columns) <= kept_by_number


def _are_a_models_columns(columns: list[str]) -> bool:
    if columns in _FIXED_COLUMNS:
        return True
    # A confidence never comes without probabilities.
    probabilities = columns[2:] if columns[1:2] == ["confidence"] and columns[2:] else columns[1:]
    return columns[:1] == ["prediction"] and all(name.startswith(_PROBABILITY_PREFIX) for name in probabilities)


def _models_columns(header: Sequence[str], asked_for: Sequence[str]) -> list[str]:
    """Returns the columns that a model has filled, or none if the header is not one that `predict` writes."""
    columns = [name for name in header if name != TRUNCATED]
    if columns[:1] == ["id"]:
        for start in range(1, len(columns)):
            if _are_a_models_columns(columns[start:]) and _are_kept(columns[1:start], asked_for):
                return columns[start:]
    return []


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _has_a_models_values(row: dict[str, Any], columns: Sequence[str]) -> bool:
    for name in columns:
        if (name.startswith(_PROBABILITY_PREFIX) or name == "confidence") and not _is_number(row[name]):
            return False
        if name in _NUMBER_COLUMNS and row[name] not in ("", None) and not _is_number(row[name]):
            return False
    if "entities" in columns:
        entities = row["entities"]
        return isinstance(entities, list) and all(_is_entity(entity) for entity in entities)
    # An entity that a user has added has no score.
    return "label" not in columns or bool(row["label"]) == _is_number(row["score"])


def _is_entity(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == _ENTITY_COLUMNS


def _is_table(stream: TextIO, delimiter: str, asked_for: Sequence[str]) -> bool:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    rows = csv.reader(stream, delimiter=delimiter, strict=True)
    header = next(rows, [])
    columns = _models_columns(header, asked_for)
    if not columns:
        return False
    return all(len(row) == len(header) and _has_a_models_values(dict(zip(header, row)), columns) for row in rows)


def _is_json_lines(lines: Iterable[str], asked_for: Sequence[str]) -> bool:
    header: list[str] = []
    columns: list[str] = []
    for row in map(json.loads, lines):
        if not isinstance(row, dict):
            return False
        if not header:
            header = list(row)
            columns = _models_columns(header, asked_for)
        if not (columns and list(row) == header and _has_a_models_values(row, columns)):
            return False
    return True


def _is_run_line(line: str) -> bool:
    fields = line.split()
    return len(fields) == _RUN_FIELDS and fields[1] == "Q0" and fields[-1] == _RUN_TAG


def _asks_any_of(options: PredictOptions, ids: Iterable[str]) -> bool:
    """Returns True if one of this job's questions has one of these ids."""
    wanted = set(ids)
    if options.text:
        return "0" in wanted
    paths = [Path(os.path.expanduser(name)) for name in options.input]
    if any(path.is_fifo() or path.is_char_device() for path in paths):  # these can be read only once
        return False
    with terminal.logging_to(sys.stderr, "ERROR"):
        return any(
            question.id in wanted for question in read_questions(options.input, Reading(options), None, "ignored")
        )


def _is_answers_by_id(text: str, options: PredictOptions) -> bool:
    """SQuAD's format has no mark of its own, and many a config is an object of strings. So the ids must tell."""
    answers = json.loads(text)
    if not isinstance(answers, dict) or not all(isinstance(answer, str) for answer in answers.values()):
        return False
    return text == to_json(answers, indent=2) + "\n" and _asks_any_of(options, answers)


def _has_only_plain_predictions(path: Path) -> bool:
    """Returns True if a table of predictions has no column that a person would not fill in by hand."""
    with open(path, encoding="utf-8", newline="") as stream:
        first_line = stream.readline()
    if _is_run_line(first_line) or not first_line or path.suffix.lower() == ".json":
        return False
    if path.suffix.lower() == ".jsonl":
        header = list(json.loads(first_line))
    else:
        header = next(csv.reader([first_line], delimiter="\t" if path.suffix.lower() == ".tsv" else ","))
    return header[-1] == "prediction"


def holds_predictions(path: Path, options: PredictOptions) -> bool:
    """Returns True if the file is empty, or if all of it has a form that `predict` writes for one of the tasks."""
    suffix = path.suffix.lower()
    try:
        with open(path, encoding="utf-8", newline="") as stream:
            if all(map(_is_run_line, stream)):  # a TREC run may have any name
                return True
            stream.seek(0)
            if suffix == ".json":
                return _is_answers_by_id(stream.read(), options)
            if suffix == ".jsonl":
                return _is_json_lines(stream, options.keep_columns)
            return _is_table(stream, "\t" if suffix == ".tsv" else ",", options.keep_columns)
    except (OSError, ValueError, RecursionError, csv.Error):
        return False


def check_replaceable(path: Path, options: PredictOptions, writes_plain_predictions: bool) -> None:
    """Raises a `UserError` unless the predictions may take the place of whatever is at `path`.

    A table of just ids and predictions may be a person's, so only a model that writes such tables replaces one.
    """
    if not path.exists():
        return
    if path.is_dir():
        raise UserError(f"--output {path} is a folder. Name a file.")
    if not path.is_file():
        raise UserError(f"--output {path} is a device or a pipe. Name a file, or drop --output for standard output.")
    inputs = map(os.path.expanduser, (*options.input, *options.datafiles))
    if any(os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UserError(f"--output {path} is the input, which would be lost. Name another file.")
    if options.overwrite:
        return
    if not holds_predictions(path, options) or (_has_only_plain_predictions(path) and not writes_plain_predictions):
        raise UserError(
            f"--output {path} holds something other than earlier predictions, which would be lost. "
            "Name another file, or add --overwrite."
        )
