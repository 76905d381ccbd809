"""The `truncated` column, which predictions have only if some row or generated text was cut."""

from __future__ import annotations

import json
import logging
import tempfile
from itertools import chain
from typing import Any, Iterable, Iterator, Sequence

from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

TRUNCATED = "truncated"


def warn_of_cut_rows(count: int, limit: int, remedy: str) -> None:
    if count:
        log.warning("%s cut at %d tokens; %s", counted(count, "row was", "rows were"), limit, remedy)


def without_column(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != TRUNCATED}


def drop_if_unused(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows, without their `truncated` column if it is false in all of them."""
    if any(row.get(TRUNCATED) for row in rows):
        return list(rows)
    return [without_column(row) for row in rows]


def stream_dropping_if_unused(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Does the same as `drop_if_unused` in constant memory. Rows wait on disk until the first cut one, or the end."""
    remaining = iter(rows)
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for row in remaining:
            if row[TRUNCATED]:
                waiting.seek(0)
                yield from chain(map(json.loads, waiting), [row], remaining)
                return
            waiting.write(json.dumps(row) + "\n")
        waiting.seek(0)
        yield from map(without_column, map(json.loads, waiting))
