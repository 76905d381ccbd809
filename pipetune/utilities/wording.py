"""Counts, sizes, names and tables as messages show them."""

from __future__ import annotations

import re
from typing import Any, Sequence

# The control characters, Unicode's two other line breaks, and the marks that turn the rest of a line around.
_BREAKS_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def on_one_line(text: str) -> str:
    """Returns the text with line breaks, tabs and other control characters spelt out as in Python."""
    return _BREAKS_A_LINE.sub(lambda match: repr(match[0])[1:-1], text)


def quoted(text: str, most: int = 50) -> str:
    """A cell as a message shows it: on one line, cut short and with control characters spelt out."""
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[on_one_line(str(cell)) for cell in row] for row in (columns, *rows)]
    widths = [max(len(row[index]) for row in cells) for index in range(len(columns))]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 3] + "..."


def size(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MB"
