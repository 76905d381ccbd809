"""Differentiates a loss that couples an update's examples, by the outputs of all its replicas and micro-batches."""

from __future__ import annotations

import jax
from jax import lax

from pipetune.backends.engine import LossFunction
from pipetune.backends.xla import step
from pipetune.backends.xla.stage import REPLICAS, Arrays
from pipetune.model.ops import Array


def _all_slots(array: Array) -> Array:
    """Joins every replica's [micro-batches, rows, slots, ...] as one row, [1, all slots, ...]."""
    return lax.all_gather(array, REPLICAS).reshape(1, -1, *array.shape[3:])


def output_gradients(loss: LossFunction, outputs: Arrays, batches: Arrays, loss_scale: Array) -> tuple[Arrays, Array]:
    """Runs on each replica, whose arrays have an entry for each of its micro-batches.

    It returns the scaled gradients of that replica's outputs, and the loss's sums. Only the first replica gets those,
    since they are then added up over the replicas.
    """
    labels = jax.tree.map(_all_slots, step.labels_of(batches))

    def scaled_loss(joined: Arrays) -> tuple[Array, Array]:
        sums = step.loss_sums(loss, joined, labels)
        return sums[0] * loss_scale, sums

    gradients, sums = jax.grad(scaled_loss, has_aux=True)(jax.tree.map(_all_slots, outputs))
    replica = lax.axis_index(REPLICAS)
    replica_gradients = {name: gradients[name].reshape(-1, *output.shape)[replica] for name, output in outputs.items()}
    return replica_gradients, sums * (replica == 0)
