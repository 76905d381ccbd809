"""Micro-batches of windows with a tag for each token, and their loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import flatten
from pipetune.tasks.task import loss_sums
from pipetune.tasks.windowed import window_inputs

UNTAGGED = -1


@dataclass(frozen=True)
class TaggingCollator:
    """Makes a tagger's micro-batches. Targets and weights are [rows, length], and examples [rows, slots]."""

    examples: Examples
    targets: np.ndarray | None = None  # int32 [all tokens]

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        return self.examples.segment_lengths(example)

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        """Each tagged token gets its example's weight, so the loss is the mean over the update's tokens."""
        assert self.targets is not None
        tagged = sum(np.count_nonzero(self.targets[self.examples.span(each, 0)] != UNTAGGED) for each in examples)
        return np.full(len(examples), 1 / max(1, tagged))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        inputs, examples, starts = window_inputs(self.examples, rows, shape)
        grid = inputs["token_ids"].shape
        targets, loss_weights = np.zeros(grid, np.int32), np.zeros(grid, np.float32)
        for index, row in enumerate(rows):
            for piece, start in zip(row, starts[index]):
                if self.targets is None:
                    break
                piece_targets = self.targets[self.examples.span(piece.example, 0)]
                place = slice(start, start + piece.size)
                targets[index, place] = np.maximum(piece_targets, 0)
                loss_weights[index, place] = (piece_targets != UNTAGGED) * weights.get(piece.example, 0)
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, targets, loss_weights, examples, real_tokens, targets.size)


def tagging_loss(ops: Ops, outputs: Mapping[str, Array], targets: Array, weights: Array) -> dict[str, Array]:
    logits, tags = flatten(ops, outputs["logits"]), ops.reshape(ops.astype(targets, "int32"), [-1])
    is_correct = ops.equal(ops.argmax(logits, 1), tags)
    return loss_sums(ops, ops.reshape(weights, [-1]), ops.cross_entropy(logits, tags), is_correct)
