"""Today's training against the recordings of the release 5a1ba6f. The fixtures' README says what they hold."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pipetune
from pipetune.options.loading import load_options
from tests import kit
from tests.fixtures.release_5a1ba6f.record_resumed import switch_dropout_off

RELEASE = kit.ROOT / "tests" / "fixtures" / "release_5a1ba6f"
RECIPES = json.loads((RELEASE / "recipes.json").read_text())
STOPPED = sorted(path.name for path in (RELEASE / "stopped").iterdir())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def assert_recorded_weights(run_dir, folder, name):
    ours, recorded = kit.exported(run_dir), load_file(f"{folder}/{name}.safetensors")
    assert sorted(ours) == sorted(recorded)
    if "ranker" in RECIPES[name]:
        # A ranker's last bias cancels in a pair, so all that moves it is rounding noise.
        (cancelled,) = (tensor for tensor in recorded if tensor.endswith(("score.bias", "classifier.bias")))
        del ours[cancelled], recorded[cancelled]
    if "knrm" in name:
        # A kernel 0.001 wide magnifies rounding. In the release itself, these differ by 1e-4 between matrix libraries.
        kit.assert_close(*({"widths": each.pop("cedr_knrm.widths")} for each in (ours, recorded)), relative=1e-3)
    kit.assert_close(ours, recorded, relative=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_twenty_updates_give_the_releases_weights(name, capsys):
    as_its_config_is_read = {"data.scale_targets": False} if name.startswith("regression") else {}
    rates = "optimizer_opts.learning_rate"
    as_its_config_is_read[f"{rates}.head_learning_rate"] = RECIPES[name][f"{rates}.max_learning_rate"]
    if name.startswith("multi_label"):
        as_its_config_is_read["head_start"] = "random"
    results = pipetune.train({**RECIPES[name], **as_its_config_is_read})
    assert results["train"]["updates"] == 20
    (layout,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Layout:"))
    assert ("fused kernels" in layout) == RECIPES[name].get("fused_kernels", True)
    assert_recorded_weights(results["run_dir"], "after_20_updates", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_finishes_with_the_recorded_weights(name):
    """The weights, the optimizer's state and the place in the data carry over. The dropout masks need not."""
    run = Path("stopped", name)
    switch_dropout_off(run)
    assert pipetune.train({"resume": run})["finished"]
    assert_recorded_weights(run, "finished_without_dropout", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_finishes_with_its_dropout_still_on(name):
    run = Path("stopped", name)
    results = pipetune.train({"resume": run})
    assert results["finished"] and results["train"]["updates"] == 20
    assert all(np.isfinite(tensor).all() for tensor in kit.exported(run).values())
    with pytest.raises(AssertionError, match="is off by"):
        assert_recorded_weights(run, "finished_without_dropout", name)


@pytest.mark.slow
def test_a_run_on_a_file_that_the_release_misread_is_refused_for_that_reason():
    """The release left out the rows above a header, so to it this file was the one that the run began with."""
    path = Path("data/classes-train.csv")
    path.write_text("x1,red river stone house,red\nx2,blue cold paper train,blue\n" + path.read_text())
    with pytest.raises(pipetune.UserError, match="or is now read differently: the train rows differ") as refusal:
        pipetune.train({"resume": "stopped/classes-fused"})
    weights = re.search(r"--pretrained-ckpt-path (\S+)\.$", str(refusal.value))[1]
    assert pipetune.train({**RECIPES["classes-fused"], "pretrained_ckpt_path": weights})["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("column", ["label", "category"])
def test_a_test_files_other_labels_do_not_stop_a_resume(column, capsys):
    """The release did not score a test file whose labels had another name."""
    rows = [{"text": "red river", column: label} for label in ("red", "green", "blue", "other")]
    switch_dropout_off("stopped/classes-fused")
    results = pipetune.train({"resume": "stopped/classes-fused", "data.test_file": kit.write_rows("test.csv", rows)})
    assert results["test"] == {"rows": 4} and "is predicted but not scored" in capsys.readouterr().out
    assert_recorded_weights(results["run_dir"], "finished_without_dropout", "classes-fused")


@pytest.mark.slow
def test_a_run_that_tensorflow_began_with_xla_is_finished_by_jax(capsys):
    assert pipetune.train({"resume": "stopped_with_xla"})["finished"]
    assert "XLA" in capsys.readouterr().out
    assert_recorded_weights("stopped_with_xla", "after_20_updates", "classes-traced")


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_runs_export_scores_as_it_did(name):
    run, recipe = Path("stopped", name), RECIPES[name]
    files = {key: recipe[key] for key in ("datafiles", "qrels") if key in recipe}
    scores = pipetune.evaluate(run, recipe.get("valid_run") or recipe["data.validation_file"], **files)
    recorded = json.loads((run / "results.json").read_text())["validation"]
    numbers = {metric: value for metric, value in recorded.items() if not isinstance(value, dict)}
    assert {metric: scores[metric] for metric in numbers} == pytest.approx(numbers, rel=1e-4)


def test_a_stored_config_keeps_the_defaults_of_its_release():
    stored = load_options("stopped/classes-fused/config.yml").data
    assert (stored.scale_targets, stored.no_label) == (False, [])
    assert (stored.calibrate, stored.train_on_held_out) == (False, False)
    written_by_hand = load_options("quickstart.yml").data
    assert (written_by_hand.scale_targets, written_by_hand.no_label) == (True, None)


@pytest.mark.slow
def test_a_stored_config_keeps_its_recipe_though_its_model_is_a_sentence_encoder():
    kit.as_sentence_encoder("bert")
    repeated = load_options("stopped/classes-fused/config.yml", stop_after_updates=None, dropout=0, run_dir="again")
    assert_recorded_weights(pipetune.train(repeated)["run_dir"], "after_20_updates", "classes-fused")
