"""Which examples make up each update."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.data_utils.batching.order import BalancedSampler, Order, PhaseOrder, ShuffleSampler

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@seeded
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 80))
def test_each_epoch_holds_each_row_once_and_the_total_is_exact(rows, size, total):
    order = Order([PhaseOrder(ShuffleSampler(np.arange(rows)), total, size)], seed=3)
    backwards = [order.examples(update).tolist() for update in reversed(range(len(order)))]
    drawn = [example for update in reversed(backwards) for example in update]
    assert drawn == [e for update in range(len(order)) for e in Order(order.phases, 3).examples(update).tolist()]
    assert len(drawn) == total
    assert all(len(set(drawn[at : at + rows])) == len(drawn[at : at + rows]) for at in range(0, total, rows))


def test_epochs_and_seeds_differ_and_balanced_epochs_are_balanced():
    phases = [PhaseOrder(BalancedSampler([np.arange(5), np.arange(5, 100)]), 20, 10)]
    epochs = [Order(phases, seed).examples(update) for seed in (1, 2) for update in (0, 1)]
    assert len({tuple(sorted(epoch)) for epoch in epochs}) == 4
    assert all(sorted(epoch[epoch < 5]) == [0, 1, 2, 3, 4] and len(epoch) == 10 for epoch in epochs)
