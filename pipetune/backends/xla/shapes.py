"""Chooses the few shapes that a run compiles, from a sample of its updates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Callable, Sequence

import numpy as np

from pipetune.backends.plan import Workload
from pipetune.data_utils.batching.even import EvenBatching, UpdateShape, longest_row
from pipetune.data_utils.batching.packing import Sizes, pack_evenly
from pipetune.model.blocks import model_width
from pipetune.utilities.arithmetic import ceil_div

_SAMPLED_EXAMPLES, _FEWEST_SAMPLED_UPDATES, _UPDATES_PER_TRIAL = 8192, 16, 16
_MOST_LENGTHS = 3  # the roomiest shape makes four
_COVERED_PERCENT = 98  # of updates, by the usual shapes
_ROOM = 1.25  # of the roomiest shape, against the longest usual one
_LEAST_SAVING, _COMPILATION_IN_UPDATES = 0.03, 10  # another length must save this share of the run, and this much
_ROW_LENGTHS, _TYPICAL_ROW = (48, 64, 96, 128, 192, 256, 512), 256
_SLACK = 1.1  # a micro-batch this near to the largest example's size cannot usefully be made smaller
_SHORTEST_FREE_ROW, _SHORT_SEGMENT = 128, 8  # where the texts are not known

MostTokens = Callable[[UpdateShape], float]  # that memory allows in a micro-batch of rows like the shape's


def _aligned(length: float) -> int:
    return 8 * math.ceil(length / 8)


def _covering(values: Sequence[int] | np.ndarray) -> int:
    """The least of the updates' values that only rare updates exceed."""
    return int(np.sort(values)[math.ceil(_COVERED_PERCENT / 100 * len(values)) - 1])


