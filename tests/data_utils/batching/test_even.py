"""Even micro-batches of fixed shapes, for updates of any make-up."""

from dataclasses import replace

import numpy as np
import pytest

from pipetune.data_utils.batching.even import EvenBatching, UpdateShape, longest_row


def batching(replicas, depth, rows, slots, lengths):
    usual = [UpdateShape(rows, length, slots, depth) for length in lengths]
    return EvenBatching(replicas, slots > 1, replace(usual[-1], rows=max(rows, 3), length=48), depth, usual=usual)


@pytest.mark.parametrize("seed", range(40))
def test_every_segment_is_placed_once_within_the_shape(seed):
    random = np.random.RandomState(seed)
    replicas, depth, rows, slots = random.randint(1, 5, 4).tolist()
    segments = random.randint(1, random.choice([2, 4]), random.randint(1, 60))
    sizes = {example: random.randint(1, 41, count).tolist() for example, count in enumerate(segments)}
    shape, planned = batching(replicas, depth, rows, slots, [16, 32]).shaped(lambda shape: sizes)

    assert len(planned) == replicas * shape.depth
    assert all(len(own) <= shape.rows and all(len(row) <= shape.slots for row in own) for own in planned)
    assert longest_row(planned) <= shape.length
    placed = [(p.example, p.segment, p.size, index) for index, own in enumerate(planned) for row in own for p in row]
    assert sorted(entry[:3] for entry in placed) == [(e, i, size) for e in sizes for i, size in enumerate(sizes[e])]
    assert len({(example, index) for example, _, _, index in placed}) == len(sizes)  # an example stays together
    assert all(planned[: min(replicas, len(sizes))])


def test_an_update_takes_the_shortest_shape_that_holds_it():
    def shape_for(count, size):
        return batching(2, 1, 1, 4, [16, 32]).shaped(lambda shape: dict.fromkeys(range(count), (size,)))[0]

    shapes = [shape_for(4, size) for size in (8, 9, 17, 48)]
    assert [(shape.rows, shape.length) for shape in shapes] == [(1, 16), (1, 32), (3, 48), (3, 48)]
    assert shape_for(7, 48).depth == 2
