"""The spellings of several values in one cell: lists of names, and vectors with a number for every label."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any, Collection

from pipetune.data_utils.readers.cells import as_number, cell_text

_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
# Python's lists, tuples and sets of strings, and R's vectors.
_QUOTED_ITEMS = re.compile(r"""(?:c?\(|[\[{])\s*(?:(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")[,\s]*)+[\])}]""")
# What is around a vector, as NumPy, PyTorch, R and SQL print it.
_WRAPPED = re.compile(r"(?s)(?:array|tensor|c)?[(\[{]+([^()\[\]{}]*)[)\]}]+(?:, dtype=[\w.]+\))?")
# In a list, NumPy 2 and PyTorch print each value with its type.
_TYPED = re.compile(
    r"""\b(?:np\.\w+|tensor)\(('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+)(?:, [^()]*)?\)|\bnp\.(True|False)_"""
)
_ENCLOSED_NAMES = re.compile(r"(?:<[^<>]+> ?)+|(?:\[[^\[\]]+\] ?){2,}")  # Stack Exchange's <a><b>, and [a][b]
# In what Python and NumPy print: an item, with the space that NumPy puts for a comma; or what is around an array.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)(\s+(?=['"\d]))?|\barray|,\s*dtype=[^)]+""")
_EMPTY_LISTS = frozenset(("()", "{}", "set()", "c()", "character(0)"))
_TRUTH_VALUES = {"true": "1", "false": "0"}
_ROUNDING = 0.021  # by which probabilities of two decimals may miss a sum of 1


def without_types(cell: str) -> str:
    """Returns `[1, 0]` for `[np.int64(1), np.int64(0)]`."""
    return _TYPED.sub(lambda match: match[1] or match[2], cell) if "np." in cell or "tensor(" in cell else cell


def _as_python(match: re.Match[str]) -> str:
    item, space = match.groups("")
    return f"{item}," if space else item


def parsed_cell(value: Any) -> Any:
    """Returns the list or object in a cell, as JSON, Python or NumPy write them. Any other value stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_PRINTED.sub(_as_python, without_types(value.strip())))
    return value


def _json_items(value: Any) -> list[str]:
    """Label Studio puts choices in an object, and the paths in a taxonomy in a list of one object."""
    items = value if isinstance(value, list) else value["choices"]
    if len(items) == 1 and isinstance(items[0], dict) and "taxonomy" in items[0]:
        return ["/".join(path) for path in items[0]["taxonomy"]]
    return list(map(cell_text, items))


def as_list(cell: str, *, bare_words: bool = True) -> list[str] | None:
    """Returns the items of a list as JSON, Python, NumPy, R or Label Studio write it.

    `bare_words` allows those that could be a name too: `[a, b]`, PostgreSQL's `{a,b}`, `<a><b>` and `[a][b]`.
    """
    if cell in _EMPTY_LISTS:
        return []
    if not cell.startswith(("[", "{", "(", "c(", "<")):
        return None
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        return _json_items(json.loads(cell))
    if _ENCLOSED_NAMES.fullmatch(cell):
        return re.split(r"> ?<" if cell[0] == "<" else r"\] ?\[", cell.rstrip()[1:-1]) if bare_words else None
    cell = without_types(cell)
    inside = cell.lstrip("c")[1:-1]
    is_bracketed = cell[0] + cell[-1] == "[]"
    if is_bracketed and all(as_number(word) is not None and "," not in word for word in inside.split()):
        return inside.split()
    is_bare_list = (is_bracketed and "]" not in inside) or re.fullmatch(r"\{[^{}:]+\}", cell)
    if _QUOTED_ITEMS.fullmatch(cell) or (bare_words and is_bare_list):
        # Not `ast.literal_eval`, which reads NumPy's ['a' 'b'] as ['ab'].
        return [re.sub(r"\\(['\"\\])", r"\1", "".join(item)) for item in _ITEM.findall(inside)]
    return None


def as_probability(cell: str) -> float | None:
    """Returns the number from 0 to 1 in a cell."""
    number = as_number(_TRUTH_VALUES.get(cell.casefold(), cell))
    return number if number is not None and 0 <= number <= 1 else None


def as_numbers(cell: str) -> list[float] | None:
    """Returns two or more numbers, with any brackets and separators; or a string of digits."""
    wrapped = _WRAPPED.fullmatch(without_types(cell))
    inside = " ".join((wrapped[1] if wrapped else cell).split())
    if wrapped and not re.search("[;|]", inside):
        items = inside.replace(",", " ").split()
    else:  # beside another separator, a comma is a decimal sign
        separator = next((sign for sign in (";", "|", ", ", " ", ",") if sign in inside), None)
        items = inside.split(separator) if separator else list(inside)
    words = [item.strip(" '\"").casefold() for item in items if item]
    numbers = [as_number(_TRUTH_VALUES.get(word, word)) for word in words]
    return None if len(numbers) < 2 or None in numbers else [number or 0.0 for number in numbers]


def as_vector(cell: str) -> list[float] | None:
    """Returns such numbers, if all are from 0 to 1."""
    numbers = as_numbers(cell)
    return numbers if numbers and all(0 <= number <= 1 for number in numbers) else None


def as_named_probabilities(cell: str) -> dict[str, float] | None:
    """Returns an object such as spaCy's `cats`, as a data frame saves it in a cell."""
    if not cell.startswith("{"):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
            probabilities = {
                str(name).strip(): as_probability(cell_text(value))
                for name, value in parse(without_types(cell)).items()
            }
            if None in probabilities.values():
                return None
            return {name: probability or 0.0 for name, probability in probabilities.items()}
    return None


def vector_length(cells: Collection[str]) -> int | None:
    """Returns the length of the cells, if all are vectors of the same length."""
    lengths = set()
    for vector in map(as_vector, cells):
        lengths.add(len(vector or ()))
        if not vector or len(lengths) > 1:
            return None
    return min(lengths, default=None)


def sums_to_one(probabilities: Collection[float]) -> bool:
    return abs(sum(probabilities) - 1) <= _ROUNDING
