"""Micro-batches of candidates, alone or in pairs of a relevant one and another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed, encoder_inputs
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.data_utils.tokens.tokenizer import Template
from pipetune.model.cedr import BEST_MATCHES
from pipetune.tasks.ranking.chunking import Chunk, Chunking, Part


@dataclass(frozen=True)
class RankingCollator:
    """An example is a part's index, or under `paired` relevant x len(parts) + other."""

    parts: Sequence[Part]
    chunking: Chunking
    template: Template
    paired: bool = False

    def _members(self, example: int) -> Sequence[int]:
        return divmod(example, len(self.parts)) if self.paired else (example,)

    def _segments(self, example: int) -> list[tuple[int, Chunk]]:
        """Returns each chunk of the example, after the index of its part."""
        return [(member, chunk) for member in self._members(example) for chunk in self.parts[member]]

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        return [self.chunking.special_tokens + sum(map(len, chunk)) for _, chunk in self._segments(example)]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.full(len(examples), 1 / len(examples))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        segments = {example: self._segments(example) for example in {piece.example for row in rows for piece in row}}

        def filled(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
            ids, types = self.template.fill([text.tolist() for text in chunk])
            return np.array(ids), np.array(types)

        inputs = encoder_inputs([[filled(segments[p.example][p.segment][1]) for p in row] for row in rows], shape)
        grid = inputs["slots"].shape
        placed = [pair for index, row in enumerate(rows) for pair in enumerate(row, index * grid[1])]
        chunk_slots: dict[tuple[int, int], list[int]] = {}  # by (example, part), the first chunk first
        for slot, piece in sorted(placed, key=lambda pair: (pair[1].example, pair[1].segment)):
            member, _ = segments[piece.example][piece.segment]
            chunk_slots.setdefault((piece.example, member), []).append(slot)

        inputs["groups"] = np.arange(grid[0] * grid[1], dtype=np.int32).reshape(grid)
        for slots in chunk_slots.values():
            inputs["groups"].flat[slots] = slots[0]
        examples = np.full(grid, -1, np.int64)
        negatives, loss_weights = np.zeros(grid, np.int32), np.zeros(grid, np.float32)
        for example in segments:
            members = self._members(example)
            leader = chunk_slots[example, members[0]][0]
            examples.flat[leader], loss_weights.flat[leader] = example, weights.get(example, 0)
            negatives.flat[leader] = chunk_slots[example, members[-1]][0]
        if self.chunking.reads_states:
            inputs.update(self._token_positions(inputs, chunk_slots, shape))
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, negatives, loss_weights, examples, real_tokens, inputs["token_ids"].size)

    def _token_positions(
        self, inputs: Mapping[str, np.ndarray], chunk_slots: Mapping[tuple[int, int], list[int]], shape: Shape | None
    ) -> dict[str, np.ndarray]:
        """`queries` and `documents`, as model/cedr.py describes them."""
        (rows, length), slot_count = inputs["token_ids"].shape, inputs["slots"].size
        starts = (inputs["slots"] + length * np.arange(rows)[:, None]).ravel()
        before_query, between = (len(ids) for ids, _ in self.template.gaps[:2])
        longest = max((sum(len(text) for _, text in self.parts[member]) for _, member in chunk_slots), default=0)
        assert self.chunking.query_length
        queries = np.full((slot_count, self.chunking.query_length), -1, np.int32)
        width = max(BEST_MATCHES, self.chunking.tokens_per_part if shape else longest)
        documents = np.full((slot_count, width), -1, np.int32)
        for (_, member), slots in chunk_slots.items():
            part = self.parts[member]
            query, _ = part[0]
            queries[slots, : len(query)] = starts[slots[0]] + before_query + np.arange(len(query))
            text_starts = starts[slots] + before_query + len(query) + between
            positions = np.concatenate([start + np.arange(len(text)) for start, (_, text) in zip(text_starts, part)])
            documents[slots[0], : len(positions)] = positions
        return {"queries": queries.reshape(rows, -1), "documents": documents.reshape(rows, -1)}
