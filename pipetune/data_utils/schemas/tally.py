"""Counts what was fixed or left out in a file, to say each thing once."""

from __future__ import annotations

import logging
from collections import Counter

from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)


class Tally:
    """A warning for each kind of problem, with its count and its first place."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._firsts: dict[tuple[str, str], str] = {}

    def add(self, noun: str, problem: str, place: str) -> None:
        self._counts[noun, problem] += 1
        self._firsts.setdefault((noun, problem), place)

    def report(self) -> None:
        for (noun, problem), count in self._counts.items():
            log.warning("%s %s. The first is at %s.", counted(count, noun), problem, self._firsts[noun, problem])
        self._counts.clear()