def _fewest_lengths(needed: np.ndarray, updates: int) -> list[int]:
    """Ascending lengths that waste little on rows of the `needed` lengths, in a run of so many updates."""
    top = _covering(needed)
    covered = needed[needed <= top]
    candidates = sorted(set(np.percentile(covered, range(0, 100, 4)).astype(int) // 8 * 8) - {top})

    def cost(lengths: Sequence[int]) -> float:
        return float(np.take(lengths, np.searchsorted(lengths, covered)).mean())

    best = [top]
    for extra in range(1, min(_MOST_LENGTHS, len(candidates) + 1)):
        lengths = min(([*map(int, shorter), top] for shorter in combinations(candidates, extra)), key=cost)
        saving = 1 - cost(lengths) / cost(best)
        if saving < _LEAST_SAVING or saving * updates < _COMPILATION_IN_UPDATES:
            break
        best = lengths
    return best


@dataclass(frozen=True)
class ShapeFinder:
    """Finds the batching for a number of replicas and a limit on the tokens of a micro-batch.

    The usual shapes are sized for ordinary updates alone, so that an outlier costs only the update that holds it.
    """

    workload: Workload
    examples_per_update: int
    packing: bool

    @property
    def longest(self) -> int:
        """The most room that a segment takes in a row."""
        workload = self.workload
        if workload.sides:
            return workload.sides.longest_source
        return workload.segment_lengths[1] if workload.segment_lengths else workload.max_length

    @property
    def _blank(self) -> UpdateShape:
        sides = self.workload.sides
        return UpdateShape(1, 1, 1, target_percent=sides.target_percent if sides else None)

    @property
    def _target_ratio(self) -> float:
        return (self._blank.target_percent or 0) / 100

    def _with_any_target(self, shape: UpdateShape) -> UpdateShape:
        """The longest target then takes a fifth of a row, or what the longest source takes if that is more."""
        sides = self.workload.sides
        if sides is None:
            return shape
        percent = ceil_div(100 * sides.longest_target, max(sides.longest_source, shape.length // 5))
        return replace(shape, target_percent=max(sides.target_percent, percent))

    @property
    def smallest(self) -> UpdateShape:
        """The least that holds any example."""
        shape = replace(self._blank, rows=self.workload.most_segments, length=_aligned(self.longest))
        return self._with_any_target(shape)

    def typical(self, tokens: float) -> UpdateShape:
        """A guess at a micro-batch of so many tokens on both sides, for estimates of memory."""
        longer_side = max(1, self._target_ratio)
        length = max(self.longest, _TYPICAL_ROW / longer_side) if self.packing else self.longest
        rows = max(1, round(tokens / longer_side / length))
        return replace(self._blank, rows=rows, length=math.ceil(tokens / longer_side / rows))

    @property
    def _most_slots(self) -> int | None:
        return self.workload.most_slots if self.packing else 1

    @cached_property
    def _sample(self) -> tuple[list[Sizes], int]:
        """(updates from all over the run, the run's number of updates). Without data, the largest that can be."""
        if self.workload.feed is None:
            segments = [self.longest] * self.workload.most_segments
            return [dict.fromkeys(range(self.examples_per_update), segments)], 1
        feed = self.workload.feed(EvenBatching(shape=self._blank))
        updates = len(feed.order)
        count = min(updates, max(_FEWEST_SAMPLED_UPDATES, _SAMPLED_EXAMPLES // self.examples_per_update))
        # In runs of neighbours, since each epoch that is touched must be shuffled.
        starts = range(0, count, _UPDATES_PER_TRIAL)
        picked = [
            start * updates // count + i for start in starts for i in range(min(_UPDATES_PER_TRIAL, count - start))
        ]
        sample = [feed.sizes(update, self._blank) for update in picked]
        # A target far longer than usual would call for an endless row. Its update is left to the roomiest shape.
        longest = max(self.longest, _ROW_LENGTHS[-1])
        return [sizes for sizes in sample if max(map(max, sizes.values())) <= longest] or sample, updates

    @cached_property
    def update_tokens(self) -> int:
        """The room that a large update takes."""
        return _covering([sum(map(sum, sizes.values())) for sizes in self._sample[0]])

    def _needs(self, sample: Sequence[Sizes], count: int, rows: int, slots: int) -> tuple[np.ndarray, int]:
        """(each update's length of row, the most segments in a row) for those that the slots can hold"""
        packed = list(filter(None, (pack_evenly(sizes, count, rows, slots) for sizes in sample)))
        used = max((len(row) for update in packed for micro_batch in update for row in micro_batch), default=slots)
        return np.array([_aligned(longest_row(update)) for update in packed] or [_aligned(self.longest)]), used

    def _segments_per_micro_batch(self, count: int) -> int:
        """In all but rare updates, if examples may be spread as unevenly as their lengths call for."""
        if self.workload.most_segments == 1:
            return ceil_div(max(map(len, self._sample[0])), count)
        free = [pack_evenly(sizes, count, 1, sum(map(len, sizes.values()))) or [] for sizes in self._sample[0]]
        return _covering([max(len(row) for micro_batch in update for row in micro_batch) for update in free])

    def _cheapest_rows(self, count: int) -> int:
        """Few long rows fill best, but attention grows with their length."""
        segments = self._segments_per_micro_batch(count)
        fewest = ceil_div(segments, self._most_slots or segments)
        ratio = self._target_ratio
        # The length at which attention costs as much as the rest of a block. Targets attend to both sides.
        scale = (2 * model_width(self.workload.blocks) + 150) * (1 + ratio) / (1 + ratio + ratio**2)
        tokens = self.update_tokens / count * max(1, ratio)
        candidates = {min(segments, max(fewest, round(tokens / length))) for length in _ROW_LENGTHS}
        trial = sorted(self._sample[0], key=len, reverse=True)[:_UPDATES_PER_TRIAL]

        def cost(rows: int) -> float:
            lengths, _ = self._needs(trial, count, rows, self._most_slots or segments * 4)
            return float(np.mean(rows * lengths * (1 + lengths / scale)))

        return min(sorted(candidates), key=cost)

    def _at_depth(self, replicas: int, depth: int, rows: int | None) -> EvenBatching:
        """With `depth` micro-batches for each replica. The roomiest shape is the longest usual one, made longer."""
        (sample, updates), count = self._sample, replicas * depth
        rows = rows or self._cheapest_rows(count)
        limit = self._most_slots or self.examples_per_update * self.workload.most_segments
        needed, slots = self._needs(sample, count, rows, limit)
        lengths = _fewest_lengths(needed, updates)
        usual = [replace(self._blank, rows=rows, length=length, slots=slots, depth=depth) for length in lengths]
        room = min(max(_ROOM * lengths[-1], needed.max()), slots * self.longest)
        length = max(lengths[-1], _aligned(max(room, self.longest)))
        rows_of_an_example = ceil_div(self.workload.most_segments, min(slots, length // self.longest))
        roomiest = replace(usual[0], rows=max(rows, rows_of_an_example), length=length)
        return EvenBatching(replicas, self.packing, self._with_any_target(roomiest), depth, usual=usual)

    def _with_roomiest_within(self, batching: EvenBatching, most_tokens: MostTokens) -> EvenBatching:
        """If that shape is too large, it gets fewer or shorter rows, and as many more micro-batches as that takes."""
        roomiest, top = batching.roomiest, batching.usual[-1]
        if roomiest.tokens <= most_tokens(roomiest):
            return batching
        rows = max(self.smallest.rows, int(min(most_tokens(self.smallest), roomiest.tokens) // self.smallest.length))
        slots = self._most_slots or max(top.slots, self.smallest.length // _SHORT_SEGMENT)
        shape = replace(self.smallest, rows=rows, slots=slots)
        shortage = max(_ROOM**2 * top.tokens / shape.tokens, top.rows * top.slots / (rows * slots))
        depth = min(math.ceil(top.depth * shortage), ceil_div(self.examples_per_update, batching.replicas))
        return replace(batching, shape=replace(shape, depth=depth))

    def as_written(self, replicas: int, rows: int | None, depth: int | None) -> EvenBatching:
        depth = depth or ceil_div(ceil_div(self.examples_per_update, replicas), rows or self.examples_per_update)
        return self._at_depth(replicas, depth, rows)

    def for_training(self, replicas: int, most_tokens: MostTokens, least_depth: int = 1) -> EvenBatching:
        """With as few micro-batches as `most_tokens` allows, or else with one example in each."""
        deepest = ceil_div(self.examples_per_update, replicas)
        largest_example = _SLACK * self.smallest.tokens if self.workload.most_segments > 1 else 0
        guess = max(most_tokens(self.typical(_TYPICAL_ROW)), largest_example)
        depth = max(least_depth, math.ceil(self.update_tokens / replicas / guess))
        while True:
            batching = self._at_depth(replicas, min(depth, deepest), None)
            top = batching.usual[-1]
            if top.tokens <= max(most_tokens(top), largest_example) or depth >= deepest:
                return self._with_roomiest_within(batching, most_tokens)
            depth = math.ceil(1.1 * depth)

    def for_prediction(self, replicas: int, most_tokens: MostTokens) -> EvenBatching:
        length = _aligned(max(self.longest, _SHORTEST_FREE_ROW) if self.packing else self.longest)
        shape = replace(self.smallest, length=length, slots=self._most_slots or length // _SHORT_SEGMENT)
        rows = max(shape.rows, int(most_tokens(shape) // length))
        return EvenBatching(replicas, self.packing, replace(shape, rows=rows))
