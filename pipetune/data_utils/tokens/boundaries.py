"""Where a word or a span may start and end in a text, whatever the tokenizer."""

from __future__ import annotations

import re
import unicodedata

# Scripts without spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_JOINER = "\u200d"


def _attaches(character: str) -> bool:
    """Returns True for an accent, a joiner or a skin tone, which belong to the character before them."""
    is_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    return character >= "\u0300" and (unicodedata.category(character)[0] == "M" or character == _JOINER or is_tone)


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Returns the span without outer spaces, and with its last letter's accents. Spaces alone leave it empty."""
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    while start < end < len(text) and _attaches(text[end]):
        end += 1
    return start, end


def _is_letter(character: str) -> bool:
    return (character.isalnum() or _attaches(character)) and not UNSPACED.match(character)


def continues_word(text: str, index: int) -> bool:
    """Returns True if the character at `index` is of the same word as the one before it."""
    before = text[index - 1]
    return _attaches(text[index]) or before == _JOINER or (_is_letter(before) and _is_letter(text[index]))
