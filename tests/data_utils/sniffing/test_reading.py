"""An export remembers how its data was read, and `evaluate` and `predict` read like files in that way."""

import csv
import json
from pathlib import Path

import pytest

import pipetune
from pipetune.data_utils.history import History
from pipetune.data_utils.splits.loading import load_dataset
from tests import kit
from tests.data_utils.file_samples import CASES

ROWS = [{**row, "urgent": "yes" if index % 4 else "no"} for index, row in enumerate(kit.made_up_rows(23, 2))]


def write(path, rows, *, header=True, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as stream:
        csv.writer(stream, **dialect).writerows([*[list(rows[0])] * header, *(row.values() for row in rows)])
    return str(path)


def trained_on(options, path, changes=(), **data):
    files = {"train_file": path, "validation_file": path, **data}
    results = pipetune.train(options(**dict(changes), **{f"data.{name}": value for name, value in files.items()}))
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], path), kit.saved_models_scores(results, "validation"))
    return results


@pytest.mark.slow
def test_the_label_column_is_remembered_and_may_be_overruled(options, tmp_path, capsys):
    rows = [{**row, "label": "no" if row["urgent"] == "yes" else "yes"} for row in ROWS]
    results = trained_on(options, write(tmp_path / "rows.csv", rows), label_column="urgent")
    run, accuracy = results["run_dir"], results["validation"]["accuracy"]
    reordered = write(tmp_path / "reordered.tsv", [dict(reversed(row.items())) for row in rows], delimiter="\t")
    assert pipetune.evaluate(run, reordered)["accuracy"] == accuracy
    assert pipetune.evaluate(run, reordered, label_column="label")["accuracy"] == pytest.approx(1 - accuracy)
    assert "Warning" not in capsys.readouterr().err
    pipetune.evaluate(run, write(tmp_path / "other.csv", [{"text": r["text"], "label": r["urgent"]} for r in rows]))
    assert "has its labels in 'label', unlike the training file ('urgent')" in capsys.readouterr().err


@pytest.mark.slow
def test_columns_by_number_hold_only_for_files_of_the_same_shape(options, tmp_path):
    rows = [
        {"label": r["label"], "key": r["id"], "note": "a b c", "text": r["text"], "urgent": r["urgent"]} for r in ROWS
    ]
    path = write(tmp_path / "rows.csv", rows, header=False)
    run = trained_on(options, path, header=False, text_columns=["4"], label_column=["5"], id_column="2")["run_dir"]
    predicted = pipetune.predict(run, path)
    assert [row["id"] for row in predicted] == [row["key"] for row in rows]
    named = [{"id": row["key"], "a": 1, "b": 2, "c": 3, "text": row["text"]} for row in rows]
    assert pipetune.predict(run, write(tmp_path / "named.csv", named)) == predicted


@pytest.mark.slow
def test_the_format_is_remembered_and_does_no_harm_to_other_files(options, tmp_path):
    """Both bytes are letters in Windows-1252 too, and `/` is no usual separator."""
    rows = [{"text": row["text"], "label": {"yes": "aж/b", "no": "cб"}[row["urgent"]]} for row in ROWS]
    path = write(tmp_path / "rows.csv", rows, encoding="cp1251", delimiter="~")
    results = trained_on(options, path, encoding="cp1251", delimiter="~", label_separator="/", problem="multi_label")
    assert sorted(results["validation"]["per_class"]) == ["aж", "b", "cб"]
    usual = write(tmp_path / "usual.csv", rows)
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], usual), kit.saved_models_scores(results, "validation"))


@pytest.mark.slow
def test_the_test_files_own_text_and_id_columns_are_remembered(options, tmp_path):
    rows = [{"id": 7, "ref": row["id"], "text": "the a of", "content": row["text"]} for row in ROWS]
    test = {"test_file": write(tmp_path / "test.csv", rows), "test_text_columns": ["content"], "id_column": "ref"}
    run = trained_on(options, write(tmp_path / "rows.csv", ROWS), **test)["run_dir"]
    expected = kit.read_rows(f"{run}/predictions/test.csv")
    predicted = pipetune.predict(run, test["test_file"])
    assert [row["id"] for row in predicted] == [row["ref"] for row in rows]
    assert [row["prob_red"] for row in predicted] == pytest.approx([float(r["prob_red"]) for r in expected], abs=1e-5)


