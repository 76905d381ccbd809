"""The part of `ops` that encoders and their heads need, as nodes of an ONNX graph. All integers are int64."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple, Sequence

import numpy as np
from onnx import helper

from pipetune.model.composite_ops import CompositeOps
from pipetune.serving.onnx.graph import Graph, Symbol

_OF_ONE_ARRAY = ("Abs", "Cos", "Exp", "Log", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh")
_OF_TWO_ARRAYS = {"equal": "Equal", "maximum": "Max", "minimum": "Min"}


class Int8Weight(NamedTuple):
    """A `Quantised` in the graph. A matrix's values are [inputs, outputs]."""

    values: Symbol
    scales: Symbol


def _dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.int64 if np.dtype(dtype).kind == "i" else dtype)


def _integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class OnnxOps(CompositeOps):
    """The `ops` that write an ONNX graph. Arrays are `Symbol`s, and constants stay NumPy's until a node reads them."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._node = graph, graph.node
        self._free_sizes: dict[str, Symbol] = {}
        for operator in _OF_ONE_ARRAY:
            setattr(self, operator.lower(), partial(graph.node, operator))
        for name, operator in _OF_TWO_ARRAYS.items():
            setattr(self, name, partial(self._of_two, operator))

    def _of_two(self, operator: str, x: Symbol, other: Any) -> Symbol:
        return self._node(operator, x, other if isinstance(other, Symbol) else np.asarray(other, x.dtype))

    def asarray(self, values: Any, dtype: Any) -> np.ndarray:
        return np.asarray(values, _dtype(dtype))

    def astype(self, x: Any, dtype: Any) -> Any:
        if isinstance(x, Int8Weight) or x.dtype == _dtype(dtype):
            return x
        return self._node("Cast", x, to=helper.np_dtype_to_tensor_dtype(_dtype(dtype)))

    def shape(self, x: Symbol) -> list[Any]:
        return [self._size(x, axis) for axis in range(len(x.shape))]

    def _size(self, x: Symbol, axis: int) -> int | Symbol:
        size = x.shape[axis]
        if isinstance(size, int):
            return size
        name = size or f"{x.name}_{axis}"
        if name not in self._free_sizes:
            self._free_sizes[name] = self._node("Gather", self._node("Shape", x), _integers(axis))
        return self._free_sizes[name]

    def _known(self, size: int | Symbol) -> int | str | None:
        """Returns a size as `Symbol.shape` holds it: a number, a name or None."""
        if isinstance(size, Symbol):
            return next((name for name, symbol in self._free_sizes.items() if symbol is size), None)
        return size if size > 0 else None

    def reshape(self, x: Symbol, shape: Sequence[int | Symbol]) -> Symbol:
        if any(isinstance(size, Symbol) for size in shape):
            sizes = [size[None] if isinstance(size, Symbol) else _integers([size]) for size in shape]
            result = self._node("Reshape", x, self._node("Concat", *sizes, axis=0))
        else:
            result = self._node("Reshape", x, _integers(shape))
        result.shape = [self._known(size) for size in shape]
        return result

    def arange(self, stop: int | Symbol) -> Symbol:
        result = self._node("Range", _integers(0), stop if isinstance(stop, Symbol) else _integers(stop), _integers(1))
        result.shape = [self._known(stop)]
        return result

    def one_hot(self, indices: Symbol, depth: int | Symbol, axis: int = -1, dtype: Any = "float32") -> Symbol:
        hot, rank = self._node("Equal", indices[..., None], self.arange(depth)), len(indices.shape)
        order = list(range(rank))
        order.insert(axis % (rank + 1), rank)
        return self.transpose(self.astype(hot, dtype), order)

    def transpose(self, x: Symbol, order: Sequence[int]) -> Symbol:
        return x if list(order) == sorted(order) else self._node("Transpose", x, perm=list(order))

    def concatenate(self, arrays: Sequence[Symbol], axis: int) -> Symbol:
        return self._node("Concat", *arrays, axis=axis)

    def split(self, x: Symbol, parts: int, axis: int) -> list[Symbol]:
        return self._graph.nodes("Split", parts, x, axis=axis)

    def take(self, x: Symbol, indices: Symbol) -> Symbol:
        return self._node("Gather", x, indices)

    def tile(self, x: Symbol, repeats: Sequence[int]) -> Symbol:
        return self._node("Tile", x, _integers(repeats))

    def pad(self, x: Symbol, widths: Sequence[Sequence[int]]) -> Symbol:
        return self._node("Pad", x, _integers(widths).T.ravel())

    def clip(self, x: Symbol, lowest: float, highest: float) -> Symbol:
        return self._of_two("Min", self._of_two("Max", x, lowest), highest)

    def square(self, x: Symbol) -> Symbol:
        return x * x

    def sum(self, x: Symbol, axis: int, keepdims: bool = False) -> Symbol:
        return self._node("ReduceSum", x, _integers([axis]), keepdims=keepdims)

    def cumsum(self, x: Symbol, axis: int) -> Symbol:
        return self._node("CumSum", x, _integers(axis))

    def max(self, x: Symbol, axis: int) -> Symbol:
        return self._node("ReduceMax", x, axes=[axis], keepdims=False)

    def softmax(self, x: Symbol) -> Symbol:
        return self._node("Softmax", x, axis=-1)

    def top_k(self, x: Symbol, k: int) -> list[Symbol]:
        return self._graph.nodes("TopK", 2, x, _integers([k]))

    def matmul(self, a: Symbol, b: Symbol, transpose_b: bool = False) -> Symbol:
        rank = len(b.shape)
        return self._node("MatMul", a, self.transpose(b, [*range(rank - 2), rank - 1, rank - 2]) if transpose_b else b)

    def linear(self, x: Symbol, matrix: Symbol | Int8Weight, bias: Symbol | None = None) -> Symbol:
        if isinstance(matrix, Symbol):
            return self._node("Gemm", x, matrix, *([] if bias is None else [bias]), transB=1)
        # ONNX Runtime knows this pattern, and makes one operation of it.
        levels, step, zero = self._graph.nodes("DynamicQuantizeLinear", 3, x)
        sums = self.astype(self._node("MatMulInteger", levels, matrix.values, zero), "float32")
        output = sums * (step * matrix.scales)
        return output if bias is None else output + bias

    def embed(self, table: Symbol | Int8Weight, ids: Symbol, is_vocabulary: bool = False) -> Symbol:
        if isinstance(table, Symbol):
            return self.take(table, ids)
        return self.astype(self.take(table.values, ids), "float32") * self.take(table.scales, ids)[:, None]

    def conv2d(self, x: Symbol, filters: Symbol) -> Symbol:
        channels_first = self._node("Conv", self.transpose(x, [0, 3, 1, 2]), self.transpose(filters, [3, 2, 0, 1]))
        return self.transpose(channels_first, [0, 2, 3, 1])

    def gelu(self, x: Symbol, approximate: bool = False) -> Symbol:
        if approximate:
            return x * (self._node("Tanh", (x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)) + 1) * 0.5
        return x * (self._node("Erf", x / math.sqrt(2)) + 1) * 0.5

    def layer_norm(self, x: Symbol, weight: Symbol, bias: Symbol, epsilon: float) -> Symbol:
        return self._node("LayerNormalization", x, weight, bias, epsilon=float(epsilon))

    def checkpoint(self, x: Symbol) -> Symbol:
        return x
