"""Which encoding some bytes have, by one call of chardet."""

from __future__ import annotations

import codecs
import re
import sys

from pipetune.utilities.errors import UserError

EXAMINED_BYTES = 2**21

# What editors and spreadsheets write. Among all encodings, the guess often falls on one that nobody uses.
_USUAL = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs", "euc-jp"]
_USUAL += ["koi8-r", "mac-roman", *(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949))]
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")  # UTF-16 is full of them, though its bytes may be ASCII
_WORD_OF_ANOTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}|(?:[\x81-\x9f][\x40-\xff]){4}")


def is_mostly_utf8(content: bytes) -> bool:
    """A code page decodes any bytes, so one damaged character of UTF-8 would turn all the others into nonsense."""
    text = content.decode("utf-8", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii


def guess_encoding(content: bytes) -> tuple[str, bool]:
    """Returns the likeliest encoding, and whether it can be relied on."""
    if sys.version_info < (3, 10):  # chardet does not run beside the Poplar SDK
        return "utf-8", True
    if content.isascii() and not _CONTROL_CHARACTER.search(content):  # loading chardet takes a tenth of a second
        return "utf-8", True
    import chardet

    guess = chardet.detect(content, max_bytes=EXAMINED_BYTES, include_encodings=_USUAL, compat_names=False)
    encoding = codecs.lookup(guess["encoding"] or "utf-8").name.replace("ascii", "utf-8")
    if encoding.startswith("utf"):
        return encoding, True
    if content.isascii():  # which the library doubts if it holds control characters, such as a terminal's colours
        return "utf-8", True
    # chardet goes by the language of most of the text, so English outweighs a few lines of Russian.
    overlooks_a_script = guess["language"] == "en" and _WORD_OF_ANOTHER_SCRIPT.search(content)
    is_confident = guess["confidence"] > chardet.MINIMUM_THRESHOLD
    return encoding, is_confident and not overlooks_a_script and not is_mostly_utf8(content)


def decode_text(content: bytes, name: str) -> str:
    """Returns the text of a small file that no option gives an encoding for, without its byte-order mark."""
    encoding, is_sure = guess_encoding(content)
    problem = UserError(f"{name} is not UTF-8, and its encoding is unclear. Save it as UTF-8.")
    if not is_sure:
        raise problem
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeError:
        raise problem from None
