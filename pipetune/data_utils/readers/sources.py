"""The content of a file, unpacked if it is compressed: as bytes, or as lines of text."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, Iterator

from pipetune.data_utils.readers import limits
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import listed

_BLOCK_CHARACTERS = 2**16
_LEFT_BY_FILE_MANAGERS = re.compile(r"(?i)\..*|__MACOSX|thumbs\.db|desktop\.ini")


def unpacked_name(path: str) -> Path:
    """Returns `train.csv` for `data/train.csv.gz`."""
    return Path(re.sub(r"(?i)\.(gz|gzip|bz2|xz|zip)$", "", Path(path).name))


def _unzipped(stream: IO[bytes]) -> IO[bytes]:
    """Opens the single file of a zip archive. A workbook is a zip archive too, and stays as it is."""
    archive = zipfile.ZipFile(stream)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    stream.seek(0)
    if "[Content_Types].xml" in members:
        return stream
    if "mimetype" in members:
        raise UserError(f"{stream.name} is an OpenDocument file. Save it as .xlsx or CSV.")
    if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:  # the flag of encryption
        raise UserError(f"{stream.name} holds {listed(members) or 'nothing'}. Unpack it, and name what you mean.")
    return archive.open(members[0])


_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh.1AY&SY": bz2.open, b"\xfd7zXZ": lzma.open}
_UNPACKERS[b"PK\x03\x04"] = _unzipped


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Compression is known by the first bytes, since names are often wrong."""
    file = Path(os.path.expanduser(path))
    if "://" in path:
        raise UserError(f"{path} is an address, not a file. Download it, or name a Hub set with --data.hub-dataset.")
    try:
        if not file.exists():
            nearest = suggestion(file.name, [neighbour.name for neighbour in file.parent.glob("*")])
            raise UserError(f"{path} does not exist.{nearest or ' Check the path.'}")
        if not file.is_file():
            raise UserError(f"{path} is a folder or a pipe, where a file is needed. Name a file that has the data.")
        with open(file, "rb") as stream:
            unpackers = [unpack for signature, unpack in _UNPACKERS.items() if re.match(signature, stream.peek(10))]
            content = unpackers[0](stream) if unpackers else stream
            yield stream if content is stream else io.BufferedReader(limits.UnpackedStream(content, path))
    except PermissionError:
        raise UserError(f"{path} may not be read. Check its permissions, or close the program that has it.") from None
    except (OSError, EOFError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise corrupt_file(path, error) from None


@contextmanager
def open_seekable(path: str) -> Iterator[IO[bytes]]:
    """Opens a file of one of the formats that keep their index at the end."""
    with open_bytes(path) as stream:
        yield stream if stream.seekable() else io.BytesIO(stream.read())


def corrupt_file(path: str, cause: object) -> UserError:
    return UserError(f"{path} is damaged or incomplete ({cause}). Save or download it again.")


def folder_entries(folder: Path) -> list[Path]:
    """Returns the files and folders in a folder, in order."""
    try:
        return sorted(entry for entry in folder.iterdir() if not _LEFT_BY_FILE_MANAGERS.fullmatch(entry.name))
    except PermissionError:
        raise UserError(f"{folder} may not be read. Check its permissions.") from None


def files_below(folder: Path) -> list[Path]:
    return [file for entry in folder_entries(folder) for file in (files_below(entry) if entry.is_dir() else [entry])]


def read_blocks(
    path: str, encoding: str | None, longest_line: int, *, returns_end_lines: bool = False, errors: str = "replace"
) -> Iterator[str]:
    """Yields a file's text, many whole lines at a time. Among line feeds, a lone carriage return is a space."""
    with open_bytes(path) as stream:
        newline = None if returns_end_lines or b"\n" not in stream.read(2**20) else "\n"
    number = 1
    with open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding or "utf-8", errors, newline)
        while block := text.read(_BLOCK_CHARACTERS):
            number += block.count("\n")
            block += text.readline(longest_line)
            if len(block) > longest_line:
                raise limits.exceeded(f"{path}, line {number} has", longest_line, "Put each example on its own line")
            number += 1
            block = block.replace("\r\n", "\n")
            if "\r" in block:
                block = re.sub("\r+\n", "\n", block).replace("\r", " ")
            if "\ufeff" in block:  # files that were joined have a byte-order mark on later lines too
                block = re.sub("(?m)^\ufeff+", "", block)
            yield block.replace("\0", "")  # NULs are padding, and Python 3.8's csv rejects them


def read_lines(path: str, encoding: str | None, *, returns_end_lines: bool = False) -> Iterator[str]:
    """Yields each line of a file, with its line feed."""
    blocks = read_blocks(path, encoding, limits.MAX_LINE_CHARACTERS, returns_end_lines=returns_end_lines)
    return chain.from_iterable(map(io.StringIO, blocks))
