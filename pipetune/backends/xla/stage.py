"""A stage: some blocks on one device of every replica, with their weights and moments."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from pipetune.backends.xla.buffers import Buffers
from pipetune.backends.xla.ops import JaxOps
from pipetune.backends.xla.plan import XlaPlan
from pipetune.model.blocks import DTYPES, Block, parameters_of, run_blocks
from pipetune.model.ops import Array

# A mesh is [process, replica in the process]. Tensors are split over the second axis alone, so that every process
# holds a whole model, and can save it or predict with it by itself.
HOST, LOCAL = "host", "local"
REPLICAS = HOST, LOCAL
EVERYWHERE, BY_REPLICA = Spec(), Spec(REPLICAS)

Arrays = Dict[str, Array]


class State(NamedTuple):
    """What a stage keeps between updates. Its arrays are those that the stage's `Buffers` name."""

    weights: Arrays
    moments: dict[str, Arrays]  # by the moment's name, then the weight's
    counters: Arrays  # every stage has them, and they stay alike


def make_mesh(devices: Sequence[Sequence[Any]]) -> Mesh:
    return Mesh(np.array(devices), REPLICAS, axis_types=(jax.sharding.AxisType.Auto,) * 2)


def split(shape: Sequence[int], parts: int) -> Spec:
    """Over the first axis that divides evenly, if there is one."""
    axes = [axis for axis, size in enumerate(shape) if parts > 1 and size % parts == 0]
    return Spec(*[None] * axes[0], LOCAL) if axes else EVERYWHERE


def _split_axis(spec: Spec) -> int | None:
    return len(spec) - 1 if len(spec) else None


@lru_cache(maxsize=256)
def _block_function(twin: _Twin, ops: JaxOps, precision: str, training: bool, recomputes: bool) -> Callable[..., Any]:
    """Equal blocks share it, and so are traced, differentiated and lowered once."""

    def apply(weights: Arrays, arrays: Sequence[Array]) -> list[Array]:
        whole = dict(weights)
        for role, axis in twin.split_axes:
            # Its transpose sums the gradient over these replicas, and leaves each with its own part.
            whole[role] = lax.all_gather(weights[role], LOCAL, axis=axis, tiled=True)
        return twin.block.apply(ops, whole, arrays, DTYPES[precision][1], training)

    return jax.jit(jax.checkpoint(apply) if recomputes else apply)


class _Twin:
    """A block, as a key that is equal for all blocks that compute the same from their arguments."""

    def __init__(self, block: Block, split_axes: tuple[tuple[str, int], ...]) -> None:
        self.block, self.split_axes = block, split_axes
        used = tuple(role for role, parameter in block.parameters.items() if parameter.has_effect)
        self._key = block.function, block.config, used, len(block.outputs), block.seeds, split_axes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Twin) and self._key == other._key


def _handed_on(plan: XlaPlan, stage: int) -> list[str]:
    """The activations that enter a stage: those that an earlier one writes, and this or a later one reads."""
    written = {name for blocks in plan.stages[:stage] for block in blocks for name in block.outputs}
    needed: dict[str, None] = {}
    for block in (block for blocks in plan.stages[stage:] for block in blocks):
        needed.update(dict.fromkeys(name for name in block.inputs if name in written))
        written -= set(block.outputs)
    return list(needed)


