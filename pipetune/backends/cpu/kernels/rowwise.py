"""The kernels that work through a matrix a row at a time: norms, the loss, rotary positions, picking and so on."""

from __future__ import annotations

import operator
from typing import Callable, ContextManager

from pipetune.backends.cpu.kernels.compiling import Integers, Real
from pipetune.backends.cpu.kernels.epilogue import finish
from pipetune.backends.cpu.kernels.functions import ROUNDER, exp_of_negative
from pipetune.backends.cpu.kernels.language import BYTE, INT32, Code, Matrix, Pointer, Value, Variable
from pipetune.backends.cpu.kernels.packing import ELEMENTS, load_floats
from pipetune.backends.cpu.kernels.steps import WorkItem
from pipetune.utilities.arithmetic import ceil_div

ROWS_PER_TASK = 16
COLUMNS_PER_TASK = 128
NORM_PARTS = 16  # the tasks of a norm's backward pass, each of which sums the weight's gradient over its own rows


def _rows_of(code: Code, task: WorkItem, rows: Value) -> ContextManager[Value]:
    first = task.number * ROWS_PER_TASK
    return code.loop(first, code.minimum(rows, first + ROWS_PER_TASK))


def _sum(code: Code, width: Value, term: Callable[[Value, Value | None], Value]) -> Value:
    """Returns the sum over a row of `term(column, lanes)`."""
    total = Variable(code.filled(0))
    for column, lanes in code.vectors(width):
        values = term(column, lanes)
        total.value += values if lanes is None else code.where(code.first_lanes(lanes), values, 0)
    return code.across(operator.add, total.value)


def _mean(code: Code, width: Value, term: Callable[[Value, Value | None], Value]) -> Value:
    return _sum(code, width, term) / width.to_float()


def elementwise(code: Code, task: WorkItem, rows: Value, width: Value, epilogue: Integers) -> None:
    """Runs an epilogue that follows no other kernel."""
    with _rows_of(code, task, rows) as row:
        finish(code, epilogue, Matrix(task.scratch, 0), row, 1, 0, width)


def _standardise(code: Code, x: Matrix, row: Value, width: Value, epsilon: Value, out: Pointer, centred: bool) -> Value:
    """Writes a row with a mean square of 1, and returns the factor that made it so."""
    mean = _mean(code, width, x.at(row).vector) if centred else 0

    def square(column: Value, lanes: Value | None) -> Value:
        x.at(row + 1, column).prefetch()
        out[column] = deviation = x.at(row).vector(column, lanes) - mean
        return deviation * deviation

    factor = 1 / code.function("sqrt", _mean(code, width, square) + epsilon)
    with code.loop(0, width, code.target.lanes) as column:
        out[column] = out.vector(column) * factor
    return factor


def normalize(
    code: Code,
    task: WorkItem,
    rows: Value,
    width: Value,
    x: Matrix,
    epsilon: Real,
    epilogue: Integers,
    *,
    centred: bool,
) -> None:
    """Is a layer norm if `centred`, and otherwise an RMS norm. The epilogue applies the weight and the bias."""
    with _rows_of(code, task, rows) as row:
        _standardise(code, x, row, width, epsilon, task.scratch, centred)
        finish(code, epilogue, Matrix(task.scratch, 0), row, 1, 0, width)


def normalize_backward(
    code: Code,
    task: WorkItem,
    rows: Value,
    width: Value,
    x: Matrix,
    gradient: Matrix,
    weight: Matrix,
    epsilon: Real,
    weight_parts: Matrix,  # [NORM_PARTS, width]
    epilogue: Integers,
    *,
    centred: bool,
) -> None:
    standard = task.scratch
    weight_sums = weight_parts.at(task.number)
    with code.loop(0, width, code.target.lanes) as column:
        weight_sums[column] = code.filled(0)
    rows_per_part = ceil_div(rows, NORM_PARTS)
    with code.loop(task.number * rows_per_part, code.minimum(rows, (task.number + 1) * rows_per_part)) as row:
        factor = _standardise(code, x, row, width, epsilon, standard, centred)

        def scaled(column: Value, lanes: Value | None) -> Value:
            return gradient.at(row).vector(column, lanes) * weight.start.vector(column, lanes)

        mean = _mean(code, width, scaled) if centred else 0
        projection = _mean(code, width, lambda column, lanes: scaled(column, lanes) * standard.vector(column))
        for column, lanes in code.vectors(width):
            upstream = gradient.at(row).vector(column, lanes)
            values = standard.vector(column)
            weight_sums[column] = code.multiply_add(upstream, values, weight_sums.vector(column))
            standard[column] = (scaled(column, lanes) - mean - values * projection) * factor
        finish(code, epilogue, Matrix(standard, 0), row, 1, 0, width)


def cross_entropy(
    code: Code, task: WorkItem, rows: Value, width: Value, x: Matrix, labels: Integers, epilogue: Integers
) -> None:
    """Gives each row's loss, as a column."""
    with _rows_of(code, task, rows) as row:
        logits = x.at(row)
        highs = Variable(code.filled(logits[0]))
        for column, lanes in code.vectors(width):
            larger = code.maximum(highs.value, logits.vector(column, lanes))
            highs.value = larger if lanes is None else code.where(code.first_lanes(lanes), larger, highs.value)
        highest = code.across(code.maximum, highs.value)
        total = _sum(code, width, lambda column, lanes: exp_of_negative(code, logits.vector(column, lanes) - highest))
        task.scratch[0] = highest - logits[labels[row]] + code.function("log", total)
        finish(code, epilogue, Matrix(task.scratch, 0), row, 1, 0, 1)


