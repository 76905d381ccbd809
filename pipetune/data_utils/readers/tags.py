"""Tags and the entities that they mark: IOB1, IOB2, BIOES and its kin, and plain names."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from typing import Iterable, NamedTuple, Sequence

from pipetune.utilities.errors import UserError

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(.+)[-_]([BI])")
_PLACES = {"L": "E", "U": "S", "M": "I"}  # BILOU's and BMES's letters
_NO_TYPE = "entity"
_OUTSIDES = OUTSIDE, "o", "0", "_", "-"


class TaggedFileError(UserError):
    """A mistake in a file whose format only tagged text has, so that its task is known all the same."""


class Span(NamedTuple):
    """A labelled part of a text, from `start` to before `end`, in characters or in words."""

    start: int
    end: int
    label: str


@lru_cache(maxsize=4096)
def _parsed(tag: str) -> tuple[str, str]:
    """Returns the word's place in its entity (O, B, I, E or S, or nothing for a plain name), and the type."""
    if tag in _OUTSIDES:
        return OUTSIDE, ""
    if tag in ("B", "I", "E", "S"):
        return tag, _NO_TYPE
    if match := _PREFIXED.fullmatch(tag):
        return _PLACES.get(match[1].upper(), match[1].upper()), match[2]
    match = _SUFFIXED.fullmatch(tag)
    return (match[2], match[1]) if match else ("", tag)


def type_of(tag: str) -> str:
    return _parsed(tag)[1]


def is_entity_tag(tag: str) -> bool:
    return bool(_parsed(tag)[0])


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Returns True if nearly all are O or have a prefix, and some begin or continue an entity."""
    places = Counter(_parsed(tag)[0] for tag in tags)
    return places[""] <= 0.05 * len(tags) and places["B"] + places["I"] > 0


def tag_every_word(tags: Iterable[str]) -> bool:
    """Returns True for tags such as parts of speech. Plain names among many Os mark entities instead."""
    counts = Counter(OUTSIDE if tag in _OUTSIDES else tag for tag in tags)
    plain = sum(count for tag, count in counts.items() if not is_entity_tag(tag))
    return 2 * plain > sum(counts.values()) - counts[OUTSIDE] and counts[OUTSIDE] < max(counts.values(), default=0)


def entities_of(tags: Sequence[str], *, per_word: bool = False) -> list[Span]:
    """Returns spans of words. As in CoNLL's scorer, an I that continues nothing begins one, which fits every scheme."""
    if per_word:
        return [Span(index, index + 1, tag) for index, tag in enumerate(tags)]
    entities: list[Span] = []
    open_type = None
    for index, (place, kind) in enumerate(map(_parsed, tags)):
        if place in ("I", "E", "") and kind == open_type:
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif place != OUTSIDE:
            entities.append(Span(index, index + 1, kind))
        open_type = None if place in (OUTSIDE, "E", "S") else kind
    return entities


def tags_of(entities: Sequence[Span], words: int, *, per_word: bool = False) -> list[str]:
    """Returns the IOB2 tags that mark these entities."""
    tags = [OUTSIDE] * words
    for start, end, label in entities:
        first = label if per_word else f"B-{label}"
        inside = label if per_word else f"I-{label}"
        tags[start:end] = [first, *[inside] * (end - start - 1)]
    return tags
