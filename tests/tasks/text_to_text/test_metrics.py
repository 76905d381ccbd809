"""Scores of generated texts."""

import pytest
import sacrebleu

from pipetune.tasks.text_to_text import metrics


def test_bleu_is_sacrebleus_corpus_score():
    said, meant = (
        ["The cat sat on a mat.", "", "Hello,  world"],
        ["The cat sat on the mat today.", "No.", "Hello, world"],
    )
    expected = {"bleu": sacrebleu.corpus_bleu(said, [meant]).score, "exact_match": 1 / 3}
    assert metrics.score(metrics.row_statistics(said, meant)) == pytest.approx(expected)
