"""The optimizer step and the gradient norm. The step is the rule of optimization/optimizers.py, run on vectors."""

from __future__ import annotations

import operator
from types import SimpleNamespace
from typing import Any

from pipetune.backends.cpu.kernels.compiling import Arguments, Floats, Integers
from pipetune.backends.cpu.kernels.language import BYTE, Code, Pointer, Value, Variable
from pipetune.backends.cpu.kernels.steps import WorkItem
from pipetune.optimization import optimizers
from pipetune.options.training import OptimizerOptions

VALUES_PER_TASK = 2**15
SCALARS = 4  # of a step: the factor on the gradient, the learning rate, and the two bias corrections
# The moments of a row that is no longer read would otherwise decay into denormal numbers, which are slow.
_SMALLEST_MOMENT = 1e-35


def sum_of_squares(code: Code, task: WorkItem, size: Value, values: Floats, sums: Floats) -> None:
    """Writes one sum for each task."""
    first = task.number * VALUES_PER_TASK
    total = Variable(code.filled(0))
    for column, lanes in code.vectors(code.minimum(size - first, VALUES_PER_TASK)):
        vector = values.vector(first + column, lanes)
        total.value = code.multiply_add(vector, vector, total.value)
    sums[task.number] = code.across(operator.add, total.value)


def step(
    code: Code,
    task: WorkItem,
    rows: Value,
    width: Value,
    rows_per_task: Value,
    scalars: Floats,
    gradients: Floats,
    sources: Integers,  # for a table: each row's row of `gradients`, or -1 if it has none
    flags: Floats,  # for a table: a byte for each row, which says whether it has any moments
    squares: Floats,  # if it only `measures`: for each task, the sums of the squared weights and directions
    arguments: Arguments,  # the weight and its moments
    *,
    options: OptimizerOptions,
    decays: bool,
    is_table: bool,
    measures: bool,
) -> None:
    ops: Any = SimpleNamespace(
        square=lambda x: x * x, sqrt=lambda x: code.function("sqrt", x), zeros_like=lambda x: code.filled(0)
    )
    state = [arguments.read(Floats) for _ in range(1 + len(options.moment_names))]
    factor, learning_rate, *corrections = (scalars[index] for index in range(SCALARS))
    sums = [Variable(code.filled(0)), Variable(code.filled(0))]

    def update(row: Value, gradient: Pointer | None) -> Value:
        """Returns whether any moment is left."""
        largest = Variable(code.filled(0))
        for column, lanes in code.vectors(width):
            place = row * width + column
            before = [array.vector(place, lanes) for array in state]
            scaled = code.filled(0) if gradient is None else gradient.vector(column, lanes) * factor
            direction, *moments = optimizers.direction_and_moments(ops, options, before, scaled, corrections, decays)
            if measures:
                for total, vector in zip(sums, (before[0], direction)):
                    total.value = code.multiply_add(vector, vector, total.value)
                continue
            state[0].store(place, before[0] - direction * learning_rate, lanes)
            for array, moment in zip(state[1:], moments):
                size = code.function("fabs", moment)
                array.store(place, code.where(size < _SMALLEST_MOMENT, 0, moment), lanes)
                largest.value = code.maximum(largest.value, size)
        return code.across(code.maximum, largest.value) >= _SMALLEST_MOMENT

    def update_table_row(row: Value) -> None:
        """Most words are never read, and so only decay."""
        flag = flags.of(BYTE) + row
        for is_read in code.either_way(sources[row] >= 0):
            if measures:
                update(row, gradients + sources[row] * width if is_read else None)
            elif is_read:
                flag[0] = update(row, gradients + sources[row] * width).cast("zext", BYTE)
            else:
                for has_moments in code.either_way(flag[0] > 0):
                    if has_moments:
                        flag[0] = update(row, None).cast("zext", BYTE)
                    elif decays and options.weight_decay_rate:
                        for column, lanes in code.vectors(width):
                            weight = state[0].vector(row * width + column, lanes)
                            state[0].store(
                                row * width + column, weight - options.weight_decay_rate * weight * learning_rate, lanes
                            )

    first = task.number * rows_per_task
    with code.loop(first, code.minimum(rows, first + rows_per_task)) as row:
        if is_table:
            update_table_row(row)
        else:
            update(row, gradients + row * width)
    for index, total in enumerate(sums if measures else ()):
        squares[2 * task.number + index] = code.across(operator.add, total.value)
