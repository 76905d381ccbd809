"""Gives a call's memory back, so that a long-lived process does not grow."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from typing import Iterator

import psutil

_MOST_GROWTH = 1.02
_M_ARENA_MAX = -8  # of malloc.h
_least_since_release = 0  # resident bytes


def _call_glibc(function: str, *arguments: int) -> None:
    """Other C libraries may lack the function, and do not keep so much."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            getattr(ctypes.CDLL(None), function)(*arguments)


def _limit_arenas() -> None:
    """Each call's new threads would take turns at eight arenas a core, and leave tens of MB at the end of each.

    `malloc_trim` does not reach those ends, so two cores share an arena. glibc heeds the limit unless the process
    already has over eight arenas.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and "arena_max" not in os.environ.get("GLIBC_TUNABLES", ""):
        _call_glibc("mallopt", _M_ARENA_MAX, max(1, (os.cpu_count() or 1) // 2))


@contextlib.contextmanager
def released_afterwards() -> Iterator[None]:
    """A model is left in reference cycles, which Python seldom looks for among the libraries' many objects.

    Looking takes up to a third of a second, so it waits until the process has grown.
    """
    global _least_since_release
    process = psutil.Process()
    _limit_arenas()
    _least_since_release = min(_least_since_release, process.memory_info().rss)  # the caller may have freed its own
    yield
    if process.memory_info().rss > _MOST_GROWTH * _least_since_release:
        gc.collect()
        _call_glibc("malloc_trim", 0)
        _least_since_release = process.memory_info().rss
