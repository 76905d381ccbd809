"""Compiles kernels for this machine with Numba, and keeps them on disk."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, Callable

import numba
from numba import types

# Kernels check no bounds. Only what they write to is declared writable, so that they accept views of tensors.
VECTOR, MATRIX = (types.Array(types.float32, rank, "C", readonly=True) for rank in (1, 2))
VECTOR_OUT, MATRIX_OUT = (types.Array(types.float32, rank, "C") for rank in (1, 2))
INDICES = types.Array(types.int64, 1, "C", readonly=True)

_SETTINGS: dict[str, Any] = {
    "error_model": "numpy",
    # Enough to vectorise sums. The other flags would assume away the NaNs that show a diverged run.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(*arguments: Any, returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function of these argument types at once. It runs without the interpreter's lock."""

    def compiled(function: Callable[..., Any]) -> Any:
        # Numba's cache misses a change to a helper in another file, unless it shows in the cached name.
        function.__qualname__ += f"_{_SOURCES:08x}"
        try:
            return numba.njit(returns(*arguments), nogil=True, cache=True, **_SETTINGS)(function)
        except (RuntimeError, OSError):  # no folder takes the cache, or the disk is full
            return numba.njit(returns(*arguments), nogil=True, **_SETTINGS)(function)

    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_SETTINGS)(function)
