"""Micro-batches of candidates, alone or in pairs of a relevant one and another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.batches import MicroBatch, UpdateSeed, encoder_inputs
from pipetune.data_utils.packing import Row, Shape
from pipetune.data_utils.tokenizer import Template
from pipetune.data_utils.tokenizing import equal_chunks
from pipetune.model.cedr import BEST_MATCHES
from pipetune.utilities.arithmetic import ceil_div


@dataclass(frozen=True)
class Chunking:
    """Where a document is split depends on that document and its query alone, never on its batch mates."""

    max_length: int
    query_length: int
    document_length: int
    reads_states: bool  # CEDR's heads do, and keep room for a query of full length
    special_tokens: int

    def room(self, query_tokens: int) -> int:
        return self.max_length - self.special_tokens - (self.query_length if self.reads_states else query_tokens)

    @property
    def most_chunks(self) -> int:
        return ceil_div(self.document_length, self.room(self.query_length))

    def chunks(self, query: np.ndarray, document: np.ndarray) -> list[list[int]]:
        return equal_chunks(document.tolist(), self.room(len(query)))


@dataclass(frozen=True)
class RankingCollator:
    """An example is a candidate's index, or under `paired` relevant x len(candidates) + other."""

    candidates: Sequence[tuple[np.ndarray, np.ndarray]]  # the token ids of the query and of the document
    chunking: Chunking
    template: Template
    paired: bool = False

    def _members(self, example: int) -> Sequence[int]:
        return divmod(example, len(self.candidates)) if self.paired else (example,)

    def _segments(self, example: int) -> list[tuple[int, list[int]]]:
        """(candidate, chunk)"""
        members = self._members(example)
        return [(member, chunk) for member in members for chunk in self.chunking.chunks(*self.candidates[member])]

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        special = self.chunking.special_tokens
        return [special + len(self.candidates[member][0]) + len(chunk) for member, chunk in self._segments(example)]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.full(len(examples), 1 / len(examples))

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        segments = {example: self._segments(example) for example in {piece.example for row in rows for piece in row}}

        def filled(member: int, chunk: list[int]) -> tuple[np.ndarray, np.ndarray]:
            ids, types = self.template.fill([self.candidates[member][0].tolist(), chunk])
            return np.array(ids), np.array(types)

        inputs = encoder_inputs([[filled(*segments[p.example][p.segment]) for p in row] for row in rows], shape)
        grid = inputs["slots"].shape
        placed = [pair for index, row in enumerate(rows) for pair in enumerate(row, index * grid[1])]
        chunk_slots: dict[tuple[int, int], list[int]] = {}  # by (example, candidate), the first chunk first
        for slot, piece in sorted(placed, key=lambda pair: (pair[1].example, pair[1].segment)):
            candidate, _ = segments[piece.example][piece.segment]
            chunk_slots.setdefault((piece.example, candidate), []).append(slot)

        inputs["groups"] = np.arange(grid[0] * grid[1], dtype=np.int32).reshape(grid)
        for slots in chunk_slots.values():
            inputs["groups"].flat[slots] = slots[0]
        examples = np.full(grid, -1, np.int64)
        negatives, loss_weights = np.zeros(grid, np.int32), np.zeros(grid, np.float32)
        for example in segments:
            candidates = self._members(example)
            leader = chunk_slots[example, candidates[0]][0]
            examples.flat[leader], loss_weights.flat[leader] = example, weights.get(example, 0)
            negatives.flat[leader] = chunk_slots[example, candidates[-1]][0]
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
        longest = max((len(self.candidates[member][1]) for _, member in chunk_slots), default=0)
        queries = np.full((slot_count, self.chunking.query_length), -1, np.int32)
        width = max(BEST_MATCHES, self.chunking.document_length if shape else longest)
        documents = np.full((slot_count, width), -1, np.int32)
        for (_, member), slots in chunk_slots.items():
            query, document = self.candidates[member]
            queries[slots, : len(query)] = starts[slots[0]] + before_query + np.arange(len(query))
            chunks = zip(starts[slots] + before_query + len(query) + between, self.chunking.chunks(query, document))
            documents[slots[0], : len(document)] = np.concatenate([at + np.arange(len(chunk)) for at, chunk in chunks])
        return {"queries": queries.reshape(rows, -1), "documents": documents.reshape(rows, -1)}
