"""Where tokens, words and quoted parts lie in a text. Offsets count code points, as Python's slices do."""

from __future__ import annotations

import re
import unicodedata
from typing import Sequence

import numpy as np

# Scripts without spaces between words: Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_JOINER = "\u200d"
_FIRST_SEARCH_RADIUS = 256  # characters


def _attaches(character: str) -> bool:
    """To the one before it: an accent, a joiner or a skin tone."""
    is_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    return character >= "\u0300" and (unicodedata.category(character)[0] == "M" or character == _JOINER or is_tone)


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Without outer spaces, and with the accents of its last letter. Spaces alone leave nothing, at their end."""
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    while start < end < len(text) and _attaches(text[end]):
        end += 1
    return start, end


def token_spans(text: str, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """int32 [tokens, 2], each column in order. Some tokenizers count the space before a word, and some drop accents."""
    spans = np.array([trimmed(text, start, end) for start, end in offsets], np.int32).reshape(-1, 2)
    return np.maximum.accumulate(spans, 0)


def covering(spans: np.ndarray, start: int, end: int) -> range:
    """The tokens or words that overlap these characters."""
    # To search for a number of another type, NumPy would first convert the whole column.
    offset_type = spans.dtype.type
    first = spans[:, 1].searchsorted(offset_type(start), "right")
    stop = spans[:, 0].searchsorted(offset_type(end), "left")
    return range(int(first), int(stop))


def _is_letter(character: str) -> bool:
    return (character.isalnum() or _attaches(character)) and not _UNSPACED.match(character)


def _goes_on(text: str, index: int) -> bool:
    """Whether the character at `index` is of the same word as the one before it."""
    before, own = text[index - 1], text[index]
    return _attaches(own) or before == _JOINER or (_is_letter(before) and _is_letter(own))


def words_of(text: str, tokens: np.ndarray) -> np.ndarray:
    """[words, 2]: the tokens, joined within each run of letters and digits. Each sign is a word, as for BERT."""
    words: list[list[int]] = []
    for start, end in tokens.tolist():
        if words and start < end and (start < words[-1][1] or (start == words[-1][1] and _goes_on(text, start))):
            words[-1][1] = end
        elif start < end:
            words.append([start, end])
    return np.array(words, np.int32).reshape(-1, 2)


def _loosely(part: str) -> str:
    """A pattern for the same words in any case, with any spaces, and with accents composed or not."""
    forms = dict.fromkeys(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
    return "(?i)" + "|".join(r"\s+".join(map(re.escape, form.split())) for form in forms)


def cuts_a_word(text: str, span: tuple[int, int]) -> bool:
    return any(0 < edge < len(text) and _goes_on(text, edge) for edge in span)


def occurrences(text: str, part: str) -> list[tuple[int, int]]:
    """Those that are whole words, if there are any; and exact ones before those in another case or spacing."""
    inside_words: list[tuple[int, int]] = []
    for pattern in (re.escape(part), _loosely(part)):
        found = [match.span() for match in re.finditer(pattern, text)]
        whole = [span for span in found if not cuts_a_word(text, span)]
        if whole:
            return whole
        inside_words = inside_words or found
    return inside_words


def _nearest_exact(text: str, part: str, stated: int) -> tuple[int, int] | None:
    """Returns the nearest exact occurrence as whole words. The search widens, so its cost follows the distance."""
    pattern = re.compile(re.escape(part))
    radius = _FIRST_SEARCH_RADIUS
    while radius < len(text):
        matches = pattern.finditer(text, max(0, stated - radius), stated + radius + len(part))
        found = [match.span() for match in matches if not cuts_a_word(text, match.span())]
        if found:
            return min(found, key=lambda span: abs(span[0] - stated))
        radius *= 4
    return None


def find_again(text: str, part: str, stated: int) -> tuple[int, int] | None:
    """Where `part` is, nearest to the offset that a file states. It must have no outer spaces."""
    if stated >= 0 and text.startswith(part, stated):
        return stated, stated + len(part)
    stated = min(max(stated, 0), len(text))
    nearby = _nearest_exact(text, part, stated)
    return nearby or min(occurrences(text, part), key=lambda span: abs(span[0] - stated), default=None)
