"""The inner steps of `tiled.product` as LLVM vector code, since no loop makes Numba hold a tile in registers.

An argument `(array, start)` is a float32 array and a count of values from its first one. Nothing checks bounds.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import llvmlite.binding
import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_FEATURES = set((numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()).split(","))
SUIT_THIS_CPU = {"+avx2", "+fma"} <= _FEATURES  # the code is right on any, but was measured on these alone
# A tile's sums take three quarters of the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
LANES, _VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2)
TILE_ROWS, TILE_COLUMNS = 6, LANES * _VECTORS
STEPS_PER_FETCH = 2
FRACTION_BITS = 16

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

    def shuffle(self, first: Any, second: Any, places: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(places))(places))

    def repeated(self, pointer: Any) -> Any:
        one = self.builder.insert_element(_VECTOR(ir.Undefined), self.load(pointer, _FLOAT), _INT32(0))
        return self.shuffle(one, one, [0] * LANES)

    def fetch(self, pointer: Any) -> None:
        """A hint to read data into the second-level cache. Any address is safe."""
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(2), _INT32(1))


def _step(write: Callable[..., None]) -> Any:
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
    return _step(lambda code, source, target: code.store(code.load(source, ir.VectorType(_FLOAT, count)), target))


copy_one, copy_tile_rows, copy_tile_columns = map(_copying, (1, TILE_ROWS, TILE_COLUMNS))


@_step
def transpose(code: _Code, source: Any, stride: Any, rows: Any, target: Any, target_stride: Any) -> None:
    """Turns a square of `LANES`, in which the last of `rows` stands for any further ones.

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


@_step
def multiply_tile(
    code: _Code,
    left: Any,
    right: Any,
    depth: Any,
    out: Any,
    stride: Any,
    rows: Any,
    add: Any,
    coming: Any,
    lines: Any,
    place: Any,
    pace: Any,
) -> None:
    """Multiplies [depth, TILE_ROWS] by [depth, TILE_COLUMNS], and writes or adds at most `rows` rows to `out`.

    Meanwhile it fetches `coming[lines[place]]`, where `place` has `FRACTION_BITS` and moves on by `pace`.
    """
    builder, columns = code.builder, range(0, TILE_COLUMNS, LANES)
    sums = [{c: cgutils.alloca_once_value(builder, _VECTOR(None)) for c in columns} for _ in range(TILE_ROWS)]
    for row in range(TILE_ROWS):
        for column in columns:
            code.fetch(code.at(out, row, stride, column))

    def accumulate(step: Any) -> None:
        vectors = {column: code.load(code.at(right, step, TILE_COLUMNS, column)) for column in columns}
        for row, own in enumerate(sums):
            factor = code.repeated(code.at(left, step, TILE_ROWS, row))
            for column, total in own.items():
                terms = factor, vectors[column], builder.load(total)
                builder.store(code.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *terms), total)

    rounds = builder.udiv(depth, _INT64(STEPS_PER_FETCH))
    with cgutils.for_range(builder, rounds) as loop:
        line = builder.lshr(builder.add(place, builder.mul(loop.index, pace)), _INT64(FRACTION_BITS))
        code.fetch(builder.gep(coming, [builder.load(builder.gep(lines, [line]))]))
        for step in range(STEPS_PER_FETCH):
            accumulate(builder.add(builder.mul(loop.index, _INT64(STEPS_PER_FETCH)), _INT64(step)))
    with cgutils.for_range(builder, depth, start=builder.mul(rounds, _INT64(STEPS_PER_FETCH))) as loop:
        accumulate(loop.index)

    for row, own in enumerate(sums):
        with builder.if_then(builder.icmp_signed("<", _INT64(row), rows), likely=True):
            with builder.if_then(add):
                for column, total in own.items():
                    before = code.load(code.at(out, row, stride, column))
                    builder.store(builder.fadd(builder.load(total), before), total)
            for column, total in own.items():
                code.store(builder.load(total), code.at(out, row, stride, column))
