"""The two losses of an embedder. Each compares all the texts of an update, wherever those were computed.

A slot's targets say which text it has: the number of the pair whose query it is, or its number among the update's
passages. Both count from 1, and 0 stands for neither. Pair n has passage n, and the negatives follow the last pair's.
A query's further targets are its pair's score, or else the numbers of the passages that answer it. A passage's is 1,
unless the update has the same passage under another number too, which is then the one that serves as a negative.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

from pipetune.model.ops import Array, Ops
from pipetune.model.scope import flatten
from pipetune.model.sentence_head import EMBEDDING, unit_vectors
from pipetune.tasks.task import loss_sums

QUERY_NUMBER = 0
PASSAGE_NUMBER = 1
FIRST_TARGET = 2

_SCALE = 20.0  # of the cosines, as in Sentence Transformers
_FAR_BELOW = 1e4  # a logit that is lowered by this has no part in the softmax


class _Update(NamedTuple):
    """An update's texts by their numbers. Those that a short update lacks are zeros."""

    queries: Array  # [pairs, width]
    passages: Array  # [passages, width]
    targets: Array  # [pairs, further targets]
    weights: Array  # [pairs]
    is_negative: Array  # [passages]


def _by_number(ops: Ops, x: Array, numbers: Array, count: int) -> Array:
    """Arranges x [slots, width] as [count, width]."""
    zeros = ops.tile(ops.zeros_like(x[:1]), [count + 1, 1])
    return ops.add_rows(zeros, ops.astype(numbers, "int32"), x)[1:]


def _arranged(
    ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array, pairs: int, passages: int
) -> _Update:
    vectors = flatten(ops, outputs[EMBEDDING])
    targets = flatten(ops, targets)
    query_numbers = targets[:, QUERY_NUMBER]
    passage_numbers = targets[:, PASSAGE_NUMBER]
    return _Update(
        queries=_by_number(ops, vectors, query_numbers, pairs),
        passages=_by_number(ops, vectors, passage_numbers, passages),
        targets=_by_number(ops, targets[:, FIRST_TARGET:], query_numbers, pairs),
        weights=_by_number(ops, ops.reshape(weights, [-1, 1]), query_numbers, pairs)[:, 0],
        is_negative=_by_number(ops, targets[:, FIRST_TARGET:][:, :1], passage_numbers, passages)[:, 0],
    )


def _prefixes(ops: Ops, update: _Update, width: int) -> tuple[Array, Array]:
    """Returns the first dimensions of the queries and of the passages, at a length of 1."""
    return unit_vectors(ops, update.queries[:, :width]), unit_vectors(ops, update.passages[:, :width])


@dataclass(frozen=True)
class InBatchNegatives:
    """Cross-entropy from each query to its own passage, among all those of the update that do not answer it.

    It is summed over the `widths` of the vectors' prefixes, of which the last is the whole (Matryoshka).
    """

    pairs: int
    passages: int
    widths: Sequence[int]

    def _is_compared(self, ops: Ops, update: _Update, own_passages: Array) -> Array:
        """Returns [pairs, passages], with a 1 at each query's own passage and at its negatives."""
        columns = self.passages + 1  # the first stands for no passage
        places = ops.reshape(own_passages[:, None] * columns + ops.astype(update.targets, "int32"), [-1])
        ones = ops.reshape(ops.zeros_like(update.targets) + 1, [-1, 1])
        is_answer = ops.add_rows(ops.tile(ops.zeros_like(ones[:1]), [self.pairs * columns, 1]), places, ones)
        is_negative = (1 - ops.reshape(is_answer, [self.pairs, columns])[:, 1:]) * update.is_negative[None, :]
        return ops.maximum(is_negative, ops.one_hot(own_passages, self.passages))

    def __call__(self, ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> dict[str, Array]:
        update = _arranged(ops, outputs, targets, weights, self.pairs, self.passages)
        own_passages = ops.astype(ops.arange(self.pairs), "int32")
        exclusions = (self._is_compared(ops, update, own_passages) - 1) * _FAR_BELOW
        losses = ops.zeros_like(update.weights)
        for width in self.widths:
            queries, passages = _prefixes(ops, update, width)
            logits = ops.matmul(queries * _SCALE, passages, transpose_b=True) + exclusions
            losses = losses + ops.cross_entropy(logits, own_passages)
        return loss_sums(ops, update.weights, losses, ops.equal(ops.argmax(logits, 1), own_passages))


@dataclass(frozen=True)
class CoSent:
    """CoSENT (Huang et al. 2024): of any two pairs, the one with the higher score should have the higher cosine."""

    pairs: int
    widths: Sequence[int]

    def __call__(self, ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> dict[str, Array]:
        update = _arranged(ops, outputs, targets, weights, self.pairs, self.pairs)
        scores = update.targets[:, 0]
        is_real = ops.astype(update.weights > 0, "float32")
        should_be_lower = ops.astype(scores[:, None] < scores[None, :], "float32") * is_real[:, None] * is_real[None, :]
        nothing = ops.sum(ops.zeros_like(is_real))
        loss = nothing
        for width in self.widths:
            first, second = _prefixes(ops, update, width)
            cosines = ops.sum(first * second, 1) * _SCALE
            # A difference is at most 40, whose exponential float32 holds with room to spare.
            loss = loss + ops.log(ops.sum(ops.exp(cosines[:, None] - cosines[None, :]) * should_be_lower) + 1)
        return {"loss": loss, "correct": nothing, "counted": nothing}
