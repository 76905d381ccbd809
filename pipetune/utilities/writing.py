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
from typing import Any, Callable, Iterable, Iterator, Mapping, TextIO

from pipetune.utilities.errors import UserError
from pipetune.utilities.scratch import scratch_folder

FORMAT_VERSION = 3  # of run folders, checkpoints and saved models
PARTIAL_SUFFIX = ".partial"  # of a folder that is being filled or removed

_OPEN_FILES = Path("/proc/self/fd")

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


def _open_unnamed(folder: Path) -> int | None:
    """Returns the descriptor of a file that vanishes with this process, or None if the system has no such files."""
    if not (hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir()):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:
        return None


def _give_name(descriptor: int, path: Path) -> None:
    unnamed = _OPEN_FILES / str(descriptor)
    try:
        # Only with a folder's descriptor, which an absolute path ignores, does Python follow the link in /proc.
        os.link(unnamed, path, src_dir_fd=descriptor)
    except OSError:
        shutil.copyfile(unnamed, path)


def _put_in_place(finished: Path, path: Path, before_replacing: Callable[[], None] | None) -> None:
    _flush(finished)
    try:
        os.link(finished, path)  # unlike a rename, this fails if the name is taken
    except OSError:
        if before_replacing:
            before_replacing()
        os.replace(finished, path)


@contextlib.contextmanager
def whole_file(path: Path, before_replacing: Callable[[], None] | None = None) -> Iterator[TextIO]:
    """Yields a text file that appears at `path` only once it is complete. Of several writers, the last one wins.

    `before_replacing` may raise an error to keep a file that is at `path` by then.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    settings: dict[str, Any] = {"encoding": "utf-8", "errors": "replace", "newline": ""}
    descriptor = _open_unnamed(path.parent)
    if descriptor is None:
        with scratch_folder(path.parent) as scratch:
            with open(scratch / path.name, "w", **settings) as stream:
                yield stream
            _put_in_place(scratch / path.name, path, before_replacing)
        return
    with open(descriptor, "w", **settings) as stream:
        yield stream
        stream.flush()
        os.fsync(descriptor)  # this can take long, so it is done while the file has no name to leave behind
        with scratch_folder(path.parent) as scratch:
            _give_name(descriptor, scratch / path.name)
            _put_in_place(scratch / path.name, path, before_replacing)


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


def check_unused(path: Path, inputs: Iterable[str], *, may_overwrite: bool) -> None:
    """Guards an --output that cannot be told from a user's own data: no file with content is replaced unasked."""
    if not path.exists():
        return
    existing_inputs = filter(os.path.exists, map(os.path.expanduser, inputs))
    if not path.is_file() or any(map(path.samefile, existing_inputs)):
        raise UserError(f"--output {path} is the input, or is no plain file. Name another file.")
    if path.stat().st_size and not may_overwrite:
        raise UserError(f"--output {path} exists, and would be lost. Name another file, or add --overwrite.")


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


def from_text_cell(cell: str) -> str:
    """Undoes `as_text_cell`."""
    return cell[1:] if cell.startswith("'") and as_text_cell(cell[1:]) == cell else cell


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
