"""From texts to micro-batches: tokenising, order and packing."""

import json
from collections import Counter

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune import UserError
from pipetune.data_utils.batches import Batching
from pipetune.data_utils.encoding import encode_texts
from pipetune.data_utils.order import Balanced, Order, PhaseOrder, Shuffled
from pipetune.data_utils.packing import Shape
from pipetune.data_utils.tokenizer import Tokenizer
from pipetune.options.training import DEFAULT_MODEL
from pipetune.utilities.model_source import ModelSource

LONG = " ".join(f"word{index}" for index in range(150))
seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
sizes = st.lists(st.lists(st.integers(1, 32), min_size=1, max_size=3), min_size=1, max_size=40).map(
    lambda examples: dict(enumerate(examples))
)


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("length", [16, 17, 200])
def test_pairs_are_cut_as_transformers_cuts_them(name, length):
    """MiniLM's tokenizer.json pads and cuts at 128, which must not show."""
    pairs = [(LONG, "short"), ("short", LONG), (LONG, LONG), (LONG, LONG[:400]), ("", LONG), ("Ünï", "[SEP] <s>")]
    columns = list(map(list, zip(*pairs)))
    expected = transformers.AutoTokenizer.from_pretrained(name)(
        *columns, truncation=True, max_length=length, return_token_type_ids=True
    )
    examples = encode_texts(Tokenizer(ModelSource(name)), columns, length, "head")
    for row in range(len(pairs)):
        ids, types = examples.segment(row, 0)
        assert (ids.tolist(), types.tolist()) == (expected["input_ids"][row], expected["token_type_ids"][row])
    assert (examples.lengths < examples.full_lengths).tolist() == [True] * 5 + [False]


def test_a_saved_tokenizer_neither_cuts_nor_pads(tmp_path):
    Tokenizer(ModelSource(DEFAULT_MODEL)).save(tmp_path, 512)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    assert (saved["truncation"], saved["padding"]) == (None, None)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("head", ["red green blue river"]),
        ("head_tail", ["red stone house paper"]),
        ("windows", ["red green blue river", "stone house paper"]),
    ],
)
def test_what_is_kept_of_a_long_text(model, mode, expected):
    tokenizer = Tokenizer(ModelSource(model))
    examples = encode_texts(tokenizer, [["red green blue river stone house paper"]], 6, mode)
    kept = [tokenizer.decode(examples.segment(0, i)[0].tolist()) for i in range(len(examples.segment_lengths(0)))]
    assert kept == expected


def test_a_length_with_no_room_for_text_is_refused(model):
    with pytest.raises(UserError, match="no room for text"):
        encode_texts(Tokenizer(ModelSource(model)), [["a"], ["a"]], 4, "head")


@seeded
@given(sizes, st.booleans(), st.booleans(), st.integers(1, 3), st.integers(1, 5))
def test_every_segment_is_placed_once_and_examples_stay_whole(sizes, packing, is_fixed, replicas, depth):
    shape = Shape(rows=3, length=32, slots=4 if packing else 1) if is_fixed else None
    batches = Batching(replicas, packing, shape, depth).split(sizes)
    placed = Counter(piece for rows in batches for row in rows for piece in row)
    assert placed == Counter((size, e, index) for e, own in sizes.items() for index, size in enumerate(own))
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


@seeded
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 80))
def test_each_epoch_holds_each_row_once_and_the_total_is_exact(rows, size, total):
    order = Order([PhaseOrder(Shuffled(np.arange(rows)), total, size)], seed=3)
    backwards = [order.examples(update).tolist() for update in reversed(range(len(order)))]
    drawn = [example for update in reversed(backwards) for example in update]
    assert drawn == [e for update in range(len(order)) for e in Order(order.phases, 3).examples(update).tolist()]
    assert len(drawn) == total
    assert all(len(set(drawn[at : at + rows])) == len(drawn[at : at + rows]) for at in range(0, total, rows))


def test_epochs_and_seeds_differ_and_balanced_epochs_are_balanced():
    phases = [PhaseOrder(Balanced([np.arange(5), np.arange(5, 100)]), 20, 10)]
    epochs = [Order(phases, seed).examples(update) for seed in (1, 2) for update in (0, 1)]
    assert len({tuple(sorted(epoch)) for epoch in epochs}) == 4
    assert all(sorted(epoch[epoch < 5]) == [0, 1, 2, 3, 4] and len(epoch) == 10 for epoch in epochs)
