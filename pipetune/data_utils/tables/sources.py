"""The bytes of a file, unpacked if it is compressed."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Iterator

from pipetune.data_utils.tables.limits import check_unpacked_size
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import listed

ZIP_SIGNATURE = b"PK\x03\x04"
_PACKED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zip)$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class _Unpacked(io.RawIOBase):
    """Counts what a decompressor delivers, because the size that an archive declares may be false or absent."""

    def __init__(self, stream: Any, path: str, packed_bytes: int) -> None:
        self._stream, self._path, self._packed_bytes = stream, path, packed_bytes
        self._delivered = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._delivered += count
        check_unpacked_size(self._path, self._packed_bytes, self._delivered)
        return count


def unpacked_name(path: str) -> Path:
    """`train.csv` for `data/train.csv.gz`."""
    return Path(_PACKED_SUFFIX.sub("", Path(path).name))


def _existing_file(path: str) -> Path:
    file = Path(os.path.expanduser(path))
    if "://" in path:
        raise UserError(f"{path} is an address, not a file. Download it, or name a Hub set with --data.hub-dataset.")
    if file.is_dir():
        raise UserError(f"{path} is a folder. Name the files in it, such as {file / '*.csv'}.")
    if not file.exists():
        neighbours: list[str] = []
        with suppress(OSError):
            neighbours = os.listdir(file.parent)
        raise UserError(f"{path} does not exist.{suggestion(file.name, neighbours) or ' Check the path.'}")
    if not file.is_file():
        raise UserError(f"{path} is a pipe or a device, and files are read more than once. Save it to a file first.")
    return file


def _only_member(archive: zipfile.ZipFile, path: str) -> IO[bytes] | None:
    """The single file of a zip archive, or None for a workbook, which is a zip archive too."""
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in members:
        return None
    if "mimetype" in members:
        raise UserError(f"{path} is an OpenDocument file, which pipetune does not read. Save it as .xlsx or CSV.")
    if len(members) != 1:
        raise UserError(f"{path} holds {listed(members) or 'nothing'}. Unpack it and name the file that you mean.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:
        raise UserError(f"{path} cannot be unpacked ({error}). Unpack it yourself and name the file.") from None


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The content of a file. Compression is known by the first bytes, since names are often wrong."""
    try:
        with ExitStack() as stack:
            file = _existing_file(path)
            stream = stack.enter_context(file.open("rb"))
            signature = stream.read(10)
            stream.seek(0)
            unpacker: Any = None
            if signature.startswith(b"\x1f\x8b\x08"):
                unpacker = gzip.GzipFile(fileobj=stream)
            elif signature.startswith(b"BZh") and signature.endswith(b"1AY&SY"):
                unpacker = bz2.BZ2File(stream)
            elif signature.startswith(b"\xfd7zXZ"):
                unpacker = stack.enter_context(lzma.LZMAFile(stream))
            elif signature.startswith(ZIP_SIGNATURE):
                unpacker = _only_member(stack.enter_context(zipfile.ZipFile(stream)), path)
                stream.seek(0)
            yield stream if unpacker is None else io.BufferedReader(_Unpacked(unpacker, path, file.stat().st_size))
    except PermissionError:
        raise UserError(f"{path} may not be read. Check its permissions, or close the program that has it.") from None
    except _DAMAGE as error:
        raise damaged(path, error) from None


@contextmanager
def open_seekable(path: str) -> Iterator[IO[bytes]]:
    """As `open_bytes`, for the formats that keep their index at the end."""
    with open_bytes(path) as stream:
        yield stream if stream.seekable() else io.BytesIO(stream.read())


def stored_size(path: str) -> int:
    return _existing_file(path).stat().st_size


def damaged(path: str, cause: object) -> UserError:
    return UserError(f"{path} is damaged or incomplete ({cause}). Save or download it again.")
