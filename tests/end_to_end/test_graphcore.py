"""Configs and flags in the forms that Graphcore's application has them."""

import json

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up
from tests import kit


def test_their_config_and_flags_train_on_a_cpu(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(kit.graphcore_config(tmp_path)))
    flags = "--generated-dataset True --total-num-train-samples 60 --glue-task stsb --wandb-entity us --enable-wandb f"
    assert cli.main(["train", "--config", str(tmp_path / "tiny.json"), *flags.split()]) == 0
    output = capsys.readouterr().out
    assert "the word table grows to 30522 rows" in output
    assert output.count("samples/sec") == 2
    assert output.count("the back end is cpu, not ipu") == 1


def test_pretrained_biases_are_dropped_only_on_request(options, model):
    stored = kit.weights_in(model)
    biases = [f"bert.encoder.layer.1.attention.{part}.bias" for part in ("self.query", "self.key", "output.dense")]
    kept = dict(set_up(options()).task.initial_weights())
    assert all(stored[name].any() and (kept[name] == stored[name]).all() for name in biases)
    dropped = kit.exported(pipetune.train(options(use_qkv_bias=False, use_projection_bias=False))["run_dir"])
    assert not any(dropped[name].any() for name in biases)
