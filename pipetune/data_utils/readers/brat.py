"""brat's standoff format: a text in each .txt file, and its spans in the .ann file of the same name."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Iterator

from pipetune.data_utils.readers.sources import read_lines
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.data_utils.readers.tags import TaggedFileError
from pipetune.utilities.wording import quoted

# As in `T1<tab>PER 0 3;8 13<tab>Ada Byron`. Lines of other letters hold relations, events, attributes and notes.
_SPAN_LINE = re.compile(r"T\S*\s+(?P<label>\S+) (?P<parts>\d+ \d+(;\d+ \d+)*)(\s(?P<quote>.*))?")


def annotation_files(path: str) -> list[Path]:
    """Returns the .ann files in a folder and below it, or the one that is named, with d2.ann before d10.ann."""
    named = Path(os.path.expanduser(path))
    files = named.rglob("[!.]*.[aA][nN][nN]") if named.is_dir() else [named] * (named.suffix.lower() == ".ann")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix()))


def _spans(file: Path, spec: ReadSpec) -> Iterator[dict[str, Any]]:
    """Yields each part of a discontinuous span as a span of its own."""
    for number, line in enumerate(read_lines(str(file), spec.encoding), 1):
        if not line.startswith("T"):
            continue
        match = _SPAN_LINE.fullmatch(line.rstrip("\n"))
        if not match:
            raise TaggedFileError(f"{file}, line {number}: {quoted(line.strip())} is not brat's span. Fix it.")
        for part in match["parts"].split(";"):
            start, end = map(int, part.split())
            quote = match["quote"] if part == match["parts"] else None
            yield {"start": start, "end": end, "label": match["label"], "text": quote}


def _rows(path: str, spec: ReadSpec) -> Iterator[Row]:
    for number, file in enumerate(annotation_files(path), 1):
        text_file = file.with_suffix(".TXT" if file.suffix.isupper() else ".txt")
        if not text_file.is_file():
            raise TaggedFileError(f"{file} has spans, but their text, {text_file.name}, is missing. Put it there.")
        yield number, [file.stem, "".join(read_lines(str(text_file), spec.encoding)), list(_spans(file, spec))]


def read_brat(path: str, spec: ReadSpec) -> Table:
    return Table(Origin(path, "document"), spec, ["id", "text", "spans"], _rows(path, spec))
