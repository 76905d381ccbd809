"""Turns a block into graph functions for its forward and backward passes.

Weights are arguments, so all blocks with the same settings share one trace and one compilation, on every replica.
"""

from __future__ import annotations

import functools
import threading
import weakref
from itertools import chain
from typing import Any, Callable, Hashable, Iterable, Sequence, TypeVar

import tensorflow as tf
from tensorflow.python.eager import context, execute

from pipetune.model.block import Block

_SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")
_MOST_KEPT = 200


class Program:
    """A traced function from a flat list of tensors to another, called without `tf.function`'s checks."""

    def __init__(self, function: Callable[..., Sequence[tf.Tensor]], like: Sequence[Any], *, xla: bool) -> None:
        """`like` holds a spec or a variable for each argument. Pass a variable's `handle` when calling."""
        self.concrete = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*like)
        self._captures = self.concrete.captured_inputs
        self._name, self._outputs = self.concrete.inference_fn.name, len(self.concrete.outputs)
        # Keep the default executor: the single-threaded one deadlocks when more stages run than the pool has threads.
        self._attributes = tuple(chain(*context.context().function_call_options.as_attrs().items()))

    def __call__(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        inputs = [*tensors, *self._captures]
        return execute.execute(self._name.decode(), self._outputs, inputs, self._attributes, context.context()) or []


def spec_of(tensor: Any) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _ancestors(tensors: Iterable[tf.Tensor], is_given: Callable[[tf.Tensor], bool]) -> set[tf.Operation]:
    """The operations that compute `tensors` from the given ones."""
    found: set[tf.Operation] = set()
    todo = list(tensors)
    while todo:
        tensor = todo.pop()
        if tensor.op not in found and not is_given(tensor):
            found.add(tensor.op)
            todo += tensor.op.inputs
    return found


def _extract(feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor], *, xla: bool) -> Program:
    """The part of a graph between `feeds` and `fetches`, as a program of its own."""
    names = [tensor.name for tensor in feeds]
    needed = _ancestors(fetches, lambda tensor: tensor.name in names)
    part = tf.compat.v1.GraphDef(versions=fetches[0].graph.graph_def_versions)
    part.node.extend(op.node_def for op in fetches[0].graph.get_operations() if op in needed)
    for node in part.node:
        node.attr.pop("_class", None)  # colocation, perhaps with a node of the other part; a program has one device
    read = {tensor.name for op in needed for tensor in op.inputs}

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(names, tensors))
        wanted = [tensor.name for tensor in fetches if tensor.name not in values]
        inputs = {name: tensor for name, tensor in values.items() if name in read}
        values.update(zip(wanted, tf.graph_util.import_graph_def(part, inputs, wanted, name="part")))
        return [values[tensor.name] for tensor in fetches]

    return Program(run, [spec_of(tensor) for tensor in feeds], xla=xla)


_Made = TypeVar("_Made")
_made: dict[Hashable, Any] = {}
_making = threading.RLock()


def once(key: Hashable, make: Callable[[], _Made]) -> _Made:
    """Programs hold no weights, so the most recent ones serve later runs of this process too."""
    with _making:
        _made[key] = _made.pop(key) if key in _made else make()
        if len(_made) > _MOST_KEPT:
            del _made[next(iter(_made))]
        return _made[key]


