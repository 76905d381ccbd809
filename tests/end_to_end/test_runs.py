"""Whole runs from Python and from the command line, and what they leave behind."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn import metrics

import pipetune
from pipetune import cli
from tests import kit

ONLY_SCORING = {"do_training": False, "data.train_file": []}


@pytest.fixture(scope="module")
def trained(module_options):
    events = []
    listener = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda update, logs: events.append(update),
        on_epoch_end=lambda epoch, logs: events.append(logs),
    )
    recipe = {"num_epochs": 15, "optimizer_opts.learning_rate.max_learning_rate": 0.01, "global_batches_per_log": 4}
    results = pipetune.train(module_options(**recipe, **kit.exact(2)), [listener])
    return results, Path(results["run_dir"]), events


@pytest.mark.slow
def test_a_run_learns_and_leaves_the_folder_of_the_design(trained, files):
    results, run, events = trained
    assert {path.name for path in run.iterdir()} >= {"config.yml", "metrics.jsonl", "checkpoints", "report.html"}
    assert {**json.loads((run / "results.json").read_text()), "run_dir": str(run)} == results
    assert (results["format_version"], results["train"]["updates"], results["train"]["examples"]) == (3, 90, 645)
    records = [record for record in kit.read_records(run) if "loss" in record]
    assert [record["update"] for record in records] == [event for event in events if isinstance(event, int)]
    assert records[-1]["loss"] < records[0]["loss"] / 3
    assert events[-1]["val_accuracy"] == results["validation"]["accuracy"] > 0.6

    truth, said = kit.read_rows(files["validation_file"]), kit.read_rows(run / "predictions/validation.csv")
    assert [row["id"] for row in said] == [row["id"] for row in truth]
    pairs = [row["label"] for row in truth], [row["prediction"] for row in said]
    chances = [[float(row[f"prob_{name}"]) for name in ("blue", "green", "red")] for row in said]
    assert results["validation"]["macro_f1"] == pytest.approx(metrics.f1_score(*pairs, average="macro"))
    assert results["validation"]["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(pairs[0], chances, multi_class="ovr")
    )
    assert f"{results['validation']['accuracy']:.3f}" in (run / "model" / "README.md").read_text()


@pytest.mark.slow
def test_its_config_repeats_it(trained):
    again = pipetune.train(trained[1] / "config.yml")["run_dir"]
    assert again != str(trained[1])
    kit.assert_identical(kit.exported(again), kit.exported(trained[1]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"packing": False}, {**kit.exact(3, replicas=2, micro_batch_size=2), "xla": True}])
def test_scores_do_not_depend_on_the_layout(trained, options, layout):
    results, run, _ = trained
    again = pipetune.train(options(model=str(run), **ONLY_SCORING, **layout))["validation"]
    assert (again["rows"], again["per_class"]) == (23, results["validation"]["per_class"])
    assert again["loss"] == pytest.approx(results["validation"]["loss"], rel=1e-4)


def test_predict_and_evaluate_agree_with_the_run(trained, files, tmp_path, capsys):
    results, run, _ = trained
    assert pipetune.predict(run / "model", files["validation_file"], tmp_path / "out.csv") == 23
    for ours, expected in zip(kit.read_rows(tmp_path / "out.csv"), kit.read_rows(run / "predictions/validation.csv")):
        assert (ours["id"], ours["prediction"]) == (expected["id"], expected["prediction"])
        assert float(ours["prob_red"]) == pytest.approx(float(expected["prob_red"]), abs=1e-5)
    assert cli.main(["evaluate", "--model", str(run), "--input", files["validation_file"]]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == results["validation"]["accuracy"]
    assert cli.main(["predict", "--model", str(run), "--text", kit.read_rows(files["validation_file"])[0]["text"]]) == 0
    assert kit.read_rows(tmp_path / "out.csv")[0]["prediction"] + " (" in capsys.readouterr().out


def test_predict_refuses_what_would_lose_data_or_mean_nothing(trained, model, files):
    path = files["validation_file"]
    with pytest.raises(pipetune.UserError, match="is the input"):
        pipetune.predict(trained[1], path, path)
    with pytest.raises(pipetune.UserError, match="no classification head"):
        pipetune.predict(model, path)


@pytest.mark.slow
def test_labels_are_matched_by_name(trained, options, files, tmp_path):
    results, run, _ = trained
    moved = Path(shutil.copytree(run / "model", tmp_path / "moved"))
    tensors, config = kit.weights_in(moved), json.loads((moved / "config.json").read_text())
    for name in ("classifier.weight", "classifier.bias"):
        tensors[name] = tensors[name][[2, 0, 1]]
    config["id2label"] = {"0": "red", "1": "blue", "2": "green"}
    save_file(tensors, moved / "model.safetensors")
    (moved / "config.json").write_text(json.dumps(config))
    expected = results["validation"]["per_class"]
    assert pipetune.evaluate(moved, files["validation_file"])["per_class"] == expected
    assert pipetune.train(options(model=str(moved), **ONLY_SCORING))["validation"]["per_class"] == expected


@pytest.mark.slow
def test_twelve_numbered_classes_keep_their_names(options, tmp_path):
    rows = kit.write_rows(
        tmp_path / "rows.csv", kit.made_up_rows(36, 5, classes=[7, 10, 2, 0, 11, 1, 3, 9, 8, 4, 6, 5])
    )
    run = Path(pipetune.train(options(**{"data.train_file": rows, "data.validation_file": rows}))["run_dir"])
    for row in (*kit.read_rows(run / "predictions/validation.csv"), *pipetune.predict(run, rows)):
        assert list(row)[3:] == [f"prob_{number}" for number in range(12)]
        assert max(list(row)[3:], key=lambda name: float(row[name])) == f"prob_{row['prediction']}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "metric", "least"), [((0.5, 1.25, 3.5), "pearson", 0.8), (("a;b", "b;c", "a"), "micro_f1", 0.8)]
)
def test_regression_and_multi_label_learn(options, tmp_path, classes, metric, least):
    rows = [{**row, "text": " ".join(row["text"].split()[:2])} for row in kit.made_up_rows(90, 6, classes)]
    files = {"data.train_file": kit.write_rows(tmp_path / "rows.csv", rows), "data.validation_file": []}
    results = pipetune.train(options(**files, num_epochs=8, **{"optimizer_opts.learning_rate.max_learning_rate": 0.01}))
    assert results["validation"]["rows"] in (9, 10)  # a tenth, and equal texts stay together
    assert results["validation"][metric] > least
    assert pipetune.evaluate(results["run_dir"], files["data.train_file"])[metric] > least


@pytest.mark.slow
def test_the_multilingual_recipe(model, tmp_path, capsys):
    kit.write_jigsaw_files(tmp_path)
    small = {"model": model, "max_seq_length": 32, "total_num_train_samples": 80, "global_batch.size": 8}
    small["later_phases"] = [{"train_file": "validation.csv", "total_num_train_samples": 54}]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        results = pipetune.train(pipetune.load_options("multilingual.yml", **small))
    run = tmp_path / results["run_dir"]
    assert [phase["update"] for phase in results["train"]["phases"]] == [10, 17]
    assert results["validation"]["rows"] == 6  # the second phase trains on the other 54
    chances = {row["id"]: float(row["prob_1"]) for row in kit.read_rows(run / "predictions/test.csv")}
    submitted = kit.read_rows(run / "submission/submission.csv")
    assert [(row["id"], float(row["toxic"])) for row in submitted] == [
        (f"r3-{i}", chances[f"r3-{i}"]) for i in (4, 0, 2, 1, 3)
    ]


def test_the_look_at_the_data(options, tmp_path, capsys):
    rows = kit.made_up_rows(12, 1, ("Spam", "spam", "ham"))
    held = [rows[0], {"id": "x", "text": "red " * 50, "label": "eggs"}]
    paths = {
        f"data.{n}_file": kit.write_rows(tmp_path / f"{n}.csv", r) for n, r in (("train", rows), ("validation", held))
    }
    pipetune.train(options(**paths, dry_run=True))
    output = capsys.readouterr().out
    for expected in ("ham 4", "cut at 32", "1 of the 2 validation rows have the text", "'Spam'", "'eggs'"):
        assert expected in output


@pytest.mark.slow
def test_the_script_prints_plain_lines_and_no_noise(options):
    output, errors = kit.run_script(*options.flags(), WANDB_MODE="online", PYTHONPROFILEIMPORTTIME="1")
    assert [line for line in errors.splitlines() if not line.startswith("import time:")] == []
    assert not {"wandb", "torch"} & {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "\x1b" not in output
    assert np.char.count(output, " samples/sec") == 6
    assert output.splitlines()[-1].startswith("Model: ")
