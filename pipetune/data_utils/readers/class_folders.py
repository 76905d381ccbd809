"""A folder for each class and a file for each text, as IMDB and 20 Newsgroups have it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator

from pipetune.data_utils.readers.sources import files_below, folder_entries, read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")


def text_files(root: Path) -> list[Path]:
    """Returns the files in the classes' folders or, if there are no folders, the files in `root` itself."""
    entries = folder_entries(root)
    classes = [entry for entry in entries if entry.is_dir()]
    return [file for folder in classes for file in files_below(folder)] if classes else entries


def _rows(root: Path, spec: ReadSpec) -> Iterator[Row]:
    for number, file in enumerate(text_files(root), 1):
        parts = file.relative_to(root).parts
        is_labelled = len(parts) > 1 and parts[0].casefold() not in _UNLABELLED
        text = "".join(read_lines(str(file), spec.encoding))
        yield number, ["/".join(parts), text, parts[0] if is_labelled else None]


def read_class_folders(path: str, spec: ReadSpec) -> Table:
    """`spec.sheet` is the folder of one split, if there are several."""
    root = Path(os.path.expanduser(path), spec.sheet or "")
    return Table(Origin(str(root), "file"), spec, ["id", "text", "label"], _rows(root, spec))
