"""Which encoding some bytes have."""

from __future__ import annotations

import codecs
import io
import logging
import re
from typing import IO, Callable, ContextManager

from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
# What spreadsheets write outside western Europe. Among all encodings, detection often picks one that nobody uses.
_CODE_PAGES = (*range(1250, 1258), 874, 932, 950)
_LEGACY_ENCODINGS = [f"cp{page}" for page in _CODE_PAGES] + ["gb18030", "euc_jp", "euc_kr", "koi8_r", "mac_roman"]
_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f]+")
# Other encodings read as Windows-1252: words without a plain letter, and signs or capitals inside a word.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f\xa0]{4,}|[À-ÿ]{3,}|[a-z][À-ÖØ-ÞŽŠŒŸ]|[A-Za-z][¡-¬¯-³¹¼-¿ˆ˜ƒ†‡‰]+[a-z]|\ufffd")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")


def _declared_encoding(head: bytes) -> str | None:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 20, 4 * min(even, odd), 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _first_undecodable(stream: IO[bytes], head: bytes, encoding: str) -> tuple[int, bytes, bool] | None:
    """Where decoding fails: the line, the block of bytes around it, and whether all earlier blocks were ASCII."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, block, was_ascii = 1, head, True
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            return line + (before.count("\n") or before.count("\r")), error.object, was_ascii
        except UnicodeError:  # UTF-16 was asked for, and there is no byte-order mark.
            return line, block, was_ascii
        if not block:
            return None
        line += text.count("\n") or text.count("\r")
        was_ascii = was_ascii and text.isascii()
        block = stream.read(_BLOCK_BYTES)


def _is_mostly_utf8(block: bytes) -> bool:
    text = block.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    return sum(map(len, _NON_ASCII_RUN.findall(text))) - broken >= broken


def _guess_legacy_encoding(block: bytes) -> str | None:
    sample = b"\n".join([line for line in block.splitlines() if not line.isascii()][:2000])
    western = sample.decode("cp1252", "replace")
    if 10 * len(_NOT_WESTERN.findall(western)) < len(_NON_ASCII_RUN.findall(western)):
        return "cp1252"
    import charset_normalizer

    best = charset_normalizer.from_bytes(sample, cp_isolation=_LEGACY_ENCODINGS).best()
    # Windows' Korean decodes nearly any bytes, Japanese included, so only its common part may compete.
    return best.encoding.replace("euc_kr", "cp949") if best else None


def encoding_of(open_stream: Callable[[], ContextManager[IO[bytes]]], path: str, given: str | None, fix: str) -> str:
    """An encoding in which all of the stream decodes. A single late accent decides, so all of it is looked at."""
    with open_stream() as stream:
        head = stream.read(_BLOCK_BYTES)
        declared = _declared_encoding(head[:4096])
        # A mark outranks the option, which is one for all the files of a run.
        has_mark = any(head.startswith(marks) for marks, _ in _BYTE_ORDER_MARKS)
        certain = declared if has_mark else given or declared
        if not certain and len(_CONTROL_CHARACTER.findall(head[:4096])) > max(len(head[:4096]) / 20, 4):
            raise UserError(f"{path} is neither text nor a format that pipetune reads. Save it as UTF-8 text.")
        failure = _first_undecodable(stream, head, certain or "utf-8")
    if failure is None:
        return certain or "utf-8"
    line, block, was_ascii = failure
    if certain or not was_ascii or _is_mostly_utf8(block):
        raise UserError(f"{path}, line {line}: this line is not valid {certain or 'UTF-8, unlike the others'}. {fix}")
    guess = _guess_legacy_encoding(block)
    if guess is None:
        raise UserError(f"{path}, line {line}: the file is not UTF-8, and its encoding cannot be told. {fix}")
    example = next((word for word in block.decode(guess, "replace").split() if not word.isascii()), "")
    name = "Windows-1252" if guess == "cp1252" else guess
    log.warning("%s is not UTF-8; read as %s, which gives %s. If that is wrong: %s", path, name, quoted(example), fix)
    return encoding_of(open_stream, path, guess, fix)  # The guess rests on one block, and must hold for all.


def decode_text(raw: bytes, path: str) -> str:
    """The text of a small file, without its byte-order mark. `path` is for messages."""
    encoding = encoding_of(lambda: io.BytesIO(raw), path, None, "Save the file as UTF-8.")
    return raw.decode(encoding).lstrip("\ufeff")
