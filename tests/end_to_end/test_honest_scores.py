"""The score that a run prints is the score that its model gets on new rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune.data_utils.splits.loading import load_dataset
from tests import kit

OWN_SPLIT = {"data.validation_file": []}


def noise(count, seed, classes=("heads", "tails")):
    """Different texts, with labels that have nothing to do with them."""
    random = np.random.RandomState(seed)
    texts = [" ".join(random.choice(kit.WORDS, 8)) for _ in range(count)]
    return [{"id": f"{seed}-{n}", "text": text, "label": random.choice(classes)} for n, text in enumerate(texts)]


def validated_ids(results):
    return [row["id"] for row in kit.read_rows(Path(results["run_dir"], "predictions/validation.csv"))]


def test_copies_of_a_text_stay_on_one_side(options, tmp_path):
    """Another case, spacing or form of an accent is a copy too."""
    rows = [{**row, "text": f"{row['text']}. café"} for row in noise(60, 0)]
    rows += [{**row, "text": row["text"].upper()} for row in rows] + [
        {**row, "text": row["text"].replace(". café", " . cafe\u0301")} for row in rows
    ]
    dataset = load_dataset(options(**OWN_SPLIT, **{"data.train_file": kit.write_rows(tmp_path / "a.csv", rows)}))
    assert len(dataset.held_out["validation"]) == 18
    assert not set(dataset.phases[0].ids) & set(dataset.held_out["validation"].ids)


@pytest.mark.parametrize("fold", [{}, {"folds": 3, "fold": 2}])
def test_a_group_stays_on_one_side_of_every_split(options, tmp_path, fold):
    rows = [{**row, "id": f"c{n % 30}/{n}", "customer": f"c{n % 30}"} for n, row in enumerate(noise(150, 0))]
    rows[1]["text"] = rows[0]["text"]  # which ties two customers together
    files = {"data.train_file": kit.write_rows(tmp_path / "a.csv", rows), "data.group_column": "customer"}
    dataset = load_dataset(options(**OWN_SPLIT, **files, **fold))
    sides = [{name.split("/")[0] for name in split.ids} for split in (*dataset.phases, *dataset.held_out.values())]
    assert len(sides) == 2 + bool(fold) and sum(map(len, sides)) == 30
    assert {"c0", "c1"} <= next(side for side in sides if "c0" in side)


def load_customers(options, folder, rows, **changes):
    files = {"data.train_file": kit.write_rows(folder / "a.csv", rows), "data.group_column": "customer"}
    return load_dataset(options(**OWN_SPLIT, **files, **changes))


@pytest.mark.parametrize("seed", range(4))
def test_a_large_group_is_trained_on(options, tmp_path, seed):
    rows = [{**row, "customer": "small" if n < 15 else "large"} for n, row in enumerate(noise(300, 0))]
    assert len(load_customers(options, tmp_path, rows, seed=seed).held_out["validation"]) == 15


def test_a_text_that_every_customer_has_written_does_not_make_them_one_group(options, tmp_path):
    rows = [
        {**row, "customer": n // 10, "text": row["text"] if n % 10 else "thanks"} for n, row in enumerate(noise(300, 0))
    ]
    dataset = load_customers(options, tmp_path, rows)
    validation = dataset.held_out["validation"]
    assert len(validation) == 27 and "thanks" not in validation.texts[0]
    assert not set(validation.groups) & set(dataset.phases[0].groups)

    in_fold = load_customers(options, tmp_path, rows, folds=3, fold=1)
    assert np.bincount(in_fold.folds).tolist() == [0, 100, 100, 100]
    assert "thanks" not in in_fold.phases[0].texts[0]


@pytest.mark.slow
def test_a_run_that_starts_again_on_a_changed_file_keeps_its_copies_together(options, tmp_path):
    rows = noise(60, 0)
    path = kit.write_rows(tmp_path / "a.csv", rows)
    run = Path(pipetune.train(options(**OWN_SPLIT, **{"data.train_file": path}, stop_after_updates=1))["run_dir"])
    shutil.rmtree(run / "checkpoints")
    kit.write_rows(path, rows * 2)
    assert "unseen" not in pipetune.train({"resume": run})


def test_a_group_column_that_is_absent_is_refused(options):
    with pytest.raises(pipetune.UserError, match=r"has no column 'customer'.*--data\.group-column"):
        load_dataset(options(**{"data.group_column": "customer"}))


@pytest.mark.slow
def test_the_rows_of_a_given_file_that_were_not_trained_on_are_scored_too(options, tmp_path, capsys):
    trained = noise(24, 0)
    new = noise(24, 1)
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", trained),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", trained + new),
    }
    results = pipetune.train(options(**files, num_epochs=25, lr=0.003))
    on_new_rows = pipetune.evaluate(results["run_dir"], kit.write_rows(tmp_path / "new.csv", new))["accuracy"]
    unseen = results["unseen"]["validation"]
    assert (unseen["rows"], unseen["accuracy"]) == (24, on_new_rows)
    assert results["validation"]["accuracy"] > on_new_rows + 0.1
    assert f"validation, not trained on (24 rows): accuracy = {on_new_rows:.4f}" in capsys.readouterr().out


@pytest.mark.slow
def test_thresholds_do_not_flatter_the_rows_that_chose_them(options, tmp_path):
    """The labels are noise, so whatever the thresholds and the best epoch gain on these rows is luck."""

    def rows(count, seed):
        random = np.random.RandomState(seed)
        return [
            {**row, "label": ";".join(f"l{n}" for n in range(30) if random.rand() < 0.06)} for row in noise(count, seed)
        ]

    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", rows(60, 0)),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", rows(25, 1)),
    }
    results = pipetune.train(options(**files, num_epochs=10, **{"validation.every": "epoch"}))
    on_those_rows = pipetune.evaluate(results["run_dir"], files["data.validation_file"])
    assert results["validation"]["micro_f1"] < on_those_rows["micro_f1"]
    kit.assert_same_scores(on_those_rows, results["in_sample"]["validation"])
    assert "cross-fitted" in results["notes"]["validation"][-1]


@pytest.mark.slow
def test_a_resumed_run_cross_fits_as_an_unbroken_one_does(options, tmp_path):
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", noise(24, 0)),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", noise(40, 1)),
    }
    recipe = {**files, "num_epochs": 8, "validation.every": "epoch"}
    whole = pipetune.train(options(**recipe))
    stopped = pipetune.train(options(**recipe, stop_after_updates=18))
    resumed = pipetune.train({"resume": stopped["run_dir"]})
    assert whole["validation"]["accuracy"] < whole["in_sample"]["validation"]["accuracy"]
    assert resumed["validation"] == whole["validation"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["model", "pretrained_ckpt_path"])
def test_rows_that_the_starting_model_has_learnt_are_not_validated_on(options, tmp_path, start):
    rows = noise(130, 0)
    path = tmp_path / "train.csv"
    first = pipetune.train(options(**OWN_SPLIT, **{"data.train_file": kit.write_rows(path, rows[:100])}))
    learnt = {row["id"] for row in rows[:100]} - set(validated_ids(first))
    weights = {start: first["run_dir"] + "/model" * (start == "model")}
    second = pipetune.train(options(**OWN_SPLIT, **weights, **{"data.train_file": kit.write_rows(path, rows)}))
    assert len(validated_ids(second)) == 13 and not learnt & set(validated_ids(second))

    # A third run knows what both have learnt, and passes over those rows of a validation file too.
    files = {"data.train_file": kit.write_rows(tmp_path / "other.csv", noise(9, 1)), "data.validation_file": str(path)}
    third = pipetune.train(options(model=second["run_dir"], **files))
    assert validated_ids(third) == validated_ids(second)


@pytest.mark.slow
def test_regression_targets_are_scored_in_float64(options, tmp_path, capsys):
    rows = [{**row, "label": 1_700_000_000.5 + n % 26} for n, row in enumerate(noise(52, 0))]
    files = dict.fromkeys(["data.train_file", "data.validation_file"], kit.write_rows(tmp_path / "a.csv", rows))
    results = pipetune.train(options(**files, **{"data.problem": "regression"}))
    assert results["validation"]["mae"] == pytest.approx(13)
    assert pipetune.evaluate(results["run_dir"], files["data.train_file"])["mae"] == pytest.approx(13)
    assert "move in steps of 128" in capsys.readouterr().out


def test_constant_regression_targets_are_refused(options, tmp_path):
    path = kit.write_rows(tmp_path / "a.csv", [{**row, "label": 2.5} for row in noise(20, 0)])
    with pytest.raises(pipetune.UserError, match=r"every row has the target 2\.5"):
        pipetune.train(options(**OWN_SPLIT, **{"data.train_file": path, "data.problem": "regression"}))


@pytest.mark.slow
def test_identical_texts_have_no_order(options, tmp_path):
    rows = [{**row, "text": "red river stone under the house of paper"} for row in noise(60, 1)]
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", noise(20, 0)),
        "data.validation_file": kit.write_rows(tmp_path / "validation.csv", rows),
    }
    results = pipetune.train(options(**files))
    assert results["validation"]["roc_auc"] == 0.5
    assert pipetune.evaluate(results["run_dir"], files["data.validation_file"])["roc_auc"] == 0.5


@pytest.mark.slow
def test_the_baseline_learns_the_rows_that_the_model_learns(options, tmp_path):
    """Each test row is told by a word that just one row of the training file has."""
    rows = [{"text": f"word{n}", "label": "ab"[n % 2]} for n in range(40)]
    test = [{**row, "text": f"{row['text']} again"} for row in rows]
    files = {
        "data.train_file": kit.write_rows(tmp_path / "train.csv", rows),
        "data.test_file": kit.write_rows(tmp_path / "test.csv", test),
    }
    refit = {"data.train_on_held_out": True, "data.validation_fraction": 0.25}
    results = pipetune.train(options(**OWN_SPLIT, **files, **refit))
    assert results["baselines"]["test"]["TF-IDF with a linear model"]["accuracy"] == 1


@pytest.mark.slow
def test_a_test_file_with_a_blank_label_is_scored_on_its_other_rows(options, tmp_path):
    rows = kit.made_up_rows(30, 5)
    rows[3]["label"] = ""
    path = kit.write_rows(tmp_path / "test.csv", rows)
    results = pipetune.train(options(**{"data.test_file": path}))
    assert results["test"]["rows"] == 29
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], path), results["test"])
    assert len(kit.read_rows(Path(results["run_dir"], "predictions/test.csv"))) == 30


@pytest.mark.parametrize("form", ["columns", "object", "vector"])
def test_a_test_file_of_classes_is_scored_after_soft_labels(options, tmp_path, form):
    rows = kit.made_up_rows(20, 0, ("0", "1") if form == "vector" else ("bad", "good"))
    soft = []
    for number, row in enumerate(rows):
        shares = {"bad": 0.3, "good": 0.7} if number % 2 else {"bad": 0.8, "good": 0.2}
        labels = {"columns": shares, "object": {"label": shares}, "vector": {"label": list(shares.values())}}
        soft.append({"text": row["text"], **labels[form]})
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, soft)))
    files = {"data.train_file": tmp_path / "train.jsonl", "data.test_file": kit.write_rows(tmp_path / "test.csv", rows)}
    columns = {"data.label_column": ["bad", "good"]} if form == "columns" else {}
    dataset = load_dataset(options(**OWN_SPLIT, **files, **columns))
    assert dataset.labels.problem == "single_label"
    assert dataset.held_out["test"].targets.tolist() == [0, 1] * 10
