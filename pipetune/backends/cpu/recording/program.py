"""A recorded function with its backward pass, which runs for any number of tokens."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import FLOAT_BYTES, Memory, MemoryPool, address
from pipetune.backends.cpu.autodiff.tape import Tensor, plain
from pipetune.backends.cpu.kernels.steps import Team
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import Format
from pipetune.backends.cpu.recording.graph import Slot, Unrecordable
from pipetune.backends.cpu.recording.packed import PackedMatrix
from pipetune.backends.cpu.recording.recorded_ops import RecordedOps
from pipetune.backends.cpu.recording.recorder import Recorder
from pipetune.backends.cpu.recording.symbols import HostArray, Seed, Symbol
from pipetune.backends.cpu.recording.tables import RESERVED_SLOTS, SAVED, TABLE, TEMPORARY, CallTable, Layout, Pass

_MOST_PLANS = 512  # that a program keeps, one for each set of sizes


class Argument(NamedTuple):
    """What a recording knows of an argument. None stands for a size that may differ from run to run."""

    kind: str  # "floats", "integers", "seed", or "none" for an argument that is left out
    shape: tuple[int | None, ...] = ()
    needs_gradient: bool = False
    packed_as: Format | None = None

    @classmethod
    def of_weight(cls, weight: Any) -> Argument:
        if weight is None:
            return cls("none")
        form = weight.form if type(weight) is PackedMatrix else None
        return cls("floats", weight.shape, type(weight) is Tensor, form)

    @classmethod
    def of_input(cls, array: Any) -> Argument:
        if array is None:
            return cls("none")
        if array.dtype.kind != "f":
            return cls("integers", (None,) * array.ndim)
        return cls("floats", (*[None] * (len(array.shape) - 1), array.shape[-1]), type(array) is Tensor)


class Workspace:
    """What one thread runs programs with."""

    def __init__(self, target: Target) -> None:
        self.team = Team(target)
        self.saved = MemoryPool()
        self.derived: dict[Hashable, tuple[np.ndarray, int, Any]] = {}  # each with its address, and its operands
        self._temporary = Memory(0)

    def run(self, table: CallTable, addresses: list[int], threads: int) -> None:
        if self._temporary.size < table.temporary_bytes:
            self._temporary = Memory(table.temporary_bytes + table.temporary_bytes // 2)
        words = np.empty_like(table.offsets)
        addresses[TABLE] = address(words)
        addresses[TEMPORARY] = self._temporary.address
        np.add(table.offsets, np.array(addresses).take(table.slots), out=words)
        self.team.run(words, addresses[TABLE], min(threads, table.threads), table.scratch_bytes)

    def derive(self, function: Callable[..., np.ndarray], operands: list[Any]) -> tuple[np.ndarray, int, Any]:
        key = function, *(id(each) if type(each) is np.ndarray else each for each in operands)
        if key not in self.derived:
            array = function(*operands)
            self.derived[key] = array, address(array), operands  # which are kept, so that their ids stay theirs
        return self.derived[key]


class _Plan(NamedTuple):
    forward: CallTable
    backward: CallTable
    saved_bytes: int
    output_shapes: list[tuple[int, ...]]


class Call(NamedTuple):
    """A forward pass, and all that its backward pass reads."""

    outputs: list[np.ndarray]
    plan: _Plan
    addresses: list[int]
    arrays: list[Any]
    saved: Memory | None


class Program:
    """`function(ops, settings, *arguments)`, which returns a list of float arrays."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: Hashable,
        arguments: Sequence[Argument],
        target: Target,
        form: Format,
        backward_form: Format,
    ) -> None:
        self._target = target
        self._recorder = recorder = Recorder(target, form)
        ops = RecordedOps(recorder)
        slots = [recorder.new_slot() for _ in arguments]
        symbols = [self._symbol(argument, slot) for argument, slot in zip(arguments, slots)]
        inputs = [Tensor(x, ops) if argument.needs_gradient else x for argument, x in zip(arguments, symbols)]
        results = function(ops, settings, *inputs)
        if not all(isinstance(plain(result), Symbol) for result in results):
            raise Unrecordable("an output that no kernel makes")
        self._outputs = [self._stored(plain(result), "copy") for result in results]
        self.output_needs_gradient = [type(result) is Tensor for result in results]

        graph = recorder.graph
        graph.backward_start = len(graph.steps)
        recorder.form = backward_form
        self._upstream = [recorder.new_slot() for _ in results]
        upstream = [recorder.outside(slot, x.rows, x.shape) for slot, x in zip(self._upstream, map(plain, results))]
        gradients = ops.backward(ops.tape, zip(results, upstream))
        # By the argument's number: the slots of its gradient, and of the flag that says to add to what is there.
        self.gradient_slots: dict[int, tuple[Slot, Slot]] = {}
        for number, x in enumerate(inputs):
            if type(x) is Tensor and x in gradients:
                flag = recorder.new_slot()
                self.gradient_slots[number] = self._stored(gradients[x], "accumulate", flag)[0], flag

        steps = graph.finished()
        start = graph.backward_start
        forward, backward = self._passes = Pass(steps[:start], 0), Pass(steps[start:], start)
        self._saved = [storage for storage in forward.lifetimes if storage in backward.lifetimes]
        self._plan = functools.lru_cache(_MOST_PLANS)(self._make_plan)

    def _symbol(self, argument: Argument, slot: Slot) -> Any:
        recorder = self._recorder
        if argument.kind in ("none", "seed"):
            return Seed(slot) if argument.kind == "seed" else None
        shape = tuple(
            recorder.size_of(slot, axis) if size is None else size for axis, size in enumerate(argument.shape)
        )
        if argument.kind == "integers":
            return HostArray(slot, shape)
        if argument.packed_as:
            panel_words = PackedMatrix.panel_words(argument.packed_as, shape[1], self._target)
            return Symbol(recorder, recorder.outside(slot, 0, [panel_words]).view, shape, argument.packed_as)
        if len(shape) > 2:
            return recorder.outside(slot, recorder.size_of(slot, None), shape)
        return recorder.outside(slot, shape[0] if len(shape) == 2 else 1, shape)

    def _stored(self, x: Symbol, operation: str, *arguments: Slot) -> tuple[Slot, Sequence[Any]]:
        slot = self._recorder.new_slot()
        out = self._recorder.outside(slot, x.rows, x.shape).view
        self._recorder.graph.elementwise(operation, [x.view], arguments=arguments, out=out)
        return slot, x.shape

    def _make_plan(self, threads: int, *sizes: int) -> _Plan:
        known = {self._recorder.threads: threads, **dict(zip(self._recorder.sizes.values(), sizes))}
        layout = Layout(known, self._saved, self._target)
        forward, backward = map(layout.table, self._passes)
        shapes = [tuple(map(layout.value, shape)) for _, shape in self._outputs]
        return _Plan(forward, backward, layout.saved_bytes, shapes)

    def forward(self, workspace: Workspace, threads: int, arrays: Sequence[Any], addresses: Sequence[int]) -> Call:
        """Takes each argument as a contiguous array of the right type, and its address."""
        recorder = self._recorder
        unset = [0] * (recorder.slots - RESERVED_SLOTS - len(arrays))
        arrays = [*[None] * RESERVED_SLOTS, *arrays, *unset]
        addresses = [*[0] * RESERVED_SLOTS, *addresses, *unset]
        for slot, constant in recorder.constants.items():
            arrays[slot.number] = constant
        for (function, operands), result in recorder.derived.items():
            given = [arrays[each.slot.number] if type(each) is HostArray else each for each in operands]
            arrays[result.slot.number], addresses[result.slot.number], _ = workspace.derive(function, given)
        shapes = [(arrays[slot.number].shape, axis) for slot, axis in recorder.sizes]
        plan = self._plan(threads, *[math.prod(shape[:-1]) if axis is None else shape[axis] for shape, axis in shapes])

        outputs = []
        for (slot, _), shape in zip(self._outputs, plan.output_shapes):
            output, addresses[slot.number] = new_array(shape)
            outputs.append(output)
        saved = workspace.saved.take(plan.saved_bytes) if plan.saved_bytes else None
        addresses[SAVED] = saved.address if saved else 0
        workspace.run(plan.forward, addresses, threads)
        return Call(outputs, plan, addresses, arrays, saved)

    def backward(
        self, workspace: Workspace, threads: int, call: Call, upstream: Sequence[np.ndarray], places: Sequence[Any]
    ) -> None:
        """`places` has, for each of `gradient_slots`, the address of that gradient and whether to add to it."""
        addresses = call.addresses
        for slot, gradient in zip(self._upstream, upstream):
            addresses[slot.number] = address(gradient)
        for (slot, flag), place in zip(self.gradient_slots.values(), places):
            addresses[slot.number], addresses[flag.number] = place
        workspace.run(call.plan.backward, addresses, threads)
        if call.saved:
            workspace.saved.give_back(call.saved)


def new_array(shape: Sequence[int]) -> tuple[np.ndarray, int]:
    """Returns a float32 array for a kernel to fill, and its address."""
    memory = Memory(FLOAT_BYTES * math.prod(shape))
    return memory.floats(shape), memory.address
