"""T5 one token at a time, with a cache of keys and values. These functions are run by an engine's `Runner`."""

from __future__ import annotations

import functools
from typing import Mapping, NamedTuple, Sequence

from pipetune.model.attention import Relative
from pipetune.model.families import t5
from pipetune.model.families.t5 import KeysAndValues, Seeing, T5Config, t5_blocks
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import Scope

Weights = Mapping[str, Array]  # by Hugging Face's names


class Decoding(NamedTuple):
    """The config of these functions."""

    t5: T5Config
    dtype: str = "float32"  # of the arithmetic
    # With a window, the past always has that many places and fills from the right, so that every step has the same
    # shapes. Without one, it grows.
    window: int = 0
    candidates: int = 1  # how many of the likeliest tokens a step returns


class Cache(NamedTuple):
    """What decoding keeps between steps. Every array has one entry per row along its first axis."""

    source_segments: Array  # 1 for a token, and 0 for padding
    sources: Sequence[KeysAndValues]  # per decoder layer
    past: Sequence[KeysAndValues]


_blocks = functools.lru_cache(maxsize=8)(t5_blocks)


def _scopes(ops: Ops, weights: Weights, decoding: Decoding) -> dict[str, Scope[T5Config]]:
    """Returns each block's `Scope`, by the block's name."""
    return {
        block.name: Scope(
            ops, decoding.t5, {role: weights[p.name] for role, p in block.parameters.items()}, decoding.dtype
        )
        for block in _blocks(decoding.t5)
    }


def encode(ops: Ops, weights: Weights, decoding: Decoding, ids: Array, is_real: Array) -> Cache:
    """The cache before the first step, for padded sources [rows, length]."""
    config = decoding.t5
    scopes = _scopes(ops, weights, decoding)
    length = ops.shape(ids)[1]
    segments = ops.astype(is_real, "int32")
    bias = t5.position_bias(scopes["emb"], "encoder", length, length)
    x = t5.embed(scopes["emb"], ids)
    for index in range(config.encoder_layers):
        x = t5.encoder_layer(scopes[f"enc_{index}"], x, bias, segments)
    memory = t5.final_norm(scopes["memory"], x)
    sources = [t5.keys_and_values(scopes[f"dec_{index}"], "cross", memory) for index in range(config.decoder_layers)]
    empty = ops.pad(sources[0][0][:, :0], [[0, 0], [0, decoding.window], [0, 0]])
    return Cache(segments, sources, [(empty, empty)] * len(sources))


def decode_step(
    ops: Ops, weights: Weights, decoding: Decoding, cache: Cache, tokens: Array, done: Array
) -> tuple[Array, Array, list[KeysAndValues]]:
    """The likeliest tokens after `tokens` [rows], their log-probabilities, and the past after `done` + 1 steps."""
    config = decoding.t5
    scopes = _scopes(ops, weights, decoding)
    places = ops.shape(cache.past[0][0])[1]
    segments = ops.zeros_like(tokens)[:, None] + 1
    filled = segments * ops.astype(ops.arange(places + 1) >= places - done, "int32")[None]
    bias = t5.position_bias(scopes["emb"], "decoder", 1, places + 1)
    to_past = Seeing(segments, filled, Relative(t5.buckets_of(config, "decoder"), bias))
    to_source = Seeing(segments, cache.source_segments)
    x = t5.embed(scopes["emb"], tokens[:, None])
    past = []
    for index in range(config.decoder_layers):
        scope = scopes[f"dec_{index}"]
        x, (keys, values) = t5.self_attention(scope, x, to_past, cache.past[index])
        x = t5.feed_forward(scope, t5.cross_attention(scope, x, cache.sources[index], to_source))
        past.append((keys[:, 1:], values[:, 1:]) if decoding.window else (keys, values))
    log_probabilities = ops.log_softmax(t5.lm_head(scopes["head"], x)[:, 0])
    scores, best = ops.top_k(log_probabilities, min(decoding.candidates, config.vocabulary))
    return best, scores, past


def take_rows(
    ops: Ops, weights: Weights, decoding: Decoding, groups: Sequence[Sequence[Array]], rows: Array
) -> list[tuple[Array, ...]]:
    """Returns the given rows of some parts of a cache."""
    return [tuple(ops.take(array, rows) for array in group) for group in groups]
