"""How a query and a document become sequences that fit the model.

A *chunk* is one such sequence, with tokens of both texts. A *part* is the chunks of one candidate that share a
micro-batch. A candidate has several parts only if its document is very long, which keeps memory bounded.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, Sequence

import numpy as np

from pipetune.data_utils.tokens.tokenizing import equal_chunks, fit_to_budget

Chunk = Sequence[np.ndarray]  # the token ids of the query, and those of the document
Part = Sequence[Chunk]


@dataclass(frozen=True)
class Chunking:
    """Where a document is split depends on that document and its query alone, never on its batch mates."""

    max_length: int
    special_tokens: int
    query_length: int | None  # None reads all of a query
    document_length: int | None  # None reads all of a document
    long_texts: str
    max_windows: int | None
    reads_states: bool  # CEDR's heads do, and keep room for a query of full length
    chunks_per_part: int = 1

    def room(self, query_tokens: int) -> int:
        """Returns how many tokens of a document fit into one chunk."""
        reserved = self.query_length if self.reads_states and self.query_length else query_tokens
        return self.max_length - self.special_tokens - reserved

    @property
    def tokens_per_part(self) -> int:
        """The most tokens of a document that one part holds."""
        most = self.chunks_per_part * self.room(0)
        return min(most, self.document_length or most)

    def chunks(self, query: np.ndarray, document: np.ndarray) -> tuple[Sequence[Chunk], bool]:
        """Returns the chunks of two whole texts, and whether any of their tokens are left out."""
        # Slices of arrays are views, so a document is in memory once, however many queries it is a candidate for.
        texts: list[Any] = [query[: self.query_length], document[: self.document_length]]
        is_cut = len(texts[0]) < len(query) or len(texts[1]) < len(document)
        if self.long_texts == "windows" and self.query_length:
            pieces = equal_chunks(texts[1], self.room(len(texts[0])))
            return [(texts[0], np.asarray(piece)) for piece in pieces], is_cut
        if self.long_texts == "head_tail":  # which joins two slices, as only lists can
            texts = [text.tolist() for text in texts]
        budget = self.max_length - self.special_tokens
        fitted, is_shortened = fit_to_budget(texts, budget, self.long_texts, self.max_windows)
        return [[np.asarray(text, np.int32) for text in chunk] for chunk in fitted], is_cut or is_shortened


@dataclass(frozen=True)
class CandidateParts:
    """The parts of some candidates, in order."""

    parts: Sequence[Part]
    starts: np.ndarray  # [candidates + 1], into the parts
    is_cut: np.ndarray  # bool [candidates]

    @classmethod
    def of(cls, candidates: Iterable[tuple[np.ndarray, np.ndarray]], chunking: Chunking) -> CandidateParts:
        """A candidate is the token ids of its whole query and of its whole document."""
        parts: list[Part] = []
        starts = [0]
        are_cut = []
        for query, document in candidates:
            chunks, is_cut = chunking.chunks(query, document)
            parts += equal_chunks(list(chunks), chunking.chunks_per_part)
            starts.append(len(parts))
            are_cut.append(is_cut)
        return cls(parts, np.array(starts), np.array(are_cut, bool))

    def candidate_scores(self, part_scores: np.ndarray) -> np.ndarray:
        """Returns each candidate's mean score, in which a part counts once for each of its chunks."""
        chunk_counts = np.array([len(part) for part in self.parts])
        totals = np.add.reduceat(part_scores.astype(np.float64) * chunk_counts, self.starts[:-1])
        return (totals / np.add.reduceat(chunk_counts, self.starts[:-1])).astype(np.float32)
