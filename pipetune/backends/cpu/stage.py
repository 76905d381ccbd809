"""Cuts a model at the stage borders, and runs one stage's blocks over a micro-batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, Mapping, NamedTuple, Sequence

import numpy as np

from pipetune.backends.cpu.autodiff.tape import Entry, TapeOps, Tensor, plain
from pipetune.backends.cpu.gradients import totals_for
from pipetune.backends.plan import Plan
from pipetune.model.blocks import Block, parameters_of, with_backward_pass

Values = Dict[str, np.ndarray]  # what blocks read and write, or its gradients, by name


@dataclass(frozen=True)
class StageGraph:
    """A stage's blocks, and what crosses its borders."""

    blocks: Sequence[Block]
    handed_on: set[str]  # what later stages read, or in the last stage the model's outputs
    # For each block at or above the lowest trained weight, those of its inputs that need gradients.
    differentiated: Mapping[str, set[str]]


def cut_model(plan: Plan) -> list[StageGraph]:
    differentiated = {}
    depending: set[str] = set()
    for block in with_backward_pass(plan.blocks):
        differentiated[block.name] = depending & set(block.inputs)
        depending.update(block.outputs)
    graphs: list[StageGraph] = []
    needed = set(plan.blocks[-1].outputs)
    for index, stage in reversed(list(enumerate(plan.stages))):
        graphs.insert(0, StageGraph(stage, needed, differentiated))
        for block in reversed(stage):
            assert needed >= set(block.outputs), f"Nothing reads some of the outputs of the block {block.name}"
            needed = (needed - set(block.writes)) | set(block.reads)
        needed &= {name for earlier in plan.stages[:index] for block in earlier for name in block.writes}
    return graphs


class _Taped(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    tape: list[Entry]


class Stage:
    """One stage of one replica. It adds its weights' gradients to `totals`."""

    def __init__(self, graph: StageGraph, ops: TapeOps, weights: Mapping[str, np.ndarray], *, recompute: bool) -> None:
        self.graph = graph
        self.ops = ops
        self.totals = totals_for(parameters_of(graph.blocks))
        self._recompute = recompute
        trained = {name: Tensor(weights[name], ops, total) for name, total in self.totals.items()}
        self._weights = {block.name: block.weights_from(weights) for block in graph.blocks}
        self._trained = {block.name: block.weights_from({**weights, **trained}) for block in graph.blocks}
        self._saved: dict[int, list[Any]] = {}

    def begin_update(self) -> None:
        self._saved.clear()
        for total in self.totals.values():
            total.clear()

    def _taped(self, block: Block, arrays: Sequence[np.ndarray]) -> _Taped:
        names = self.graph.differentiated[block.name]
        inputs = [Tensor(x, self.ops) if name in names else x for name, x in zip(block.reads, arrays)]
        tape = self.ops.new_tape()
        return _Taped(inputs, self.ops.run_block(block, self._trained[block.name], inputs, True), tape)

    def forward(
        self, micro_batch: int, received: Values, inputs: Mapping[str, Any], *, keeps_activations: bool = True
    ) -> Values:
        """Returns what the stage hands on."""
        self.ops.begin_micro_batch()
        values = {**inputs, **received}
        saved = self._saved[micro_batch] = []
        for block in self.graph.blocks:
            arrays = [values[name] for name in block.reads]
            has_backward = keeps_activations and block.name in self.graph.differentiated
            if has_backward and not self._recompute:
                saved.append(self._taped(block, arrays))
                outputs = saved[-1].outputs
            else:
                # The seed is among the arrays, so a second pass draws the same dropout masks.
                saved += [arrays] if has_backward else []
                outputs = self.ops.run_block(block, self._weights[block.name], arrays, True)
            values.update(zip(block.writes, map(plain, outputs)))
        return {name: values[name] for name in self.graph.handed_on}

    def backward(self, micro_batch: int, received: Values) -> Values:
        """Returns the gradients of what earlier stages handed on."""
        upstream = dict(received)
        saved = self._saved.pop(micro_batch)
        for block in reversed([block for block in self.graph.blocks if block.name in self.graph.differentiated]):
            inputs, outputs, tape = self._taped(block, saved.pop()) if self._recompute else saved.pop()
            gradients = self.ops.backward(tape, zip(outputs, [upstream.pop(name, None) for name in block.outputs]))
            for name, x in zip(block.inputs, inputs):
                if type(x) is Tensor and x in gradients:
                    upstream[name] = upstream[name] + gradients[x] if name in upstream else gradients[x]
        return upstream
