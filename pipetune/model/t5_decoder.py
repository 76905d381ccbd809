"""T5 one token at a time, with a cache of keys and values. It is float32 and runs on one device of the host."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from pipetune.model.block import mask_scores
from pipetune.model.blueprint import BlockSpec
from pipetune.model.kernels import Kernels
from pipetune.model.t5_math import KeysAndValues, T5Math, position_bias
from pipetune.model.t5_spec import T5Spec, t5_blocks

Weights = Mapping[str, tf.Tensor]  # by Hugging Face name


class Cache(NamedTuple):
    """Every tensor has one entry per row along its first axis."""

    source_mask: tf.Tensor
    sources: list[KeysAndValues]  # per decoder block
    earlier: list[KeysAndValues]


class T5Decoder:
    """Weights are arguments, so that one trace serves every validation of a run."""

    def __init__(self, spec: T5Spec) -> None:
        self._spec, self._blocks = spec, t5_blocks(spec)
        weights = {p.name: tf.TensorSpec(p.shape) for block in self._blocks for p in block.parameters.values()}
        ids, count = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32)
        per_block = [(tf.TensorSpec([None, spec.heads, None, spec.head_width]),) * 2] * spec.decoder_blocks
        cache = Cache(tf.TensorSpec([None, 1, 1, None]), per_block, per_block)
        self._start = tf.function(self._encode, autograph=False).get_concrete_function(weights, ids, ids)
        self._step = tf.function(self._decode, autograph=False).get_concrete_function(weights, cache, ids, count)

    def _math(self, weights: Weights, block: BlockSpec) -> T5Math:
        def weight(role: str) -> tf.Tensor:
            return weights[block.parameters[role].name]

        def dense(role: str, x: tf.Tensor) -> tf.Tensor:
            return tf.matmul(x, weight(f"{role}_weight"), transpose_b=True)

        return T5Math(self._spec, weight, dense, Kernels())

    def _of_kind(self, weights: Weights, kind: str | None) -> list[T5Math]:
        return [self._math(weights, block) for block in self._blocks if block.kind == kind]

    def _encode(self, weights: Weights, ids: tf.Tensor, is_real: tf.Tensor) -> Cache:
        (embedding,), (memory,) = self._of_kind(weights, "emb"), self._of_kind(weights, None)
        positions, mask = tf.range(tf.shape(ids)[1]), mask_scores(is_real[:, None] > 0)
        bias = mask + position_bias(
            self._spec, embedding.weight("encoder_bias"), positions, positions, looks_ahead=True
        )
        x = tf.gather(embedding.weight("word"), ids)
        for block in self._of_kind(weights, "enc"):
            x = block.feed_forward(block.self_attention(x, bias)[0])
        x = memory.norm("norm", x)
        sources = [block.keys_and_values("cross", x) for block in self._of_kind(weights, "dec")]
        return Cache(mask, sources, [(keys[:, :, :0], values[:, :, :0]) for keys, values in sources])

    def _decode(self, weights: Weights, cache: Cache, tokens: tf.Tensor, count: tf.Tensor) -> Any:
        (embedding,), (head,) = self._of_kind(weights, "emb"), self._of_kind(weights, "head")
        positions = tf.range(tf.shape(cache.earlier[0][0])[2] + 1)
        bias = position_bias(self._spec, embedding.weight("decoder_bias"), positions[-1:], positions, looks_ahead=False)
        x, seen = tf.ensure_shape(tf.gather(embedding.weight("word"), tokens), [None, 1, None]), []
        for block, source, earlier in zip(self._of_kind(weights, "dec"), cache.sources, cache.earlier):
            x, context = block.self_attention(x, bias, earlier)
            x = block.feed_forward(block.cross_attention(x, source, cache.source_mask))
            seen.append(context)
        best = tf.math.top_k(tf.nn.log_softmax(head.logits(x)[:, 0]), tf.minimum(count, self._spec.vocabulary))
        return best.indices, best.values, seen

    def start(self, weights: Weights, sources: Sequence[np.ndarray]) -> Cache:
        ids, is_real = np.zeros((2, len(sources), max(map(len, sources))), np.int32)
        for row, source in enumerate(sources):
            ids[row, : len(source)], is_real[row, : len(source)] = source, 1
        return self._start(weights, tf.constant(ids), tf.constant(is_real))

    def step(
        self, weights: Weights, cache: Cache, tokens: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, Cache]:
        """Each row's `count` likeliest tokens after `tokens`, their log-probabilities, and the longer cache."""
        best, scores, seen = self._step(weights, cache, tf.constant(tokens[:, None], tf.int32), tf.constant(count))
        return best.numpy(), scores.numpy(), cache._replace(earlier=seen)

    @staticmethod
    def select(cache: Cache, rows: np.ndarray, *, same_sources: bool = False) -> Cache:
        """`same_sources` says that each of `rows` has the source of the row whose place it takes."""
        indices = tf.constant(rows, tf.int32)
        if same_sources:
            return cache._replace(earlier=tf.nest.map_structure(lambda part: tf.gather(part, indices), cache.earlier))
        return tf.nest.map_structure(lambda part: tf.gather(part, indices), cache)