def cross_entropy_backward(
    code: Code,
    task: WorkItem,
    rows: Value,
    width: Value,
    x: Matrix,
    labels: Integers,
    losses: Matrix,
    gradient: Matrix,
    epilogue: Integers,
) -> None:
    with _rows_of(code, task, rows) as row:
        label = labels[row]
        factor = gradient.at(row)[0]
        for column, lanes in code.vectors(width):
            logarithms = x.at(row).vector(column, lanes) - x.at(row)[label] - losses.at(row)[0]
            task.scratch[column] = exp_of_negative(code, logarithms) * factor
        task.scratch[label] -= factor
        finish(code, epilogue, Matrix(task.scratch, 0), row, 1, 0, width)


def rotate(
    code: Code,
    task: WorkItem,
    rows: Value,
    width: Value,
    x: Matrix,
    turns: Matrix,  # [rows, head width]: the cosines, and then the sines
    direction: Real,  # -1 turns back, which is the backward pass
    epilogue: Integers,
    *,
    head_width: int,
) -> None:
    half = head_width // 2
    with _rows_of(code, task, rows) as row:
        with code.loop(0, width, head_width) as head:
            for column, lanes in code.vectors(half):
                cos = turns.at(row).vector(column, lanes)
                sin = turns.at(row, half).vector(column, lanes) * direction
                first = x.at(row, head).vector(column, lanes)
                second = x.at(row, head + half).vector(column, lanes)
                task.scratch.store(head + column, first * cos - second * sin, lanes)
                task.scratch.store(head + half + column, second * cos + first * sin, lanes)
        finish(code, epilogue, Matrix(task.scratch, 0), row, 1, 0, width)


def take_rows(
    code: Code, task: WorkItem, rows: Value, width: Value, x: Matrix, indices: Integers, epilogue: Integers
) -> None:
    with _rows_of(code, task, rows) as row:
        finish(code, epilogue, x.corner(indices[row]), row, 1, 0, width)


def scatter_rows(
    code: Code, task: WorkItem, rows: Value, width: Value, x: Matrix, indices: Integers, out_rows: Value, out: Matrix
) -> None:
    """Adds the rows of `x` into zeros, at `indices`. A task is a strip of columns, so that indices may repeat."""
    first = task.number * COLUMNS_PER_TASK
    columns = code.minimum(width - first, COLUMNS_PER_TASK)
    with code.loop(0, out_rows) as row:
        for column, lanes in code.vectors(columns):
            out.at(row, first).store(column, code.filled(0), lanes)
    with code.loop(0, rows) as row:
        total = out.at(indices[row], first)
        for column, lanes in code.vectors(columns):
            total.store(column, total.vector(column, lanes) + x.at(row, first).vector(column, lanes), lanes)


def sum_rows(
    code: Code, task: WorkItem, rows: Value, width: Value, x: Matrix, epilogue: Integers, *, dtype: str
) -> None:
    """Gives one row. A task is a strip of columns."""
    first = task.number * COLUMNS_PER_TASK
    columns = code.minimum(width - first, COLUMNS_PER_TASK)
    total = task.scratch
    x = x.of(ELEMENTS[dtype])
    with code.loop(0, columns, code.target.lanes) as column:
        total[column] = code.filled(0)
    with code.loop(0, rows) as row:
        for column, lanes in code.vectors(columns):
            x.at(row + ROWS_PER_TASK, first + column).prefetch()
            total[column] = total.vector(column) + load_floats(x.at(row, first), column, lanes)
    finish(code, epilogue, Matrix(total, 0), 0, 1, first, columns)


def quantise(code: Code, task: WorkItem, rows: Value, width: Value, x: Matrix, out: Matrix, ranges: Matrix) -> None:
    """Writes bytes such that x = lowest + step * byte. `ranges` [rows, 2] gets each row's own step and lowest.

    So one token's outliers cost the others no precision, and no answer depends on its batch.
    """
    with _rows_of(code, task, rows) as row:
        lows = Variable(code.filled(0))
        highs = Variable(code.filled(1e-20))
        for column, lanes in code.vectors(width):
            lows.value = code.minimum(lows.value, x.at(row).vector(column, lanes))
            highs.value = code.maximum(highs.value, x.at(row).vector(column, lanes))
        low = code.across(code.minimum, lows.value)
        step = (code.across(code.maximum, highs.value) - low) / 254  # one level is spare, for the shift below
        zero = code.function("ceil", (0 - low) / step)  # most of GELU's results are near 0, so 0 must be a level
        ranges.at(row)[0] = step
        ranges.at(row)[1] = 0 - zero * step
        for column, lanes in code.vectors(width):
            level = code.multiply_add(x.at(row).vector(column, lanes), 1 / step, zero + ROUNDER)
            out.at(row).of(BYTE)[column] = level.bits_as(INT32).cast("trunc", BYTE)
