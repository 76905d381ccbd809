"""The one matmul, for both passes and every number format.

A task is one panel of the result's columns, for a block of its rows. The right operand is either packed for good, as
prediction has its weights, or is packed here a panel at a time, which a few hundred rows repay. While a thread
multiplies, it fetches the panel that it will need next. Every row is summed in the same order, whatever its batch.
"""

from __future__ import annotations

import itertools
from typing import Any

from pipetune.backends.cpu.arrays import CACHE_LINE, FLOAT_BYTES
from pipetune.backends.cpu.kernels.compiling import Integers
from pipetune.backends.cpu.kernels.epilogue import finish
from pipetune.backends.cpu.kernels.language import BYTE, INT32, Code, Matrix, Pointer, Value, Variable
from pipetune.backends.cpu.kernels.packing import ELEMENTS, SPARE_ROWS, pack
from pipetune.backends.cpu.kernels.steps import WorkItem
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import INT8, FloatTile, Format
from pipetune.utilities.arithmetic import ceil_div, round_up

_MOST_WORDS = 384  # of the part of a panel that stays in the second-level cache while the rows pass
_WORDS_PER_FETCH = 32
_MOST_LINES_PER_FETCH = 48
_WORDS_AHEAD = 6
_WORDS_PER_LINE = CACHE_LINE // FLOAT_BYTES
_MOST_ROWS = 576  # of a task
_FEWEST_ROWS = 48
_TASKS_PER_THREAD = 4


