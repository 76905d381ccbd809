"""Whether rows without labels, entities or answers say that none applies, or have not been labelled yet."""

from __future__ import annotations

from itertools import takewhile
from typing import Sequence

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin

_SHORTEST_BLOCK = 5
_BY_CHANCE = 1e-4  # A block that is less likely than this among scattered empty rows has another cause.


def check_empty_rows(spec: ReadSpec, origin: Origin, numbers: Sequence[int], is_empty: Sequence[bool]) -> None:
    """Stops if a file ends in a block of empty rows, as it does when a tool exports texts that nobody has reached."""
    block = len(list(takewhile(bool, reversed(is_empty))))
    start = len(is_empty) - block
    share_before = (sum(is_empty[:start]) + 1) / (start + 2)
    if spec.empty_means is None and start and block >= _SHORTEST_BLOCK and share_before**block < _BY_CHANCE:
        spec.doubt(
            f"{origin.at(numbers[start])}: the last {block:,} rows, from this one on, have no labels",
            {
                "If rows without labels are not annotated yet": {"empty_means": "unlabelled"},
                "If they are annotated, and nothing applies": {"empty_means": "negative"},
            },
        )
