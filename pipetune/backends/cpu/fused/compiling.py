"""Compiles kernels for this machine with Numba, and keeps them on disk."""

from __future__ import annotations

import functools
import logging
import zlib
from pathlib import Path
from typing import Any, Callable

import llvmlite.binding
import numba
from numba import types

log = logging.getLogger(__name__)

if numba.config.DISABLE_JIT:
    raise ImportError("Numba's compiler is switched off (DISABLE_JIT)")

# Kernels check no bounds. Only what they write to is declared writable, so that they accept views of tensors.
VECTOR, MATRIX = (types.Array(types.float32, rank, "C", readonly=True) for rank in (1, 2))
VECTOR_OUT, MATRIX_OUT = (types.Array(types.float32, rank, "C") for rank in (1, 2))
# Some columns of a matrix: rows may lie apart, but each must be contiguous.
COLUMNS, COLUMNS_OUT = (types.Array(types.float32, 2, "A", readonly=only) for only in (True, False))
INDICES = types.Array(types.int64, 1, "C", readonly=True)

_COMPILING = "Compiling the CPU kernels, which takes 15 to 30 s. Later runs reuse them"
_NOT_KEPT = (
    "The compiled CPU kernels cannot be saved, so every run spends 15 to 30 s on them. "
    "Set NUMBA_CACHE_DIR to a folder that is writable and has room."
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
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return f"_{zlib.crc32(b''.join([*sources, llvmlite.binding.get_host_cpu_name().encode()])):08x}"


@functools.lru_cache(maxsize=None)
def _say_once(level: int, message: str) -> None:
    log.log(level, message)


def _cached(compile_it: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return compile_it(cache=True)(function)
    except Exception:  # a damaged file can raise anything; a fault of another kind comes again
        numba.njit(cache=True)(function).recompile()  # with no signatures, this only empties its cache
        return compile_it(cache=True)(function)


def kernel(*arguments: Any, returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function of these argument types at once. It runs without the interpreter's lock."""

    def compiled(function: Callable[..., Any]) -> Any:
        function.__qualname__ += _cache_suffix()
        compile_it = functools.partial(numba.njit, returns(*arguments), nogil=True, **_SETTINGS)
        try:
            result = _cached(compile_it, function)
        except (OSError, RuntimeError) as error:  # the latter if no folder is writable
            log.debug("%s is not cached: %s", function.__name__, error)
            _say_once(logging.WARNING, _NOT_KEPT)
            return compile_it(cache=False)(function)
        if result.stats.cache_misses:
            _say_once(logging.INFO, _COMPILING)
        return result

    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_SETTINGS)(function)