def matmul_tasks(target: Target, form: Format, rows: int, columns: int, threads: int) -> tuple[int, int]:
    """Returns the number of tasks, and the rows of each."""
    panels = ceil_div(columns, target.tile_columns)
    for_balance = min(ceil_div(_TASKS_PER_THREAD * threads, panels), rows // _FEWEST_ROWS) if threads > 1 else 1
    blocks = max(ceil_div(rows, _MOST_ROWS), for_balance)
    rows_per_task = round_up(ceil_div(rows, blocks), form.tile.heights[-1])
    return ceil_div(rows, rows_per_task) * panels, rows_per_task


def matmul_scratch(target: Target) -> int:
    """Returns the bytes that each thread needs."""
    return (_MOST_WORDS + _MOST_ROWS + 2 * SPARE_ROWS) * target.tile_columns * FLOAT_BYTES


class _Prefetcher:
    """Fetches a block of a matrix, a few cache lines at each of some number of `calls`."""

    def __init__(self, code: Code, block: Matrix, rows: Any, columns: Any, element_bytes: int, calls: Value) -> None:
        self._code = code
        self._start = block.start.of(BYTE)
        self._stride = code.integer(block.stride * element_bytes)
        self._row_bytes = code.integer(columns * element_bytes)
        self._end = self._stride * rows
        lines = ceil_div(self._row_bytes, CACHE_LINE) * rows
        self._lines_per_call = code.minimum(ceil_div(lines, calls), _MOST_LINES_PER_FETCH)
        self._row = Variable(code.integer(0))
        self._column = Variable(code.integer(0))

    def fetch(self) -> None:
        code = self._code
        with code.when(self._row.value < self._end), code.loop(0, self._lines_per_call):
            (self._start + (self._row.value + self._column.value)).prefetch()
            column = self._column.value + CACHE_LINE
            self._row.value += code.where(column < self._row_bytes, 0, self._stride)
            self._column.value = code.where(column < self._row_bytes, column, 0)


def _multiply(tile: FloatTile, a: Matrix, height: Value, panel: Matrix, words: Value, prefetcher: _Prefetcher) -> None:
    """Adds one part of the depth to a tile. Meanwhile it fetches the next tile's rows, and the next panel."""
    code = tile.code
    with code.loop(0, words, _WORDS_PER_FETCH) as first:
        prefetcher.fetch()
        for row, offset in itertools.product(tile.rows, range(0, _WORDS_PER_FETCH, _WORDS_PER_LINE)):
            a.at(row + len(tile.rows), first + offset).prefetch()
        with code.loop(first, code.minimum(words, first + _WORDS_PER_FETCH), tile.words_per_step) as word:
            tile.add(a, height, panel, word)
            for column in range(0, panel.stride, _WORDS_PER_LINE):
                panel.at(word + _WORDS_AHEAD, column).prefetch(level=1)


def _dequantise(code: Code, sums: Matrix, height: Value, ranges: Matrix, scales: Pointer, totals: Pointer) -> None:
    """Turns int32 sums into floats, by each row's step and lowest value, and each column's scale and total."""
    with code.loop(0, height) as row:
        for column in range(0, code.target.tile_columns, code.target.lanes):
            offsets = totals.vector(column) * ranges.at(row)[1]
            values = code.multiply_add(sums.at(row).of(INT32).vector(column).to_float(), ranges.at(row)[0], offsets)
            sums.at(row)[column] = values * scales.vector(column)


def matmul(
    code: Code,
    task: WorkItem,
    rows: Value,
    columns: Value,
    depth: Value,
    rows_per_task: Value,
    threads: Value,
    a: Matrix,  # [rows, words]
    b: Matrix,
    ranges: Matrix,  # in int8, as `quantise` leaves them
    epilogue: Integers,
    *,
    form: Format,
    layout: str,  # of `b`: "panels" with one a row, "rows" for [columns, depth], or "columns" for [depth, columns]
    dtype: str,  # of `b`
) -> None:
    width = code.target.tile_columns
    tile_rows = form.tile.heights[-1]
    b = b.of(ELEMENTS[dtype])
    panels = ceil_div(columns, width)
    number = task.number % panels
    top = task.number // panels * rows_per_task
    bottom = code.minimum(rows, top + rows_per_task)
    panel_columns = code.minimum(columns - number * width, width)
    words = form.words(depth)
    part_words = round_up(ceil_div(words, ceil_div(words, _MOST_WORDS)), SPARE_ROWS)
    all_sums = Matrix(task.scratch + (_MOST_WORDS + SPARE_ROWS) * width, width)

    def block_of_b(panel_number: Value, word: Value) -> tuple[Matrix, Any, Any]:
        """Returns the start, rows and columns of one part of a panel, as `b` holds it."""
        if layout == "panels":
            return Matrix(b.at(panel_number, word * width), width), code.minimum(words - word, part_words), width
        first = word * form.per_word
        length = code.minimum(depth - first, part_words * form.per_word)
        if layout == "rows":
            return b.corner(panel_number * width, first), width, length
        return b.corner(first, panel_number * width), length, width

    form.tile.begin(code)
    with code.loop(0, words, part_words) as start:
        part = code.minimum(words - start, part_words)
        is_last = start + part >= words
        panel, block_rows, block_columns = block_of_b(number, start)
        if layout != "panels":
            source = panel
            panel = Matrix(task.scratch, width)
            length = block_columns if layout == "rows" else block_rows
            pack(code, form, source, length, panel_columns, panel, from_rows=layout == "rows", to_rows=False)

        # Threads take panels in turn. Packed matrices follow each other in memory as they are used.
        goes_on = (bottom >= rows) if layout == "panels" else code.integer(0) > 0
        next_number = code.where(goes_on, number + threads, (number + threads) % panels)
        upcoming = block_of_b(code.where(is_last, next_number, number), code.where(is_last, 0, start + part))
        calls = ceil_div(bottom - top, tile_rows) * ceil_div(part, _WORDS_PER_FETCH)
        prefetcher = _Prefetcher(code, *upcoming, 2 if dtype == "bfloat16" else FLOAT_BYTES, calls)

        with code.loop(top, bottom, tile_rows) as row:
            height = code.minimum(bottom - row, tile_rows)
            sums = all_sums.corner(code.where(part.equals(words), 0, row - top))
            for lower, upper in zip((0, *form.tile.heights), form.tile.heights):
                with code.when((height > lower) & (height <= upper)):
                    tile = form.tile(code, upper, code.target.tile_vectors)
                    with code.when(start > 0):
                        tile.load(sums)
                    _multiply(tile, a.corner(row, start), height, panel, part, prefetcher)
                    tile.store(sums)
            with code.when(is_last):
                if form == INT8:  # a panel ends with its columns' scales and totals
                    scales = b.at(number, words * width)
                    _dequantise(code, sums, height, ranges.corner(row), scales, scales + width)
                finish(code, epilogue, sums, row, height, number * width, panel_columns)
