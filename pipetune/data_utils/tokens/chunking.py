"""Cuts a stream of rows into chunks whose memory is bounded, however long the rows are."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, TypeVar

MOST_CHARACTERS = 1_000_000  # tokenising takes about a hundred bytes for each

_Row = TypeVar("_Row")


def bounded_chunks(rows: Iterable[_Row], most_rows: int, characters_in: Callable[[_Row], int]) -> Iterator[list[_Row]]:
    """Yields lists of up to `most_rows` rows. A list ends early once it holds `MOST_CHARACTERS`."""
    chunk: list[_Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += characters_in(row)
        if len(chunk) >= most_rows or characters >= MOST_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk
