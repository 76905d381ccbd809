"""Single values: as text, as numbers, and as the names of columns."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any, Sequence

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# With both signs present, the last one is the decimal sign.
_GROUPED_NUMBER = re.compile(r"[+-]?\d{1,3}(?:(,)\d{3})+\.\d+|[+-]?\d{1,3}(?:(\.)\d{3})+,\d+", re.ASCII)
_LONGEST_NUMBER = 400  # characters
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_WORD = re.compile(r"\S*[^\W\d_]\S*")
_COUNTED_CHARACTERS = 200


def cell_text(value: Any) -> str:
    """Returns a typed value as a spreadsheet shows it, so that 1, 1.0 and "1" are the same label."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        if math.isnan(value):  # as data frames write an empty cell
            return ""
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def column_text(values: list[Any]) -> list[str]:
    """Returns the `cell_text` of many values, which are nearly always text already."""
    return values if set(map(type, values)) == {str} else list(map(cell_text, values))


def normalize_cell(cell: str) -> str:
    """Strips outer spaces and composes accents. Half an emoji, which no tokenizer takes, becomes U+FFFD."""
    cell = cell.strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", _LONE_SURROGATE.sub("\ufffd", cell))


def normalize_column(cells: list[str]) -> list[str]:
    """Normalizes many cells, which nearly always need no more than stripping."""
    joined = "\n".join(cells)
    with suppress(UnicodeEncodeError):
        if unicodedata.is_normalized("NFC", joined) and joined.encode():
            return list(map(str.strip, cells))
    return list(map(normalize_cell, cells))


def as_number(cell: str) -> float | None:
    """Returns the finite number in a cell, where a lone comma is a decimal sign."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if len(cell) > _LONGEST_NUMBER:
        return None
    if not _NUMBER.fullmatch(cell):
        grouped = _GROUPED_NUMBER.fullmatch(cell)
        if not grouped:
            return None
        cell = cell.replace(grouped[1] or grouped[2], "")
    number = float(cell.replace(",", "."))
    return number if math.isfinite(number) else None


def name_key(name: str) -> str:
    """Returns a name without case, spaces and punctuation, so that `Comment Text` is `comment_text`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_name(names: Sequence[str], name: str) -> list[int]:
    """Returns the positions of exactly this name; else of those spelt alike; else of this number, from 1."""
    key = name_key(name)
    return (
        [position for position, each in enumerate(names) if each == name]
        or [position for position, each in enumerate(names) if key and name_key(each) == key]
        or [position for position in range(len(names)) if str(position + 1) == name.strip()]
    )


def filled_cells(cells: Sequence[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def word_count(cell: str) -> float:
    """Counts the words at the start of a cell, roughly. Chinese, Japanese and Thai have no spaces to count."""
    start = cell[:_COUNTED_CHARACTERS]
    return len(_WORD.findall(start)) + len(_UNSPACED_SCRIPT.findall(start)) / 2
