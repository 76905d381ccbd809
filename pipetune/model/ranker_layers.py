"""The CEDR heads over packed rows, and their functional model. All of it is float32, whatever the encoder's precision.

A candidate is one or more chunks, each a segment. Beside the encoder's inputs there are two lists of places, which
count through all tokens of the micro-batch and are -1 where there is no token:
    queries [rows, slots x Q]: for each chunk, the query's tokens in its candidate's first chunk;
    documents [rows, slots x D]: for each first chunk, the document's tokens through all chunks.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import keras
import tensorflow as tf

from pipetune.model.block import Block, BlockFactory, dimensions, flat, in_rows, model_inputs
from pipetune.model.blueprint import BlockSpec
from pipetune.model.encoder_layers import Embeddings, EncoderBlock, mean_over_groups
from pipetune.model.encoder_spec import EncoderSpec
from pipetune.model.ranker_spec import BEST_MATCHES, BINS, NGRAMS

_NARROWEST_KERNEL = 5e-4  # a width of 0.001 that is trained at a rate of 0.001 would otherwise reach zero


def _at(tokens: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """[tokens, width] -> [*places.shape, width], with zeros at -1."""
    return tf.gather(tokens, tf.maximum(places, 0)) * tf.cast(places >= 0, tf.float32)[..., None]


class Similarity(Block):
    """[rows, length, Q]: the cosine of each token with each token of its own query."""

    settings: int  # Q

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        hidden, segments, queries = inputs
        x = tf.cast(hidden, tf.float32)
        # The small term inside the root keeps the gradient finite for a state of zeros.
        unit = x / (tf.sqrt(tf.reduce_sum(tf.square(x), 2, keepdims=True) + 1e-20) + 1e-9)
        slots = dimensions(queries)[1] // self.settings
        with_every_query = tf.matmul(unit, _at(flat(unit), queries), transpose_b=True)
        by_slot = tf.reshape(with_every_query, [*dimensions(segments), slots, self.settings])
        return tf.reduce_sum(by_slot * tf.one_hot(segments - 1, slots)[..., None], 2)


class MeanFirstToken(Block):
    """[rows, slots, width]: at each first chunk, the mean of the first token's state over the candidate's chunks."""

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        hidden, slots, groups = inputs
        first_tokens = tf.matmul(tf.one_hot(slots, dimensions(hidden)[1]), tf.cast(hidden, tf.float32))
        return in_rows(mean_over_groups(flat(first_tokens), groups), slots)


class CedrHead(Block):
    """Scores [rows, slots, 1]."""

    settings: int  # Q

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        pooled, queries, documents, *per_state = inputs
        queries = tf.reshape(queries, [-1, self.settings])
        documents = tf.reshape(documents, [dimensions(queries)[0], -1])
        picked = _at(flat(tf.concat(per_state, 2)), documents)
        by_state = tf.reshape(picked, [*dimensions(documents), len(per_state), self.settings])
        is_query, is_document = (tf.cast(places >= 0, tf.float32) for places in (queries, documents))
        return in_rows(self.score(tf.transpose(by_state, [0, 3, 1, 2]), is_query, is_document, flat(pooled)), pooled)

    def score(self, similarity: tf.Tensor, is_query: tf.Tensor, is_document: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        """From [candidates, Q, D, states], [candidates, Q], [candidates, D] and [candidates, width]."""
        raise NotImplementedError


def _sum_over_document(values: tf.Tensor, is_document: tf.Tensor) -> tf.Tensor:
    """[candidates, Q, D, kinds, states] -> [candidates, Q, kinds x states]"""
    merged = tf.reshape(values, [*dimensions(values)[:3], values.shape[3] * values.shape[4]])
    return tf.reduce_sum(merged * is_document[:, None, :, None], 2)


class Knrm(CedrHead):
    def score(self, similarity: tf.Tensor, is_query: tf.Tensor, is_document: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        means, widths = (self.weight(role, "float32")[:, None] for role in ("means", "widths"))
        distances = (similarity[:, :, :, None] - means) / tf.maximum(tf.abs(widths), _NARROWEST_KERNEL)
        soft_counts = _sum_over_document(tf.exp(-0.5 * tf.square(distances)), is_document)
        features = tf.reduce_sum(tf.math.log(soft_counts + 1e-6) * is_query[..., None], 1)
        return self.dense("score", tf.concat([features, pooled], 1))


class Drmm(CedrHead):
    def score(self, similarity: tf.Tensor, is_query: tf.Tensor, is_document: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        bins = tf.clip_by_value(tf.cast((similarity + 1.000001) * ((BINS - 1) / 2), tf.int32), 0, BINS - 1)
        counts = _sum_over_document(tf.one_hot(bins, BINS, axis=3), is_document)
        features = tf.concat([tf.math.log(counts + 1e-5), tf.tile(pooled[:, None], [1, self.settings, 1])], 2)
        per_token = self.dense("score", tf.nn.relu(self.dense("first", flat(features))))
        return tf.reduce_sum(tf.reshape(per_token, [-1, self.settings]) * is_query, 1, keepdims=True)


class Pacrr(CedrHead):
    def score(self, similarity: tf.Tensor, is_query: tf.Tensor, is_document: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        best = []
        for size in NGRAMS:
            padded = tf.pad(similarity, [[0, 0], [0, size - 1], [0, size - 1], [0, 0]])
            filters = tf.transpose(self.weight(f"ngram_{size}_weight", "float32"), [2, 3, 1, 0])
            responses = tf.nn.conv2d(padded, filters, 1, "VALID") + self.weight(f"ngram_{size}_bias", "float32")
            # No match is below zero, so padding that is set to zero never displaces one.
            matches = tf.nn.relu(tf.reduce_max(responses, 3)) * is_query[:, :, None] * is_document[:, None]
            best.append(tf.math.top_k(matches, BEST_MATCHES).values)
        features = tf.reshape(tf.concat(best, 2), [-1, self.settings * len(NGRAMS) * BEST_MATCHES])
        x = tf.nn.relu(self.dense("first", tf.concat([features, pooled], 1)))
        return self.dense("score", tf.nn.relu(self.dense("second", x)))


_HEADS: dict[str, type[CedrHead]] = {"cedr_knrm": Knrm, "cedr_drmm": Drmm, "cedr_pacrr": Pacrr}


def build_cedr(
    spec: EncoderSpec,
    ranker: str,
    query_length: int,
    blocks: Sequence[BlockSpec],
    factory: BlockFactory,
    input_shapes: Mapping[str, Sequence[int | None]],
) -> keras.Model:
    *encoder, pooler, head = blocks
    inputs = model_inputs(input_shapes)
    segments, queries = inputs["segments"], inputs["queries"]

    tokens = [inputs["token_ids"], inputs["type_ids"], inputs["positions"]]
    hidden, seed = factory.make(Embeddings, encoder[0], spec)([*tokens, inputs["seed"]])
    similarities = []
    for block in encoder[1:]:
        if block.kind == "hid":
            hidden, seed = factory.make(EncoderBlock, block, spec)([hidden, segments, seed])
        else:
            similarities.append(factory.make(Similarity, block, query_length)([hidden, segments, queries]))
    pooled = factory.make(MeanFirstToken, pooler, None)([hidden, inputs["slots"], inputs["groups"]])
    scores = factory.make(_HEADS[ranker], head, query_length)([pooled, queries, inputs["documents"], *similarities])

    return keras.Model(inputs, scores, name=ranker)
