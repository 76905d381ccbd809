"""A matrix product for few tokens and large weights.

BLAS stops computing to copy each block of the weights from memory, which a few hundred tokens do not repay. Here the
next block is fetched into the cache during the arithmetic on this one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from pipetune.backends.cpu.fused.compiling import COLUMNS, COLUMNS_OUT, helper, kernel
from pipetune.backends.cpu.fused.vectors import (
    FRACTION_BITS,
    LANES,
    STEPS_PER_FETCH,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_one,
    copy_tile_columns,
    copy_tile_rows,
    multiply_tile,
    transpose,
)

_LINE = 16  # values in a cache line
_MOST_DEPTH = 384 if LANES == 16 else 256  # by measurement
_MOST_LEFT_VALUES = LANES * 2**13  # about half the second-level cache of a CPU with such vectors
_ROWS_READ_TOGETHER = 8


@helper
def accepts(left: Any, turn_left: Any, turn_right: Any, out: Any) -> Any:
    """Any number of tokens, with the widths that models have."""
    depth = left.shape[0] if turn_left else left.shape[1]
    transposes = turn_right or not turn_left
    return left.size > 0 and out.shape[1] % TILE_COLUMNS == 0 and (depth % LANES == 0 or not transposes)


@helper
def _even_part(size: Any, most: Any, multiple: Any) -> Any:
    parts = -(-size // most)
    return -(-size // (parts * multiple)) * multiple


@helper
def _aligned(size: Any) -> Any:
    room = np.empty(size + _LINE, np.float32)
    return room[-np.int64(room.ctypes.data) // 4 % _LINE :]


@helper
def _place(matrix: Any, turned: Any, row: Any, column: Any) -> Any:
    stride = matrix.strides[0] // 4
    return column * stride + row if turned else row * stride + column


@helper
def _copy_left(left: Any, turned: Any, start: Any, rows: Any, depth: Any, tiles: Any) -> None:
    """As [rows / TILE_ROWS, depth, TILE_ROWS]. The last row fills up the last tile."""
    stride = left.strides[0] // 4
    if not turned:
        for row in range(0, rows, TILE_ROWS):
            for step in range(0, depth, LANES):
                source, target = start + row * stride + step, row * depth + step * TILE_ROWS
                transpose((left, source), stride, min(TILE_ROWS, rows - row), (tiles, target), TILE_ROWS)
        return
    for first in range(0, depth, _ROWS_READ_TOGETHER):
        for row in range(0, rows, TILE_ROWS):
            for step in range(first, min(depth, first + _ROWS_READ_TOGETHER)):
                source, target = start + step * stride + row, row * depth + step * TILE_ROWS
                if row + TILE_ROWS <= rows:
                    copy_tile_rows((left, source), (tiles, target))
                else:
                    for index in range(TILE_ROWS):
                        copy_one((left, source + min(index, rows - row - 1)), (tiles, target + index))


@helper
def _copy_right(right: Any, turned: Any, start: Any, depth: Any, panel: Any) -> None:
    """As [depth, TILE_COLUMNS]."""
    stride = right.strides[0] // 4
    if turned:
        for column in range(0, TILE_COLUMNS, LANES):
            for step in range(0, depth, LANES):
                source, target = start + column * stride + step, step * TILE_COLUMNS + column
                transpose((right, source), stride, LANES, (panel, target), TILE_COLUMNS)
    else:
        for step in range(depth):
            copy_tile_columns((right, start + step * stride), (panel, step * TILE_COLUMNS))


@helper
def _lines_of_panel(right: Any, turned: Any, depth: Any) -> Any:
    """Where the cache lines that `_copy_right` reads lie from its `start`."""
    per_row = -(-(depth if turned else TILE_COLUMNS) // _LINE)
    lines = np.empty((TILE_COLUMNS if turned else depth, per_row), np.int64)
    for row in range(len(lines)):
        for line in range(per_row):
            lines[row, line] = _place(right, False, row, line * _LINE)
    return lines


@kernel(COLUMNS, types.boolean, COLUMNS, types.boolean, types.boolean, COLUMNS_OUT)
def product(left: Any, turn_left: bool, right: Any, turn_right: bool, add: bool, out: Any) -> None:
    """Writes or adds `left @ right` to `out`, if it `accepts` them. A turned side is transposed."""
    height, width = out.shape
    whole_depth, stride = left.shape[0] if turn_left else left.shape[1], out.strides[0] // 4
    most_depth = _even_part(whole_depth, _MOST_DEPTH, LANES)
    most_rows = _even_part(height, _MOST_LEFT_VALUES // most_depth, TILE_ROWS)
    tiles, panel = _aligned(most_rows * most_depth + LANES), _aligned(most_depth * TILE_COLUMNS)
    lines = _lines_of_panel(right, turn_right, most_depth)
    for top in range(0, height, most_rows):
        rows = min(most_rows, height - top)
        for step in range(0, whole_depth, most_depth):
            depth = min(most_depth, whole_depth - step)
            _copy_left(left, turn_left, _place(left, turn_left, top, step), rows, depth, tiles)
            # The fetches of a panel's tiles cover the next panel evenly, and never pass the end of `lines`.
            fetches, whole = max(1, depth // STEPS_PER_FETCH), 1 << FRACTION_BITS
            pace = min(whole, lines.size * whole // (fetches * -(-rows // TILE_ROWS)))
            for column in range(0, width, TILE_COLUMNS):
                _copy_right(right, turn_right, _place(right, turn_right, step, column), depth, panel)
                if column + TILE_COLUMNS < width:
                    coming = _place(right, turn_right, step, column + TILE_COLUMNS)
                else:
                    coming = _place(right, turn_right, (step + depth) % whole_depth, 0)
                for row in range(0, rows, TILE_ROWS):
                    multiply_tile(
                        (tiles, row * depth),
                        (panel, 0),
                        depth,
                        (out, (top + row) * stride + column),
                        stride,
                        rows - row,
                        add or step > 0,
                        (right, coming),
                        (lines, 0),
                        row // TILE_ROWS * fetches * pace,
                        pace,
                    )
