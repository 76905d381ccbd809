"""Differentiates a loss that couples an update's examples, by the outputs of all its micro-batches."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu.autodiff.array_ops import ArrayOps
from pipetune.backends.cpu.autodiff.tape import TapeOps, Tensor, plain
from pipetune.backends.cpu.stage import Values
from pipetune.backends.cpu.workers import Workers
from pipetune.backends.engine import UpdateLoss
from pipetune.data_utils.batching.batches import MicroBatch


def _all_slots(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins arrays of [rows, slots, ...] as one of [all slots, ...]."""
    return np.concatenate([array.reshape(-1, *array.shape[2:]) for array in arrays])


def _gathered(arrays: Sequence[np.ndarray], workers: Workers, cluster: Cluster) -> tuple[list[np.ndarray], int]:
    """Returns each array with all the workers' slots, and where this worker's begin."""
    counts = np.zeros(cluster.size)
    counts[cluster.index] = len(arrays[0])
    (counts,) = workers.sum([counts])
    before = int(counts[: cluster.index].sum())
    after = int(counts[cluster.index + 1 :].sum())
    padded = [np.pad(array, [(before, after), *[(0, 0)] * (array.ndim - 1)]) for array in arrays]
    return workers.sum(padded), before


def differentiate(
    loss: UpdateLoss,
    batches: Sequence[MicroBatch],
    outputs: Sequence[Values],
    workers: Workers | None,
    cluster: Cluster,
) -> tuple[dict[str, Any], list[Values]]:
    """Returns the loss's sums, which are the same on every worker, and the gradients of each micro-batch's outputs."""
    names = list(outputs[0])
    arrays = [
        _all_slots([batch.targets for batch in batches]),
        _all_slots([batch.weights for batch in batches]),
        *(_all_slots([batch_outputs[name] for batch_outputs in outputs]) for name in names),
    ]
    start = 0
    if workers:
        arrays, start = _gathered(arrays, workers, cluster)
    targets, weights, *joined = (array[None] for array in arrays)

    ops: Any = TapeOps(ArrayOps())
    tensors = {name: Tensor(array, ops) for name, array in zip(names, joined)}
    tape = ops.new_tape()
    sums = loss(ops, tensors, targets, weights)
    whole: Mapping[Tensor, np.ndarray] = ops.backward(tape, [(sums["loss"], np.float32(1))])

    gradients = []
    for batch, batch_outputs in zip(batches, outputs):
        slots = slice(start, start + batch.weights.size)
        gradients.append({name: whole[tensors[name]][0, slots].reshape(batch_outputs[name].shape) for name in names})
        start = slots.stop
    return {name: plain(value) for name, value in sums.items()}, gradients
