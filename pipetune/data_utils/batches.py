"""From an update's examples to the micro-batches that a back end runs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import groupby
from typing import Iterator, Mapping, Protocol, Sequence

import numpy as np

from pipetune.data_utils.order import Order
from pipetune.data_utils.packing import Row, Shape, Sizes, one_per_row, pack_fixed, pack_free

_PREDICTION_TOKENS = 1280  # per micro-batch of free shape: enough for fast products, and still in cache
_PREDICTION_WINDOW = 256  # examples packed together into fixed shapes


@dataclass
class MicroBatch:
    inputs: dict[str, np.ndarray]  # int32, of rank 2
    targets: np.ndarray  # [rows, slots, ...]
    weights: np.ndarray  # float32 [rows, slots]: each target's share of the update's loss, and 0 for filler
    examples: np.ndarray  # [rows, slots]: whose output each slot holds, or -1
    real_tokens: int
    computed_tokens: int


class Collator(Protocol):
    """How a task's examples become arrays."""

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        """The room that each segment of the example takes in a row, of that shape or of a free one."""

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        """The weight of each of one update's examples, such that the weighted sum of losses is the update's loss."""

    def collate(self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None) -> MicroBatch:
        """Without a shape the arrays are as small as they can be. No rows make a micro-batch of filler."""


@dataclass(frozen=True)
class Batching:
    """A layout's rules for micro-batches."""

    replicas: int = 1  # over all hosts
    packing: bool = True
    shape: Shape | None = None  # None: each micro-batch takes the shape that suits it
    micro_batches: int = 1  # per replica; more are made if `shape` or `most_tokens` calls for them
    most_rows: int | None = None
    most_tokens: int | None = None
    attention_scale: float = 1536  # see `fit_rows`

    def split(self, sizes: Sizes) -> list[list[Row]]:
        if self.shape:
            return pack_fixed(sizes, self.shape)
        per_replica = self.micro_batches
        if self.most_tokens:
            totals = [sum(segments) for segments in sizes.values()]
            tokens = sum(totals) if self.packing else max(totals) * len(totals)
            per_replica = max(per_replica, -(-tokens // (self.most_tokens * self.replicas)))
        return self.arrange(sizes, per_replica * self.replicas)

    def arrange(self, sizes: Sizes, count: int) -> list[list[Row]]:
        if self.packing:
            return pack_free(sizes, count, self.attention_scale, self.most_rows)
        return one_per_row(sizes, count)


def seed_pair(*counters: int) -> np.ndarray:
    """int32 [2], well mixed, with room above it for the offsets that blocks add."""
    digest = hashlib.blake2b(",".join(map(str, counters)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<i4").astype(np.int32) >> 1


@dataclass(frozen=True)
class TrainingFeed:
    collator: Collator
    order: Order
    batching: Batching
    seed: int

    def rows(self, update: int) -> list[list[Row]]:
        examples = self.order.examples(update).tolist()
        return self.batching.split({example: self.collator.sizes(example, self.batching.shape) for example in examples})

    def micro_batches(self, update: int, replicas: Sequence[int]) -> list[list[MicroBatch]]:
        """The share of each of `replicas`, which may be empty in a short update."""
        examples = self.order.examples(update)
        weights: dict[int, float] = {}
        for example, weight in zip(examples.tolist(), self.collator.loss_weights(examples).tolist()):
            weights[example] = weights.get(example, 0) + weight  # a sampler may draw an example twice
        planned = self.rows(update)

        def collate(index: int) -> MicroBatch:
            batch = self.collator.collate(planned[index], weights, self.batching.shape)
            batch.inputs["seed"] = seed_pair(self.seed, update, index)[None]
            return batch

        return [[collate(i) for i in range(replica, len(planned), self.batching.replicas)] for replica in replicas]


def prediction_batches(collator: Collator, examples: Sequence[int], batching: Batching) -> Iterator[MicroBatch]:
    """Micro-batches that hold each of `examples` once. Outputs go back in order through `MicroBatch.examples`."""
    sizes = {example: collator.sizes(example, batching.shape) for example in examples}
    if batching.shape:
        groups = [examples[i : i + _PREDICTION_WINDOW] for i in range(0, len(examples), _PREDICTION_WINDOW)]
        planned = (rows for group in groups for rows in pack_fixed({e: sizes[e] for e in group}, batching.shape))
    else:
        planned = (batching.arrange(group, 1)[0] for group in _by_similar_length(sizes, batching.replicas))
    for rows in planned:
        yield collator.collate(rows, {}, batching.shape)


def _by_similar_length(sizes: Sizes, replicas: int) -> Iterator[Sizes]:
    """Groups with nearly equal numbers of tokens, and as many for each replica, so that all finish together."""
    examples = sorted(sizes, key=lambda example: -max(sizes[example]))
    tokens = np.array([sum(sizes[example]) for example in examples])
    count = replicas * -(-tokens.sum() // (replicas * _PREDICTION_TOKENS))
    turns = (np.cumsum(tokens) - tokens / 2) * count // tokens.sum()
    for _, group in groupby(zip(turns, examples), lambda pair: pair[0]):
        yield {example: sizes[example] for _, example in group}


def input_shapes(collator: Collator, shape: Shape | None) -> dict[str, tuple[int | None, ...]]:
    filler = collator.collate([], {}, shape).inputs
    shapes = {name: array.shape if shape else (None, None) for name, array in filler.items()}
    return {**shapes, "seed": (None, 2)}  # Keras 2 refuses inputs whose fixed first dimensions differ
