"""A matrix product for few tokens and large weights.

BLAS stops computing to copy each block of the weights from memory, which a few hundred tokens do not repay. Here the
next block is fetched into the cache during the arithmetic on this one.

The inner steps are LLVM vector code, since no loop makes Numba hold a tile in registers. Their argument
`(array, start)` is an array and a count of values from its first one. Nothing checks bounds.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from pipetune.backends.cpu.fused.compiling import Columns, ColumnsOut, ceil_div, helper, kernel

_FEATURES = set((numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()).split(","))
SUITS_THIS_CPU = {"+avx2", "+fma"} <= _FEATURES  # the code is right on any, but was measured on these alone
# A tile's sums take three quarters of the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
LANES, _VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
TILE_ROWS, TILE_COLUMNS = 6, LANES * _VECTORS
_STEPS_PER_FETCH = 2
_FRACTION_BITS = 16
_CACHE_LINE = 16  # values in a cache line
_MAX_DEPTH = 384 if LANES == 16 else 256  # by measurement
_MAX_A_VALUES = LANES * 2**13  # about half the second-level cache of a CPU with such vectors
_ROWS_READ_TOGETHER = 8

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Code:
    """Shorthand for an IR builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def at(self, pointer: Any, row: Any, stride: Any, column: int = 0) -> Any:
        row, stride = (_INT64(value) if isinstance(value, int) else value for value in (row, stride))
        return self.builder.gep(pointer, [self.builder.add(self.builder.mul(row, stride), _INT64(column))])

    def load(self, pointer: Any, kind: Any = _VECTOR) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))

    def broadcast(self, pointer: Any) -> Any:
        one = self.builder.insert_element(_VECTOR(ir.Undefined), self.load(pointer, _FLOAT), _INT32(0))
        return self.shuffle(one, one, [0] * LANES)

    def prefetch(self, pointer: Any) -> None:
        """A hint to read data into the second-level cache. Any address is safe."""
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(2), _INT32(1))


