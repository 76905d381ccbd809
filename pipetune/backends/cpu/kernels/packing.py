"""Turns a matrix into the words that tiles.py multiplies."""

from __future__ import annotations

from typing import Any

from pipetune.backends.cpu.kernels.language import FLOAT, INT16, INT32, Code, Matrix, Pointer, Value
from pipetune.backends.cpu.kernels.steps import WorkItem
from pipetune.backends.cpu.kernels.tiles import Format
from pipetune.utilities.arithmetic import ceil_div

ELEMENTS = {"float32": FLOAT, "bfloat16": INT16}
SPARE_ROWS = 16  # that the kernels' own matrices have, since whole squares and tiles are written past their end
COUNT_PER_TASK = 64
_ROWS_AHEAD = 16
_HIGH_HALF = -(2**16)


def rounded_bits(x: Value) -> Value:
    """Returns integers whose high halves are the nearest bfloat16, with ties to even."""
    bits = x.bits_as(INT32)
    return bits + 0x7FFF + ((bits >> 16) & 1)


def rounded(x: Value) -> Value:
    """Returns the nearest bfloat16, as a float32."""
    return (rounded_bits(x) & _HIGH_HALF).bits_as(FLOAT)


def load_floats(source: Pointer, offset: Any, count: Value | None) -> Value:
    """Reads a vector of float32 or of bfloat16."""
    vector = source.vector(offset, count)
    return vector if vector.is_float else (vector.cast("zext", INT32) << 16).bits_as(FLOAT)


def pack(
    code: Code, form: Format, source: Matrix, depth: Any, count: Any, out: Matrix, *, from_rows: bool, to_rows: bool
) -> None:
    """Packs `count` rows or columns, each `depth` long. `out` needs room for whole squares of vectors.

    The source is [count, depth] if `from_rows`, and otherwise [depth, count]. The result is a left operand
    [count, words] if `to_rows`, and otherwise a right operand [words, count].
    """
    lanes = code.target.lanes
    words = form.words(depth)
    source_rows, source_columns = map(code.integer, (count, depth) if from_rows else (depth, count))
    rows_per_vector, columns_per_lane = (1, form.per_word) if from_rows else (form.per_word, 1)
    together = 1 if from_rows == to_rows else lanes

    def read(row: Value, column: Value, is_inside: bool) -> Value:
        left = None if is_inside else code.where(row < source_rows, source_columns - column, 0)
        if together == 1 and not from_rows:
            source.at(row + _ROWS_AHEAD, column).prefetch()
        return load_floats(source.at(row), column, left)

    def vector_of_words(row: Value, column: Value, is_inside: bool) -> Value:
        first = read(row, column, is_inside)
        if form.per_word == 1:
            return first if form.precision == "float32" else rounded(first)
        second = read(row, column + lanes, is_inside) if from_rows else read(row + 1, column, is_inside)
        low, high = (rounded_bits(x) if source.start.element == FLOAT else x.bits_as(INT32) for x in (first, second))
        if not from_rows:
            return (high & _HIGH_HALF) | (low >> 16)
        halves = [bits.regrouped(INT16, 2 * lanes) for bits in (low, high)]
        return code.shuffled(halves[0], halves[1], range(1, 4 * lanes, 2)).regrouped(INT32, lanes)

    height, width = (count, words) if from_rows else (words, count)
    with code.loop(0, height, together) as i, code.loop(0, width, lanes) as j:
        has_rows = (i + together) * rows_per_vector <= source_rows
        for is_inside in code.either_way(has_rows & ((j + lanes) * columns_per_lane <= source_columns)):
            rows = [(i + offset) * rows_per_vector for offset in range(together)]
            vectors = [vector_of_words(row, j * columns_per_lane, is_inside) for row in rows]
            if together == 1:
                out.at(i)[j] = vectors[0]
            else:
                for offset, vector in enumerate(code.transposed(vectors)):
                    out.at(j + offset)[i] = vector


def pack_tasks(count: int) -> int:
    return ceil_div(count, COUNT_PER_TASK)


def pack_left(
    code: Code,
    task: WorkItem,
    count: Value,
    depth: Value,
    source: Matrix,
    out: Matrix,
    *,
    form: Format,
    dtype: str,
    from_rows: bool,
) -> None:
    """Makes the left operand of a matmul. The stride of `out` counts words."""
    first = task.number * COUNT_PER_TASK
    source = source.of(ELEMENTS[dtype])
    part = source.corner(first) if from_rows else source.corner(0, first)
    count = code.minimum(count - first, COUNT_PER_TASK)
    pack(code, form, part, depth, count, out.corner(first), from_rows=from_rows, to_rows=True)


def pack_panels(
    code: Code,
    task: WorkItem,
    count: Value,
    depth: Value,
    source: Matrix,
    out: Matrix,
    *,
    form: Format,
    from_rows: bool,
) -> None:
    """Packs a weight for good, as [panels, words, tile columns]. A task is a panel, and a row of `out`."""
    width = code.target.tile_columns
    first = task.number * width
    part = source.corner(first) if from_rows else source.corner(0, first)
    panel = Matrix(out.at(task.number), width)
    pack(code, form, part, depth, code.minimum(count - first, width), panel, from_rows=from_rows, to_rows=False)
