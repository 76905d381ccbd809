"""The encoding and the lines of a text file."""

from __future__ import annotations

import io
from contextlib import contextmanager
from functools import partial
from typing import IO, Iterator

from pipetune.data_utils.tables.limits import MAX_LINE_CHARACTERS
from pipetune.data_utils.tables.sources import open_bytes
from pipetune.utilities.encodings import encoding_of
from pipetune.utilities.errors import UserError


def detect_encoding(path: str, given: str | None = None) -> str:
    """An encoding in which the whole file decodes. A single late accent decides, so all of the file is looked at."""
    fix = "Save the file as UTF-8, or name its encoding with --data.encoding."
    try:
        "a".encode(given or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(f"--data.encoding: {given!r} is not known. Try utf-8, utf-16, cp1252 or cp1251.") from None
    with open_bytes(path) as stream:
        encoding, is_checked = encoding_of(stream, path, given, fix)
    return encoding if is_checked else detect_encoding(path, encoding)


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[IO[str]]:
    """The file as text in which every kind of line end is a line feed."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding) as text:
        yield text


def read_lines(path: str, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number} has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit. "
                    "Put each example on a line of its own."
                )
            # Joined files have a mark on later lines too. NULs are padding, and Python 3.8's csv rejects them.
            yield line.lstrip("\ufeff").replace("\0", "")