def _intrinsic(write: Callable[..., None]) -> Any:
    """Makes `write(code, *arguments)` a function that kernels can call. It gets a pointer for each pair."""

    def typed(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def lowered(kind: Any, value: Any) -> Any:
                if not isinstance(kind, types.BaseTuple):
                    return value
                array, start = cgutils.unpack_tuple(builder, value)
                return builder.gep(context.make_array(kind[0])(context, builder, array).data, [start])

            write(_Code(builder), *map(lowered, kinds, cgutils.unpack_tuple(builder, values[0])))

        return types.void(types.StarArgTuple.from_types(kinds)), generate

    return extending.intrinsic(typed)


def _copying(count: int) -> Any:
    return _intrinsic(lambda code, source, target: code.store(code.load(source, ir.VectorType(_FLOAT, count)), target))


_copy_one, _copy_tile_rows, _copy_tile_columns = map(_copying, (1, TILE_ROWS, TILE_COLUMNS))


@_intrinsic
def _transpose(code: _Code, source: Any, stride: Any, rows: Any, target: Any, target_stride: Any) -> None:
    """Transposes a square of `LANES`, in which the last of `rows` stands for any further ones.

    Whole vectors are stored in order, so with a narrower `target_stride` each overwrites the surplus of the last.
    """
    last, half = code.builder.sub(rows, _INT64(1)), LANES // 2
    vectors = [
        code.load(code.at(source, code.call("llvm.smin.i64", _INT64, _INT64(row), last), stride))
        for row in range(LANES)
    ]
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            code.shuffle(first, second, [start + lane // 2 + LANES * (lane % 2) for lane in range(LANES)])
            for first, second in zip(vectors[:half], vectors[half:])
            for start in (0, half)
        ]
    for row, vector in enumerate(vectors):
        code.store(vector, code.at(target, row, target_stride))


@_intrinsic
def _multiply_tile(
    code: _Code,
    a: Any,
    b: Any,
    depth: Any,
    out: Any,
    stride: Any,
    rows: Any,
    accumulate: Any,
    upcoming: Any,
    lines: Any,
    cursor: Any,
    pace: Any,
) -> None:
    """Multiplies [depth, TILE_ROWS] by [depth, TILE_COLUMNS], and writes or adds at most `rows` rows to `out`.

    Meanwhile it fetches `upcoming[lines[cursor]]`, where `cursor` has `_FRACTION_BITS` and moves on by `pace`.
    """
    builder, columns = code.builder, range(0, TILE_COLUMNS, LANES)
    sums = [{c: cgutils.alloca_once_value(builder, _VECTOR(None)) for c in columns} for _ in range(TILE_ROWS)]
    for row in range(TILE_ROWS):
        for column in columns:
            code.prefetch(code.at(out, row, stride, column))

    def multiply_step(step: Any) -> None:
        vectors = {column: code.load(code.at(b, step, TILE_COLUMNS, column)) for column in columns}
        for row, row_sums in enumerate(sums):
            factor = code.broadcast(code.at(a, step, TILE_ROWS, row))
            for column, total in row_sums.items():
                terms = factor, vectors[column], builder.load(total)
                builder.store(code.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *terms), total)

    rounds = builder.udiv(depth, _INT64(_STEPS_PER_FETCH))
    with cgutils.for_range(builder, rounds) as loop:
        line = builder.lshr(builder.add(cursor, builder.mul(loop.index, pace)), _INT64(_FRACTION_BITS))
        code.prefetch(builder.gep(upcoming, [builder.load(builder.gep(lines, [line]))]))
        for step in range(_STEPS_PER_FETCH):
            multiply_step(builder.add(builder.mul(loop.index, _INT64(_STEPS_PER_FETCH)), _INT64(step)))
    with cgutils.for_range(builder, depth, start=builder.mul(rounds, _INT64(_STEPS_PER_FETCH))) as loop:
        multiply_step(loop.index)

    for row, row_sums in enumerate(sums):
        with builder.if_then(builder.icmp_signed("<", _INT64(row), rows), likely=True):
            with builder.if_then(accumulate):
                for column, total in row_sums.items():
                    before = code.load(code.at(out, row, stride, column))
                    builder.store(builder.fadd(builder.load(total), before), total)
            for column, total in row_sums.items():
                code.store(builder.load(total), code.at(out, row, stride, column))


@helper
def accepts(a: Any, transpose_a: Any, transpose_b: Any, out: Any) -> Any:
    """Any number of tokens, with the widths that models have."""
    depth = a.shape[0] if transpose_a else a.shape[1]
    transposes = transpose_b or not transpose_a
    return a.size > 0 and out.shape[1] % TILE_COLUMNS == 0 and (depth % LANES == 0 or not transposes)


@helper
def _even_part(size: Any, most: Any, multiple: Any) -> Any:
    """The size of the fewest equal parts of at most `most`, rounded up to a multiple."""
    parts = ceil_div(size, most)
    return ceil_div(size, parts * multiple) * multiple


@helper
def _aligned(size: Any) -> Any:
    room = np.empty(size + _CACHE_LINE, np.float32)
    return room[-np.int64(room.ctypes.data) // 4 % _CACHE_LINE :]


@helper
def _offset(matrix: Any, transposed: Any, row: Any, column: Any) -> Any:
    stride = matrix.strides[0] // 4
    return column * stride + row if transposed else row * stride + column


@helper
def _pack_a(a: Any, transposed: Any, start: Any, rows: Any, depth: Any, tiles: Any) -> None:
    """As [rows / TILE_ROWS, depth, TILE_ROWS]. The last row fills up the last tile."""
    stride = a.strides[0] // 4
    if not transposed:
        for row in range(0, rows, TILE_ROWS):
            for step in range(0, depth, LANES):
                source, target = start + row * stride + step, row * depth + step * TILE_ROWS
                _transpose((a, source), stride, min(TILE_ROWS, rows - row), (tiles, target), TILE_ROWS)
        return
    for first in range(0, depth, _ROWS_READ_TOGETHER):
        for row in range(0, rows, TILE_ROWS):
            for step in range(first, min(depth, first + _ROWS_READ_TOGETHER)):
                source, target = start + step * stride + row, row * depth + step * TILE_ROWS
                if row + TILE_ROWS <= rows:
                    _copy_tile_rows((a, source), (tiles, target))
                else:
                    for index in range(TILE_ROWS):
                        _copy_one((a, source + min(index, rows - row - 1)), (tiles, target + index))


@helper
def _pack_b(b: Any, transposed: Any, start: Any, depth: Any, panel: Any) -> None:
    """As [depth, TILE_COLUMNS]."""
    stride = b.strides[0] // 4
    if transposed:
        for column in range(0, TILE_COLUMNS, LANES):
            for step in range(0, depth, LANES):
                source, target = start + column * stride + step, step * TILE_COLUMNS + column
                _transpose((b, source), stride, LANES, (panel, target), TILE_COLUMNS)
    else:
        for step in range(depth):
            _copy_tile_columns((b, start + step * stride), (panel, step * TILE_COLUMNS))


@helper
def _lines_of_panel(b: Any, transposed: Any, depth: Any) -> Any:
    """Where the cache lines that `_pack_b` reads lie from its `start`."""
    per_row = ceil_div(depth if transposed else TILE_COLUMNS, _CACHE_LINE)
    lines = np.empty((TILE_COLUMNS if transposed else depth, per_row), np.int64)
    for row in range(len(lines)):
        for line in range(per_row):
            lines[row, line] = _offset(b, False, row, line * _CACHE_LINE)
    return lines


@kernel
def product(a: Columns, transpose_a: bool, b: Columns, transpose_b: bool, accumulate: bool, out: ColumnsOut) -> None:
    """Writes or adds `a @ b` to `out`, if it `accepts` them. Either side is transposed first if asked."""
    height, width = out.shape
    whole_depth, stride = a.shape[0] if transpose_a else a.shape[1], out.strides[0] // 4
    max_depth = _even_part(whole_depth, _MAX_DEPTH, LANES)
    max_rows = _even_part(height, _MAX_A_VALUES // max_depth, TILE_ROWS)
    tiles, panel = _aligned(max_rows * max_depth + LANES), _aligned(max_depth * TILE_COLUMNS)
    lines = _lines_of_panel(b, transpose_b, max_depth)
    for top in range(0, height, max_rows):
        rows = min(max_rows, height - top)
        for step in range(0, whole_depth, max_depth):
            depth = min(max_depth, whole_depth - step)
            _pack_a(a, transpose_a, _offset(a, transpose_a, top, step), rows, depth, tiles)
            # The fetches of a panel's tiles cover the next panel evenly, and never pass the end of `lines`.
            fetches, whole = max(1, depth // _STEPS_PER_FETCH), 1 << _FRACTION_BITS
            pace = min(whole, lines.size * whole // (fetches * ceil_div(rows, TILE_ROWS)))
            for column in range(0, width, TILE_COLUMNS):
                _pack_b(b, transpose_b, _offset(b, transpose_b, step, column), depth, panel)
                if column + TILE_COLUMNS < width:
                    upcoming = _offset(b, transpose_b, step, column + TILE_COLUMNS)
                else:
                    upcoming = _offset(b, transpose_b, (step + depth) % whole_depth, 0)
                for row in range(0, rows, TILE_ROWS):
                    _multiply_tile(
                        (tiles, row * depth),
                        (panel, 0),
                        depth,
                        (out, (top + row) * stride + column),
                        stride,
                        rows - row,
                        accumulate or step > 0,
                        (b, upcoming),
                        (lines, 0),
                        row // TILE_ROWS * fetches * pace,
                        pace,
                    )