class BlockPrograms:
    """Arguments are the block's trainable weights, its frozen weights and its inputs, in that order."""

    def __init__(self, block: Block, *, xla: bool) -> None:
        self._xla = xla
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()  # any of them will do for a trace
        self._trainable, self._frozen = len(block.trainable_variables), len(block.non_trainable_variables)
        tensors = [*block.trainable_variables, *block.non_trainable_variables, *tf.nest.flatten(block.input)]
        self._argument_specs = [spec_of(tensor) for tensor in tensors]
        self._upstream_specs = [spec for spec in map(spec_of, tf.nest.flatten(block.output)) if spec.dtype.is_floating]

    @classmethod
    def of(cls, block: Block, *, xla: bool) -> BlockPrograms:
        key = block.program_key, tuple(map(spec_of, tf.nest.flatten(block.input))), xla
        programs = once(key, lambda: cls(block, xla=xla))
        programs._blocks.add(block)
        return programs

    def _call_block(self, arguments: Sequence[tf.Tensor], *, training: bool) -> list[tf.Tensor]:
        weights = self._trainable + self._frozen
        outputs, _ = next(iter(self._blocks)).stateless_call(
            arguments[: self._trainable],
            arguments[self._trainable : weights],
            list(arguments[weights:]),
            training=training,
        )
        return tf.nest.flatten(outputs)

    @functools.cached_property
    def infer(self) -> Program:
        return Program(lambda *tensors: self._call_block(tensors, training=False), self._argument_specs, xla=self._xla)

    def prepare_inference(self) -> None:
        self.infer  # noqa: B018 - traced here, once, and not by several stages at a time

    def prepare_training(self) -> None:
        """Traces both passes as one graph, and cuts it where the backward pass reads from the forward one."""
        if hasattr(self, "_forward"):
            return
        count = len(self._argument_specs)
        traced: dict[str, Any] = {}

        def both_passes(*tensors: tf.Tensor) -> None:
            arguments, upstream = tensors[:count], tensors[count:]
            inputs = [t for t in arguments[self._trainable + self._frozen :] if t.dtype.is_floating]
            sources = [*arguments[: self._trainable], *inputs]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = self._call_block(arguments, training=True)
            targets = [tensor for tensor in outputs if tensor.dtype.is_floating]
            gradients = tape.gradient(targets, sources, list(upstream), tf.UnconnectedGradients.ZERO)
            self._is_sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in gradients[: self._trainable]]
            results = []
            for gradient, is_sparse in zip(gradients, self._is_sparse):  # sums of gradients are always float32
                values = tf.cast(gradient.values if is_sparse else gradient, tf.float32)
                results += [values, gradient.indices] if is_sparse else [values]
            results += [tf.convert_to_tensor(gradient) for gradient in gradients[self._trainable :]]
            traced.update(arguments=arguments, upstream=upstream, outputs=outputs, results=results)

        whole = tf.function(both_passes, autograph=False).get_concrete_function(
            *self._argument_specs, *self._upstream_specs
        )
        self._cut(whole.graph, **traced)

    def _cut(
        self,
        graph: tf.Graph,
        arguments: Sequence[tf.Tensor],
        upstream: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
        results: Sequence[tf.Tensor],
    ) -> None:
        argument_index = {tensor.name: index for index, tensor in enumerate(arguments)}
        for_outputs = _ancestors(outputs, lambda tensor: False)
        # Constants are left out, so that each half gets its own and XLA sees them as constants. Reading a shape
        # counts as forward work, so that no tensor is kept for its shape alone.
        forward = {tensor.op for tensor in arguments}
        for op in graph.get_operations():
            if (op in for_outputs or op.type in _SHAPE_READERS) and any(t.op in forward for t in op.inputs):
                forward.add(op)
        backward = _ancestors(results, lambda tensor: tensor.op in forward)
        ordered = [tensor for op in graph.get_operations() if op in backward for tensor in op.inputs]
        crossing = {tensor.name: tensor for tensor in (*ordered, *results) if tensor.op in forward}
        reread = [tensor for name, tensor in crossing.items() if name in argument_index]
        kept = [tensor for name, tensor in crossing.items() if name not in argument_index]
        self._reread = [argument_index[tensor.name] for tensor in reread]
        self._outputs = len(outputs)
        self._backward = _extract([*reread, *kept, *upstream], results, xla=self._xla)
        self._forward = _extract(arguments, [*outputs, *kept], xla=self._xla)

    def sparse_among(self, trainable: Sequence[str]) -> set[str]:
        """Those of the block's trainable weights whose gradients are rows of a table."""
        return {name for name, is_sparse in zip(trainable, self._is_sparse) if is_sparse}

    def forward(self, arguments: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The outputs, and what `backward` needs."""
        results = self._forward(*arguments)
        return results[: self._outputs], [*(arguments[index] for index in self._reread), *results[self._outputs :]]

    def backward(self, saved: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]) -> tuple[list[Any], list[tf.Tensor]]:
        """The gradients of the trainable weights, (rows, indices) for a table, and those of the float inputs."""
        results = iter(self._backward(*saved, *upstream))
        of_weights = [(next(results), next(results)) if sparse else next(results) for sparse in self._is_sparse]
        return of_weights, list(results)
