"""Where the spans that a file states lie in their text. Offsets count code points, as Python's slices do."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from itertools import accumulate
from typing import Callable, NamedTuple

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.tokens.boundaries import continues_word

_FIRST_SEARCH_RADIUS = 256  # characters


class Counting(NamedTuple):
    """How the program that wrote a file counted offsets. The fields are those of the `ReadSpec`."""

    offsets: str = "characters"
    line_breaks: str = "as_written"
    inclusive_ends: bool = False

    @classmethod
    def of(cls, spec: ReadSpec) -> Counting:
        return cls(spec.offsets or "characters", spec.line_breaks or "as_written", bool(spec.inclusive_ends))

    def converter(self, text: str) -> Callable[[int], int]:
        """Returns a function that turns an offset that was counted in this way into an index of `text`."""
        has_other_units = self.offsets != "characters" and not text.isascii()
        has_other_breaks = self.line_breaks != "as_written" and "\n" in text
        if not (has_other_units or has_other_breaks):
            return int
        widths = [1] * len(text)
        if self.offsets == "utf16":
            widths = [2 if character > "\uffff" else 1 for character in text]
        elif self.offsets == "bytes":
            widths = [len(character.encode(errors="surrogatepass")) for character in text]
        for match in re.finditer("\r?\n", text) if has_other_breaks else ():
            widths[match.start()] += (1 if self.line_breaks == "lf" else 2) - len(match[0])
        counted = list(accumulate(widths, initial=0))
        return lambda offset: bisect_left(counted, offset) if offset >= 0 else offset


def _loosely(part: str) -> str:
    """A pattern for the same words in any case, with any spaces, and with accents composed or not."""
    forms = dict.fromkeys(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
    return "(?i)" + "|".join(r"\s+".join(map(re.escape, form.split())) for form in forms)


def cuts_a_word(text: str, span: tuple[int, int]) -> bool:
    return any(0 < edge < len(text) and continues_word(text, edge) for edge in span)


def occurrences(text: str, part: str) -> list[tuple[int, int]]:
    """Returns the spans of `part` in `text`. Whole words are preferred, and then an exact case and spacing."""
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
