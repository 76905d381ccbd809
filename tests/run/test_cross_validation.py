"""`folds`, from the options to the run folder."""

import contextlib
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import pipetune
from pipetune.backends.cluster import Cluster
from pipetune.report.page import number
from pipetune.run import cross_validation
from pipetune.run.comparison import compare_command
from pipetune.run.setup import set_up
from tests import kit

ROWS = [{**row, "id": "=1+1" if n == 3 else f"r{n // 2}"} for n, row in enumerate(kit.made_up_rows(43, seed=1))]


class Counting(keras.callbacks.Callback):
    """Notes how many runs each copy of it has seen, and interrupts the run of this number."""

    def __init__(self, interrupts=None):
        super().__init__()
        self.interrupts, self.own_runs, self.seen = interrupts, 0, []

    def on_train_begin(self, logs=None):
        self.own_runs += 1
        self.seen.append(self.own_runs)

    def on_train_batch_end(self, batch, logs=None):
        if len(self.seen) == self.interrupts and batch == 2:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def recipe(module_options):
    folder = module_options.folder
    return {
        "folds": 2,
        "dropout": 0.1,
        "checkpoint.every_updates": 1,
        "data.train_file": kit.write_rows(folder / "train.csv", ROWS),
        "data.validation_file": [],
        "data.test_file": kit.write_rows(folder / "test.csv", kit.made_up_rows(3, seed=3)),
        "data.submission_template": kit.write_rows(
            folder / "template.csv", [{"id": f"r3-{n}", "red": 0, "green": 0, "blue": 0} for n in range(3)]
        ),
    }


@pytest.fixture(scope="module")
def unbroken(module_options, recipe):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        results = pipetune.train(module_options(**recipe))
    return SimpleNamespace(results=results, run=Path(results["run_dir"]), output=output.getvalue())


@pytest.mark.slow
def test_the_scores_are_those_of_the_out_of_fold_predictions(unbroken):
    summary = unbroken.results["cross_validation"]
    assert json.loads((unbroken.run / "results.json").read_text())["cross_validation"] == summary
    predicted = kit.read_rows(unbroken.run / "predictions/out_of_fold.csv")
    assert [row["id"] for row in predicted] == [row["id"].replace("=", "'=") for row in ROWS]
    losses = np.array([-np.log(float(row[f"prob_{true['label']}"])) for row, true in zip(predicted, ROWS)])
    by_fold = [losses[[row["fold"] == number for row in predicted]] for number in "12"]
    means = [fold.mean() for fold in by_fold]
    assert [fold["rows"] for fold in summary["folds"]] == list(map(len, by_fold)) == [22, 21]
    assert [fold["loss"] for fold in summary["folds"]] == pytest.approx(means)
    assert summary["mean"]["loss"] == pytest.approx(np.mean(means))
    assert summary["std"]["loss"] == pytest.approx(np.std(means, ddof=1), abs=1e-6)
    lines = [line.split() for line in unbroken.output.splitlines()]
    assert ["mean", *(f"{score:.4f}" for score in summary["mean"].values())] in lines


def test_the_report_has_the_folds_mean_and_spread(unbroken):
    mean, spread = (number(unbroken.results["cross_validation"][kind]["loss"]) for kind in ("mean", "std"))
    assert f"loss<b>{mean}</b>Standard deviation: {spread}<" in (unbroken.run / "report.html").read_text()


@pytest.mark.slow
def test_the_folder_itself_holds_the_run_that_it_would_without_folds(unbroken, options, recipe):
    plain = pipetune.train(options(**{**recipe, "folds": None}))
    kit.assert_identical(kit.exported(unbroken.run), kit.exported(plain["run_dir"]))
    assert unbroken.results["test"] == plain["test"]
    assert len(kit.read_rows(unbroken.run / "submission/submission.csv")) == 3


def test_a_folds_config_names_its_rows_and_its_checkpoints_are_gone(unbroken):
    fold = unbroken.run / "fold-2"
    setup = set_up(pipetune.load_options(fold))
    assert (setup.options.fold, setup.task.samplers[0].epoch_size) == (2, 20)
    assert (fold / "model").is_dir() and not (fold / "checkpoints").exists()


@pytest.mark.slow
def test_a_resume_trains_only_what_is_left_and_ends_the_same(unbroken, options, recipe, tmp_path):
    run, train_file = tmp_path / "run", tmp_path / "moved.csv"
    elsewhere = {"run_dir": str(run), "save_ckpt_path": str(tmp_path / "checkpoints")}
    with pytest.raises(KeyboardInterrupt, match=f"--resume {run}$"):
        pipetune.train(options(**recipe, **elsewhere), [Counting(interrupts=2)])
    assert (tmp_path / "checkpoints/run/fold-2/update-00000001").is_dir()

    resumed = {"resume": str(run), "data.train_file": kit.write_rows(train_file, ROWS[1:])}
    with pytest.raises(pipetune.UserError, match="The data has changed"):
        pipetune.train(resumed)
    kit.write_rows(train_file, ROWS)
    callback = Counting()
    results = pipetune.train(resumed, [callback])
    assert callback.seen == [1, 1]  # the second fold and the last run, each with a callback of its own
    assert results["cross_validation"] == unbroken.results["cross_validation"]
    assert kit.read_rows(run / "predictions/out_of_fold.csv") == kit.read_rows(
        unbroken.run / "predictions/out_of_fold.csv"
    )
    kit.assert_identical(kit.exported(run), kit.exported(unbroken.run))


def test_a_fold_that_has_lost_its_predictions_is_named(unbroken, tmp_path):
    run = shutil.copytree(unbroken.run, tmp_path / "run")
    (run / "results.json").unlink()
    (run / "fold-2/predictions/test.csv").unlink()
    with pytest.raises(pipetune.UserError, match=f"delete {run}/fold-2 to train that fold again"):
        pipetune.train({"resume": str(run)})


def test_cross_validations_are_compared_on_their_folds_rows(unbroken, tmp_path, capsys):
    compare_command([str(unbroken.run), str(shutil.copytree(unbroken.run, tmp_path / "copy"))])
    verdict = capsys.readouterr().out.partition("On cross_validation")[2].partition("On test")[0]
    assert "+0.0000" in verdict and "cannot tell" in verdict
    assert "Another seed may undo" in verdict


@pytest.mark.slow
def test_text_to_text_folds_get_the_evaluator_and_stop_where_asked(options, tmp_path):
    changes = {**kit.text_to_text(tmp_path / "t5", training_rows=9), "max_target_length": 2, "num_epochs": 2}
    results = pipetune.train(options(**changes, folds=2, stop_after_updates=1), evaluator=lambda texts, *_: len(texts))
    assert not results["finished"]
    assert [fold["score"] for fold in results["cross_validation"]["folds"]] == [5, 4]
    assert len(kit.read_rows(Path(results["run_dir"], "predictions/out_of_fold.csv"))) == 9


def test_a_dry_run_shows_the_folds_and_writes_nothing(options, tmp_path, capsys):
    assert list(pipetune.train(options(folds=5, dry_run=True))) == ["layout"]
    assert "5 folds of 8 to 9 rows" in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


def test_several_workers_are_sent_to_single_folds(options):
    def on_two_workers(**changes):
        setup = set_up(options(folds=3, **changes))
        cross_validation.check(SimpleNamespace(options=setup.options, task=setup.task, cluster=Cluster(size=2)))

    on_two_workers(fold=1)
    with pytest.raises(pipetune.UserError, match="--fold 1 to --fold 3"):
        on_two_workers()
