"""What a run prints. All of it goes through the `pipetune` logger and one console."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
from typing import Iterator, TextIO

from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_console: Console | None = None


def console() -> Console:
    return _console or Console(file=sys.stdout)


def printable(text: str) -> str:
    """Users' text must not be able to steer the terminal, nor fail to encode."""
    encoding = getattr(console().file, "encoding", None) or "utf-8"
    escaped = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = printable(("Warning: " if is_warning else "") + record.getMessage())
        with contextlib.suppress(OSError):  # a closed or full log must not end the training
            console().out(text, style="yellow" if is_warning else None, highlight=False)


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit the process


@contextlib.contextmanager
def logging_to(stream: TextIO, level: str = "INFO") -> Iterator[None]:
    global _console
    logger, handler = logging.getLogger("pipetune"), _Handler()
    old_console, old_level, old_propagate = _console, logger.level, logger.propagate
    _console = _PipeSafeConsole(file=stream)
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        _console, logger.propagate = old_console, old_propagate
        logger.setLevel(old_level)
