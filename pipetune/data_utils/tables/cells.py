"""Cells as text, whatever the format stored, and the numbers and lists that such text can hold."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# With both signs present, the last one is the decimal sign.
_GROUPED_NUMBER = re.compile(r"[+-]?\d{1,3}(?:(,)\d{3})+\.\d+|[+-]?\d{1,3}(?:(\.)\d{3})+,\d+", re.ASCII)
_QUOTED_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def cell_text(value: Any) -> str:
    """A typed value as a spreadsheet shows it, so that 1, 1.0 and "1" are the same label."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        # Data frames write an empty cell as NaN.
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def tidy(cell: str) -> str:
    """Without outer spaces, and with accents in one form. Half an emoji, which no tokenizer takes, becomes U+FFFD."""
    cell = cell.strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", _LONE_SURROGATE.sub("\ufffd", cell))


def as_number(cell: str) -> float | None:
    """The finite number in a cell, where a lone comma is a decimal sign."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if len(cell) > 400:
        return None
    if not _NUMBER.fullmatch(cell):
        grouped = _GROUPED_NUMBER.fullmatch(cell)
        if not grouped:
            return None
        cell = cell.replace(grouped[1] or grouped[2], "")
    number = float(cell.replace(",", "."))
    return number if math.isfinite(number) else None


def as_list(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy write it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return [cell_text(item) for item in json.loads(cell)]
    inside = cell[1:-1]
    if all(as_number(word) is not None and "," not in word for word in inside.split()):
        return inside.split()
    # Not `ast.literal_eval`, which reads NumPy's ['a' 'b'] as ['ab'].
    return [re.sub(r"\\(['\"\\])", r"\1", "".join(item)) for item in _QUOTED_ITEM.findall(inside)]
