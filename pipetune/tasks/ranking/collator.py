"""Micro-batches of candidates, alone or in pairs of a relevant one and another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.batches import MicroBatch
from pipetune.data_utils.encoder_batches import encoder_inputs
from pipetune.data_utils.encoding import equal_chunks
from pipetune.data_utils.packing import Row, Shape
from pipetune.data_utils.tokenizer import Template
from pipetune.model.ranker_spec import BEST_MATCHES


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
        return -(-self.document_length // self.room(self.query_length))

    def chunks(self, query: np.ndarray, document: np.ndarray) -> list[list[int]]:
        return equal_chunks(document.tolist(), self.room(len(query)))


@dataclass(frozen=True)
class RankingCollator:
    """An example is a candidate's index, or under `paired` relevant x len(candidates) + other."""

    candidates: Sequence[tuple[np.ndarray, np.ndarray]]  # the token ids of the query and of the document
    chunking: Chunking
    template: Template
    paired: bool = False

    def _segments(self, example: int) -> list[tuple[int, list[int]]]:
        """(candidate, chunk)"""
        members = divmod(example, len(self.candidates)) if self.paired else (example,)
        return [(member, chunk) for member in members for chunk in self.chunking.chunks(*self.candidates[member])]

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        special = self.chunking.special_tokens
        return [special + len(self.candidates[member][0]) + len(chunk) for member, chunk in self._segments(example)]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.full(len(examples), 1 / len(examples))

    def collate(self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None) -> MicroBatch:
        segments = {example: self._segments(example) for example in {piece.example for row in rows for piece in row}}

        def filled(member: int, chunk: list[int]) -> tuple[np.ndarray, np.ndarray]:
            ids, types = self.template.fill([self.candidates[member][0].tolist(), chunk])
            return np.array(ids), np.array(types)

        inputs = encoder_inputs([[filled(*segments[p.example][p.segment]) for p in row] for row in rows], shape)
        grid = inputs["slots"].shape
        places = {piece[1:]: index * grid[1] + slot for index, row in enumerate(rows) for slot, piece in enumerate(row)}
        chunk_slots: dict[tuple[int, int], list[int]] = {}  # by (example, candidate), the first chunk first
        for (example, segment), place in sorted(places.items()):
            chunk_slots.setdefault((example, segments[example][segment][0]), []).append(place)

        inputs["groups"] = np.arange(grid[0] * grid[1], dtype=np.int32).reshape(grid)
        examples, rivals, loss_weights = (
            np.full(grid, -1, np.int64),
            np.zeros(grid, np.int32),
            np.zeros(grid, np.float32),
        )
        for own in chunk_slots.values():
            inputs["groups"].flat[own] = own[0]
        for example, own_segments in segments.items():
            leader, rival = (chunk_slots[example, own_segments[end][0]][0] for end in (0, -1))
            examples.flat[leader], rivals.flat[leader], loss_weights.flat[leader] = (
                example,
                rival,
                weights.get(example, 0),
            )
        if self.chunking.reads_states:
            inputs.update(
                self._token_places(inputs, [(member, own) for (_, member), own in chunk_slots.items()], shape)
            )
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, rivals, loss_weights, examples, real_tokens, inputs["token_ids"].size)

    def _token_places(
        self, inputs: Mapping[str, np.ndarray], placed: Sequence[tuple[int, list[int]]], shape: Shape | None
    ) -> dict[str, np.ndarray]:
        """`queries` and `documents`, as model/ranker_layers.py describes them."""
        (rows, length), slots = inputs["token_ids"].shape, inputs["slots"].size
        starts = (inputs["slots"] + length * np.arange(rows)[:, None]).ravel()
        before_query, between = (len(ids) for ids, _ in self.template.gaps[:2])
        longest = max((len(self.candidates[member][1]) for member, _ in placed), default=0)
        queries = np.full((slots, self.chunking.query_length), -1, np.int32)
        documents = np.full(
            (slots, max(BEST_MATCHES, self.chunking.document_length if shape else longest)), -1, np.int32
        )
        for member, own in placed:
            query, document = self.candidates[member]
            queries[own, : len(query)] = starts[own[0]] + before_query + np.arange(len(query))
            chunks = zip(starts[own] + before_query + len(query) + between, self.chunking.chunks(query, document))
            documents[own[0], : len(document)] = np.concatenate([at + np.arange(len(chunk)) for at, chunk in chunks])
        return {"queries": queries.reshape(rows, -1), "documents": documents.reshape(rows, -1)}
