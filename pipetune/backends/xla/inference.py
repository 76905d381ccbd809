"""Applies the model on the devices of this process alone: micro-batches through the stages, and generation."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from pipetune.backends.engine import Outputs, Runner
from pipetune.backends.xla import step
from pipetune.backends.xla.buffers import Buffers
from pipetune.backends.xla.launcher import Compilation, Launcher, Program
from pipetune.backends.xla.ops import JaxOps
from pipetune.backends.xla.stage import BY_REPLICA, EVERYWHERE, LOCAL, Arrays, Stage, as_entry, own_entry
from pipetune.data_utils.batching.batches import MicroBatch

_LAUNCHES_AHEAD = 2  # for each stage


class Predictor:
    """Gives each replica a micro-batch at a time, and reads the outputs while later ones are computed."""

    def __init__(self, launcher: Launcher, stages: Sequence[Stage]) -> None:
        self._launcher, self._stages = launcher, stages
        self._programs = [self._program(stage) for stage in stages]

    def _program(self, stage: Stage) -> Program:
        def forward(weights: Arrays, arrays: Arrays) -> Arrays:
            return as_entry(stage.forward(weights, own_entry(arrays), training=False))

        mapped = stage.on_each_replica(forward, (stage.weight_specs, BY_REPLICA), BY_REPLICA, stage.local_mesh)
        return Program(self._launcher, "predict", mapped, stage.local_mesh, BY_REPLICA)

    def _inputs(self, batches: Sequence[MicroBatch]) -> dict[str, np.ndarray]:
        spare_replicas = self._stages[0].plan.local_replicas - len(batches)
        return step.stacked([batch.inputs for batch in [*batches, *[batches[0]] * spare_replicas]])

    def compilation(self, weights: Arrays, batch: MicroBatch) -> Compilation:
        """Returns what the first stage must compile for micro-batches like this one."""
        inputs = self._inputs([batch])
        arrays = self._launcher.put_parts(inputs, NamedSharding(self._stages[0].local_mesh, BY_REPLICA))
        return Compilation(self._programs[0], step.shapes_of(inputs), (weights, arrays))

    def _launch(self, weights: Sequence[Arrays], batches: Sequence[MicroBatch]) -> Arrays:
        inputs = self._inputs(batches)
        outputs: Arrays = {}
        for stage, program, stage_weights in zip(self._stages, self._programs, weights):
            arrays = self._launcher.put_parts(inputs, NamedSharding(stage.local_mesh, BY_REPLICA))
            arrays.update({name: self._launcher.move(array, stage.local_mesh) for name, array in outputs.items()})
            outputs = program(step.shapes_of(inputs), stage_weights, arrays)
        self._launcher.start_fetching(outputs)
        return outputs

    def predict(self, weights: Sequence[Arrays], batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        remaining, launched = iter(batches), deque[tuple[list[MicroBatch], Arrays]]()
        while (turn := list(islice(remaining, self._stages[0].plan.local_replicas))) or launched:
            if turn:
                launched.append((turn, self._launch(weights, turn)))
            if not turn or len(launched) > _LAUNCHES_AHEAD * len(self._stages):
                oldest, outputs = launched.popleft()
                on_host = {name: np.asarray(array) for name, array in outputs.items()}
                for replica, batch in enumerate(oldest):
                    yield batch, {name: array[replica] for name, array in on_host.items()}


class MeshRunner(Runner):
    """Splits the rows of its inputs over a mesh. XLA gathers each weight when it is needed, if it is split."""

    compiles_shapes = True

    def __init__(
        self,
        launcher: Launcher,
        mesh: Mesh,
        weights: Arrays,
        buffers: Sequence[Buffers],
        dtype: str,
        programs: dict[Any, Program],
    ) -> None:
        """`weights` are as the stages store them. `programs` outlives the runner, and keeps what it compiles."""
        self._launcher = launcher
        self._mesh = mesh
        self._weights = weights
        self._buffers = buffers
        self.dtype = dtype
        self._programs = programs

    def _spec(self, array: Any) -> Spec:
        return Spec(LOCAL) if array.shape and array.shape[0] % self._mesh.size == 0 else EVERYWHERE

    def _placed(self, array: Any) -> Any:
        if not isinstance(array, (np.ndarray, np.generic)):
            return array
        value = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        return self._launcher.put(value, NamedSharding(self._mesh, self._spec(value)))

    def __call__(self, function: Callable[..., Any], config: Hashable, *inputs: Any) -> Any:
        placed = jax.tree.map(self._placed, inputs)
        leaves, structure = jax.tree.flatten(placed)
        key = function, config, structure, tuple(leaf.shape for leaf in leaves)
        if key not in self._programs:
            ops = JaxOps(is_mixed=self.dtype != "float32")
            stages_buffers = self._buffers  # the program must not keep the runner, and with it the weights

            @jax.jit
            def traced(weights: Arrays, inputs: Any) -> Any:
                for buffers in stages_buffers:
                    weights = buffers.by_weight(weights, jnp.split)
                return function(ops, weights, config, *inputs)

            shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (self._weights, placed))
            outputs = jax.tree.map(self._spec, jax.eval_shape(traced, *shapes))
            self._programs[key] = Program(self._launcher, function.__name__, traced, self._mesh, outputs)
        return self._programs[key]((), self._weights, placed)
