"""Which rows a T5 is scored on, and what its scores may choose."""

from pathlib import Path

import pytest

import pipetune
from pipetune.run.setup import set_up
from tests import kit


def split_off(options, folder, rows, **changes):
    """Returns the sources that a run holds out of these rows."""
    files = {"data.train_file": kit.write_rows(folder / "rows.csv", rows), "data.validation_file": []}
    [sources] = set_up(options(**{**kit.text_to_text(folder), **files, **changes})).task.input_texts("validation")
    assert sources
    return sources


def test_rows_with_equal_sources_are_held_out_together(options, tmp_path):
    texts = dict.fromkeys(row["text"] for row in kit.made_up_rows(60, 0))
    rows = [{"source": text, "target": target} for target in kit.WORDS[:3] for text in texts]
    held_out = split_off(options, tmp_path, rows)
    assert all(held_out.count(source) == 3 for source in held_out)


def test_the_rows_of_a_group_are_held_out_together(options, tmp_path):
    rows = [{"source": f"{a} {b}", "target": b, "book": a} for b in kit.WORDS[:5] for a in kit.WORDS]
    held_out = split_off(options, tmp_path, rows, **{"data.group_column": "book"})
    books = [source.split()[0] for source in held_out]
    assert all(books.count(book) == 5 for book in books)


def test_the_test_rows_that_have_a_target_are_scored(options, tmp_path):
    changes = {**kit.text_to_text(tmp_path), "do_training": False, "do_validation": False}
    sources = [row["source"] for row in kit.read_rows(changes["data.validation_file"])][:5]
    written = [row["prediction"] for row in pipetune.predict(changes["model"], text=sources, max_target_length=8)]
    targets = ["", written[1], written[2], written[3], "nothing alike"]
    rows = [{"source": source, "target": target} for source, target in zip(sources, targets)]
    results = pipetune.train(options(**changes, **{"data.test_file": kit.write_rows(tmp_path / "test.csv", rows)}))
    assert results["test"]["rows"] == 4
    assert results["test"]["exact_match"] == 0.75
    assert len(kit.read_rows(Path(results["run_dir"], "predictions/test.csv"))) == 5


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["bleu", "exact_match"])
def test_a_score_that_is_always_zero_leaves_the_last_weights(options, tmp_path, metric):
    rows = [{"source": row["text"], "target": "never written by this model"} for row in kit.made_up_rows(12, 5)]
    changes = {**kit.text_to_text(tmp_path), "data.validation_file": kit.write_rows(tmp_path / "other.csv", rows)}
    recipe = {"num_epochs": 3, "validation.every": "epoch", "validation.metric": metric}
    results = pipetune.train(options(**changes, **recipe))
    assert results["validation"][metric] == 0
    assert results["train"]["exported_update"] == results["train"]["updates"]
    assert results["failed"]
