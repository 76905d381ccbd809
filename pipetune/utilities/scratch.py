"""Folders for unfinished work, each of one job, which do not outlive that job for long however it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator

import filelock

SCRATCH_PREFIX = ".pipetune-scratch-"

_LOCK = "lock"
_CONTENTS = "contents"  # made only once the lock is held, so that a sweep leaves a job that is starting alone
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def sweep(parent: Path) -> None:
    """Removes the scratch folders that killed jobs have left in `parent`. A job's lock dies with its process."""
    with contextlib.suppress(OSError):
        for folder in parent.glob(f"{SCRATCH_PREFIX}*"):
            if _is_abandoned(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    try:
        if folder.is_symlink() or not (folder / _CONTENTS).is_dir():
            return False
        with filelock.FileLock(folder / _LOCK, timeout=0):
            return True
    except OSError:  # a live job holds the lock, or the folder is another user's
        return False


@contextlib.contextmanager
def _removed_at_a_signal(folder: Path) -> Iterator[None]:
    """Removes the folder before a signal ends the process. A program's own handlers are left as they are."""
    owner = os.getpid()

    def remove_and_end(number: int, frame: Any) -> None:
        if os.getpid() == owner:  # a forked child inherits the handler
            shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(128 + number)  # a container's first process ignores signals that it does not handle

    unhandled = []
    if threading.current_thread() is threading.main_thread():  # only that one may handle signals
        unhandled = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, remove_and_end)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields an empty, hidden folder under `parent`, and removes it afterwards."""
    sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    lock = filelock.FileLock(folder / _LOCK)
    with _removed_at_a_signal(folder):
        try:
            with contextlib.suppress(OSError, NotImplementedError):  # without locks, no job can sweep either
                lock.acquire()
            (folder / _CONTENTS).mkdir()
            yield folder / _CONTENTS
        finally:
            shutil.rmtree(folder / _CONTENTS, ignore_errors=True)
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)
