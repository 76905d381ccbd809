"""Ranks a model's matrices by how much int8 disturbs their outputs, from one forward pass in float32."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine, Outputs
from pipetune.data_utils.batching.batches import MicroBatch
from pipetune.model.blocks import Block, forward, parameters_of
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.quantised import Quantised
from pipetune.model.weights import Tensors

_MEASURED_BATCHES = 2
_INPUT_STEPS = 255
_TINY = 1e-12


def layer_matrices(blocks: Sequence[Block]) -> list[str]:
    """Returns the names of the matrices that can be stored in int8. The rest is small, and a head is sensitive."""
    layers = [block for block in blocks if block.kind == "hid"]
    return [parameter.name for parameter in parameters_of(layers) if parameter.kind == "matrix"]


class BatchRecorder(InferenceEngine):
    """Passes micro-batches on to an engine, and keeps a few of the smallest."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self.batching = engine.batching
        self.batches: list[MicroBatch] = []

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        for batch, outputs in self._engine.predict(batches):
            self.batches = sorted([*self.batches, batch], key=lambda kept: kept.computed_tokens)[:_MEASURED_BATCHES]
            yield batch, outputs


def _relative_error(x: np.ndarray, matrix: np.ndarray, exact: np.ndarray) -> float:
    """Returns the typical token's error, beside how far its output is from the typical one: what tells texts apart.

    The inputs are rounded with one scale for all tokens, as ONNX Runtime does. Pipetune's kernels are finer.
    """
    step = (x.max(initial=0) - x.min(initial=0)) / _INPUT_STEPS + _TINY
    quantised = Quantised.of(matrix)
    rounded = (np.rint(x / step) * step) @ quantised.values.T * quantised.scales
    error = np.linalg.norm(rounded - exact, axis=1).mean()
    spread = np.median(np.linalg.norm(exact - np.median(exact, axis=0), axis=1))
    return float(error / (spread + _TINY))


class _MeasuringOps(NumpyOps):
    """Computes in float32, and adds up what int8 would have done to each of some matrices."""

    def __init__(self, matrices: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._names = {id(matrix): name for name, matrix in matrices.items()}
        self.errors: dict[str, float] = dict.fromkeys(matrices, 0)

    def linear(self, x: np.ndarray, matrix: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        exact = x @ matrix.T
        if id(matrix) in self._names:
            self.errors[self._names[id(matrix)]] += _relative_error(x, matrix, exact)
        return exact if bias is None else exact + bias


def most_sensitive_first(blocks: Sequence[Block], tensors: Tensors, batches: Sequence[MicroBatch]) -> list[str]:
    """Returns `layer_matrices`, in the order in which they are worth keeping in float32."""
    weights = {name: np.asarray(value, np.float32) for name, value in tensors}
    ops = _MeasuringOps({name: weights[name] for name in layer_matrices(blocks)})
    for batch in batches:
        forward(ops, blocks, weights, batch.inputs)
    return sorted(ops.errors, key=lambda name: -ops.errors[name])
