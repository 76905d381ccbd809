"""Bounds the threads of NumPy's BLAS while a model runs. Idle ones spin, which is costly on a busy machine."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any, Iterable, Iterator

from threadpoolctl import ThreadpoolController


@functools.lru_cache(maxsize=None)
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(counts: Iterable[int]) -> None:
    for library, count in zip(_libraries(), counts):
        # threadpoolctl 3.8 heeds only the thread that first set a limit. Here any caller's may have to.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(count)
        release(force=True)


class _Limits:
    """BLAS has one setting for the whole process. The lowest limit holds, and the last to end restores the user's."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: list[int] = []
        self._users_own: list[int] = []  # for each library, while any limit is open

    def begin(self, threads: int) -> None:
        with self._lock:
            self._users_own = self._users_own or [library.num_threads for library in _libraries()]
            self._open.append(threads)
            self._apply()

    def end(self, threads: int) -> None:
        with self._lock:
            if threads in self._open:
                self._open.remove(threads)
            self._apply()
            if not self._open:
                self._users_own = []

    def _apply(self) -> None:
        _set_threads(min([count, *self._open]) for count in self._users_own)

    def forget_other_threads(self) -> None:
        """Drops the other threads' calls, which never end in a forked child."""
        self._lock = threading.RLock()
        self._open = []


_limits = _Limits()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limits.forget_other_threads)


@contextlib.contextmanager
def blas_limited_to(threads: int) -> Iterator[None]:
    try:
        _limits.begin(threads)
        yield
    finally:
        _limits.end(threads)
