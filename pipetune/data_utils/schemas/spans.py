"""Spans of characters, in the shapes that labelling tools write them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import as_number, cell_text, name_key
from pipetune.data_utils.readers.tags import Span
from pipetune.data_utils.schemas.offsets import Counting, find_again
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.schemas.usual_names import Tiers, ranked
from pipetune.data_utils.tokens.boundaries import trimmed
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

SPAN_FIX = 'Write each span as [start, end, "LABEL"], or as an object with start, end and label.'
_HTML_SPANS = (
    "these are the spans of Label Studio's HyperText or Paragraphs, whose offsets count what a browser showed. To "
    "convert them, save each text without its markup, and each span as an object with its own `text` and `labels` and "
    "the `start` and `end` of its `globalOffsets`. The quoted words are then found in the text."
)
_STARTS = ranked("start startoffset begin startchar")
_ENDS = ranked("end endoffset endchar")
_LABELS = ranked("label labels type entity entitygroup tag")
_QUOTES = ranked("text")


class StatedSpan(NamedTuple):
    """A span as its file has it. An answer to a question has a quote in place of an end."""

    start: int
    end: int | None
    label: str = ""
    quote: str = ""

    def is_quoted_at(self, text: str, start: int, end: int) -> bool:
        """Returns True if these characters are the quote, in which Label Studio spells out a line break."""
        return text[start:end].strip() in (self.quote.strip(), self.quote.replace("\\n", "\n").strip())


@lru_cache(maxsize=256)
def _usual_key(keys: tuple[Any, ...], usual: Tiers) -> Any:
    return next((key for tier in usual for key in keys if name_key(str(key)) in tier), None)


def field_of(item: dict[str, Any], usual: Tiers) -> Any:
    """Returns the value of an object within a cell, under the first of the `usual` names that it has."""
    return item.get(_usual_key(tuple(item), usual))


def as_offset(value: Any) -> int | None:
    number = value if type(value) is int else as_number(cell_text(value).strip())
    return None if number is None else int(number)


def are_spans(marks: Any) -> bool:
    return isinstance(marks, list) and any(isinstance(item, (dict, list, tuple)) for item in marks)


def _objects(items: Sequence[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields each item with its fields. Dataturks lists the places of one label as its `points`."""
    for item in items:
        if not isinstance(item, dict):
            is_triple = isinstance(item, (list, tuple)) and len(item) == 3
            yield item, dict(zip(("start", "end", "label"), item)) if is_triple else {}
        elif isinstance(item.get("points"), list):
            yield from ((item, {**item, **point}) for _, point in _objects(item["points"]))
        else:
            yield item, item


def stated_spans(items: Sequence[Any], place: str, tally: Tally) -> Iterator[StatedSpan]:
    for item, fields in _objects(items):
        if "startOffset" in fields and isinstance(fields.get("start"), str):
            raise UserError(f"{place}: {_HTML_SPANS}")
        start = as_offset(field_of(fields, _STARTS))
        end = as_offset(field_of(fields, _ENDS))
        label = field_of(fields, _LABELS)
        if label == [] or fields.get("answer") == "reject":  # as Label Studio and Prodigy allow
            tally.add("span", "without a label, or rejected, left out", place)
            continue
        if isinstance(label, list) and len(label) > 1:
            tally.add("span", "with several labels, of which the first is kept", place)
        name = cell_text(label[0] if isinstance(label, list) else label).strip()
        if start is None or end is None or not name:
            raise UserError(f"{place}: {quoted(cell_text(item), 80)} is not a span. {SPAN_FIX}")
        yield StatedSpan(start, end, name, cell_text(field_of(fields, _QUOTES)))


def positions(text: str, spans: Sequence[StatedSpan], counting: Counting) -> list[tuple[int, int]]:
    """Returns the start and the end of each span as indices of `text`, if its offsets were counted in this way."""
    index_of = counting.converter(text)
    found = []
    for span in spans:
        start = index_of(span.start)
        end = start + len(span.quote) if span.end is None else index_of(span.end + counting.inclusive_ends)
        found.append((start, end))
    return found


def placed_spans(text: str, spans: Sequence[StatedSpan], counting: Counting, place: str, tally: Tally) -> list[Span]:
    """Returns the spans without outer spaces. One that quotes other words than its offsets give is found again."""
    placed = []
    for span, (start, end) in zip(spans, positions(text, spans, counting)):
        found = trimmed(text, start, end) if 0 <= start < end <= len(text) else None
        unescaped = span.quote.replace("\\n", "\n").strip()
        if unescaped and not (found and span.is_quoted_at(text, *found)):
            found = find_again(text, span.quote.strip(), start) or find_again(text, unescaped, start)
            outcome = "were found again nearby" if found else "are not in the text, and are left out"
            tally.add("span", f"did not lie at the stated offsets; the quoted words {outcome}", place)
        elif found is None or found[0] == found[1]:
            tally.add("span", "of nothing, or past the end of the text, left out", place)
            continue
        if found:
            placed.append(Span(*found, span.label))
    return placed
