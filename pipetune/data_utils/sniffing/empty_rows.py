"""Whether rows without labels, entities or answers say that none applies, or have not been labelled yet."""

from __future__ import annotations

from itertools import groupby
from typing import Iterator, Sequence

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin

_SHORTEST_BLOCK = 5
_LARGE_FRACTION = 0.1
_BY_CHANCE = 1e-4  # A block that is less likely than this among scattered empty rows has another cause.


def _blocks(is_empty: Sequence[bool]) -> Iterator[range]:
    """Yields the runs of empty rows that end the file, or are a large part of it. Ordinary texts have short ones."""
    start = 0
    for empty, rows in groupby(is_empty):
        run = range(start, start + len(list(rows)))
        is_large = len(run) >= max(2 * _SHORTEST_BLOCK, _LARGE_FRACTION * len(is_empty))
        if empty and _SHORTEST_BLOCK <= len(run) < len(is_empty) and (is_large or run.stop == len(is_empty)):
            yield run
        start = run.stop


def check_empty_rows(spec: ReadSpec, origin: Origin, numbers: Sequence[int], is_empty: Sequence[bool]) -> None:
    """Stops at a block of empty rows, which a tool leaves when it exports texts that nobody has reached."""
    for block in _blocks(is_empty) if spec.empty_means is None else ():
        share_elsewhere = (sum(is_empty) - len(block) + 1) / (len(is_empty) - len(block) + 2)
        is_last = block.stop == len(is_empty)
        places = 1 if is_last else len(is_empty)
        if places * share_elsewhere ** len(block) < _BY_CHANCE:
            rows = f"the last {len(block):,} rows" if is_last else f"{len(block):,} rows in a row"
            spec.doubt(
                f"{origin.at(numbers[block.start])}: {rows}, from this one on, have no labels",
                {
                    "If rows without labels are not annotated yet": {"empty_means": "unlabelled"},
                    "If they are annotated, and nothing applies": {"empty_means": "negative"},
                },
            )
