"""What the two ways of making an update share: its inputs, its results, and the loss."""

from __future__ import annotations

from typing import Any, Hashable, Mapping, NamedTuple, Protocol, Sequence

import jax.numpy as jnp
import numpy as np

from pipetune.backends.engine import LossFunction, sum_names
from pipetune.backends.xla.launcher import Compilation
from pipetune.backends.xla.ops import JaxOps
from pipetune.backends.xla.stage import Arrays, State
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch
from pipetune.model.ops import Array
from pipetune.optimization.outfeed import LOSS_SUMS

# An update hands them to the host as one vector, which goes on with the details of the loss.
FIGURES = ("grad_norm", "loss_scale", *LOSS_SUMS)
_TARGETS, _LOSS_WEIGHTS = "loss/targets", "loss/weights"  # beside the inputs, whose names have no slash


class Loaded(NamedTuple):
    """An update's micro-batches and learning rate, on the devices."""

    key: Hashable  # equal for updates of equal shapes
    batches: Any
    rate: Any


class Step(Protocol):
    """Launches the programs of an update. No call waits for the devices."""

    def load(self, micro_batches: ByReplica, rate: float) -> Loaded:
        """Called on the input thread. Each replica has the same number of micro-batches, all of one shape."""

    def compilations(self, states: Sequence[State], updates: Sequence[Loaded]) -> list[Compilation]:
        """Returns what can be compiled for those updates ahead of their launch."""
        return []

    def update(self, states: Sequence[State], loaded: Loaded) -> tuple[list[State], Array]:
        """The next states, which take over the memory of these, and the `FIGURES`."""

    def gradients(self, states: Sequence[State], loaded: Loaded) -> tuple[Arrays, Array]:
        """The summed gradients, times the loss scale, and the `FIGURES`."""


def arrays_of(batch: MicroBatch) -> dict[str, np.ndarray]:
    return {**batch.inputs, _TARGETS: batch.targets, _LOSS_WEIGHTS: batch.weights}


def labels_of(arrays: Arrays) -> Arrays:
    """Returns those of a micro-batch's arrays that the loss reads."""
    return {name: arrays[name] for name in (_TARGETS, _LOSS_WEIGHTS)}


def stacked(entries: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([entry[name] for entry in entries]) for name in entries[0]}


def shapes_of(arrays: Mapping[str, Array]) -> Hashable:
    return tuple(array.shape for array in arrays.values())


def loss_sums(loss: LossFunction, outputs: Arrays, batch: Arrays) -> Array:
    """Those of one micro-batch, as a vector."""
    sums = loss(JaxOps(), outputs, batch[_TARGETS], batch[_LOSS_WEIGHTS])
    return jnp.stack([sums[name] for name in sum_names(loss)])


def figures(sums: Array, norm: Array, loss_scale: Array) -> Array:
    return jnp.concatenate([jnp.stack([norm, loss_scale]), sums])
