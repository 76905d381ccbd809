"""Micro-batches of labelled or unlabelled texts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed, encoder_inputs
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.tokens.examples import Examples


@dataclass(frozen=True)
class ClassificationCollator:
    """A `Collator` with one target for each example, in the slot of its first segment."""

    examples: Examples
    labels: LabelSpace
    targets: np.ndarray | None = None
    example_weights: np.ndarray | None = None  # from class weights
    windows: bool = False

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        return self.examples.segment_lengths(example)

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        weights = np.ones(len(examples)) if self.example_weights is None else self.example_weights[examples]
        return weights / len(examples)

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        inputs = encoder_inputs([[self.examples.segment(p.example, p.segment) for p in row] for row in rows], shape)
        grid = inputs["slots"].shape
        slots = [pair for index, row in enumerate(rows) for pair in enumerate(row, index * grid[1])]
        # An example's first segment leads it: that slot gets the output, the target and the weight.
        leaders = {piece.example: slot for slot, piece in slots if piece.segment == 0}
        examples = np.full(grid, -1, np.int64)
        examples.flat[list(leaders.values())] = list(leaders)
        loss_weights = np.zeros(grid, np.float32)
        loss_weights.flat[list(leaders.values())] = [weights.get(example, 0) for example in leaders]
        if self.windows:
            inputs["groups"] = np.arange(examples.size, dtype=np.int32).reshape(grid)
            inputs["groups"].flat[[slot for slot, _ in slots]] = [leaders[piece.example] for _, piece in slots]

        is_soft = self.targets is not None and self.targets.ndim == 2
        per_slot = (len(self.labels.names),) if is_soft or self.labels.problem == "multi_label" else ()
        are_classes = self.labels.problem == "single_label" and not is_soft
        targets = np.zeros(grid + per_slot, np.int32 if are_classes else np.float32)
        if self.targets is not None:
            targets[examples >= 0] = self.targets[examples[examples >= 0]]
        real_tokens = sum(piece.size for _, piece in slots)
        return MicroBatch(inputs, targets, loss_weights, examples, real_tokens, inputs["token_ids"].size)
