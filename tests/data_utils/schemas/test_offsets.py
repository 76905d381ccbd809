"""The cost of finding a place in a text does not grow with the text."""

import tracemalloc

import numpy as np
import pytest

from pipetune.data_utils.schemas import offsets
from pipetune.data_utils.tokens.offsets import covering


def test_finding_the_tokens_of_a_word_does_not_copy_all_tokens():
    """A copy for each word once made tagging a document quadratic in its length."""
    tokens = np.arange(2_000_000, dtype=np.int32).reshape(-1, 2)
    tracemalloc.start()
    try:
        found = covering(tokens, 1000, 1005)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == range(500, 503)
    assert peak_bytes < tokens.nbytes / 100


def test_a_shifted_span_is_found_again_without_looking_at_the_whole_text(monkeypatch):
    looked_at = []
    cuts_a_word = offsets.cuts_a_word
    monkeypatch.setattr(offsets, "cuts_a_word", lambda text, span: looked_at.append(span) or cuts_a_word(text, span))
    assert offsets.find_again("to Oslo.  " * 10_000, "Oslo", 50_005) == (50_003, 50_007)
    assert len(looked_at) < 100


@pytest.mark.parametrize(("stated", "start"), [(-5, 5010), (3, 5010), (7000, 5010), (9000, 10015), (10**30, 10015)])
def test_a_far_exact_word_comes_before_a_near_loose_one(stated, start):
    text = "oslo Oslon" + " " * 5000 + "Oslo" + " " * 5001 + "Oslo"
    assert offsets.find_again(text, "Oslo", stated) == (start, start + 4)