class Stage:
    """Says where a stage's tensors live, and computes one replica's part of a pass."""

    def __init__(self, plan: XlaPlan, index: int, devices: Sequence[Sequence[Any]], process: int) -> None:
        self.plan, self.index, self.blocks = plan, index, plan.stages[index]
        own_devices = [
            replica_devices[plan.device_mapping[index] :: plan.devices_per_replica] for replica_devices in devices
        ]
        self.mesh, self.local_mesh = make_mesh(own_devices), make_mesh([own_devices[process]])
        self.ops = JaxOps(is_mixed=plan.precision != "float32")
        self.is_last = index == len(plan.stages) - 1
        self.outputs = list(self.blocks[-1].outputs) if self.is_last else _handed_on(plan, index + 1)

        earlier = [block for blocks in plan.stages[:index] for block in blocks]
        self._first_seed = sum(block.seeds for block in earlier)
        # A weight that several stages use belongs to the first. The others borrow a copy for each update.
        lent = {parameter.name for parameter in parameters_of(earlier)}
        later = [block for blocks in plan.stages[index + 1 :] for block in blocks]
        shared = lent | {parameter.name for parameter in parameters_of(later)}
        used = {parameter.name: parameter for parameter in parameters_of(self.blocks)}
        self.weight_names = [name for name in used if name not in lent]
        self.buffers = Buffers(used, kept_apart=shared, prefix=f"vectors_{index}")
        self.parameters = self.buffers.stored
        self.owned = {name: parameter for name, parameter in self.parameters.items() if name not in lent}
        self.trainable = [name for name, parameter in self.parameters.items() if parameter.trainable]

        whole = dict.fromkeys(self.parameters, EVERYWHERE)
        parts = dict(whole)
        for name, parameter in self.parameters.items():
            if not self.buffers.is_buffer(name):
                parts[name] = split(parameter.shape, plan.local_replicas)
        self.weight_specs = parts if plan.sharding == "all" else whole
        self.moment_specs = whole if plan.sharding == "none" else parts  # and those of the summed gradients

    def placed(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def gradient_specs(self) -> dict[str, Spec]:
        return {name: self.moment_specs[name] for name in self.trainable}

    def state_specs(self, moment_names: Sequence[str]) -> State:
        moments = {name: self.moment_specs[name] for name in self.trainable if name in self.owned}
        weights = {name: self.weight_specs[name] for name in self.owned}
        return State(weights, dict.fromkeys(moment_names, moments), EVERYWHERE)

    def on_each_replica(self, function: Callable[..., Any], inputs: Any, outputs: Any, mesh: Mesh | None = None) -> Any:
        """`function` sees one device's part of each array. Replicas exchange nothing unless it says so."""
        return jax.shard_map(function, mesh=mesh or self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _arithmetic(self, block: Block) -> tuple[JaxOps, str]:
        """Returns the operations and the precision that a block is applied with."""
        if not self.plan.has_float32_residuals:
            return self.ops, self.plan.precision
        half = DTYPES[self.plan.precision][1]
        return replace(self.ops, autocast=half if block.is_layer else None), "float32"

    def forward(self, weights: Mapping[str, Array], arrays: Mapping[str, Array], *, training: bool) -> Arrays:
        """The `outputs`, from a micro-batch's inputs and the activations that enter the stage."""
        by_name = self.buffers.by_weight(weights, jnp.split)
        recomputes = training and self.plan.recomputation

        def call(block: Block, arguments: list[Array]) -> Sequence[Array]:
            used = {role: parameter.name for role, parameter in block.parameters.items() if parameter.has_effect}
            axes = [(role, _split_axis(self.weight_specs.get(name, EVERYWHERE))) for role, name in used.items()]
            twin = _Twin(block, tuple((role, axis) for role, axis in axes if axis is not None))
            ops, precision = self._arithmetic(block)
            function = _block_function(twin, ops, precision, training, recomputes)
            return function({role: by_name[name] for role, name in used.items()}, arguments)

        seed = arrays["seed"] + np.array([[0, self._first_seed]], np.int32)
        results = run_blocks(self.blocks, {**arrays, "seed": seed}, call)
        return {name: results[name] for name in self.outputs}

    def sum_over_replicas(self, gradients: Mapping[str, Array]) -> Arrays:
        """From one replica's gradients, its part of their sums as `gradient_specs` lays them out."""
        sums = {}
        for name, gradient in gradients.items():
            axis = _split_axis(self.moment_specs[name])
            if axis is None:
                gradient = lax.psum(gradient, LOCAL)
            elif self.plan.sharding != "all":  # there, the backward pass has done it
                gradient = lax.psum_scatter(gradient, LOCAL, scatter_dimension=axis, tiled=True)
            sums[name] = lax.psum(gradient, HOST) if self.plan.hosts > 1 else gradient
        return sums


def own_entry(arrays: Any) -> Any:
    """Under `BY_REPLICA`, a device sees arrays with a first axis of 1."""
    return jax.tree.map(lambda array: array[0], arrays)


def as_entry(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array[None], arrays)
