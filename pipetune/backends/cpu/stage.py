"""Cuts a functional model at the stage borders, and runs one stage's blocks over a micro-batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping

import tensorflow as tf

from pipetune.backends.cpu.devices import on_device
from pipetune.backends.cpu.gradients import GradientSum
from pipetune.backends.cpu.traced.programs import spec_of
from pipetune.backends.plan import Plan
from pipetune.model.block import Block

if TYPE_CHECKING:
    from pipetune.backends.cpu.fused.encoder import FusedEncoder
    from pipetune.backends.cpu.traced.programs import BlockPrograms

# Tensors of the functional graph, or their gradients, by key: a model input's name, or block/output number.
Values = Dict[str, tf.Tensor]


@dataclass(frozen=True)
class Node:
    programs: BlockPrograms | FusedEncoder
    weights: list[str]  # Hugging Face names, in the order of the programs' arguments
    trainable: list[str]
    inputs: list[str]
    outputs: list[str]
    float_inputs: list[str]
    float_outputs: list[str]


@dataclass(frozen=True)
class StageGraph:
    nodes: list[Node]
    fed: list[str]  # the model inputs that it reads; they come straight from the host
    handed_on: list[str]  # what later stages read, or in the last stage the model's output

    @property
    def weights(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.nodes for name in node.weights))


def cut_model(
    model: Any, variables: Mapping[str, Any], plan: Plan, programs_of: Callable[[Block], Any]
) -> list[StageGraph]:
    keys = {id(tensor): name for name, tensor in model.input.items()}
    names = {id(variable): name for name, variable in variables.items()}

    def node_of(block: Block) -> Node:
        inputs, outputs = tf.nest.flatten(block.input), tf.nest.flatten(block.output)
        keys.update({id(tensor): f"{block.name}/{index}" for index, tensor in enumerate(outputs)})
        trainable = [names[id(variable)] for variable in block.trainable_variables]
        return Node(
            programs_of(block),
            trainable + [names[id(variable)] for variable in block.non_trainable_variables],
            trainable,
            *([keys[id(t)] for t in tensors] for tensors in (inputs, outputs)),
            *([keys[id(t)] for t in tensors if spec_of(t).dtype.is_floating] for tensors in (inputs, outputs)),
        )

    nodes = [[node_of(model.get_layer(block.name)) for block in stage] for stage in plan.stages]
    graphs: list[StageGraph] = []
    needed = {keys[id(model.outputs[0])]}
    for own in reversed(nodes):
        read = {key for node in own for key in node.inputs}
        graphs.insert(0, StageGraph(own, sorted(read & set(model.input)), sorted(needed)))
        needed = (needed | read) - set(model.input) - {key for node in own for key in node.outputs}
    return graphs


class StagePass:
    """One stage of one replica, for the length of one update or prediction. Runs under its device's scope."""

    def __init__(self, graph: StageGraph, device: str, weights: Mapping[str, tf.Tensor], *, recompute: bool) -> None:
        self._graph, self._device, self._recompute = graph, device, recompute
        self._weights = [[on_device(weights[name], device) for name in node.weights] for node in graph.nodes]
        self._saved: dict[int, list[Any]] = {}
        self.gradients = GradientSum()

    def _local(self, tensors: Values) -> Values:
        return {key: on_device(tensor, self._device) for key, tensor in tensors.items()}

    def _gather(self, received: Values, inputs: Mapping[str, Any]) -> Values:
        return self._local({**received, **{name: tf.constant(inputs[name]) for name in self._graph.fed}})

    def infer(self, received: Values, inputs: Mapping[str, Any]) -> Values:
        values = self._gather(received, inputs)
        for node, weights in zip(self._graph.nodes, self._weights):
            values.update(zip(node.outputs, node.programs.infer(*weights, *(values[key] for key in node.inputs))))
        return {key: values[key] for key in self._graph.handed_on}

    def forward(self, micro_batch: int, received: Values, inputs: Mapping[str, Any]) -> Values:
        values = self._gather(received, inputs)
        saved = self._saved[micro_batch] = []
        for node, weights in zip(self._graph.nodes, self._weights):
            arguments = [*weights, *(values[key] for key in node.inputs)]
            outputs, for_backward = node.programs.forward(arguments)
            # The seed is among the arguments, so a second pass draws the same dropout masks.
            saved.append(arguments if self._recompute else for_backward)
            values.update(zip(node.outputs, outputs))
            del for_backward
        return {key: values[key] for key in self._graph.handed_on}

    def backward(self, micro_batch: int, received: Values) -> Values:
        """Adds to `gradients`, and returns the gradients of what earlier stages handed on."""
        upstream = self._local(received)
        saved = self._saved.pop(micro_batch)
        for node in reversed(self._graph.nodes):
            kept: Any = node.programs.forward(saved.pop())[1] if self._recompute else saved.pop()
            of_weights, of_inputs = node.programs.backward(kept, [upstream.pop(key) for key in node.float_outputs])
            self.gradients.add(node.trainable, of_weights)
            del kept, of_weights  # or they would outlast the next block's pass
            for key, gradient in zip(node.float_inputs, of_inputs):
                upstream[key] = upstream[key] + gradient if key in upstream else gradient
        return upstream
