"""Matrix products through SciPy's BLAS, which unlike TensorFlow's can add to a result in place."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, ContextManager

import llvmlite.binding
import numpy as np
from numba import extending, types
from numba.core import cgutils
from threadpoolctl import ThreadpoolController

from pipetune.backends.host.fused.compiling import kernel

_SMALLEST_SHARE = 2**22  # of a product's multiplications; a smaller one is done before another thread has woken
_COLUMN_MULTIPLE = 16  # a cache line

# Called by name, since a kernel that held the address could not be cached.
llvmlite.binding.add_symbol(
    "pipetune_sgemm", extending.get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
)
_sgemm = types.ExternalFunction("pipetune_sgemm", types.void(*[types.voidptr] * 13))
_LIBRARIES = ThreadpoolController()


@extending.intrinsic
def _reference(typing_context: Any, kind: Any) -> Any:
    """A pointer to a value on the caller's stack, as Fortran takes its arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, values[0]), cgutils.voidptr_t)

    return types.voidptr(kind), generate


_COLUMNS, _COLUMNS_OUT = types.Array(types.float32, 2, "A", readonly=True), types.Array(types.float32, 2, "A")


@kernel(_COLUMNS, types.boolean, _COLUMNS, types.boolean, types.float32, types.float32, _COLUMNS_OUT)
def gemm(left: Any, turn_left: bool, right: Any, turn_right: bool, scale: float, keep: float, out: Any) -> None:
    """out = scale * left @ right + keep * out, where a turned side is transposed. Rows must be contiguous."""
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


class Multiplier:
    """Gives each of `lanes` callers its share of the cores. BLAS's own pool would serve one caller at a time."""

    def __init__(self, cores: int, lanes: int) -> None:
        self._threads = max(1, cores // lanes)
        self._pool = ThreadPoolExecutor(max(1, lanes * (self._threads - 1)), thread_name_prefix="pipetune-product")

    def in_charge(self) -> ContextManager[Any]:
        """Keeps BLAS from using threads of its own."""
        return _LIBRARIES.limit(limits=1, user_api="blas")

    def __call__(
        self,
        left: np.ndarray,
        right: np.ndarray,
        out: np.ndarray,
        *,
        add: bool,
        turn_left: bool = False,
        turn_right: bool = False,
    ) -> np.ndarray:
        def part(columns: slice) -> None:
            own = right[columns] if turn_right else right[:, columns]
            gemm(left, turn_left, own, turn_right, 1.0, float(add), out[:, columns])

        width = out.shape[1]
        shares = max(1, min(self._threads, left.size * width // _SMALLEST_SHARE))
        step = -(-width // (shares * _COLUMN_MULTIPLE)) * _COLUMN_MULTIPLE
        others = [self._pool.submit(part, slice(start, start + step)) for start in range(step, width, step)]
        part(slice(step))
        for other in others:
            other.result()
        return out

    def close(self) -> None:
        self._pool.shutdown(wait=False)
