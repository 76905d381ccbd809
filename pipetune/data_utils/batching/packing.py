"""Decides which segments share a row and which rows share a micro-batch. Pure functions of the lengths."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import List, Mapping, NamedTuple, Sequence

from pipetune.utilities.arithmetic import ceil_div


class PackedSegment(NamedTuple):
    """One segment of one example."""

    size: int
    example: int
    segment: int


Row = List[PackedSegment]
Sizes = Mapping[int, Sequence[int]]  # example -> the length of each of its segments


@dataclass(frozen=True)
class Shape:
    """The fixed shape of a micro-batch."""

    rows: int
    length: int
    slots: int  # segments per row; 1 without packing


def _pieces(sizes: Sizes, examples: Sequence[int]) -> list[PackedSegment]:
    return [
        PackedSegment(size, example, segment) for example in examples for segment, size in enumerate(sizes[example])
    ]


def _partition(sizes: Sequence[int], count: int, most: int | None = None) -> list[list[int]]:
    """Indices into `sizes`, in at most `count` groups whose largest sum is small. A group has at `most` so many."""
    groups: list[list[int]] = [[] for _ in range(min(count, len(sizes)))]
    lightest = [(0, group) for group in range(len(groups))]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, group = lightest[0]
        groups[group].append(index)
        if len(groups[group]) == most:
            heapq.heappop(lightest)
        else:
            heapq.heapreplace(lightest, (load + sizes[index], group))
    loads = [sum(sizes[index] for index in group) for group in groups]
    for _ in sizes:
        if not _swap_from_heaviest(groups, loads, sizes):
            break
    return groups


def _swap_from_heaviest(groups: list[list[int]], loads: list[int], sizes: Sequence[int]) -> bool:
    """Makes the best swap between the heaviest group and the lightest one that has a swap to offer."""
    *others, heavy = sorted(range(len(groups)), key=loads.__getitem__)
    for light in others:
        gap = loads[heavy] - loads[light]
        if gap < 2:
            return False
        swaps = [(abs(gap - 2 * (sizes[a] - sizes[b])), a, b) for a in groups[heavy] for b in groups[light]]
        new_gap, a, b = min(swaps)
        if new_gap < gap:
            groups[heavy][groups[heavy].index(a)], groups[light][groups[light].index(b)] = b, a
            loads[heavy] -= sizes[a] - sizes[b]
            loads[light] += sizes[a] - sizes[b]
            return True
    return False


def fit_rows(pieces: Sequence[PackedSegment], attention_scale: float, most_rows: int | None = None) -> list[Row]:
    """Rows of nearly equal length, where the length is free.

    Few long rows fill best, but attention grows with a row's length: at a length of `attention_scale` it costs as
    much as the rest of a block. This picks the count of rows with the least total cost.
    """
    sizes = [piece.size for piece in pieces]
    total = sum(sizes)

    def cost(rows: int, length: float) -> float:
        return rows * length * (1 + length / attention_scale)

    best: list[list[int]] = []
    best_cost = float("inf")
    for count in range(min(len(sizes), most_rows or len(sizes), ceil_div(total, max(sizes))), 0, -1):
        if cost(count, total / count) >= 0.995 * best_cost:  # even perfect rows would gain next to nothing
            break
        groups = _partition(sizes, count)
        found = cost(count, max(sum(sizes[index] for index in group) for group in groups))
        if found < best_cost:
            best, best_cost = groups, found
    return [[pieces[index] for index in group] for group in best]


def pack_free(sizes: Sizes, count: int, attention_scale: float, most_rows: int | None = None) -> list[list[Row]]:
    """Packs into at most `count` micro-batches of nearly equal token counts, each in the shape that suits it."""
    examples = list(sizes)
    groups = _partition([sum(sizes[example]) for example in examples], count)
    pieces = [_pieces(sizes, [examples[index] for index in group]) for group in groups]
    return [fit_rows(group, attention_scale, most_rows) for group in pieces]


def pack_evenly(sizes: Sizes, count: int, rows: int, slots: int) -> list[list[Row]] | None:
    """Exactly `count` micro-batches of at most `rows` rows, all about equally long. None if the slots run out."""
    examples = list(sizes)
    most_examples = rows * slots // max(map(len, sizes.values()))
    if len(examples) > count * most_examples:  # then the slots suffice only if few examples have many segments
        most_examples = max(rows * slots, ceil_div(len(examples), count))
    micro_batches: list[list[Row]] = [[] for _ in range(count)]
    groups = _partition([sum(sizes[example]) for example in examples], count, most_examples)
    for micro_batch, group in zip(micro_batches, groups):
        pieces = _pieces(sizes, [examples[index] for index in group])
        if len(pieces) > rows * slots:
            return None
        for row in _partition([piece.size for piece in pieces], rows, slots):
            micro_batch.append([pieces[index] for index in row])
    return micro_batches


def one_per_row(sizes: Sizes, count: int) -> list[list[Row]]:
    """Returns at most `count` micro-batches of unpacked rows, with similar lengths together."""
    examples = sorted(sizes, key=lambda example: -max(sizes[example]))
    step = ceil_div(len(examples), count)
    return [[[piece] for piece in _pieces(sizes, examples[i : i + step])] for i in range(0, len(examples), step)]


def pack_fixed(sizes: Sizes, shape: Shape) -> list[list[Row]]:
    """Packs into as few micro-batches of `shape` as first-fit decreasing finds."""
    batches: list[list[Row]] = []
    for example in sorted(sizes, key=lambda example: -sum(sizes[example])):
        pieces = sorted(_pieces(sizes, [example]), reverse=True)
        if not any(_place(pieces, rows, shape) for rows in batches):
            batches.append([[] for _ in range(shape.rows)])
            if not _place(pieces, batches[-1], shape):
                raise ValueError(f"an example of {len(pieces)} segments does not fit in {shape.rows} rows")
    return batches


def _place(pieces: Sequence[PackedSegment], rows: list[Row], shape: Shape) -> bool:
    """Adds all of an example's pieces to `rows`, or none."""
    used: list[Row] = []
    for piece in pieces:
        for row in rows:
            if len(row) < shape.slots and sum(other.size for other in row) + piece.size <= shape.length:
                row.append(piece)
                used.append(row)
                break
        else:
            for row in used:
                row.pop()
            return False
    return True
