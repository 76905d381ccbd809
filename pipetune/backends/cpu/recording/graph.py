"""The steps of a recording and the matrices between them. Element-wise operations are fused as they are added."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Union

import numpy as np

from pipetune.backends.cpu.kernels import rowwise
from pipetune.backends.cpu.kernels.compiling import Kernel
from pipetune.backends.cpu.kernels.epilogue import Instruction, epilogue
from pipetune.backends.cpu.kernels.steps import real
from pipetune.utilities.arithmetic import ceil_div


class Unrecordable(Exception):
    """A function uses an operation that has no kernel. It then runs one operation at a time."""


@dataclass(eq=False)
class Formula:
    """A number that each run settles, such as a count of tokens: `function` of some numbers and other formulas."""

    function: Callable[..., int]
    operands: Sequence[Size] = ()


Size = Union[int, Formula]


def formula(function: Callable[..., Any], *operands: Size) -> Size:
    """Applies the function at once if it can."""
    return function(*operands) if all(isinstance(each, int) for each in operands) else Formula(function, operands)


class Slot(NamedTuple):
    """An address, or a flag, that each run supplies."""

    number: int


@dataclass(eq=False)
class Storage:
    """The memory of a matrix: the caller's, if it has a slot, and otherwise the program's own."""

    rows: Size
    columns: Size
    dtype: str = "float32"
    slot: Slot | None = None
    ready: int = -1  # the last step that writes it
    maker: Epilogue | None = None  # if one computes all of it


class View(NamedTuple):
    """Some adjacent columns of a storage."""

    storage: Storage
    first: Size
    columns: Size

    @classmethod
    def of(cls, storage: Storage) -> View:
        return cls(storage, 0, storage.columns)

    @property
    def maker(self) -> Epilogue | None:
        return self.storage.maker if self.columns == self.storage.columns else None


class Words(NamedTuple):
    """A view as an argument whose stride counts 32-bit words."""

    view: View


class Operation(NamedTuple):
    """An `Instruction` whose operands are views or numbers, with the arguments that it reads."""

    name: str
    operands: Sequence[View | float]
    result: View
    setting: str = ""
    arguments: Sequence[Any] = ()


@dataclass(eq=False)
class Epilogue:
    """The element-wise operations on one result of a step."""

    step: int
    rows: Size
    tile: View | None  # the result, as the step leaves it
    operations: list[Operation] = field(default_factory=list)

    def loaded(self) -> Iterator[View]:
        operands = (operand for operation in self.operations for operand in operation.operands)
        return (operand for operand in operands if isinstance(operand, View) and operand.maker is not self)

    def compiled(self, needed: set[Storage]) -> Step:
        """Returns a step without tasks. Of the program's own matrices, it stores only those that are `needed`."""
        instructions: list[Instruction] = []
        arguments: list[Any] = []
        numbers: dict[View, int] = {}

        def add(name: str, operands: Sequence[int] = (), setting: str = "", *words: Any) -> int:
            instructions.append(Instruction(name, tuple(operands), setting))
            arguments.extend(words)
            return len(instructions) - 1

        def number_of(operand: View | float) -> int:
            if not isinstance(operand, View):
                return add("number", (), "", real(operand))
            if operand not in numbers:
                numbers[operand] = add("load", (), operand.storage.dtype, operand)
            return numbers[operand]

        def define(result: View, number: int) -> None:
            numbers[result] = number
            if result.storage in needed or result.storage.slot:
                add("store", [number], result.storage.dtype, result)

        if self.tile:
            define(self.tile, add("tile"))
        for name, operands, result, setting, words in self.operations:
            inputs = [number_of(operand) for operand in operands]
            if name == "accumulate":
                add(name, inputs, result.storage.dtype, result, *words)
            else:
                define(result, inputs[0] if name == "copy" else add(name, inputs, setting, *words))
        return Step(Kernel.of(epilogue, instructions=tuple(instructions)), 0, arguments)


class Step(NamedTuple):
    """A kernel with its arguments, each a `Size`, a `Slot`, a `View`, `Words` or an `Epilogue`."""

    kernel: Kernel
    tasks: Size
    arguments: Sequence[Any]
    scratch: Size = 0  # bytes for each thread
    work: Size = 0  # about as many multiply-adds as it takes the time of

    @property
    def views(self) -> list[View]:
        unwrapped = (argument.view if isinstance(argument, Words) else argument for argument in self.arguments)
        return [argument for argument in unwrapped if isinstance(argument, View)]

    @property
    def epilogues(self) -> list[Epilogue]:
        return [argument for argument in self.arguments if isinstance(argument, Epilogue)]


_WORK_PER_ELEMENT = 32


class Graph:
    """The steps of a forward pass, and from `backward_start` on those of its backward pass."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.backward_start = 0

    def result(self, rows: Size, columns: Size) -> tuple[View, Epilogue]:
        """Returns a result of the next step, and the argument through which its kernel gives it."""
        view = self.written(rows, columns)
        view.storage.maker = maker = Epilogue(len(self.steps), rows, view)
        return view, maker

    def written(self, rows: Size, columns: Size) -> View:
        """Returns a matrix that the next step writes by itself."""
        return View.of(Storage(rows, columns, ready=len(self.steps)))

    def add_rowwise(self, kernel: Kernel, rows: Size, width: Size, *arguments: Any, tasks: Size | None = None) -> None:
        """Adds a kernel of rowwise.py. They all have one row in scratch memory."""
        tasks = formula(ceil_div, rows, rowwise.ROWS_PER_TASK) if tasks is None else tasks
        scratch = formula(lambda count: np.dtype(np.float32).itemsize * (count + rowwise.COLUMNS_PER_TASK), width)
        work = formula(lambda a, b: a * b * _WORK_PER_ELEMENT, rows, width)
        self.steps.append(Step(kernel, tasks, [rows, width, *arguments], scratch, work))

    def _can_join(self, maker: Epilogue, operands: Sequence[View], rows: Size) -> bool:
        is_in_this_pass = maker.step >= self.backward_start
        has_operands = all(view.maker is maker or view.storage.ready < maker.step for view in operands)
        return is_in_this_pass and has_operands and maker.rows == rows

    def elementwise(
        self,
        name: str,
        operands: Sequence[View | float],
        setting: str = "",
        arguments: Sequence[Any] = (),
        *,
        out: View | None = None,
        dtype: str = "float32",
    ) -> View:
        """Adds an operation to the epilogue that makes its latest operand, if the others are ready by then."""
        views = [operand for operand in operands if isinstance(operand, View)]
        rows = next((view.storage.rows for view in views if view.storage.rows != 1), 1)
        columns = views[0].columns
        if any(view.storage.rows not in (rows, 1) or view.columns != columns for view in views):
            raise Unrecordable(f"{name} of these shapes")
        maker = max(views, key=lambda view: view.storage.ready).maker
        if maker is None or not self._can_join(maker, views, rows):
            maker = Epilogue(len(self.steps), rows, None)
            self.add_rowwise(Kernel(rowwise.elementwise), rows, columns, maker)
        result = out or View.of(Storage(rows, columns, dtype, maker=maker))
        result.storage.ready = max(result.storage.ready, maker.step)
        maker.operations.append(Operation(name, operands, result, setting, arguments))
        return result

    def finished(self) -> list[tuple[Step, list[Step]]]:
        """Returns each step with its epilogues."""
        read = [view for step in self.steps for view in step.views]
        read += [view for step in self.steps for maker in step.epilogues for view in maker.loaded()]
        needed = {view.storage for view in read}
        return [(step, [maker.compiled(needed) for maker in step.epilogues]) for step in self.steps]
