"""Which segments share a row, and which rows a micro-batch."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.data_utils.batching.batches import Batching
from pipetune.data_utils.batching.packing import Shape

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
sizes = st.lists(st.lists(st.integers(1, 32), min_size=1, max_size=3), min_size=1, max_size=40).map(
    lambda examples: dict(enumerate(examples))
)


@seeded
@given(sizes, st.booleans(), st.booleans(), st.integers(1, 3), st.integers(1, 5))
def test_every_segment_is_placed_once_and_examples_stay_whole(sizes, packing, is_fixed, replicas, depth):
    shape = Shape(rows=3, length=32, slots=4 if packing else 1) if is_fixed else None
    batches = Batching(replicas, packing, shape, depth).split(sizes)
    placed = Counter(piece for rows in batches for row in rows for piece in row)
    assert placed == Counter((size, e, index) for e, lengths in sizes.items() for index, size in enumerate(lengths))
    assert sum(len({piece.example for row in rows for piece in row}) for rows in batches) == len(sizes)
    for rows in batches:
        assert all(len(row) <= (shape.slots if shape else 1000 if packing else 1) for row in rows)
        assert not shape or (len(rows) == 3 and all(sum(piece.size for piece in row) <= 32 for row in rows))


def test_free_rows_are_nearly_full():
    random, real, computed = np.random.RandomState(0), 0, 0
    for _ in range(50):
        for rows in Batching(replicas=2).split({e: [int(random.gamma(2, 7)) + 3] for e in range(32)}):
            lengths = [sum(piece.size for piece in row) for row in rows]
            real, computed = real + sum(lengths), computed + max(lengths) * len(lengths)
    assert real / computed > 0.98
