"""The operations that have kernels. Each adds its steps to a graph, and computes nothing."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Callable, NamedTuple, NoReturn, Sequence

import numpy as np

from pipetune.backends.cpu.kernels import attention, matmul, packing, rowwise
from pipetune.backends.cpu.kernels.compiling import Kernel
from pipetune.backends.cpu.kernels.functions import DropoutMask
from pipetune.backends.cpu.kernels.steps import real
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import DOT_PRODUCT, FLOAT32, INT8, ROUNDED, Format
from pipetune.backends.cpu.recording.graph import (
    Formula,
    Graph,
    Size,
    Slot,
    Step,
    Storage,
    Unrecordable,
    View,
    Words,
    formula,
)
from pipetune.backends.cpu.recording.symbols import HostArray, Seed, Symbol
from pipetune.backends.cpu.recording.tables import RESERVED_SLOTS
from pipetune.model.attention import AttentionConfig
from pipetune.utilities.arithmetic import ceil_div

_NO_LIMIT = 2**30
_WORK_PER_PACKED_VALUE = 16


class Pattern(NamedTuple):
    """Which tokens attend to which, and how."""

    how: AttentionConfig
    spans: HostArray
    buckets: HostArray | None
    bucket_count: Size
    seed: Seed | None


class Recorder:
    """The inner `ops` of a tape. `form` is that of its matmuls, except with a weight that was packed in another."""

    def __init__(self, target: Target, form: Format) -> None:
        self.graph = Graph()
        self.slots = RESERVED_SLOTS
        self.threads = Formula(int)
        # What each run supplies: the sizes, as (slot, axis), where the axis None is all but the last, and the arrays
        # that it must derive, as (function, operands).
        self.sizes: dict[tuple[Slot, int | None], Formula] = {}
        self.derived: dict[tuple[Callable[..., np.ndarray], tuple[Any, ...]], HostArray] = {}
        self.constants: dict[Slot, np.ndarray] = {}
        self._target = target
        self.form = form
        # Both passes compute the scores alike. The other bfloat16 instructions take more than a short segment has.
        self._attention_form = form if form in (FLOAT32, DOT_PRODUCT) else ROUNDED
        self._converted: dict[View, View] = {}  # the left operands that a later matmul can use again
        self._quantised: dict[View, tuple[View, View]] = {}

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(name)

    def new_slot(self) -> Slot:
        self.slots += 1
        return Slot(self.slots - 1)

    def size_of(self, slot: Slot, axis: int | None) -> Size:
        return self.sizes.setdefault((slot, axis), Formula(int))

    def host_array(self, rank: int) -> HostArray:
        slot = self.new_slot()
        return HostArray(slot, tuple(self.size_of(slot, axis) for axis in range(rank)))

    def derive(self, function: Callable[..., np.ndarray], rank: int, *operands: Any) -> HostArray:
        """Returns what NumPy will make of some host arrays and constants in each run."""
        operands = tuple(self._constant(each) if isinstance(each, np.ndarray) else each for each in operands)
        if (function, operands) not in self.derived:
            self.derived[function, operands] = self.host_array(rank)
        return self.derived[function, operands]

    def _constant(self, array: np.ndarray) -> HostArray:
        constant = HostArray(self.new_slot(), array.shape)
        self.constants[constant.slot] = array
        return constant

    def outside(self, slot: Slot, rows: Size, shape: Sequence[Size]) -> Symbol:
        """Returns a float array that is the caller's."""
        return Symbol(self, View.of(Storage(rows, shape[-1], slot=slot)), tuple(shape))

    def _like(self, x: Symbol, view: View) -> Symbol:
        return Symbol(self, view, (*x.shape[:-1], view.columns))

    def _matrix(self, view: View) -> Symbol:
        return Symbol(self, view, (view.storage.rows, view.columns))

    def shape(self, x: Any) -> list[Size]:
        return list(x.shape)

    def asarray(self, values: Any, dtype: Any) -> np.ndarray:
        return np.asarray(values, dtype)

    def astype(self, x: Any, dtype: Any) -> Symbol:
        if not (isinstance(x, Symbol) and np.dtype(dtype).kind == "f"):
            raise Unrecordable("astype")
        return x

    def reshape(self, x: Any, shape: Sequence[Size]) -> Symbol:
        if not isinstance(x, Symbol) or shape[-1] != x.shape[-1] or (len(shape) > 2 and -1 in shape):
            raise Unrecordable("reshape")
        return Symbol(self, x.view, (x.rows, x.columns) if shape[0] == -1 else tuple(shape))

    def split(self, x: Symbol, parts: int, axis: int) -> list[Symbol]:
        if not isinstance(x, Symbol) or axis not in (-1, len(x.shape) - 1):
            raise Unrecordable("split")
        width = formula(operator.floordiv, x.columns, parts)
        starts = [formula(lambda first, n, size: first + n * size, x.view.first, n, width) for n in range(parts)]
        return [self._like(x, View(x.view.storage, start, width)) for start in starts]

    def split_like(self, x: Symbol, axis: int, arrays: Sequence[Symbol]) -> list[Symbol]:
        parts = self.split(x, len(arrays), axis)
        return [self._like(x, part.view._replace(columns=arrays[0].columns)) for part in parts]

    def join(self, axis: int, *arrays: Symbol) -> Symbol:
        first = arrays[0]
        if any(not isinstance(array, Symbol) or array.columns != first.columns for array in arrays):
            raise Unrecordable("concatenate")
        whole = self._like(first, View.of(Storage(first.rows, formula(operator.mul, first.columns, len(arrays)))))
        for array, part in zip(arrays, self.split_like(whole, axis, arrays)):
            self.graph.elementwise("copy", [array.view], out=part.view)
        return whole

    def _elementwise(self, name: str, *operands: Any, setting: str = "", arguments: Sequence[Any] = ()) -> Symbol:
        symbols = [operand for operand in operands if isinstance(operand, Symbol)]
        if not symbols or not all(isinstance(operand, (Symbol, int, float)) for operand in operands):
            raise Unrecordable(name)
        views = [operand.view if isinstance(operand, Symbol) else float(operand) for operand in operands]
        largest = max(symbols, key=lambda symbol: (symbol.rows != 1, len(symbol.shape)))
        return self._like(largest, self.graph.elementwise(name, views, setting, arguments))

    def add(self, a: Any, b: Any) -> Symbol:
        return self._elementwise("add", a, b)

    def multiply(self, a: Any, b: Any) -> Symbol:
        return self._elementwise("multiply", a, b)

    def zeros_like(self, x: Symbol) -> Symbol:
        return x * 0

    def gelu(self, x: Symbol, approximate: bool = False) -> Symbol:
        return self._elementwise("activation", x, setting="gelu_tanh" if approximate else "gelu")

    def relu(self, x: Symbol) -> Symbol:
        return self._elementwise("activation", x, setting="relu")

    def sigmoid(self, x: Symbol) -> Symbol:
        return self._elementwise("activation", x, setting="sigmoid")

    def activation_backward(self, name: str, gradient: Symbol, x: Symbol) -> Symbol:
        return self._elementwise("activation_backward", gradient, x, setting=name)

    def dropout(self, x: Symbol, rate: float, seed: Seed) -> Symbol:
        return self._elementwise("dropout", x, arguments=[seed.slot, *DropoutMask.words(seed.offsets, rate), x.columns])

    def sum_to(self, x: Symbol, shape: Sequence[Size]) -> Symbol:
        """Sums `x` over its rows, which undoes the only broadcast that occurs: that of a single row."""
        if x.rows == 1 or any(size != 1 for size in shape[:-1]):
            return x
        source = self._matrix(self._converted.get(x.view, x.view))
        kernel = Kernel.of(rowwise.sum_rows, dtype=source.view.storage.dtype)
        tasks = formula(ceil_div, x.columns, rowwise.COLUMNS_PER_TASK)
        return self._rowwise(kernel, source, shape=(1, x.columns), tasks=tasks)

    def _packed_left(self, source: View, form: Format, *, from_rows: bool) -> View:
        rows = source.storage.rows
        count, depth = (rows, source.columns) if from_rows else (source.columns, rows)
        out = self.graph.written(count, formula(form.words, depth))
        kernel = Kernel.of(packing.pack_left, form=form, dtype=source.storage.dtype, from_rows=from_rows)
        work = formula(lambda a, b: a * b * _WORK_PER_PACKED_VALUE, count, depth)
        self.graph.steps.append(Step(kernel, formula(packing.pack_tasks, count), [count, depth, source, out], 0, work))
        return out

    def _left(self, x: Symbol, form: Format) -> tuple[View, View | int]:
        """Returns x as a left operand, and in int8 the ranges of its rows."""
        if form == FLOAT32:
            return x.view, 0
        if form == INT8:
            if x.view not in self._quantised:
                outputs = self.graph.written(x.rows, formula(form.words, x.columns)), self.graph.written(x.rows, 2)
                self.graph.add_rowwise(Kernel(rowwise.quantise), x.rows, x.columns, x.view, *outputs)
                self._quantised[x.view] = outputs
            return self._quantised[x.view]
        if not isinstance(x.columns, int) or form.words(x.columns) * form.per_word != x.columns:
            return self._packed_left(x.view, form, from_rows=True), 0
        if x.view not in self._converted:
            name, dtype = ("round", "float32") if form == ROUNDED else ("copy", "bfloat16")
            self._converted[x.view] = self.graph.elementwise(name, [x.view], dtype=dtype)
        return self._converted[x.view], 0

    def _matmul(self, a: View, ranges: Any, b: View, sizes: Sequence[Size], form: Format, layout: str) -> Symbol:
        """`sizes` are the rows, the columns and the depth."""
        rows, columns, _ = sizes
        tasks = partial(matmul.matmul_tasks, self._target, form)
        count = formula(lambda *known: tasks(*known)[0], rows, columns, self.threads)
        rows_per_task = formula(lambda *known: tasks(*known)[1], rows, columns, self.threads)
        result, epilogue = self.graph.result(rows, columns)
        kernel = Kernel.of(matmul.matmul, form=form, layout=layout, dtype=b.storage.dtype)
        arguments = [*sizes, rows_per_task, self.threads, Words(a), b, *([ranges] if ranges else [0, 0]), epilogue]
        work = formula(lambda m, n, k: (m + _WORK_PER_PACKED_VALUE) * n * k, *sizes)
        self.graph.steps.append(Step(kernel, count, arguments, matmul.matmul_scratch(self._target), work))
        return self._matrix(result)

    def linear(self, x: Symbol, matrix: Symbol, bias: Symbol | None = None) -> Symbol:
        form = matrix.packed_as or self.form
        layout = "panels" if matrix.packed_as else "rows"
        output = self._matmul(*self._left(x, form), matrix.view, (x.rows, matrix.shape[0], x.columns), form, layout)
        return output if bias is None else output + bias

    def matmul(self, a: Symbol, b: Symbol) -> Symbol:
        return self._matmul(*self._left(a, self.form), b.view, (a.rows, b.columns, a.columns), self.form, "columns")

    def transposed_matmul(self, a: Symbol, b: Symbol) -> Symbol:
        """Reads the operands in bfloat16 where they have been converted, so that only that copy has to be kept."""
        left = self._packed_left(self._converted.get(a.view, a.view), self.form, from_rows=False)
        right = self._converted.get(b.view, b.view)
        return self._matmul(left, 0, right, (a.columns, b.columns, a.rows), self.form, "columns")

    def _rowwise(
        self, kernel: Kernel, x: Symbol, *arguments: Any, shape: Sequence[Size] = (), tasks: Size | None = None
    ) -> Symbol:
        """Adds a kernel whose result goes through an epilogue, and has the `shape` of x unless another is given."""
        result, epilogue = self.graph.result(*shape or (x.rows, x.columns))
        self.graph.add_rowwise(kernel, x.rows, x.columns, x.view, *arguments, epilogue, tasks=tasks)
        return self._matrix(result) if shape else self._like(x, result)

    def normalize(self, x: Symbol, weight: Symbol, epsilon: float, centred: bool) -> Symbol:
        return self._rowwise(Kernel.of(rowwise.normalize, centred=centred), x, real(epsilon)) * weight

    def normalize_backward(self, g: Symbol, x: Symbol, weight: Symbol, epsilon: float, centred: bool) -> list[Symbol]:
        """Returns the gradient of x, and rows that add up to the weight's."""
        parts = self.graph.written(rowwise.NORM_PARTS, x.columns)
        kernel = Kernel.of(rowwise.normalize_backward, centred=centred)
        gradient = self._rowwise(kernel, x, g.view, weight.view, real(epsilon), parts, tasks=rowwise.NORM_PARTS)
        return [gradient, self._matrix(parts)]

    def column_of_losses(self, logits: Symbol, labels: HostArray) -> Symbol:
        return self._rowwise(Kernel(rowwise.cross_entropy), logits, labels.slot, shape=(logits.rows, 1))

    def losses_backward(self, g: Symbol, losses: Symbol, logits: Symbol, labels: HostArray) -> Symbol:
        return self._rowwise(Kernel(rowwise.cross_entropy_backward), logits, labels.slot, losses.view, g.view)

    def turn(self, x: Symbol, turns: HostArray, head_width: int, direction: int) -> Symbol:
        return self._rowwise(
            Kernel.of(rowwise.rotate, head_width=head_width), x, turns.slot, head_width, real(direction)
        )

    def take_rows(self, x: Symbol, indices: HostArray) -> Symbol:
        result, epilogue = self.graph.result(indices.shape[0], x.columns)
        self.graph.add_rowwise(Kernel(rowwise.take_rows), indices.shape[0], x.columns, x.view, indices.slot, epilogue)
        return self._matrix(result)

    def scatter_rows(self, x: Symbol, indices: HostArray, rows: Size) -> Symbol:
        out = self.graph.written(rows, x.columns)
        tasks = formula(ceil_div, x.columns, rowwise.COLUMNS_PER_TASK)
        self.graph.add_rowwise(
            Kernel(rowwise.scatter_rows), x.rows, x.columns, x.view, indices.slot, rows, out, tasks=tasks
        )
        return self._matrix(out)

    def _add_attention(self, function: Any, pattern: Pattern, inputs: Sequence[Symbol], rest: Sequence[Any]) -> None:
        """`inputs` are the queries, keys, values and relative terms. `_Head` reads the arguments in this order."""
        how, spans, buckets, bucket_count, seed = pattern
        queries, keys, values, *terms = inputs
        form = self._attention_form
        is_limited = how.is_causal or how.window is not None
        assert isinstance(queries.columns, int)
        variant = attention.Variant(form, queries.columns // how.heads, is_limited, len(terms), seed is not None)
        before = _NO_LIMIT if how.window is None else how.window
        arguments = [spans.slot, how.heads, queries.view, keys.view, values.view, real(how.scale)]
        arguments += [before, 0 if how.is_causal else before]
        if seed:
            arguments += [seed.slot, *DropoutMask.words(seed.offsets, how.dropout)]
        if buckets:
            arguments += [buckets.slot, formula(operator.floordiv, buckets.shape[0], 2), bucket_count]
        arguments += [*(term.view for term in terms), *rest]
        tasks = formula(operator.mul, spans.shape[0], how.heads)
        scratch = formula(partial(variant.scratch_bytes, self._target), keys.rows)
        work = formula(lambda rows, width: rows * width * 4 * self._target.lanes, keys.rows, keys.columns)
        self.graph.steps.append(Step(Kernel.of(function, variant=variant), tasks, arguments, scratch, work))

    def attention(self, pattern: Pattern, *inputs: Symbol) -> Symbol:
        result, epilogue = self.graph.result(inputs[0].rows, inputs[0].columns)
        self._add_attention(attention.attend, pattern, inputs, [epilogue])
        return self._matrix(result)

    def attention_backward(self, g: Symbol, pattern: Pattern, *inputs: Symbol) -> list[Symbol]:
        results, epilogues = zip(*(self.graph.result(x.rows, x.columns) for x in inputs[:3]))
        terms = [self.graph.written(x.rows, x.columns) for x in inputs[3:]]
        self._add_attention(attention.attend_backward, pattern, inputs, [g.view, *terms, *epilogues])
        return [self._like(x, view) for x, view in zip(inputs, [*results, *terms])]
