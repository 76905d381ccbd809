"""Compiles kernels for this machine with Numba, and keeps them on disk."""

from __future__ import annotations

import contextlib
import functools
import getpass
import logging
import os
import zlib
from pathlib import Path
from typing import Annotated, Any, Callable, Iterator, get_type_hints

import llvmlite.binding
import numba
import numpy as np
from numba import types

from pipetune.backends import caches
from pipetune.utilities import arithmetic

log = logging.getLogger(__name__)

if numba.config.DISABLE_JIT:
    raise ImportError("Numba's compiler is switched off (DISABLE_JIT)")

# Kernels check no bounds. Only what they write to is declared writable, so that they accept views of tensors.
Vector = Annotated[np.ndarray, types.Array(types.float32, 1, "C", readonly=True)]
Matrix = Annotated[np.ndarray, types.Array(types.float32, 2, "C", readonly=True)]
VectorOut = Annotated[np.ndarray, types.Array(types.float32, 1, "C")]
MatrixOut = Annotated[np.ndarray, types.Array(types.float32, 2, "C")]
# Some columns of a matrix: rows may lie apart, but each must be contiguous.
Columns = Annotated[np.ndarray, types.Array(types.float32, 2, "A", readonly=True)]
ColumnsOut = Annotated[np.ndarray, types.Array(types.float32, 2, "A")]
Indices = Annotated[np.ndarray, types.Array(types.int64, 1, "C", readonly=True)]
Float32 = Annotated[float, types.float32]
_PLAIN_TYPES = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}

_COMPILING = "Compiling the CPU kernels, which takes 15 to 30 s. Later runs reuse them"
_NOT_SAVED = (
    "The compiled CPU kernels cannot be saved, so every run spends 15 to 30 s on them. "
    "Set NUMBA_CACHE_DIR to a folder of your own that has room."
)
_SETTINGS: dict[str, Any] = {
    "error_model": "numpy",
    # Enough to vectorise sums. The other flags would assume away the NaNs that show a diverged run.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}


@functools.lru_cache(maxsize=None)
def _cache_suffix() -> str:
    """Numba's cache misses a change to a helper in another file, and unlike machines on one disk race for a name."""
    sources = [path.read_bytes() for path in [*sorted(Path(__file__).parent.glob("*.py")), Path(arithmetic.__file__)]]
    return f"_{zlib.crc32(b''.join([*sources, llvmlite.binding.get_host_cpu_name().encode()])):08x}"


@functools.lru_cache(maxsize=None)
def _say_once(level: int, message: str) -> None:
    log.log(level, message)


@contextlib.contextmanager
def _private_cache() -> Iterator[Path]:
    """Points Numba at a private folder for a while. Its own choices follow the umask, and may be another user's."""
    users_own = numba.config.CACHE_DIR
    folder = caches.cache_folder("numba")
    if users_own:  # which several users may share
        folder = Path(users_own, f"pipetune-{os.geteuid() if os.name == 'posix' else getpass.getuser()}")
    caches.make_private(folder)
    numba.config.CACHE_DIR = str(folder)
    try:
        yield folder
    finally:
        numba.config.CACHE_DIR = users_own


def _cached(compile_it: Callable[..., Any], function: Callable[..., Any]) -> Any:
    with _private_cache() as folder:
        uncompiled = numba.njit(cache=True)(function)
        if folder not in Path(uncompiled.stats.cache_path).parents:  # Numba has fallen back on a place of its own
            raise OSError(f"{folder} cannot be written")
        try:
            return compile_it(cache=True)(function)
        except Exception:  # a damaged file can raise anything; a fault of another kind comes again
            uncompiled.recompile()  # with no signatures, this only empties its cache
            return compile_it(cache=True)(function)


def _numba_types(annotated: Any) -> list[Any]:
    """Of a function's arguments and then its result, or of a NamedTuple's fields."""

    def numba_type(hint: Any) -> Any:
        if hasattr(hint, "_fields"):
            return types.BaseTuple.from_types(_numba_types(hint), hint)
        return _PLAIN_TYPES.get(hint) or hint.__metadata__[0]

    return [numba_type(hint) for hint in get_type_hints(annotated, include_extras=True).values()]


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles a function at once, for the types in its annotations. It runs without the interpreter's lock.

    Numba converts no field of a NamedTuple, so an array there must be read-only exactly if it is declared so.
    """
    *arguments, returns = _numba_types(function)
    function.__qualname__ += _cache_suffix()
    compile_it = functools.partial(numba.njit, returns(*arguments), nogil=True, **_SETTINGS)
    try:
        compiled = _cached(compile_it, function)
    except (OSError, RuntimeError) as error:  # the latter if no folder is writable
        log.debug("%s is not cached: %s", function.__name__, error)
        if isinstance(error, caches.NotPrivate):
            caches.warn_of_unused_cache(str(error), "NUMBA_CACHE_DIR")
        else:
            _say_once(logging.WARNING, _NOT_SAVED)
        return compile_it(cache=False)(function)
    if compiled.stats.cache_misses:
        _say_once(logging.INFO, _COMPILING)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_SETTINGS)(function)


ceil_div = helper(arithmetic.ceil_div)
