"""Chooses the few shapes that a run compiles, from a sample of its updates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable, Sequence

import numpy as np

from pipetune.backends.plan import Workload
from pipetune.backends.xla.ladder import (
    covering,
    ordinary_maximum,
    power_of_two,
    power_of_two_within,
    row_lengths,
    rung,
)
from pipetune.data_utils.batching.even import EvenBatching, FilledBatching, UpdateShape, longest_row
from pipetune.data_utils.batching.packing import Sizes, pack_evenly
from pipetune.model.blocks import model_width
from pipetune.utilities.arithmetic import ceil_div

_SAMPLED_EXAMPLES = 16384  # a run of no more than these is seen whole, and needs no room for surprises
_FEWEST_SAMPLED_UPDATES = 16
_NEIGHBOURS = 16  # updates that are sampled together
_UPDATES_PER_TRIAL = 64
_COMPILATION_SECONDS = 30  # BERT-base's update takes about this long on one core, and a small model not much less
_PASSES_PER_UPDATE = 3  # the backward pass has twice the matmuls of the forward pass
_ROOM = 1.25  # of the roomiest shape, against the longest usual one
_TYPICAL_ROW = 256
_LONG_TEXT = 512  # tokens; longer texts are too few and too unlike to fill rows of equal length
_FILLED_TOKENS = 8192  # in a micro-batch of long texts, which is enough to keep a device busy
_ACCUMULATION_TOKENS = 512  # adding up a micro-batch's gradients takes about as long as computing this many
_SLACK = 1.1  # a micro-batch this near to the largest example's size cannot usefully be made smaller
_SHORTEST_FREE_ROW = 128  # where the texts are not known
_SHORT_SEGMENT = 8

MostTokens = Callable[[UpdateShape], float]  # that memory allows in a micro-batch of rows like the shape's


@dataclass(frozen=True)
class ShapeFinder:
    """Finds the batching for a number of replicas and a limit on the tokens of a micro-batch.

    The usual shapes are sized for ordinary updates alone, so that an outlier costs only the update that holds it.
    """

    workload: Workload
    examples_per_update: int
    packing: bool
    flops_per_second: float  # of one device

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
        return UpdateShape(1, 1, 1, target_percent=rung(sides.target_percent, 1) if sides else None)

    @property
    def _compilation_tokens(self) -> float:
        """The tokens that a device trains on in the time of one compilation."""
        flops_per_token = _PASSES_PER_UPDATE * sum(block.flops_per_token for block in self.workload.blocks)
        return _COMPILATION_SECONDS * self.flops_per_second / flops_per_token

    @property
    def _attention_scale(self) -> float:
        """The row length at which attention costs as much as the rest of a block. Targets attend to both sides."""
        ratio = self._target_ratio
        return (2 * model_width(self.workload.blocks) + 150) * (1 + ratio) / (1 + ratio + ratio**2)

    @property
    def _target_ratio(self) -> float:
        return (self._blank.target_percent or 0) / 100

    def _with_any_target(self, shape: UpdateShape) -> UpdateShape:
        """The longest target then takes a fifth of a row, or what the longest source takes if that is more."""
        sides = self.workload.sides
        if sides is None:
            return shape
        percent = ceil_div(100 * sides.longest_target, max(sides.longest_source, shape.length // 5))
        return replace(shape, target_percent=rung(max(sides.target_percent, percent), 1))

    @property
    def smallest(self) -> UpdateShape:
        """The least that holds any example."""
        shape = replace(self._blank, rows=self.workload.most_segments, length=rung(self.longest))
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

    @property
    def _most_sampled_updates(self) -> int:
        return max(_FEWEST_SAMPLED_UPDATES, _SAMPLED_EXAMPLES // self.examples_per_update)

    @cached_property
    def _sample(self) -> tuple[list[Sizes], int]:
        """(updates from all over the run, the run's number of updates). Without data, the largest that can be."""
        if self.workload.feed is None:
            segments = [self.longest] * self.workload.most_segments
            return [dict.fromkeys(range(self.examples_per_update), segments)], 1
        feed = self.workload.feed(EvenBatching(shape=self._blank))
        updates = len(feed.order)
        count = min(updates, self._most_sampled_updates)
        # In runs of neighbours, since each epoch that is touched must be shuffled.
        starts = range(0, count, _NEIGHBOURS)
        picked = [start * updates // count + i for start in starts for i in range(min(_NEIGHBOURS, count - start))]
        sample = [feed.sizes(update, self._blank) for update in picked]
        # A target far longer than usual would call for an endless row. Its update is left to the roomiest shape.
        longest = max(self.longest, _LONG_TEXT)
        return [sizes for sizes in sample if max(map(max, sizes.values())) <= longest] or sample, updates

    @cached_property
    def update_tokens(self) -> int:
        """The room that a large update takes."""
        return covering([sum(map(sum, sizes.values())) for sizes in self._sample[0]])

    def _needs(self, sample: Sequence[Sizes], count: int, rows: int, slots: int) -> tuple[np.ndarray, int]:
        """(each update's length of row, the most segments in a row) for those that the slots can hold"""
        packed = list(filter(None, (pack_evenly(sizes, count, rows, slots) for sizes in sample)))
        used = max((len(row) for update in packed for micro_batch in update for row in micro_batch), default=slots)
        return np.array([longest_row(update) for update in packed] or [self.longest]), used

    def _segments_per_micro_batch(self, count: int) -> int:
        """In all but rare updates, if examples may be spread as unevenly as their lengths call for."""
        if self.workload.most_segments == 1:
            return ceil_div(max(map(len, self._sample[0])), count)
        free = [pack_evenly(sizes, count, 1, sum(map(len, sizes.values()))) or [] for sizes in self._sample[0]]
        return covering([max(len(row) for micro_batch in update for row in micro_batch) for update in free])

    def _cheapest_rows(self, count: int) -> int:
        """Returns the rows for each of `count` micro-batches. Few long ones fill best, but attention grows with them.

        It goes by averages. Trial packings would tip between nearly equal choices from one data set to the next.
        """
        segments = self._segments_per_micro_batch(count)
        fewest = ceil_div(segments, self._most_slots or segments)
        by_update = [np.concatenate(list(sizes.values())) for sizes in self._sample[0]]
        sizes = np.concatenate(by_update)
        tokens = sizes.sum() / len(by_update) / count
        usual_longest = np.mean([update.max() for update in by_update])
        unevenness = min(sizes.mean() / 2, 2 * sizes.std())  # by which the longest row exceeds the mean one

        def cost(rows: int) -> float:
            length = max(tokens / rows + unevenness, usual_longest, ceil_div(segments, rows) * sizes.min())
            return rows * length * (1 + length / self._attention_scale)

        powers = (2**exponent for exponent in range(segments.bit_length() + 1))
        return min(sorted({min(segments, max(fewest, power)) for power in powers}), key=cost)

    def _at_depth(self, replicas: int, depth: int, rows: int | None) -> EvenBatching:
        """With `depth` micro-batches for each replica. The roomiest shape is the longest usual one, if that will do."""
        sample, updates = self._sample
        count = replicas * depth
        rows = rows or self._cheapest_rows(count)
        limit = self._most_slots or self.examples_per_update * self.workload.most_segments
        needed, used_slots = self._needs(sample, count, rows, limit)
        # Where slots are cheap, a row has twice its even share, so that their number does not hang on the sample.
        spare_slots = 0 if self._most_slots else 2 * self.examples_per_update / (count * rows)
        slots = min(limit, power_of_two(max(used_slots, spare_slots)))
        longest_segment = ordinary_maximum(np.array([max(map(max, sizes.values())) for sizes in sample]))
        longest_possible = max(used_slots * longest_segment, covering(needed))
        price = self._compilation_tokens / (rows * depth)
        is_whole_run = updates <= self._most_sampled_updates
        lengths = row_lengths(needed, updates, price, longest_possible, is_whole_run=is_whole_run)
        usual = [replace(self._blank, rows=rows, length=length, slots=slots, depth=depth) for length in lengths]
        length = max(lengths[-1], rung(max(needed.max(), self.longest)))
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
        """Returns the batching that finishes the run soonest, with at least `least_depth` micro-batches as a rule."""
        even = self._even(replicas, most_tokens, least_depth)
        if not self.packing or self.workload.sides or self.longest <= _LONG_TEXT:
            return even
        filled = [batching for batching in self._filled(replicas, most_tokens) if batching.micro_batches >= least_depth]
        return min([even, *filled], key=self._cost)

    def _cost(self, batching: EvenBatching) -> float:
        """Estimates the time of the whole run with its compilations, in tokens of a short row."""
        sample, updates = self._sample
        costs = []
        for sizes in sample[:_UPDATES_PER_TRIAL]:
            shape, _ = batching.shaped(lambda _, sizes=sizes: sizes)  # type: ignore[misc]
            tokens = shape.tokens * (1 + shape.length / self._attention_scale)
            costs.append(shape.depth * (tokens + _ACCUMULATION_TOKENS))
        return updates * float(np.mean(costs)) + len(batching.shapes) * self._compilation_tokens

    def _filled(self, replicas: int, most_tokens: MostTokens) -> list[FilledBatching]:
        """Returns batchings whose rows hold the longest text, with room for twice the micro-batches of a large update.

        If a text in windows needs more rows than the others do, there is one with a shape for each, and one without.
        """
        smallest = self.smallest
        rows = power_of_two_within(min(_FILLED_TOKENS, most_tokens(smallest)) / smallest.length)
        segments = self.examples_per_update * self.workload.most_segments
        slots = self._most_slots or min(segments, smallest.length // _SHORT_SEGMENT)
        depth = ceil_div(self.update_tokens, replicas * rows * smallest.length)
        usual = replace(smallest, rows=rows, slots=slots, depth=power_of_two(2 * depth))
        roomiest = replace(usual, rows=max(rows, smallest.rows))
        alone = FilledBatching(replicas, self.packing, roomiest, ceil_div(depth * rows, roomiest.rows))
        if roomiest == usual:
            return [alone]
        return [alone, FilledBatching(replicas, self.packing, roomiest, depth, usual=[usual])]

    def _even(self, replicas: int, most_tokens: MostTokens, least_depth: int) -> EvenBatching:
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
        length = rung(max(self.longest, _SHORTEST_FREE_ROW) if self.packing else self.longest)
        shape = replace(self.smallest, length=length, slots=self._most_slots or length // _SHORT_SEGMENT)
        rows = max(shape.rows, power_of_two_within(most_tokens(shape) / length))
        return EvenBatching(replicas, self.packing, replace(shape, rows=rows))
