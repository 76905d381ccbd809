"""How a file's offsets were counted: browsers count an emoji as two, and some tools a span's last character."""

from __future__ import annotations

import re
from collections import Counter
from itertools import product
from typing import Iterable, NamedTuple, Sequence

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.offsets import Counting, cuts_a_word
from pipetune.data_utils.schemas.spans import StatedSpan, positions
from pipetune.utilities.wording import counted, quoted

_TEXTS_OF_A_KIND = 100
_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")
_CHOICES = ("characters", "utf16", "bytes"), ("as_written", "lf", "crlf"), (False, True)  # the plainest first
_PAUSE = re.compile(r"[\s\u3001\u3002\uff0c]")  # a space, or a Chinese comma or period
_KOREAN = re.compile("[\uac00-\ud7a3]")  # whose particles follow a name without a space
# Offsets fit in no counting if this many spans, and over this fraction of them, are off at both ends.
_FEWEST_LOST = 5
_LOST_FRACTION = 0.25


class MarkedText(NamedTuple):
    """A text with the spans that its file states."""

    place: str
    text: str
    spans: Sequence[StatedSpan]


def telling_kind(text: str) -> tuple[bool, ...]:
    """Returns which of the things that programs count differently are in a text."""
    return text.isascii(), "\n" in text, "\r\n" in text, not text.isascii() and bool(_TWO_UNITS.search(text))


class Evidence:
    """Keeps the first texts of each kind, since a file's only emoji may be in its last row."""

    def __init__(self) -> None:
        self.texts: list[MarkedText] = []
        self._counts: Counter[tuple[bool, ...]] = Counter()

    def wants(self, text: str) -> bool:
        return self._counts[telling_kind(text)] < _TEXTS_OF_A_KIND

    def add(self, marked: MarkedText) -> None:
        self._counts[telling_kind(marked.text)] += 1
        self.texts.append(marked)


def _bad_edges(text: str, span: StatedSpan, start: int, end: int) -> int:
    """Returns how many of a span's two edges are where nobody would put one."""
    if not 0 <= start < end <= len(text):
        return 2
    if span.quote.strip():
        return 0 if span.is_quoted_at(text, start, end) else 2
    is_start_bad = _PAUSE.match(text, start) or cuts_a_word(text, (start, start))
    is_end_bad = _PAUSE.match(text, end - 1) or (cuts_a_word(text, (end, end)) and not _KOREAN.match(text, end))
    return bool(is_start_bad) + bool(is_end_bad)


class _Trial(NamedTuple):
    """What one counting makes of the spans."""

    counting: Counting
    words: list[str]
    bad_edges: list[int]

    @classmethod
    def of(cls, counting: Counting, texts: Iterable[MarkedText]) -> _Trial:
        trial = cls(counting, [], [])
        for _, text, spans in texts:
            for span, (start, end) in zip(spans, positions(text, spans, counting)):
                trial.words.append(text[start:end].strip())
                trial.bad_edges.append(_bad_edges(text, span, start, end))
        return trial

    def compared_with(self, other: _Trial) -> tuple[int, int, int]:
        """Returns how many spans the two place differently, and how many bad edges those have here and there."""
        pairs = zip(zip(self.words, self.bad_edges), zip(other.words, other.bad_edges))
        moved = [(ours[1], theirs[1]) for ours, theirs in pairs if ours != theirs]
        return len(moved), sum(ours for ours, _ in moved), sum(theirs for _, theirs in moved)

    def is_clearly_better(self, other: _Trial) -> bool:
        """Returns True if many of the spans that this moves were wrong, and it fixes most of that."""
        moved, ours, theirs = self.compared_with(other)
        return 2 * ours < theirs and 2 * theirs >= moved


def _countings(spec: ReadSpec) -> list[Counting]:
    given = [getattr(spec, name) for name in Counting._fields]
    choices = [usual if value is None else (value,) for value, usual in zip(given, _CHOICES)]
    return sorted(
        (Counting._make(values) for values in product(*choices)), key=lambda counting: counting.inclusive_ends
    )


def _settle_tie(spec: ReadSpec, best: _Trial, other: _Trial, texts: Sequence[MarkedText]) -> _Trial:
    """Chinese has no spaces to show that a span has slipped. But names recur, and slipped spans do not."""
    if len(set(other.words)) != len(set(best.words)):
        return min(best, other, key=lambda trial: len(set(trial.words)))
    places = [marked.place for marked in texts for _ in marked.spans]
    place, ours, theirs = next(each for each in zip(places, best.words, other.words) if each[1] != each[2])
    readings = {f"If it is {quoted(ours)}": best.counting, f"If it is {quoted(theirs)}": other.counting}
    flags = {reading: {"offsets": each.offsets, "line_breaks": each.line_breaks} for reading, each in readings.items()}
    spec.doubt(f"{place}: a span's place depends on how emoji and line breaks were counted", flags)
    return best


def sniff_counting(spec: ReadSpec, texts: Sequence[MarkedText], *, may_be_from_browser: bool) -> ReadSpec:
    """Chooses the counting that puts the fewest edges of spans inside words, or off the words that they quote."""
    if spec.is_format_1 or not texts:
        return spec
    plainest, *others = _countings(spec)
    best = _Trial.of(plainest, texts)
    for counting in others if any(best.bad_edges) else ():
        trial = _Trial.of(counting, texts)
        best = trial if trial.is_clearly_better(best) else best
    if best.counting == plainest:
        trial = _Trial.of(
            plainest._replace(offsets=spec.offsets or "utf16", line_breaks=spec.line_breaks or "lf"), texts
        )
        moved, ours, theirs = trial.compared_with(best)
        is_as_likely = ours < theirs or (ours == theirs and may_be_from_browser)
        if is_as_likely and 2 * ours < moved and trial.words != best.words:
            best = _settle_tie(spec, best, trial, texts)

    spans = [(marked.place, span) for marked in texts for span in marked.spans]
    lost = [place for (place, span), bad in zip(spans, best.bad_edges) if bad == 2 and not span.quote]
    if len(lost) >= _FEWEST_LOST and len(lost) > _LOST_FRACTION * len(spans) and spec.offsets is None:
        spec.doubt(
            f"{lost[0]}: {len(lost)} of {counted(len(spans), 'span')} begin and end inside words or past their text, "
            "however the offsets are counted. If the texts were changed after labelling, export them again",
            {"If the spans are right": {"offsets": best.counting.offsets}},
        )
    chosen = best.counting._asdict()
    chosen["inclusive_ends"] = best.counting.inclusive_ends or None  # which answers to questions do not have
    return spec.choose("the spans fit their words best in this counting", **chosen)
