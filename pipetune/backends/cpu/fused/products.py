"""Matrix products. Unlike TensorFlow's, they can add to a result in place."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ContextManager

import llvmlite.binding
import numpy as np
from numba import extending, types
from numba.core import cgutils
from threadpoolctl import ThreadpoolController

from pipetune.backends.cpu.fused import tiled
from pipetune.backends.cpu.fused.compiling import COLUMNS, COLUMNS_OUT, kernel
from pipetune.backends.cpu.fused.vectors import SUIT_THIS_CPU, TILE_COLUMNS

_SMALLEST_SHARE = 2**23  # of a product's multiplications; a smaller one is done before another thread has woken

# Called by name, since a kernel that held the address could not be cached.
llvmlite.binding.add_symbol(
    "pipetune_sgemm", extending.get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
)
_sgemm = types.ExternalFunction("pipetune_sgemm", types.void(*[types.voidptr] * 13))
_LIBRARIES = ThreadpoolController()
_HELPERS = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="pipetune-product")  # started as they are needed


@extending.intrinsic
def _reference(typing_context: Any, kind: Any) -> Any:
    """A pointer to a value on the caller's stack, as Fortran takes its arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, values[0]), cgutils.voidptr_t)

    return types.voidptr(kind), generate


@kernel(COLUMNS, types.boolean, COLUMNS, types.boolean, types.float32, types.float32, COLUMNS_OUT)
def gemm(left: Any, turn_left: bool, right: Any, turn_right: bool, scale: float, keep: float, out: Any) -> None:
    """SciPy's BLAS: out = scale * left @ right + keep * out, where a turned side is transposed."""
    # BLAS is column-major, so it sees every matrix transposed, and the sides swap.
    _sgemm(
        _reference(np.uint8(84 if turn_right else 78)),  # T or N
        _reference(np.uint8(84 if turn_left else 78)),
        _reference(np.int32(out.shape[1])),
        _reference(np.int32(out.shape[0])),
        _reference(np.int32(left.shape[0] if turn_left else left.shape[1])),
        _reference(scale),
        right.ctypes.data,
        _reference(np.int32(max(right.strides[0] // 4, right.shape[1]))),
        left.ctypes.data,
        _reference(np.int32(max(left.strides[0] // 4, left.shape[1]))),
        _reference(keep),
        out.ctypes.data,
        _reference(np.int32(max(out.strides[0] // 4, out.shape[1]))),
    )


@kernel(COLUMNS, types.boolean, COLUMNS, types.boolean, types.boolean, COLUMNS_OUT)
def _on_own_thread(left: Any, turn_left: bool, right: Any, turn_right: bool, add: bool, out: Any) -> None:
    if SUIT_THIS_CPU and tiled.accepts(left, turn_left, turn_right, out):
        tiled.product(left, turn_left, right, turn_right, add, out)
    else:
        gemm(left, turn_left, right, turn_right, 1, add, out)


def blas_on_one_thread() -> ContextManager[Any]:
    """Its own pool would serve one stage or replica at a time."""
    return _LIBRARIES.limit(limits=1, user_api="blas")


def useful_threads(multiplications: int, threads: int) -> int:
    return max(1, min(threads, multiplications // _SMALLEST_SHARE))


def multiply(left: Any, turn_left: bool, right: Any, turn_right: bool, add: bool, out: Any, threads: int) -> None:
    """Writes a product to `out`, or adds it. Each thread takes some of the columns; a kernel uses its own alone."""
    width = out.shape[1]

    def part(start: int) -> None:
        columns = slice(start, start + step)
        own = right[columns] if turn_right else right[:, columns]
        _on_own_thread(left, turn_left, own, turn_right, add, out[:, columns])

    step = -(-width // (useful_threads(left.size * width, threads) * TILE_COLUMNS)) * TILE_COLUMNS
    others = [_HELPERS.submit(part, start) for start in range(step, width, step)]
    part(0)
    for other in others:
        other.result()


@extending.overload(multiply)
def _multiply_in_kernel(
    left: Any, turn_left: Any, right: Any, turn_right: Any, add: Any, out: Any, threads: Any
) -> Any:
    def on_own_thread(left: Any, turn_left: Any, right: Any, turn_right: Any, add: Any, out: Any, threads: Any) -> Any:
        _on_own_thread(left, turn_left, right, turn_right, add, out)

    return on_own_thread
