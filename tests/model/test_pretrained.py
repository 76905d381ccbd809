"""Which checkpoints load, and what is said of the others."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import pipetune
from pipetune.run.setup import set_up
from pipetune.utilities.model_source import ModelSource
from tests import kit


def edited_copy(model, folder, rename=lambda name: name, **config):
    shutil.copytree(model, folder)
    tensors = {rename(name): value for name, value in kit.weights_in(model).items() if rename(name)}
    save_file(tensors, str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps({**kit.SMALL_BERT, **config}))
    return str(folder)


@pytest.mark.parametrize("prefix", ["", "bert."])
def test_old_norm_names_load_with_or_without_the_prefix(options, model, tmp_path, prefix):
    def rename(name):
        return prefix + name[5:].replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )

    loaded = dict(set_up(options(model=edited_copy(model, tmp_path / "old", rename))).task.initial_weights())
    stored = kit.weights_in(model)
    kit.assert_identical({name: loaded[name] for name in stored}, stored)


def test_a_missing_encoder_tensor_is_an_error_and_a_new_pooler_is_reported(options, model, tmp_path):
    lost = "bert.encoder.layer.1.output.LayerNorm.bias"
    broken = edited_copy(model, tmp_path / "broken", lambda name: name * (name != lost))
    with pytest.raises(pipetune.UserError, match=lost):
        pipetune.train(options(model=broken))
    bare = edited_copy(model, tmp_path / "bare", lambda name: name * ("pooler" not in name))
    new = set_up(options(model=bare)).task.initial_weights().new
    assert sorted(new) == ["bert.pooler.dense.bias", "bert.pooler.dense.weight", "classifier.bias", "classifier.weight"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"model_type": "gpt2"}, "type 'gpt2'"),
        ({"position_embedding_type": "relative_key"}, "absolute positions"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0, but must be a whole number above 0"),
        ({"num_hidden_layers": "3"}, "num_hidden_layers is '3'"),
        ({"hidden_dropout_prob": 10}, "hidden_dropout_prob is 10, but must be a number from 0 to below 1"),
        ({"intermediate_size": 32}, r"intermediate.dense.weight has the shape \[24, 16\]"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(options, model, tmp_path, config, message):
    with pytest.raises(pipetune.UserError, match=message):
        pipetune.train(options(model=edited_copy(model, tmp_path / "odd", **config)))


def test_quantised_weights_are_refused(options, model, tmp_path):
    folder, tensors = shutil.copytree(model, tmp_path / "int8"), kit.weights_in(model)
    name = "bert.encoder.layer.0.output.dense.weight"
    save_file({**tensors, name: (tensors[name] * 100).astype("int8")}, folder / "model.safetensors")
    with pytest.raises(pipetune.UserError, match=f"quantised: {name} has the type I8"):
        pipetune.train(options(model=str(folder)))


@pytest.mark.slow
@pytest.mark.parametrize("layers", [2, 3])
def test_blocks_that_the_config_leaves_out_are_warned_of(options, tmp_path, capsys, layers):
    export = Path(pipetune.train(options())["run_dir"], "model")
    config = json.loads((export / "config.json").read_text())
    (export / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers}))
    pipetune.predict(export, text=["red"])
    assert ("more blocks than the config has: encoder.layer.2." in capsys.readouterr().err) == (layers == 2)


@pytest.mark.parametrize("lines", [999, 30522])
def test_a_vocabulary_that_is_cut_short_is_warned_of(options, tmp_path, capsys, lines):
    real = ModelSource(kit.BERT_TINY)
    shutil.copyfile(real.find("config.json"), tmp_path / "config.json")
    (tmp_path / "vocab.txt").write_bytes(b"".join(real.find("vocab.txt").read_bytes().splitlines(True)[:lines]))
    pipetune.train(options(model=str(tmp_path), dry_run=True))
    assert ("has 999 tokens, but the model's vocab_size is 30,522" in capsys.readouterr().out) == (lines == 999)


def test_a_pickle_is_never_loaded(options, model, tmp_path):
    folder = tmp_path / "pickled"
    shutil.copytree(model, folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(pipetune.UserError, match=r"no model.safetensors.*save_pretrained"):
        pipetune.train(options(model=str(folder)))


def test_robertas_position_offset_limits_the_length(options):
    roberta = {"model": "FacebookAI/roberta-base", "dry_run": True}
    assert set_up(options(**roberta, max_seq_length=512)).workload.max_length == 512
    with pytest.raises(pipetune.UserError, match="at most 512 tokens"):
        set_up(options(**roberta, max_seq_length=513))
