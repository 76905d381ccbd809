"""From an update's examples to the micro-batches that a back end runs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import groupby
from typing import Callable, Iterator, Mapping, Optional, Protocol, Sequence, Tuple

import numpy as np

from pipetune.data_utils.batching.order import Order
from pipetune.data_utils.batching.packing import Row, Shape, Sizes, one_per_row, pack_fixed, pack_free
from pipetune.utilities.arithmetic import ceil_div

_PREDICTION_WINDOW = 256  # examples packed together into fixed shapes

# (the run's seed, the update). It is the same on every layout, as is `np.random.RandomState([*seed, example])`.
UpdateSeed = Tuple[int, int]
SizesIn = Callable[[Optional[Shape]], Sizes]  # the room that an update's examples take in the rows of a shape


@dataclass
class MicroBatch:
    """The arrays of some packed rows. Targets are per slot, as here, or per token, with `length` in its place."""

    inputs: dict[str, np.ndarray]  # int32, of rank 2
    targets: np.ndarray  # [rows, slots, ...]
    weights: np.ndarray  # float32 [rows, slots]: each target's share of the update's loss, and 0 for filler
    examples: np.ndarray  # [rows, slots]: whose output each slot holds, or -1
    real_tokens: int
    computed_tokens: int

    def __post_init__(self) -> None:
        self.inputs.setdefault("seed", np.zeros((1, 2), np.int32))  # of dropout; the training feed sets it


ByReplica = Sequence[Sequence[MicroBatch]]  # one update's micro-batches, for each of this process's replicas


class Collator(Protocol):
    """How a task's examples become arrays."""

    def sizes(self, example: int, shape: Shape | None = None) -> Sequence[int]:
        """The room that each segment of the example takes in a row, of that shape or of a free one."""

    def loss_weights(self, examples: np.ndarray) -> np.ndarray:
        """The weight of each of one update's examples, such that the weighted sum of losses is the update's loss."""

    def collate(
        self, rows: Sequence[Row], weights: Mapping[int, float], shape: Shape | None, seed: UpdateSeed | None = None
    ) -> MicroBatch:
        """Returns the rows as a micro-batch of `shape`, or of the smallest shape. No rows give one of filler.

        `seed` is for whatever training draws at random, such as tokens to mask. In prediction it is None.
        """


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
    prediction_tokens: int = 1280  # per micro-batch of free shape: enough for fast matmuls, and still in cache

    @property
    def description(self) -> str:
        """Describes the fixed shapes, if there are any."""
        return f"micro-batches of {self.shape.rows} x {self.shape.length} tokens" if self.shape else ""

    def shaped(self, sizes_in: SizesIn) -> tuple[Shape | None, list[list[Row]]]:
        """The shape and the rows of an update's micro-batches. They go to the replicas in turn."""
        return self.shape, self.split(sizes_in(self.shape))

    def split(self, sizes: Sizes) -> list[list[Row]]:
        if self.shape:
            return pack_fixed(sizes, self.shape)
        per_replica = self.micro_batches
        if self.most_tokens:
            totals = [sum(segments) for segments in sizes.values()]
            tokens = sum(totals) if self.packing else max(totals) * len(totals)
            per_replica = max(per_replica, ceil_div(tokens, self.most_tokens * self.replicas))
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
    """The micro-batches of each update, as a pure function of the update's number."""

    collator: Collator
    order: Order
    seed: int
    batching: Batching

    def sizes(self, update: int, shape: Shape | None) -> Sizes:
        return {example: self.collator.sizes(example, shape) for example in self.order.examples(update).tolist()}

    def shaped(self, update: int) -> tuple[Shape | None, list[list[Row]]]:
        return self.batching.shaped(lambda shape: self.sizes(update, shape))

    def rows(self, update: int) -> list[list[Row]]:
        return self.shaped(update)[1]

    def micro_batches(self, update: int, replicas: Sequence[int]) -> list[list[MicroBatch]]:
        """Returns the micro-batches of each of `replicas`, which may get none in a short update."""
        examples = self.order.examples(update)
        weights: dict[int, float] = {}
        for example, weight in zip(examples.tolist(), self.collator.loss_weights(examples).tolist()):
            weights[example] = weights.get(example, 0) + weight  # a sampler may draw an example twice
        shape, planned = self.shaped(update)

        def collate(index: int) -> MicroBatch:
            batch = self.collator.collate(planned[index], weights, shape, (self.seed, update))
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
        planned = (batching.arrange(group, 1)[0] for group in _by_similar_length(sizes, batching))
    for rows in planned:
        yield collator.collate(rows, {}, batching.shape)


def _by_similar_length(sizes: Sizes, batching: Batching) -> Iterator[Sizes]:
    """Groups with nearly equal numbers of tokens, and as many for each replica, so that all finish together."""
    examples = sorted(sizes, key=lambda example: -max(sizes[example]))
    tokens = np.array([sum(sizes[example]) for example in examples])
    count = batching.replicas * ceil_div(tokens.sum(), batching.replicas * batching.prediction_tokens)
    turns = (np.cumsum(tokens) - tokens / 2) * count // tokens.sum()
    for _, group in groupby(zip(turns, examples), lambda pair: pair[0]):
        yield {example: sizes[example] for _, example in group}


def encoder_inputs(
    rows: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]], shape: Shape | None
) -> dict[str, np.ndarray]:
    """The arrays that an encoder reads. `rows` holds (token ids, token types) for each segment of each row."""
    if shape is None:
        length = max((sum(len(ids) for ids, _ in row) for row in rows), default=1)
        shape = Shape(max(1, len(rows)), length, max(map(len, rows), default=1))
    token_ids, type_ids, positions, segments = np.zeros((4, shape.rows, shape.length), np.int32)
    slots = np.zeros((shape.rows, shape.slots), np.int32)
    counting = np.arange(shape.length)
    for index, row in enumerate(rows):
        start = 0
        for slot, (ids, types) in enumerate(row):
            span = index, slice(start, start + len(ids))
            token_ids[span], type_ids[span] = ids, types
            positions[span], segments[span] = counting[: len(ids)], slot + 1
            slots[index, slot] = start
            start += len(ids)
    return {"token_ids": token_ids, "type_ids": type_ids, "positions": positions, "segments": segments, "slots": slots}
