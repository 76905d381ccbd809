"""Micro-batches of windows with the place of their answers, and their loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.backends.engine import DetailedLoss
from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import flatten
from pipetune.model.token_heads import ANSWER_LOGITS
from pipetune.tasks.task import loss_sums
from pipetune.tasks.windowed import window_inputs

_EDGES = "start_positions", "end_positions"  # as Graphcore's application logs them
_ELSEWHERE = -1e9  # the logit of another window's token


@dataclass(frozen=True)
class AnsweringCollator:
    """A slot's target is four positions in its row: the window's first and last token, and the answer's."""

    examples: Examples
    answers: np.ndarray | None = None  # [examples, 2], within the window. Without the answer in it, its first token

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        return self.examples.segment_lengths(example)

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.full(len(examples), 1 / len(examples))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        inputs, examples, starts = window_inputs(self.examples, rows, shape)
        targets, loss_weights = np.zeros((*starts.shape, 4), np.int32), np.zeros(starts.shape, np.float32)
        for index, row in enumerate(rows):
            for slot, piece in enumerate(row):
                answer = (0, 0) if self.answers is None else self.answers[piece.example]
                targets[index, slot] = starts[index, slot] + np.array([0, piece.size - 1, *answer])
                loss_weights[index, slot] = weights.get(piece.example, 0)
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, targets, loss_weights, examples, real_tokens, inputs["token_ids"].size)


def _loss(ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> dict[str, Array]:
    """The mean of two cross-entropies over a window's own tokens. Logits are [rows, length]."""
    first, last, *answer = ops.split(ops.astype(targets, "int32"), 4, 2)  # each [rows, slots, 1]
    places, weights = ops.arange(ops.shape(outputs["start_logits"])[1]), ops.reshape(weights, [-1])
    elsewhere = ops.astype((places < first) | (places > last), "float32") * _ELSEWHERE
    details, losses, verdicts = {}, [], []
    for edge, name, position in zip(_EDGES, ANSWER_LOGITS, answer):
        logits, position = flatten(ops, outputs[name][:, None] + elsewhere), ops.reshape(position, [-1])
        losses.append(ops.cross_entropy(logits, position))
        verdicts.append(ops.equal(ops.argmax(logits, 1), position))
        details[f"{edge}_loss"] = ops.sum(weights * losses[-1])
        details[f"{edge}_accuracy"] = ops.sum(weights * ops.astype(verdicts[-1], "float32"))
    return {**loss_sums(ops, weights, (losses[0] + losses[1]) / 2, verdicts[0] & verdicts[1]), **details}


answering_loss = DetailedLoss(_loss, tuple(f"{edge}_{kind}" for edge in _EDGES for kind in ("loss", "accuracy")))
