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

# Kernels check no bounds. Only what they write to is declared writable, so that they accept views of tensors.
VECTOR, MATRIX = (types.Array(types.float32, rank, "C", readonly=True) for rank in (1, 2))
VECTOR_OUT, MATRIX_OUT = (types.Array(types.float32, rank, "C") for rank in (1, 2))
COLUMNS, COLUMNS_OUT = (types.Array(types.float32, 2, "A", readonly=only) for only in (True, False))  # of a matrix
INDICES = types.Array(types.int64, 1, "C", readonly=True)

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
def _explain_the_wait() -> None:
    log.info("Compiling the CPU kernels, which takes about half a minute. Later runs reuse them")


def kernel(*arguments: Any, returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function of these argument types at once. It runs without the interpreter's lock."""

    def compiled(function: Callable[..., Any]) -> Any:
        function.__qualname__ += _cache_suffix()
        compile_it = functools.partial(numba.njit, returns(*arguments), nogil=True, **_SETTINGS)
        try:
            result = compile_it(cache=True)(function)
        except Exception as error:  # the cache is damaged, or has no room; any other fault comes again
            log.debug("%s is not cached: %s", function.__name__, error)
            result = compile_it(cache=False)(function)
        if result.stats.cache_misses:
            _explain_the_wait()
        return result

    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_SETTINGS)(function)
