"""What `predict` and `evaluate` refuse. tests/end_to_end has their results."""

import pytest

import pipetune
from tests import kit

RELEASE = kit.ROOT / "tests" / "fixtures" / "release_5a1ba6f"
CLASSIFIER, T5 = RELEASE / "stopped/classes-fused", RELEASE / "stopped/t5-traced"
ROWS = RELEASE / "data/classes-validation.csv"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("~nobody_at_all/model", {"text": ["red"]}, "there is no such folder"),
        (CLASSIFIER, {}, "either --input FILE or --text TEXT"),
        (CLASSIFIER, {"input": ROWS, "text": ["red"]}, "either --input FILE or --text TEXT"),
        (CLASSIFIER, {"text": ["red"], "num_beams": 2}, "--num-beams cannot be used here, .* does classification"),
        (T5, {"text": ["red"], "text_pair": ["a"]}, "--text-pair cannot be used here, .* does text_to_text"),
        (CLASSIFIER, {"input": ROWS, "output": "rows.xlsx"}, r"ends in \.csv, \.tsv, \.jsonl"),
        (CLASSIFIER, {"input": ROWS, "output": "."}, "is a folder"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pipetune.UserError, match=message):
        pipetune.predict(model, **options)
    assert list(tmp_path.iterdir()) == []


def test_evaluate_needs_a_file():
    with pytest.raises(pipetune.UserError, match="Name the labelled file"):
        pipetune.evaluate(CLASSIFIER, [])


@pytest.mark.slow
def test_an_output_may_begin_with_a_tilde_that_names_no_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pipetune.predict(CLASSIFIER, text="red", output="~rows.csv") == 1
    assert (tmp_path / "~rows.csv").exists()
