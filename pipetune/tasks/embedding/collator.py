"""Micro-batches of training pairs, with the targets that losses.py describes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import AbstractSet, Mapping, Sequence

import numpy as np

from pipetune.data_utils.batching.batches import MicroBatch, UpdateSeed
from pipetune.data_utils.batching.packing import Row, Shape
from pipetune.tasks.embedding.losses import FIRST_TARGET, PASSAGE_NUMBER, QUERY_NUMBER
from pipetune.tasks.retrieval.embedder import Encoded, text_inputs

MOST_GIVEN_NEGATIVES = 7  # of a pair in one update. A query that has more gets other ones in each epoch


@dataclass(frozen=True)
class TrainingPairs:
    """Tokenised queries and passages, and which go together.

    An example is a pair's number, plus `len(self)` times the place in its query's negatives at which it starts.
    """

    queries: Encoded
    passages: Encoded
    pairs: np.ndarray  # int [pairs, 2]: a query and a passage
    scores: np.ndarray | None = None  # of scored pairs, which have none of the following
    answers: Sequence[AbstractSet[int]] = ()  # for each query: the passages that are never its negatives
    given_negatives: Sequence[Sequence[int]] = ()  # for each query
    mined_negatives: Sequence[Sequence[int]] = ()  # for each query
    negatives_per_pair: int = 0  # at most

    def __len__(self) -> int:
        return len(self.pairs)

    def texts_of(self, example: int) -> tuple[int, list[int]]:
        """Returns an example's query, and its passages: the positive one, and then the negatives."""
        start, pair = divmod(example, len(self))
        query, positive = self.pairs[pair].tolist()
        if not self.negatives_per_pair:
            return query, [positive]
        given = self.given_negatives[query]
        drawn = [given[(start + offset) % len(given)] for offset in range(min(len(given), MOST_GIVEN_NEGATIVES))]
        return query, [positive, *drawn, *self.mined_negatives[query]]

    @property
    def epoch_size(self) -> int:
        return len(self)

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        """Returns the examples of one epoch, as a `Sampler` does."""
        examples = random.permutation(len(self))
        longest = max(map(len, self.given_negatives), default=0)
        if longest > MOST_GIVEN_NEGATIVES:
            return examples + len(self) * random.randint(longest, size=len(self))
        return examples


@dataclass(frozen=True)
class PairCollator:
    """An example's segments are its query, its passage and its negatives."""

    data: TrainingPairs
    pairs_per_update: int

    @property
    def passages_per_update(self) -> int:
        return self.pairs_per_update * (1 + self.data.negatives_per_pair)

    @cached_property
    def _lengths(self) -> tuple[list[int], list[int]]:
        return self.data.queries.examples.lengths.tolist(), self.data.passages.examples.lengths.tolist()

    @cached_property
    def _further_targets(self) -> int:
        """The most passages of one update that can answer one query, or 1 for a pair's score."""
        return min(self.passages_per_update, max(map(len, self.data.answers), default=1))

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        query_lengths, passage_lengths = self._lengths
        query, passages = self.data.texts_of(example)
        return [query_lengths[query], *(passage_lengths[passage] for passage in passages)]

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        return np.full(len(examples), 1 / len(examples))

    def _passage_place(self, pair_place: int, segment: int) -> int:
        """Returns where a segment stands among the update's passages, counting from 0."""
        if segment == 1:
            return pair_place
        return self.pairs_per_update + pair_place * self.data.negatives_per_pair + segment - 2

    def _first_places(self, examples: Sequence[int]) -> dict[int, int]:
        """Returns the first place of each passage of an update. One that is there twice is a negative only once."""
        places: dict[int, int] = {}
        for pair_place, example in enumerate(examples):
            _, passages = self.data.texts_of(example)
            for segment, passage in enumerate(passages, 1):
                places.setdefault(passage, self._passage_place(pair_place, segment))
        return places

    def _fill_targets(self, targets: np.ndarray, rows: Sequence[Row], examples: Sequence[int]) -> None:
        """`examples` are those of the whole update, in order."""
        data = self.data
        pair_places = {example: place for place, example in enumerate(examples)}
        first_places = self._first_places(examples) if data.scores is None else {}
        negative_places = set(first_places.values())
        for index, row in enumerate(rows):
            for slot_targets, piece in zip(targets[index], row):
                if piece.segment:
                    place = self._passage_place(pair_places[piece.example], piece.segment)
                    slot_targets[PASSAGE_NUMBER] = place + 1
                    slot_targets[FIRST_TARGET] = place in negative_places
                    continue
                slot_targets[QUERY_NUMBER] = pair_places[piece.example] + 1
                if data.scores is not None:
                    slot_targets[FIRST_TARGET] = data.scores[piece.example]
                    continue
                query, _ = data.texts_of(piece.example)
                numbers = sorted(first_places[answer] + 1 for answer in data.answers[query] if answer in first_places)
                slot_targets[FIRST_TARGET : FIRST_TARGET + len(numbers)] = numbers

    def _text(self, example: int, segment: int) -> tuple[Encoded, int]:
        query, passages = self.data.texts_of(example)
        return (self.data.passages, passages[segment - 1]) if segment else (self.data.queries, query)

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        """`weights` has every example of the update, and so tells what each query is compared with."""
        texts = [[self._text(piece.example, piece.segment) for piece in row] for row in rows]
        inputs = text_inputs(texts, shape, self.data.queries)
        grid = inputs["slots"].shape
        targets = np.zeros((*grid, FIRST_TARGET + self._further_targets), np.float32)
        self._fill_targets(targets, rows, list(weights))
        examples = np.full(grid, -1, np.int64)
        loss_weights = np.zeros(grid, np.float32)
        for index, row in enumerate(rows):
            for slot, piece in enumerate(row):
                if not piece.segment:
                    examples[index, slot] = piece.example
                    loss_weights[index, slot] = weights[piece.example]
        real_tokens = sum(piece.size for row in rows for piece in row)
        return MicroBatch(inputs, targets, loss_weights, examples, real_tokens, inputs["token_ids"].size)
