"""Input columns that are copied into predictions."""

import json

import pytest

import pipetune
from pipetune.cli import main
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits import streaming
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from tests import kit
from tests.data_utils.file_samples import CASES, TICKETS_CSV, load, refusal, save, warnings_in

RELEASE = kit.ROOT / "tests/fixtures/release_5a1ba6f"
CLASSIFIER, T5 = RELEASE / "stopped/classes-fused", RELEASE / "stopped/t5-traced"
CELLS = ["007", "padded ", "cafe\u0301", "=1+1", "-3.50", 'two\nlines, "quoted"', ""]


def with_notes(path, count, seed=0):
    rows = [{**row, "Note": f"about {row['id']}"} for row in kit.made_up_rows(count, seed)]
    return kit.write_rows(path, rows)


def test_cells_follow_their_rows_when_some_are_left_out_and_some_held_out(tmp_path):
    rows = kit.read_rows(with_notes(tmp_path / "a.csv", 600))  # more than a chunk
    rows[3]["text"] = rows[520]["label"] = ""
    dataset = load(kit.write_rows(tmp_path / "a.csv", rows), validation_fraction=0.2, run={"keep_columns": "note"})
    for split in (dataset.phases[0], dataset.held_out["validation"]):
        assert split.kept == {"Note": [f"about {name}" for name in split.ids]}


def test_keeping_a_column_does_not_change_what_is_text(tmp_path):
    path = with_notes(tmp_path / "a.csv", 9)
    train = load(path, run={"keep_columns": ["text", "Note"]}).phases[0]
    assert train.texts == load(path).phases[0].texts == [train.kept["text"]]


def test_a_number_follows_its_name_and_a_file_may_lack_a_column(tmp_path, caplog):
    test = save(tmp_path, "note,text\nmine,red river\n")
    bare = save(tmp_path, "text\nblue stone\n", "bare.csv")
    data = {"test_file": [test, bare], "validation_fraction": 0.3}
    held_out = load(with_notes(tmp_path / "a.csv", 9), **data, run={"keep_columns": "4,label"}).held_out
    assert list(held_out["validation"].kept) == ["Note", "label"]
    assert held_out["test"].kept == {"Note": ["mine", ""]}
    assert "bare.csv has no column 'label', so its predictions go without it" in warnings_in(caplog)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("notes", "a.csv has no column 'notes'. Did you mean 'Note'?"),
        ("Note", "tickets.csv has no column 'Note'"),  # only the training file has it
        ("id", "the column 'id' cannot be kept"),
    ],
)
def test_mistakes_are_found_in_reading(tmp_path, column, message):
    train, validation = with_notes(tmp_path / "a.csv", 9), save(tmp_path, TICKETS_CSV)
    assert message in refusal(train, validation_file=validation, run={"keep_columns": column})


def test_text_to_text_keeps_them(tmp_path):
    data = {"train_file": with_notes(tmp_path / "a.csv", 9), "keep_columns": "Note", "validation_fraction": 0.3}
    split = load_text_pairs(pipetune.load_options(task="text_to_text", data=data)).held_out["validation"]
    assert split.kept == {"Note": [f"about {name}" for name in split.ids]}


@pytest.mark.slow
@pytest.mark.parametrize("model", [CLASSIFIER, T5], ids=["classification", "text_to_text"])
def test_predict_copies_cells_as_they_stand_and_guards_formulas(tmp_path, model):
    path = kit.write_rows(tmp_path / "new.csv", [{"text": "red river", "=note": cell} for cell in CELLS])
    rows = pipetune.predict(model, path, **{"data.keep_columns": ["=note"]})
    assert list(rows[0])[:3] == ["id", "=note", "prediction"]
    assert [row["=note"] for row in rows] == CELLS
    if model == CLASSIFIER:
        flags = ["predict", "--model", str(model), "--input", path, "--keep-columns", "2", "--output"]
        assert main([*flags, str(tmp_path / "out.csv")]) == main([*flags, str(tmp_path / "out.jsonl")]) == 0
        guarded = [cell.replace("=", "'=") for cell in CELLS]
        assert [row["'=note"] for row in kit.read_rows(tmp_path / "out.csv")] == guarded
        assert [json.loads(line)["=note"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == CELLS


def test_predict_streams_them(tmp_path):
    path = with_notes(tmp_path / "a.csv", 5)
    chunks = streaming.stream_split([path], Reading(), keep_columns=["Note"], chunk_rows=3)
    assert [chunk.kept["Note"][0] for chunk in chunks] == ["about r0-0", "about r0-3"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (CLASSIFIER, {"input": [{"text": "red", "prob_red": 1}]}, "'prob_red' cannot be kept"),
        (CLASSIFIER, {"input": [{"text": "red"}]}, "<input> has no column 'prob_red'"),
        (CLASSIFIER, {"text": "red"}, "--text has none"),
        (T5, {"input": CASES / "fasttext.txt"}, "fasttext.txt has no column"),
    ],
)
def test_predict_refuses_what_it_cannot_keep(model, options, message):
    with pytest.raises(pipetune.UserError, match=message):
        pipetune.predict(model, keep_columns="prob_red", **options)
