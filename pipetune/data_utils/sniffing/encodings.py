"""The encoding of a file or of a folder's files, and the lines that it does not decode."""

from __future__ import annotations

import codecs
import logging
import re
from typing import Sequence

from pipetune.data_utils.readers import limits
from pipetune.data_utils.readers.sources import open_bytes, read_blocks
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.utilities.encodings import EXAMINED_BYTES, guess_encoding, is_mostly_utf8
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

log = logging.getLogger(__name__)

_DAMAGE = "\ud800"  # no encoding decodes to this
_MARK_DAMAGE = "pipetune.mark_damage"
_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
codecs.register_error(_MARK_DAMAGE, lambda error: (_DAMAGE, getattr(error, "end", 0)))


def _first_bytes(files: Sequence[str]) -> bytes:
    """Returns one byte more than is examined, by which the library knows that the last character may be cut."""
    content = bytearray()
    for file in files:
        with open_bytes(file) as stream:
            content += stream.read(EXAMINED_BYTES + 1 - len(content))
        if len(content) > EXAMINED_BYTES:
            break
    return bytes(content)


def _damaged_lines(files: Sequence[str], encoding: str) -> tuple[int, str]:
    """Returns how many lines hold bytes that the encoding does not have, and where the first is."""
    count = 0
    first = ""
    for file in files:
        lines_before = 0
        for block in read_blocks(file, encoding, 2 * limits.MAX_JSON_CHARACTERS, errors=_MARK_DAMAGE):
            if _DAMAGE in block:
                damaged = [number for number, line in enumerate(block.split("\n"), 1) if _DAMAGE in line]
                first = first or f"{file}, line {lines_before + damaged[0]}"
                count += len(damaged)
            lines_before += block.count("\n")
    return count, first


def _first_word(content: bytes, encoding: str) -> str:
    """Returns a word by which the user can judge an encoding."""
    words = re.findall(r'[^\s",;]+', content.decode(encoding, "replace"))
    return quoted(next((word for word in words if not word.isascii()), ""), 20)


def _check_given(files: Sequence[str], spec: ReadSpec, guess: str, content: bytes) -> None:
    encoding = str(spec.encoding)
    try:
        "a".encode(encoding)
        count, first = _damaged_lines(files, encoding)
    except LookupError:
        raise UserError(f"--data.encoding: {encoding!r} is not known. Try utf-8, utf-16, cp1252 or cp1251.") from None
    except UnicodeError as error:
        raise UserError(f"{spec.file} is not {encoding} ({error}). Set --data.encoding to another.") from None
    if count:
        lines = counted(count, "damaged line")
        log.warning("%s is not %s (%s in all). What does not decode is read as \ufffd.", first, encoding, lines)
        return
    as_given = _first_word(content, encoding)
    as_guessed = _first_word(content.replace(codecs.BOM_UTF8, b""), guess)
    if guess.startswith("utf") and not codecs.lookup(encoding).name.startswith("utf") and as_given != as_guessed:
        words = f"{encoding} gives {as_given}, where {guess} gives {as_guessed}"
        log.warning("%s: %s. --data.per-file sets one file's encoding.", spec.file, words)


def sniff_encoding(files: Sequence[str], spec: ReadSpec, trained: str | None = None) -> ReadSpec:
    """`trained` is the encoding that was given for a model's own files. It stands for any file that is not Unicode."""
    content = _first_bytes(files)
    guess, is_sure = guess_encoding(content)
    if spec.is_format_1 and guess in _WITH_A_MARK:  # where a byte-order mark outranked the option
        return spec.model_copy(update={"encoding": guess})
    if trained and not (guess.startswith("utf") or trained.lower().startswith("utf")):
        spec = spec.choose("it was given in training", encoding=trained)
    if spec.encoding:
        _check_given(files, spec, guess, content)
        return spec

    count, first = _damaged_lines(files, guess)
    if count or not is_sure:
        count, first = _damaged_lines(files, "utf-8")
        other = "cp1252" if guess.startswith("utf") else guess
        as_other = f"If {_first_word(content, other)} is right (else try cp1252, cp1251, gb18030 ...)"
        readings = [(as_other, other), (f"If it is UTF-8 with {counted(count, 'damaged line')}", "utf-8")]
        if is_mostly_utf8(content):
            readings.reverse()
        spec.doubt(
            f"{first or spec.file} is not UTF-8, and the file's encoding is unclear. If it is text at all, name it",
            {condition: {"encoding": encoding} for condition, encoding in readings},
        )
    if not guess.startswith("utf"):
        reading = f"{spec.file} is not UTF-8, and is read as {guess}, which gives {_first_word(content, guess)}"
        log.warning("%s. --data.encoding overrides that.", reading)
    return spec.choose("it is the detector's guess, and decodes every line", encoding=guess)
