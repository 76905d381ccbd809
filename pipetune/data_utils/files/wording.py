"""Pieces of the messages about files."""

from __future__ import annotations

from typing import Sequence


def quoted(text: str, most: int = 50) -> str:
    """A cell as a message shows it: on one line, cut short and with control characters spelt out."""
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
