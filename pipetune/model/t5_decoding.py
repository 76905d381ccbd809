"""T5 one token at a time, with a cache of keys and values. These functions are run by an engine's `Runner`."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from pipetune.model.attention import mask_bias
from pipetune.model.families import t5
from pipetune.model.families.t5 import KeysAndValues, T5Config, t5_blocks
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

    source_mask: Array
    sources: Sequence[KeysAndValues]  # per decoder layer
    past: Sequence[KeysAndValues]


def _scopes(ops: Ops, weights: Weights, decoding: Decoding) -> dict[str, Scope[T5Config]]:
    """By the block's name."""
    return {
        block.name: Scope(
            ops, decoding.t5, {role: weights[p.name] for role, p in block.parameters.items()}, decoding.dtype
        )
        for block in t5_blocks(decoding.t5)
    }


def encode(ops: Ops, weights: Weights, decoding: Decoding, ids: Array, is_real: Array) -> Cache:
    """The cache before the first step, for padded sources [rows, length]."""
    config, scopes, positions = decoding.t5, _scopes(ops, weights, decoding), ops.arange(ops.shape(ids)[1])
    mask = mask_bias(ops, is_real[:, None])
    bias = mask + t5.position_bias(scopes["emb"], "encoder", positions, positions)
    x = t5.embed(scopes["emb"], ids)
    for index in range(config.encoder_layers):
        x, _ = t5.self_attention(scopes[f"enc_{index}"], x, bias)
        x = t5.feed_forward(scopes[f"enc_{index}"], x)
    memory = t5.final_norm(scopes["memory"], x)
    sources = [t5.keys_and_values(scopes[f"dec_{index}"], "cross", memory) for index in range(config.decoder_layers)]
    empty = ops.pad(sources[0][0][:, :, :0], [[0, 0], [0, 0], [0, decoding.window], [0, 0]])
    return Cache(mask, sources, [(empty, empty)] * len(sources))


def decode_step(
    ops: Ops, weights: Weights, decoding: Decoding, cache: Cache, tokens: Array, done: Array
) -> tuple[Array, Array, list[KeysAndValues]]:
    """The likeliest tokens after `tokens` [rows], their log-probabilities, and the past after `done` + 1 steps."""
    config, scopes, (past_keys, _) = decoding.t5, _scopes(ops, weights, decoding), cache.past[0]
    places = ops.shape(past_keys)[2]
    positions = ops.arange(places + 1)
    is_filled = mask_bias(ops, (positions >= places - done)[None, None])
    bias = is_filled + t5.position_bias(scopes["emb"], "decoder", positions[-1:], positions)
    x, past = t5.embed(scopes["emb"], tokens[:, None]), []
    for index in range(config.decoder_layers):
        scope = scopes[f"dec_{index}"]
        x, (keys, values) = t5.self_attention(scope, x, bias, cache.past[index])
        x = t5.feed_forward(scope, t5.cross_attention(scope, x, cache.sources[index], cache.source_mask))
        past.append((keys[:, :, 1:], values[:, :, 1:]) if decoding.window else (keys, values))
    log_probabilities = ops.log_softmax(t5.lm_head(scopes["head"], x)[:, 0])
    scores, best = ops.top_k(log_probabilities, min(decoding.candidates, config.vocabulary))
    return best, scores, past


def take_rows(
    ops: Ops, weights: Weights, decoding: Decoding, groups: Sequence[Sequence[Array]], rows: Array
) -> list[tuple[Array, ...]]:
    """Those rows of some parts of a cache."""
    return [tuple(ops.take(array, rows) for array in group) for group in groups]
