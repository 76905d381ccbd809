"""Element-wise operations, fused into one kernel that finishes another kernel's result while it is in the cache.

A matmul, a norm or attention leaves each tile of its result in scratch memory and calls its `Epilogue`, which adds the
bias, applies the activation, and so on, and stores what later steps need.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from pipetune.backends.cpu.kernels.compiling import Arguments, Real, call_kernel
from pipetune.backends.cpu.kernels.functions import ACTIVATIONS, DropoutMask
from pipetune.backends.cpu.kernels.language import FLOAT, INT16, Code, Matrix, Pointer, Value
from pipetune.backends.cpu.kernels.packing import ELEMENTS, load_floats, rounded, rounded_bits
from pipetune.backends.cpu.kernels.steps import ARGUMENTS


class Instruction(NamedTuple):
    """One operation of an epilogue. Its operands are the results of earlier instructions, by their numbers."""

    name: str
    operands: tuple[int, ...] = ()
    setting: str = ""  # a dtype, or an activation's name


class Tile(NamedTuple):
    """A part of a result: where it lies in scratch memory, and where it belongs."""

    address: Value
    stride: Value
    first_row: Value
    rows: Value
    first_column: Value
    columns: Value


class _Place(NamedTuple):
    row: Value
    column: Value
    lanes: Value | None  # None for a whole vector


def finish(code: Code, epilogue: Pointer, tile: Matrix, *extent: Any) -> None:
    """Calls the epilogue, which is a step without tasks. `extent` is the rest of a `Tile`."""
    call_kernel(code, epilogue[0], epilogue + ARGUMENTS, tile.start.as_integer(), tile.stride, *extent)


def _prepared(code: Code, tile: Tile, arguments: Arguments, instruction: Instruction) -> Callable[..., Any]:
    """Reads the instruction's arguments, and returns the function of a place and its operands that writes it."""
    name, _, setting = instruction
    if name == "tile":
        source = Matrix(tile.address.as_address(FLOAT), tile.stride).corner(0 - tile.first_row, 0 - tile.first_column)
        return lambda place: source.at(place.row).vector(place.column, place.lanes)
    if name == "number":
        number = code.filled(arguments.read(Real))
        return lambda place: number
    if name == "dropout":
        mask = DropoutMask(code, arguments)
        width = arguments.read(Value)
        return lambda place, x: mask.apply(x, code.lane_numbers(place.row * width + place.column))
    if name in ("load", "store", "accumulate"):
        return _prepared_access(code, tile, arguments, instruction)
    functions: dict[str, Callable[..., Value]] = {
        "add": lambda place, a, b: a + b,
        "multiply": lambda place, a, b: a * b,
        "activation": lambda place, x: ACTIVATIONS[setting](code, x)[0],
        "activation_backward": lambda place, gradient, x: gradient * ACTIVATIONS[setting](code, x)[1],
        "round": lambda place, x: rounded(x),
    }
    return functions[name]


def _prepared_access(code: Code, tile: Tile, arguments: Arguments, instruction: Instruction) -> Callable[..., Any]:
    matrix = arguments.read(Matrix).of(ELEMENTS[instruction.setting])
    has_sum = arguments.read(Value) > 0 if instruction.name == "accumulate" else None

    def access(place: _Place, x: Value | None = None) -> Value | None:
        row = matrix.at(place.row)
        matrix.at(place.row + tile.rows, place.column).prefetch()  # for the next tile
        if x is None:
            return load_floats(row, place.column, place.lanes)
        if has_sum is not None:
            for adds in code.either_way(has_sum):
                row.store(place.column, x + row.vector(place.column, place.lanes) if adds else x, place.lanes)
        elif matrix.start.element == FLOAT:
            row.store(place.column, x, place.lanes)
        else:
            row.store(place.column, (rounded_bits(x) >> 16).cast("trunc", INT16), place.lanes)
        return None

    return access


def epilogue(code: Code, tile: Tile, arguments: Arguments, *, instructions: tuple[Instruction, ...]) -> None:
    functions = [_prepared(code, tile, arguments, instruction) for instruction in instructions]
    with code.loop(tile.first_row, tile.first_row + tile.rows) as row:
        for column, lanes in code.vectors(tile.columns):
            place = _Place(row, tile.first_column + column, lanes)
            results: list[Any] = []
            for function, instruction in zip(functions, instructions):
                results.append(function(place, *(results[number] for number in instruction.operands)))
