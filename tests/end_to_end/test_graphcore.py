"""Configs and flags in the forms that Graphcore's application has them."""

import json

import pytest

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up
from tests import kit


@pytest.mark.slow
def test_their_config_and_flags_train_on_a_cpu(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(kit.graphcore_config(tmp_path)))
    flags = "--generated-dataset True --total-num-train-samples 60 --glue-task stsb --wandb-entity us --enable-wandb f"
    assert cli.main(["train", "--config", str(tmp_path / "tiny.json"), *flags.split()]) == 0
    output = capsys.readouterr().out
    assert "the word table grows to 30522 rows" in output
    assert output.count("samples/sec") == 2
    assert output.count("the back end is cpu, not ipu") == 1


@pytest.mark.slow
def test_pretrained_biases_are_dropped_only_on_request(options, model):
    stored = kit.weights_in(model)
    biases = [f"bert.encoder.layer.1.attention.{part}.bias" for part in ("self.query", "self.key", "output.dense")]
    kept = dict(set_up(options()).task.initial_weights())
    assert all(stored[name].any() and (kept[name] == stored[name]).all() for name in biases)
    dropped = kit.exported(pipetune.train(options(use_qkv_bias=False, use_projection_bias=False))["run_dir"])
    assert not any(dropped[name].any() for name in biases)


@pytest.mark.parametrize("backend", ["cpu", "ipu"])
def test_their_pretraining_configs_are_refused_by_what_they_are_for(tmp_path, capsys, backend):
    config = kit.graphcore_config(tmp_path)
    config["ipu_config"]["pipeline_stages"][-1] = ["enc_out", "pool", "heads"]
    config["show_accuracy"] = False  # a key of theirs that is no option here
    (tmp_path / "other.json").write_text(json.dumps(config))
    assert cli.main(["train", "--config", str(tmp_path / "other.json"), "--backend", backend]) == 2
    assert "This config is for Graphcore's pretraining" in capsys.readouterr().err


def squad_config(folder):
    """With the stage names of their large configs, and the optimizer of all four."""
    config = kit.graphcore_config(folder)
    config["ipu_config"]["pipeline_stages"] = [["emb", "hid"], ["hid", "enc_out", "pool"], ["qa_head"]]
    config["optimizer_opts"]["name"] = "LAMB"
    (folder / "squad.json").write_text(json.dumps({**config, "do_validation": True, "dataset_dir": str(folder)}))
    return str(folder / "squad.json")


@pytest.mark.slow
def test_their_squad_config_runs_with_their_names_for_stages_and_metrics(tmp_path):
    flags = ["--generated-dataset", "True", "--total-num-train-samples", "60", "--layout", "exact", "--run-dir"]
    script = kit.ROOT / "run_squad.py"
    output, _ = kit.run_script("--config", squad_config(tmp_path), *flags, str(tmp_path / "run"), script=script)
    assert "3 stages" in output
    assert "exact_match = " in output
    record = kit.read_records(tmp_path / "run")[0]
    assert record["loss"] == pytest.approx((record["start_positions_loss"] + record["end_positions_loss"]) / 2)
    assert {"start_positions_accuracy", "end_positions_accuracy"} <= set(record)
    assert len(json.loads((tmp_path / "run/predictions/validation.json").read_text())) == 64


@kit.needs_shared_data
def test_their_squad_config_finds_the_official_files_in_dataset_dir(tmp_path):
    squad = json.loads((kit.SHARED / "answers/xquad/xquad.en.json").read_text())
    (tmp_path / "squad").mkdir()
    for name, articles in (("train", squad["data"][:2]), ("dev", squad["data"][2:3])):
        (tmp_path / "squad" / f"{name}-v1.1.json").write_text(json.dumps({**squad, "data": articles}))
    setup = set_up(pipetune.load_options(squad_config(tmp_path)))
    questions = sum(len(paragraph["qas"]) for article in squad["data"][:2] for paragraph in article["paragraphs"])
    assert (setup.options.task, len(setup.task.token_lengths)) == ("question_answering", questions)
