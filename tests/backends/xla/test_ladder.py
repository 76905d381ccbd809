"""The sizes that shapes take, and how many of them a run is worth."""

import numpy as np

from pipetune.backends.xla.ladder import row_lengths, rung

NEEDED = np.random.RandomState(0).normal(200, 25, 256).astype(int)


def test_there_are_four_rungs_to_a_doubling():
    assert sorted({rung(size) for size in range(41, 321)}) == [48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320]
    assert all(size <= rung(size) < size + max(8, size / 4) for size in range(1, 9000))


def test_more_lengths_are_compiled_only_where_they_save_more_than_they_cost():
    assert row_lengths(NEEDED, updates=300, compilation_price=1e6, limit=1000) == [384]
    assert row_lengths(NEEDED, updates=30_000, compilation_price=1e6, limit=1000) == [224, 384]
    assert len(row_lengths(NEEDED, updates=30_000, compilation_price=1e3, limit=1000)) == 3


def test_neither_an_outlier_nor_an_impossible_update_sets_the_length():
    assert row_lengths(np.append(NEEDED, 5000), updates=300, compilation_price=1e6, limit=9000) == [384]
    assert row_lengths(NEEDED.clip(0, 256), updates=300, compilation_price=1e6, limit=256) == [256]


def test_a_run_that_was_seen_whole_leaves_no_room_for_longer_updates():
    lengths = row_lengths(NEEDED, updates=len(NEEDED), compilation_price=1e6, limit=1000, is_whole_run=True)
    assert lengths == [rung(NEEDED.max())] == [320]