@pytest.mark.slow
def test_t5_remembers_its_target_column(options, tmp_path):
    changes = {name: value for name, value in kit.text_to_text(tmp_path).items() if not name.startswith("data.")}
    rows = [{"source": row["text"], "target": "sings sings", "short": row["label"]} for row in ROWS]
    path = write(tmp_path / "rows.txt", rows, delimiter="\t")
    changes.update({"num_epochs": 12, "optimizer_opts.learning_rate.max_learning_rate": 0.02})
    assert trained_on(options, path, changes, label_column="short")["validation"]["exact_match"] > 0


@pytest.mark.slow
def test_ids_come_back_exactly_and_never_as_a_formula(options, tmp_path):
    exact, formulas = ["-AbC", "+x_1", "@ann", "007", "e\u0301", "1e3"], ["=1+1", "-2+cmd|' /C calc'!A0", "@SUM(A1)"]
    path = write(tmp_path / "new.csv", [{"id": name, "text": "red train"} for name in (*exact, *formulas)])
    run = pipetune.train(options())["run_dir"]
    assert [row["id"] for row in pipetune.predict(run, path)] == [*exact, *formulas]
    pipetune.predict(run, path, tmp_path / "out.csv")
    assert [row["id"] for row in kit.read_rows(tmp_path / "out.csv")] == [*exact, *(f"'{name}" for name in formulas)]


def never_sniffing(monkeypatch):
    monkeypatch.setattr("pipetune.data_utils.sniffing.reading.sniff", None)
    monkeypatch.setattr("pipetune.data_utils.sniffing.missing_labels.stop_if_unsure", None)


@pytest.mark.slow
def test_a_resume_and_the_model_read_the_run_s_own_file_without_sniffing(options, tmp_path, monkeypatch):
    path = Path(write(tmp_path / "rows.csv", ROWS, delimiter=";"))
    path.write_text("A secret title\n" + path.read_text())
    files = {"data.train_file": str(path), "data.validation_file": []}
    run = Path(pipetune.train(options(**files, stop_after_updates=1))["run_dir"])
    (stored,) = json.loads((run / "reading.json").read_text())
    assert (stored["delimiter"], stored["omit_rows"], stored["header_row"]) == (";", [1], 2)
    assert stored["reasons"]["delimiter"] == "it gives rows of 4 cells"

    never_sniffing(monkeypatch)
    moved = path.rename(tmp_path / "moved.csv")
    assert pipetune.train({"resume": run, "data.train_file": moved})["finished"]
    assert pipetune.evaluate(run, moved)["rows"] == len(pipetune.predict(run, moved)) == len(ROWS)
    assert str(tmp_path) not in (run / "model/config.json").read_text()


@pytest.mark.parametrize(
    ("name", "rows", "classes", "problem"),
    [
        ("two_cell_title.csv", 61, 5, "single_label"),
        ("total_row.csv", 61, 1, "regression"),
        ("subject_body.csv", 60, 4, "single_label"),
        ("second_label.csv", 60, 4, "single_label"),
        ("label_case.csv", 60, 8, "single_label"),
        ("unannotated_classes.jsonl", 60, 4, "multi_label"),
        ("ls_cancelled.json", 50, 5, "multi_label"),
        ("onehot.csv", 24, 3, "multi_label"),
    ],
)
def test_a_run_of_format_1_is_neither_stopped_nor_read_by_a_new_rule(name, rows, classes, problem):
    """The figures are those that the last release of that format gave."""
    options = pipetune.Options(data={"train_file": CASES / name}, do_validation=False)
    dataset = load_dataset(options, history=History(is_format_1=True))
    assert (len(dataset.phases[0]), len(dataset.labels.names), dataset.labels.problem) == (rows, classes, problem)
