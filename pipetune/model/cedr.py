"""The CEDR rankers (MacAvaney et al. 2019) over packed rows. Their heads are float32 in every precision.

A candidate is one or more chunks, each a segment. Beside the encoder's inputs there are two lists of positions, which
count through all tokens of the micro-batch and are -1 where there is no token:
    queries [rows, slots x Q]: for each chunk, the query's tokens in its candidate's first chunk;
    documents [rows, slots x D]: for each first chunk, the document's tokens through all chunks.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, NamedTuple

from pipetune.model.blocks import Block, Parameter, dense_parameters
from pipetune.model.encoder import encoder_blocks, mean_over_groups
from pipetune.model.families.base import EncoderConfig
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import Scope, flatten, unflatten

KERNEL_MEANS = (-0.9, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
KERNEL_WIDTHS = (0.1,) * 10 + (0.001,)
_NARROWEST_KERNEL = 5e-4  # a width of 0.001 that is trained at a learning rate of 0.001 would otherwise reach zero
BINS = 11
NGRAMS, FILTERS, BEST_MATCHES = (1, 2, 3), 32, 2
_PACRR_WIDTH, _DRMM_WIDTH = 32, 5


class _Config(NamedTuple):
    query_length: int  # Q
    score: Callable[..., Array]  # one of the three heads below


def _take_tokens(ops: Ops, tokens: Array, positions: Array) -> Array:
    """[tokens, width] -> [*positions.shape, width], with zeros at -1."""
    return ops.take(tokens, ops.maximum(positions, 0)) * ops.astype(positions >= 0, "float32")[..., None]


def _similarity(scope: Scope[_Config], hidden: Array, segments: Array, queries: Array) -> Array:
    """[rows, length, Q]: the cosine of each token with each token of its own query."""
    ops, query_length = scope.ops, scope.config.query_length
    x = ops.astype(hidden, "float32")
    # The small term inside the root keeps the gradient finite for a state of zeros.
    unit = x / (ops.sqrt(ops.sum(ops.square(x), 2, keepdims=True) + 1e-20) + 1e-9)
    slots = ops.shape(queries)[1] // query_length
    with_every_query = ops.matmul(unit, _take_tokens(ops, flatten(ops, unit), queries), transpose_b=True)
    by_slot = ops.reshape(with_every_query, [*ops.shape(segments), slots, query_length])
    return ops.sum(by_slot * ops.one_hot(segments - 1, slots)[..., None], 2)


def _mean_first_token(scope: Scope[_Config], hidden: Array, slots: Array, groups: Array) -> Array:
    """[rows, slots, width]: at each first chunk, the mean of the first token's state over the candidate's chunks."""
    ops = scope.ops
    first_tokens = ops.matmul(ops.one_hot(slots, ops.shape(hidden)[1]), ops.astype(hidden, "float32"))
    return unflatten(ops, mean_over_groups(ops, flatten(ops, first_tokens), groups), slots)


def _head(scope: Scope[_Config], pooled: Array, queries: Array, documents: Array, *similarities: Array) -> Array:
    """Scores [rows, slots, 1]."""
    ops, query_length = scope.ops, scope.config.query_length
    queries = ops.reshape(queries, [-1, query_length])
    documents = ops.reshape(documents, [ops.shape(queries)[0], -1])
    picked = _take_tokens(ops, flatten(ops, ops.concatenate(similarities, 2)), documents)
    by_state = ops.reshape(picked, [*ops.shape(documents), len(similarities), query_length])
    similarity = ops.transpose(by_state, [0, 3, 1, 2])  # [candidates, Q, D, states]
    is_query = ops.astype(queries >= 0, "float32")  # [candidates, Q]
    is_document = ops.astype(documents >= 0, "float32")  # [candidates, D]
    return unflatten(ops, scope.config.score(scope, similarity, is_query, is_document, flatten(ops, pooled)), pooled)


def _sum_over_document(ops: Ops, values: Array, is_document: Array) -> Array:
    """[candidates, Q, D, kinds, states] -> [candidates, Q, kinds x states]"""
    *leading, kinds, states = ops.shape(values)
    return ops.sum(ops.reshape(values, [*leading, kinds * states]) * is_document[:, None, :, None], 2)


def _knrm(scope: Scope[_Config], similarity: Array, is_query: Array, is_document: Array, pooled: Array) -> Array:
    ops = scope.ops
    means, widths = (scope.weight(role, "float32")[:, None] for role in ("means", "widths"))
    distances = (similarity[:, :, :, None] - means) / ops.maximum(ops.abs(widths), _NARROWEST_KERNEL)
    soft_counts = _sum_over_document(ops, ops.exp(-0.5 * ops.square(distances)), is_document)
    features = ops.sum(ops.log(soft_counts + 1e-6) * is_query[..., None], 1)
    return scope.dense("score", ops.concatenate([features, pooled], 1))


def _drmm(scope: Scope[_Config], similarity: Array, is_query: Array, is_document: Array, pooled: Array) -> Array:
    ops, query_length = scope.ops, scope.config.query_length
    bins = ops.clip(ops.astype((similarity + 1.000001) * ((BINS - 1) / 2), "int32"), 0, BINS - 1)
    counts = _sum_over_document(ops, ops.one_hot(bins, BINS, axis=3), is_document)
    features = ops.concatenate([ops.log(counts + 1e-5), ops.tile(pooled[:, None], [1, query_length, 1])], 2)
    per_token = scope.dense("score", ops.relu(scope.dense("first", flatten(ops, features))))
    return ops.sum(ops.reshape(per_token, [-1, query_length]) * is_query, 1, keepdims=True)


def _pacrr(scope: Scope[_Config], similarity: Array, is_query: Array, is_document: Array, pooled: Array) -> Array:
    ops, best = scope.ops, []
    for size in NGRAMS:
        padded = ops.pad(similarity, [[0, 0], [0, size - 1], [0, size - 1], [0, 0]])
        filters = ops.transpose(scope.weight(f"ngram_{size}_weight", "float32"), [2, 3, 1, 0])
        responses = ops.conv2d(padded, filters) + scope.weight(f"ngram_{size}_bias", "float32")
        # No match is below zero, so padding that is set to zero never displaces one.
        matches = ops.relu(ops.max(responses, 3)) * is_query[:, :, None] * is_document[:, None]
        best.append(ops.top_k(matches, BEST_MATCHES)[0])
    features = ops.reshape(ops.concatenate(best, 2), [-1, scope.config.query_length * len(NGRAMS) * BEST_MATCHES])
    x = ops.relu(scope.dense("first", ops.concatenate([features, pooled], 1)))
    return scope.dense("score", ops.relu(scope.dense("second", x)))


def _head_parameters(ranker: str, states: int, query_length: int, width: int) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}

    def add_layer(role: str, inputs: int, outputs: int, window: tuple[int, ...] = ()) -> None:
        parameters.update(dense_parameters(role, f"{ranker}.{role}", inputs, outputs, in_head=True))
        weight = replace(parameters[f"{role}_weight"], shape=(outputs, inputs, *window))
        # These layers are narrow, so their random weights follow their fan-in and not the encoder's 0.02.
        parameters[f"{role}_weight"] = replace(weight, stddev=(3 * weight.size / outputs) ** -0.5)

    if ranker == "cedr_knrm":
        for role, values in (("means", KERNEL_MEANS), ("widths", KERNEL_WIDTHS)):
            parameters[role] = Parameter(f"{ranker}.{role}", (len(values),), "bias", True, initial_values=values)
        add_layer("score", len(KERNEL_MEANS) * states + width, 1)
    elif ranker == "cedr_drmm":
        add_layer("first", BINS * states + width, _DRMM_WIDTH)
        add_layer("score", _DRMM_WIDTH, 1)
    else:
        for size in NGRAMS:
            add_layer(f"ngram_{size}", states, FILTERS, (size, size))
        add_layer("first", query_length * len(NGRAMS) * BEST_MATCHES + width, _PACRR_WIDTH)
        add_layer("second", _PACRR_WIDTH, _PACRR_WIDTH)
        add_layer("score", _PACRR_WIDTH, 1)
    return parameters


def cedr_blocks(encoder: EncoderConfig, ranker: str, query_length: int) -> list[Block]:
    """Each state's similarities are taken on its own stage, so only they travel on to the head's `logits`."""
    config = _Config(query_length, {"cedr_knrm": _knrm, "cedr_drmm": _drmm, "cedr_pacrr": _pacrr}[ranker])
    names = [f"similarity_{index}" for index in range(encoder.layers + 1)]
    flops, saved = 8 * query_length * encoder.width, 2 * encoder.width
    blocks, unused = [], iter(names)
    for block in encoder_blocks(encoder):
        blocks.append(block)
        if "hidden" not in block.outputs:
            continue
        name = next(unused)
        similarity = Block(name, None, _similarity, config, ("hidden", "segments", "queries"), (name,), seeds=0)
        blocks.append(replace(similarity, flops_per_token=flops, saved_per_token=saved, width=query_length))
    pool = Block("pool", "pool", _mean_first_token, config, ("hidden", "slots", "groups"), ("pooled",))
    parameters = _head_parameters(ranker, len(names), query_length, encoder.width)
    head = Block("head", "head", _head, config, ("pooled", "queries", "documents", *names), ("logits",), parameters)
    features = len(names) * query_length * BINS
    return [*blocks, pool, replace(head, flops_per_token=40 * features, saved_per_token=4 * features)]
