"""Writing files so that a crash leaves no half of one, and so that users' text stays text."""

from __future__ import annotations

import contextlib
import csv
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, TextIO

FORMAT_VERSION = 2  # of run folders, checkpoints and exports
PARTIAL_SUFFIX = ".partial"

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_HARMLESS_ID = re.compile(r"[+\-@][\w-]*")  # such as a video's -AbC_1: no function, link or other sheet is named so
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[TextIO]:
    """A text file that appears at `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with open(partial, "w", encoding="utf-8", errors="replace", newline="") as stream:
            yield stream
        _flush(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.iterdir():
            _flush(file)
        _flush(partial)
        remove_folder(path)
        os.replace(partial, path)
        _flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames it first, so that a crash cannot leave part of it under its own name."""
    if path.exists():
        discarded = path.with_name(f"{path.name}.old{PARTIAL_SUFFIX}")
        shutil.rmtree(discarded, ignore_errors=True)
        os.replace(path, discarded)
        shutil.rmtree(discarded)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    with whole_file(path) as stream:
        stream.write(to_json(value, indent=2) + "\n")


def as_text_cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _FORMULA_START.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _cell(column: str, value: Any) -> Any:
    value = ";".join(value) if isinstance(value, list) else value
    stays = not isinstance(value, str) or (column == "id" and _HARMLESS_ID.fullmatch(value))
    return value if stays else as_text_cell(value)


def write_rows(stream: TextIO, rows: Iterable[Mapping[str, Any]], suffix: str = ".csv") -> int:
    """Streams rows with equal keys as CSV, TSV or JSON Lines, and counts them."""
    # With both characters as its terminator, the writer quotes a cell that holds either.
    writer = csv.writer(stream, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\r\n")
    count = 0
    for count, row in enumerate(rows, 1):
        if suffix == ".jsonl":
            stream.write(to_json(dict(row)) + "\n")
            continue
        if count == 1:
            writer.writerow(map(as_text_cell, row))
        writer.writerow(map(_cell, row, row.values()))
    return count
