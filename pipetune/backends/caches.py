"""Where compiled code is kept. Whoever can write there can run code as this user, so the folder must be private."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import stat
from pathlib import Path

log = logging.getLogger(__name__)

_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


class NotPrivate(OSError):
    """Another user could have put code into a cache folder. The message says how."""


def _is_mine(path: Path) -> bool:
    return path.lstat().st_uid == os.geteuid()


def _make(folder: Path) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(_PRIVATE, exist_ok=True)


def _check_place(folder: Path) -> None:
    """Raises unless the folder is this user's, and not everyone may put another in its place."""
    if not (_is_mine(folder) and _is_mine(folder.resolve())):
        raise NotPrivate(f"{folder} belongs to another user")
    for parent in folder.resolve().parents:
        mode = parent.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise NotPrivate(f"every user may write to {parent}")


def _is_exposed(folder: Path) -> bool:
    return bool(folder.stat().st_mode & _WRITABLE_BY_OTHERS) or not all(map(_is_mine, folder.glob("*")))


def check_private(folder: Path) -> None:
    """Makes a folder that the user has named if it is missing, and raises an `OSError` unless it is private."""
    _make(folder)
    if os.name == "posix":  # elsewhere, a user's folders are private by their access lists
        _check_place(folder)
        if _is_exposed(folder):
            raise NotPrivate(f"other users may write to {folder}, or own files in it")


def make_private(folder: Path) -> None:
    """Does the same for a folder that is pipetune's alone. If others could write to it, it is begun afresh."""
    _make(folder)
    if os.name == "posix":
        _check_place(folder)
        if _is_exposed(folder) and not folder.is_symlink():
            shutil.rmtree(folder)
        check_private(folder)
        if stat.S_IMODE(folder.stat().st_mode) & ~_PRIVATE:
            folder.chmod(_PRIVATE)


def cache_folder(kind: str) -> Path:
    """Returns the usual place for compiled code of this kind."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "pipetune", kind)


@functools.lru_cache(maxsize=None)
def warn_of_unused_cache(reason: str, variable: str) -> None:
    """Says once why a cache is passed over, and which environment variable names another place."""
    log.warning("A cache of compiled code is not used: %s. Set %s to a folder of your own", reason, variable)


def private_cache_folder(kind: str) -> Path | None:
    """Returns `cache_folder(kind)` ready for use, or None if it cannot be made or cannot be trusted."""
    folder = cache_folder(kind)
    try:
        make_private(folder)
    except NotPrivate as error:
        warn_of_unused_cache(str(error), "XDG_CACHE_HOME")
        return None
    except OSError as error:
        log.debug("%s cannot be used: %s", folder, error)
        return None
    return folder
