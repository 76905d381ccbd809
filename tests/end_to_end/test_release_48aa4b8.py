"""What the release 48aa4b8 stored opens, predicts as it did, and resumes. The fixtures' README says what they hold."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

import pipetune
from pipetune.utilities import nested
from tests import kit
from tests.fixtures.release_48aa4b8.record import ONNX_FOLDERS, predictions

RELEASE = kit.ROOT / "tests" / "fixtures" / "release_48aa4b8"
RECORDED = json.loads((RELEASE / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def flat(value):
    """Returns the leaves of nested lists and mappings, by their paths, less the columns that the release lacked."""

    def as_mapping(item):
        if isinstance(item, list):
            item = {str(index): each for index, each in enumerate(item)} or {"empty": True}
        if isinstance(item, dict):
            return {key: as_mapping(each) for key, each in item.items() if key not in ("truncated", "confidence")}
        return item

    return dict(nested.flatten(as_mapping(value)))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_a_saved_model_predicts_as_it_did(name):
    assert flat(predictions(f"stopped/{name}", name)) == pytest.approx(flat(RECORDED[name]["predictions"]), abs=1e-4)


@pytest.mark.parametrize("name", ONNX_FOLDERS)
def test_an_onnx_folder_predicts_as_it_did(name):
    tolerance = 5e-3 if "--int8" in ONNX_FOLDERS[name] else 1e-4  # CPUs without VNNI round otherwise
    recorded = flat(RECORDED[name]["onnx_predictions"])
    assert flat(predictions(f"onnx/{name}", name)) == pytest.approx(recorded, abs=tolerance)


def assert_finished_as_recorded(name, results):
    run = Path("stopped", name)
    recorded = RECORDED[name]
    assert results["finished"] and results["train"]["updates"] == recorded["updates"]
    validated = [row["id"] for path in run.glob("predictions/validation.csv") for row in kit.read_rows(path)]
    if name != "tags":  # whose file has a line for each entity found
        assert validated == recorded["validated_ids"]
    ours = load_file(max(run.glob("checkpoints/update-*")) / recorded["weights_file"])
    theirs = load_file(f"finished/{name}.safetensors")
    # These biases cancel in the loss, so Adam moves them by rounding noise alone.
    cancelled = {"ranking": ["classifier.bias"], "answers": ["qa_outputs.bias", "layer.1.output.LayerNorm.bias"]}
    for tensor in [tensor for tensor in theirs if tensor.endswith(tuple(cancelled.get(name, ())))]:
        del ours[tensor], theirs[tensor]
    kit.assert_close(ours, theirs, relative=1e-4)


@pytest.mark.parametrize("name", RECORDED)
def test_a_stopped_run_resumes_with_its_own_recipe_and_rows(name):
    assert_finished_as_recorded(name, pipetune.train({"resume": f"stopped/{name}"}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "mixed_float16"])
def test_a_float16_run_of_the_cpu_back_end_resumes_through_xla(precision, capsys):
    run = Path("float16", precision)
    pipetune.train({"resume": run})
    assert f"A CPU runs {precision} through XLA" in capsys.readouterr().out
    ours = [record for record in kit.read_records(run) if "loss" in record]
    theirs = [json.loads(line) for line in Path(f"{run}.jsonl").read_text().splitlines() if '"loss"' in line]
    assert len(ours) == len(theirs) == 12
    for name in ("num_samples", "loss_scale", "loss", "grad_norm"):
        assert [record[name] for record in ours] == pytest.approx([record[name] for record in theirs], rel=3e-3)
    state = json.loads((run / "checkpoints/update-00000012/state.json").read_text())
    assert state["counters"] == {"applied_updates": 12, "loss_scale": 32768, "clean_updates": 12}


@pytest.mark.slow
def test_a_run_keeps_its_rows_once_it_has_been_stored_in_the_present_format():
    """The release split the copies of a text apart, as no new run would."""
    pipetune.train({"resume": "stopped/copies", "stop_after_updates": 9})
    assert yaml.safe_load(Path("stopped/copies/config.yml").read_text())["format_version"] == 3
    results = pipetune.train({"resume": "stopped/copies"})
    assert_finished_as_recorded("copies", results)
    assert results["unseen"]["validation"] == {"rows": 0}
    assert "has learnt every validation row" in results["warnings"][0]


def test_a_new_run_from_an_old_config_keeps_equal_texts_together():
    options = pipetune.load_options("stopped/copies/config.yml", stop_after_updates=1, run_dir="again")
    assert "unseen" not in pipetune.train(options)


@pytest.mark.slow
def test_a_run_from_an_old_model_does_not_validate_on_what_that_has_learnt():
    options = {"model": "stopped/lora/model", "data.train_file": "data/classes.csv", "epochs": 1, "seed": 5}
    results = pipetune.train(options)
    validated = {row["id"] for row in kit.read_rows(Path(results["run_dir"], "predictions/validation.csv"))}
    assert validated and validated <= set(RECORDED["lora"]["validated_ids"])
    assert not any("did not record its rows" in warning for warning in results["warnings"])

    with open("data/classes.csv", "a") as stream:
        stream.write("new,red stone,red\n")
    assert any("did not record its rows" in warning for warning in pipetune.train(options)["warnings"])


def test_what_a_newer_release_stored_is_refused():
    config = Path("stopped/copies/config.yml")
    config.write_text("format_version: 99\n" + config.read_text())
    with pytest.raises(pipetune.UserError, match="has format 99, from a newer pipetune"):
        pipetune.train({"resume": "stopped/copies"})
