"""`pipetune tune`."""

import json

import pytest
import yaml

from pipetune import UserError, cli
from pipetune.run.tuning import search, space
from pipetune.run.tuning.command import tune
from pipetune.run.tuning.trials import PoorTrial, Pruning, Trial
from tests import kit
from tests.tasks.classification.few_labels_kit import CLASSES, rows_about

DEFAULTS = {space.LEARNING_RATE: 5e-4, space.EPOCHS: 4, space.BATCH_SIZE: 32}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    counts = {"train_file": 48, "validation_file": 90, "test_file": 9}
    data = {name: kit.write_rows(folder / f"{name}.csv", rows_about(CLASSES, n, seed=n)) for name, n in counts.items()}
    return {"model": kit.write_small_bert(folder / "model", stddev=0.1), "backend": "cpu", "data": data}


def trials_in(folder):
    return json.loads((folder / "tuning/trials.json").read_text())["trials"]


@pytest.mark.slow
def test_a_search_that_is_stopped_goes_on_to_the_same_trials_and_leaves_the_test_file_to_the_run(
    given, tmp_path, monkeypatch
):
    whole = tune({**given, "epochs": 1, "run_dir": tmp_path / "whole"}, trials=3)
    assert whole["tuning"]["trials"] == 3
    assert whole["test"]["rows"] == 9
    first = trials_in(tmp_path / "whole")[0]
    assert first["settings"] == {space.LEARNING_RATE: 5e-4, space.BATCH_SIZE: 32}
    assert whole["tuning"]["settings"] == {}
    assert whole["validation"]["accuracy"] == first["score"]

    run_trial = search.run_trial

    def stopping_at_the_third(options, folder, pruning):
        if folder.path.name == "trial-3":
            raise KeyboardInterrupt
        return run_trial(options, folder, pruning)

    unreadable = tmp_path / "test.csv"
    unreadable.write_text("")
    data = {**given["data"], "test_file": unreadable}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="pipetune tune --resume"):
        patch.setattr(search, "run_trial", stopping_at_the_third)
        tune({**given, "data": data, "epochs": 1, "run_dir": tmp_path / "parts"}, trials=3)
    kit.write_rows(unreadable, rows_about(CLASSES, 9, seed=9))
    assert cli.main(["tune", "--resume", str(tmp_path / "parts")]) == 0
    assert trials_in(tmp_path / "parts") == trials_in(tmp_path / "whole")
    kit.assert_identical(kit.exported(tmp_path / "parts"), kit.exported(tmp_path / "whole"))
    assert not list((tmp_path / "parts/tuning").rglob("*.safetensors"))


@pytest.mark.slow
def test_settings_that_win_with_new_seeds_too_are_those_of_the_run(given, tmp_path, monkeypatch):
    """Plain SGD learns nothing at the default learning rate."""
    far_higher = {space.LEARNING_RATE: space.FloatDistribution(5e-4, 0.3)}
    monkeypatch.setattr(space, "space_around", lambda defaults: far_higher)
    monkeypatch.setattr(space.optuna.samplers.RandomSampler, "sample_independent", lambda *arguments: 0.2)
    options = {**given, "optimizer_opts": {"name": "SGD"}, "epochs": 6, "batch_size": 8, "dropout": 0}
    results = tune({**options, "run_dir": tmp_path / "run"}, trials=2)
    assert results["tuning"]["settings"] == {space.LEARNING_RATE: 0.2}
    assert len(list((tmp_path / "run/tuning").glob("trial-*-seed-*"))) == 6
    config = yaml.safe_load((tmp_path / "run/config.yml").read_text())
    assert config["optimizer_opts"]["learning_rate"]["max_learning_rate"] == 0.2
    assert "optimistic" in " ".join(results["notes"]["validation"])


def test_a_search_does_not_go_on_once_a_label_has_been_edited(given, tmp_path, monkeypatch):
    rows = rows_about(CLASSES, 48, seed=1)
    data = {**given["data"], "train_file": kit.write_rows(tmp_path / "train.csv", rows)}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(space, "next_trial", interrupt)
        tune({**given, "data": data, "epochs": 1, "run_dir": tmp_path / "run"}, trials=2)
    kit.write_rows(tmp_path / "train.csv", [{**rows[0], "label": CLASSES[1]}, *rows[1:]])
    for trials in (1, 2):  # only the final run is left, or a trial too
        with pytest.raises(UserError, match=r"data has changed.*train rows differ"):
            tune({"resume": tmp_path / "run"}, trials=trials)
    kit.write_rows(tmp_path / "train.csv", rows)
    assert tune({"resume": tmp_path / "run"}, trials=1)["finished"]


@pytest.mark.parametrize(("metric", "poor", "good"), [("accuracy", 0.3, 0.9), ("loss", 2.0, 0.1)])
def test_a_trial_behind_the_median_is_stopped(metric, poor, good):
    merit = 0.6 if metric == "accuracy" else -0.6
    earlier = [Trial(DEFAULTS, "complete", abs(merit), merit, {"1": merit}) for _ in range(3)]

    def validate(score):
        pruning = Pruning(metric, space.next_trial(earlier, seed=1))
        pruning.set_params({"epochs": 6})
        pruning.on_test_end({"epoch": 2.0, f"val_{metric}": score})

    validate(good)
    with pytest.raises(PoorTrial):
        validate(poor)


def test_mistakes_are_found_before_the_first_trial(given, tmp_path):
    data = given["data"]
    for changes, message in [
        ({"lr": 0.1, "epochs": 1, "batch_size": 4}, "nothing to search"),
        ({"data": {**data, "test_file": "absent.csv"}}, "absent.csv does not exist"),
        ({"data": {"train_file": data["train_file"], "validation_fraction": 0}}, "needs validation rows"),
        ({"run_dir": None, "resume": tmp_path}, "holds no search"),
    ]:
        with pytest.raises(UserError, match=message):
            tune({**given, "run_dir": tmp_path / "run", **changes})
    assert not (tmp_path / "run").exists()
