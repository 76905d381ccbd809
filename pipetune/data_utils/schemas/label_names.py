"""Label names: their order, the spellings that mean the same, and the match against a model's names."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from typing import Collection, Iterable, Sequence

from pipetune.data_utils.readers.cells import as_number, normalize_cell

MAX_CLASSES = 10_000
FASTTEXT_PREFIX = re.compile(r"(?i)^__label__(?=.)")

# What a column of one label may hold.
BINARY_VALUES = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "x"), 1),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n"), 0),
}
_SIGN_FOR_A_SPACE = re.compile(r"(?<=[^\W\d_]{2})[_-](?=[^\W\d_]{2})")
_TRUTH_VALUES = {"false": "0", "true": "1"}
_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?(\d+)(?:\.0*|,0+)?", re.ASCII)
_EXPONENT = re.compile(r"[+-]?[\d.]+\.\d*[eE][+-]\d+", re.ASCII)


def normalize_label(cell: str) -> str:
    """Returns `1` for `1.0`, `+1` and NumPy's `1.000e+00`. Codes such as `007` and `1.10` stay as they are."""
    name = normalize_cell(cell)
    number = as_number(name)
    if number is None or not number.is_integer():
        return name
    whole = _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", name).replace("−", "-"))
    if whole:
        return (whole[1] or "") + whole[2]
    return str(int(number)) if _EXPONENT.fullmatch(name) else name


def _natural_key(name: str) -> tuple[int, float, list[str | int], str]:
    number = as_number(name)
    pieces = re.split(r"([0-9]{1,18})", name.casefold())  # Text and digits alternate, so like meets like.
    return number is None, number or 0, [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts names naturally, 2 before 10. `TRUE`, `true` and 1 are one name where all names are of that kind."""
    ordered = sorted(set(names), key=_natural_key)
    values = [_TRUTH_VALUES.get(name.casefold(), name) for name in ordered]
    if set(values) <= {"0", "1"}:
        return tuple(ordered[values.index(value)] for value in sorted(set(values)))
    return tuple(ordered)


def spelling_key(name: str) -> str:
    """Returns what two spellings of one label share. Case, spacing, a final period and fastText's prefix differ."""
    folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return _SIGN_FOR_A_SPACE.sub(" ", FASTTEXT_PREFIX.sub("", folded)).rstrip(".") or folded


def near_duplicates(names: Iterable[str]) -> list[list[str]]:
    """Returns the groups of names that are spellings of one label."""
    groups = defaultdict(list)
    for name in names:
        groups[spelling_key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


class NameMatcher:
    """Finds the output of a head that a label in a file means."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        self._loose = defaultdict(list)
        for index, name in enumerate(names):
            self._loose[self._loose_key(name)].append(index)
        # The fields of a JSON object are read as columns such as `label.spam`, of which a file may say just `spam`.
        parents = {name.rpartition(".")[0] for name in names}
        if len(names) > 1 and len(parents) == 1 and parents.pop().isidentifier():
            for index, name in enumerate(names):
                self._loose[self._loose_key(name.rpartition(".")[2])].append(index)
        # A file may give the number of an output, unless the names are numbers themselves.
        are_numbers = any(as_number(name) is not None for name in names)
        self.positions = {} if are_numbers else {str(index): index for index in range(len(names))}

    @staticmethod
    def _loose_key(name: str) -> str:
        folded = spelling_key(normalize_label(name))
        return _TRUTH_VALUES.get(folded, folded)

    def by_name(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        alike = self._loose.get(self._loose_key(name), [])
        return alike[0] if len(alike) == 1 else None

    def knows(self, name: str) -> bool:
        return self.by_name(name) is not None

    def covers(self, names: Collection[str], *, needs_every_position: bool) -> bool:
        """Training on 0 and 1 is another task than that of a head with three names, so it needs every position."""
        if all(map(self.knows, names)):
            return True
        are_positions = all(name in self.positions for name in names)
        return are_positions and (len(names) == len(self.positions) or not needs_every_position)
