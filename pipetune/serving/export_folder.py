"""Puts a finished export in its place, so that the folder never mixes two exports or loses a user's files."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Iterator

from pipetune.serving.onnx.stored_weights import INDEX
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import GRAPH
from pipetune.utilities.scratch import scratch_folder, sweep

# The index comes first, as it marks the folder as an export. The config comes last, as it makes the folder a model.
_FILES = (INDEX, GRAPH, f"{GRAPH}_data", "tokenizer.json", "tokenizer_config.json", "config.json")


def _is_export(folder: Path) -> bool:
    try:
        index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    is_ours = isinstance(index, dict) and {"format_version", "checksum", "tensors"} <= index.keys()
    return is_ours and not any(folder.glob("model.safetensors*"))


def _check_output(folder: Path, given: str) -> None:
    """Raises a `UserError` unless the folder is new or empty, or holds an earlier export."""
    if any("\ud800" <= character <= "\udfff" for character in str(folder.absolute())):
        raise UserError(f"--output {given!a} is not valid UTF-8, so ONNX Runtime could not open it. Use another name.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {given} is a file. Name a folder.")
    present = sorted(path.name for path in folder.glob("*") if not path.name.startswith("."))
    if present and not _is_export(folder):
        raise UserError(f"--output {given} already holds {wording.listed(present, 3)}. Name a new or an empty folder.")


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Waits for any other job that is filling the folder. The lock is on the folder itself, so it leaves no file."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and some network disks have no such lock
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _move_files(scratch: Path, folder: Path) -> None:
    (folder / "config.json").unlink(missing_ok=True)
    for name in _FILES:
        if (scratch / name).exists():
            os.replace(scratch / name, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def export_folder(folder: Path, given: str) -> Iterator[Path]:
    """Yields a folder to fill, whose files then go to `folder`. `given` is its name as the user wrote it."""
    if folder.is_dir():
        with _held(folder):
            _check_output(folder, given)
    else:
        _check_output(folder, given)
    sweep(folder.absolute().parent)
    # This is on the same disk, and no folder is made for an export that may yet fail.
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with scratch_folder(nearest) as scratch:
        yield scratch
        folder.mkdir(parents=True, exist_ok=True)
        with _held(folder):
            _check_output(folder, given)  # files may have appeared meanwhile
            _move_files(scratch, folder)
