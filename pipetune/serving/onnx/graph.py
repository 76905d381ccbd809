"""An ONNX graph as it is built, node by node, and its arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipetune.serving.onnx.stored_weights import Place, write_index

OPSET = 17  # the first with LayerNormalization
LARGEST_FILE = 2**31 - 2**24  # of a protocol buffer, less some room for the nodes


def _operator(name: str, *, reverse: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        other = other if isinstance(other, Symbol) else np.asarray(other, self.dtype)
        return self.graph.node(name, *((other, self) if reverse else (self, other)))

    return apply


class Symbol:
    """An array that the graph will compute. A size in `shape` is a number, the name of a free axis, or None."""

    def __init__(self, graph: Graph, name: str, dtype: Any, shape: Sequence[int | str | None]) -> None:
        self.graph, self.name, self.dtype, self.shape = graph, name, np.dtype(dtype), list(shape)

    __add__, __radd__ = _operator("Add"), _operator("Add", reverse=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reverse=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reverse=True)
    __truediv__ = __floordiv__ = _operator("Div")  # only sizes are divided as integers
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __invert__(self) -> Symbol:
        return self.graph.node("Not", self)

    def __getitem__(self, index: Any) -> Symbol:
        """Adds axes, which is the only indexing that the models need."""
        parts = list(index) if isinstance(index, tuple) else [index]
        assert all(part in (None, ..., slice(None)) for part in parts), index
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(self.shape) - parts.count(slice(None)))
        return self.graph.node("Unsqueeze", self, np.array([at for at, part in enumerate(parts) if part is None]))

    @property
    def described(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


class Graph:
    """A node that is asked for twice, as each layer's mask is, is made once."""

    def __init__(self) -> None:
        self.inputs: list[Symbol] = []
        self._nodes: list[onnx.NodeProto] = []
        self._results: dict[object, Any] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._weights: dict[str, np.ndarray] = {}

    def input(self, name: str, shape: Sequence[int | str]) -> Symbol:
        self.inputs.append(Symbol(self, name, np.int64, shape))
        return self.inputs[-1]

    def weight(self, name: str, value: np.ndarray) -> Symbol:
        self._weights[name] = np.ascontiguousarray(value)
        return Symbol(self, name, value.dtype, value.shape)

    def _constant(self, value: np.ndarray) -> Symbol:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._results:
            name = f"constant_{len(self._constants)}"
            self._constants[name] = numpy_helper.from_array(value, name)
            self._results[key] = Symbol(self, name, value.dtype, value.shape)
        return self._results[key]

    def nodes(self, operator: str, count: int, *arguments: Symbol | np.ndarray, **attributes: Any) -> list[Symbol]:
        """Adds an operator and returns its `count` outputs. ONNX itself works out their types and shapes."""
        inputs = [each if isinstance(each, Symbol) else self._constant(each) for each in arguments]
        key = operator, *(each.name for each in inputs), repr(attributes)
        if key not in self._results:
            name = f"{operator}_{len(self._nodes)}"
            outputs = [f"{name}_{index}" for index in range(count)]
            node = helper.make_node(operator, [each.name for each in inputs], outputs, name, **attributes)
            self._nodes.append(node)
            known = {each.name: self._constants[each.name] for each in inputs if each.name in self._constants}
            types = {each.name: each.described.type for each in inputs}
            found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(operator, OPSET), node, types, known)
            self._results[key] = [self._symbol(output, found[output].tensor_type) for output in outputs]
        return self._results[key]

    def node(self, operator: str, *arguments: Symbol | np.ndarray, **attributes: Any) -> Symbol:
        return self.nodes(operator, 1, *arguments, **attributes)[0]

    def _symbol(self, name: str, kind: Any) -> Symbol:
        shape = [size.dim_value or size.dim_param or None for size in kind.shape.dim]
        return Symbol(self, name, helper.tensor_dtype_to_np_dtype(kind.elem_type), shape)

    def _needed_for(self, outputs: Iterable[Symbol]) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """Returns the nodes and constants that the outputs depend on. `shape` makes nodes that often go unread."""
        needed = {symbol.name for symbol in outputs}
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1], [constant for name, constant in self._constants.items() if name in needed]

    def save(self, path: Path, outputs: Mapping[str, Symbol]) -> None:
        """Writes the graph and its index. Weights too large for one file go into a second, as Optimum names it."""
        named = [helper.make_node("Identity", [symbol.name], [name], name) for name, symbol in outputs.items()]
        results = [Symbol(self, name, symbol.dtype, symbol.shape).described for name, symbol in outputs.items()]
        inputs = [symbol.described for symbol in self.inputs]
        nodes, constants = self._needed_for(outputs.values())
        graph = helper.make_graph([*nodes, *named], "pipetune", inputs, results, constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        model.producer_name = "pipetune"
        fits = sum(value.nbytes for value in self._weights.values()) <= LARGEST_FILE
        write_index(path, self._save_together(model, path) if fits else self._save_apart(model, path))

    def _save_together(self, model: onnx.ModelProto, path: Path) -> dict[str, Place]:
        model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in self._weights.items())
        content, places, position = model.SerializeToString(), {}, 0
        path.write_bytes(content)
        for name, value in self._weights.items():  # they are in the file in this order
            places[name] = Place(path.name, content.index(value.tobytes(), position), value.dtype.name, value.shape)
            position = places[name].end
        return places

    def _save_apart(self, model: onnx.ModelProto, path: Path) -> dict[str, Place]:
        places, data = {}, path.with_name(f"{path.name}_data")
        with open(data, "wb") as stream:
            for name, value in self._weights.items():
                places[name] = Place(data.name, stream.tell(), value.dtype.name, value.shape)
                tensor = numpy_helper.from_array(value, name)
                onnx.external_data_helper.set_external_data(tensor, data.name, stream.tell(), value.nbytes)
                stream.write(tensor.raw_data)
                tensor.ClearField("raw_data")
                model.graph.initializer.append(tensor)
        path.write_bytes(model.SerializeToString())
        return places
