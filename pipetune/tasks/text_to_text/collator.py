"""Micro-batches of sources and their targets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.backends.plan import Sides
from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed
from pipetune.data_utils.batching.even import UpdateShape
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.examples import Examples
from pipetune.utilities.arithmetic import ceil_div


@dataclass(frozen=True)
class TextPairCollator:
    """A fixed shape's length is that of the source side. The target side is in proportion to it."""

    sources: Examples
    targets: Examples
    max_source: int
    max_target: int
    start_id: int

    def measure_sides(self) -> Sides:
        """Measures the pairs at the ratio of target to source length at which they take the least room."""
        sources, targets = self.sources.lengths, self.targets.lengths

        def room(percent: int) -> float:
            return float(np.maximum(sources, targets * (100 / percent)).sum()) * (100 + percent)

        candidates = np.unique(np.geomspace(1, 100 * targets.max(), 100).astype(int)).tolist()
        return Sides(int(sources.max()), int(targets.max()), min(candidates, key=room))

    def _pair(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        return self.sources.segment(example, 0)[0], self.targets.segment(example, 0)[0]

    def _proportion(self, shape: Shape) -> tuple[int, int]:
        """Returns the ratio of source to target length: the shape's own, or else that of the two limits."""
        if isinstance(shape, UpdateShape) and shape.target_percent:
            return 100, shape.target_percent
        return self.max_source, self.max_target

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        source, target = map(len, self._pair(example))
        if shape is None:
            return [source + target]
        source_part, target_part = self._proportion(shape)
        return [max(source, ceil_div(target * source_part, target_part))]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        """Each target token gets its example's weight, so the loss is the mean over the update's tokens."""
        return np.full(len(examples), 1 / sum(len(self._pair(example)[1]) for example in examples))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        texts = [[self._pair(piece.example) for piece in row] for row in rows]
        if shape:
            source_part, target_part = self._proportion(shape)
            count, lengths = shape.rows, [shape.length, ceil_div(shape.length * target_part, source_part)]
        else:
            count = max(1, len(rows))
            lengths = [max((sum(len(pair[side]) for pair in row) for row in texts), default=1) for side in (0, 1)]
        source_ids, source_segments = np.zeros((2, count, lengths[0]), np.int32)
        target_ids, target_segments, labels = np.zeros((3, count, lengths[1]), np.int32)
        loss_weights, examples = np.zeros(labels.shape, np.float32), np.full(labels.shape, -1, np.int64)
        for index, row in enumerate(rows):
            source_start = target_start = 0
            for segment, (piece, (source, target)) in enumerate(zip(row, texts[index]), 1):
                in_source = index, slice(source_start, source_start + len(source))
                in_target = index, slice(target_start, target_start + len(target))
                source_ids[in_source], source_segments[in_source] = source, segment
                target_ids[in_target], target_segments[in_target] = [self.start_id, *target[:-1]], segment
                labels[in_target], examples[in_target] = target, piece.example
                loss_weights[in_target] = weights.get(piece.example, 0)
                source_start, target_start = source_start + len(source), target_start + len(target)
        inputs = {
            "source_ids": source_ids,
            "source_segments": source_segments,
            "target_ids": target_ids,
            "target_segments": target_segments,
        }
        real_tokens = int(np.count_nonzero(source_segments) + np.count_nonzero(target_segments))
        return MicroBatch(inputs, labels, loss_weights, examples, real_tokens, source_ids.size + labels.size)
