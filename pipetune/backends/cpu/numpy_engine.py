"""Prediction with an encoder by the plain mathematics, where the kernels are not wanted or cannot be compiled."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from pipetune.backends.cpu.blas import blas_limited_to
from pipetune.backends.engine import InferenceEngine, Outputs
from pipetune.data_utils.batching.batches import Batching, MicroBatch
from pipetune.model.blocks import Block, forward
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.weights import Tensors


class NumpyEngine(InferenceEngine):
    """It changes nothing after it is made."""

    is_thread_safe = True

    def __init__(self, blocks: Sequence[Block], weights: Tensors, threads: int = 1) -> None:
        self._blocks = blocks
        self._weights = dict(weights)
        self._threads = threads
        self.batching = Batching()

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        for batch in batches:
            with blas_limited_to(self._threads):
                arrays = forward(NumpyOps(), self._blocks, self._weights, batch.inputs)
            yield batch, {name: arrays[name] for name in self._blocks[-1].outputs}
