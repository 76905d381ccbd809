"""Generates for many sources with an engine's present weights, on each of its host devices at once."""

from __future__ import annotations

import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.model.t5_decoder import Cache, T5Decoder, Weights
from pipetune.model.t5_spec import T5Spec
from pipetune.tasks.text_to_text.search import Search
from pipetune.utilities.errors import TrainingError

_MOST_ROWS, _MOST_SOURCE_TOKENS = 128, 8192  # of a batch, over all beams: each step reads every weight once


def _batches(lengths: Sequence[int], beams: int, lanes: int) -> list[np.ndarray]:
    """Similar lengths together, the longest first, and at least one batch for each lane."""
    order, batches = np.argsort(-np.array(lengths), kind="stable"), []
    most = max(1, min(_MOST_ROWS // beams, -(-len(order) // (2 * lanes))))
    while len(order):
        size = max(1, min(most, _MOST_SOURCE_TOKENS // (beams * lengths[order[0]])))
        batches.append(order[:size])
        order = order[size:]
    return batches


class Generator:
    def __init__(self, spec: T5Spec, max_length: int, beams: int) -> None:
        self._spec, self._max_length, self._beams = spec, max_length, beams
        self._decoder = T5Decoder(spec)

    def _step(self, weights: Weights, cache: Cache, tokens: np.ndarray, count: int) -> tuple[Any, Any, Cache]:
        best, scores, cache = self._decoder.step(weights, cache, tokens, count)
        if np.isnan(scores).any():
            raise TrainingError(
                "The model's outputs are not finite. Train it with a lower "
                "--optimizer-opts.learning-rate.max-learning-rate."
            )
        return best, scores, cache

    def __call__(
        self, engine: Engine, sources: Sequence[np.ndarray], advance: Callable[[int], None]
    ) -> list[list[int]]:
        weights: dict[str, Weights] = {}
        free: queue.SimpleQueue[str] = queue.SimpleQueue()
        for device in engine.host_devices:
            free.put(device)
            if device not in weights:
                with tf.device(device):
                    weights[device] = {
                        name: tf.identity(tf.constant(v, tf.float32)) for name, v in engine.tensors(WEIGHTS)
                    }
        outputs: dict[int, list[int]] = {}

        def generate(rows: np.ndarray) -> None:
            device = free.get()
            try:
                with tf.device(device):
                    step, spec = partial(self._step, weights[device]), self._spec
                    search = Search(step, self._decoder.select, spec.start_id, spec.end_id, self._max_length)
                    cache = self._decoder.start(weights[device], [sources[row] for row in rows])
                    found = (
                        search.greedy(cache, len(rows))
                        if self._beams == 1
                        else search.beam(cache, len(rows), self._beams)
                    )
            finally:
                free.put(device)
            outputs.update(zip(rows.tolist(), found))
            advance(len(rows))

        lanes = len(engine.host_devices)
        with ThreadPoolExecutor(lanes, thread_name_prefix="pipetune-generation") as threads:
            list(threads.map(generate, _batches([len(source) for source in sources], self._beams, lanes)))
        return [outputs[row] for row in range(len(sources))]
