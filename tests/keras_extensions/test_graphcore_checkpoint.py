"""The pretraining checkpoints of Graphcore's application."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

import pipetune
from pipetune.data_utils.batching.batches import MicroBatch, encoder_inputs
from pipetune.run.setup import set_up
from tests import kit

THEIRS = kit.SHARED / "graphcore-checkpoints"
# The keys of the self-attention and of its output, in block {0} of each kind of checkpoint that it has written.
ATTENTION = {
    "default": ("ipu_tf_bert_self_attention{0}", "ipu_tf_bert_self_output{0}", ["", "_1", "_2"]),
    "split": ("ipu_tf_bert_self_attention{0}", "ipu_tf_bert_self_output{0}", ["_2", "_3", "_4"]),
    "plain": ("self_attention", "dense_output", ["", "", ""]),
}
TABLES = {"word_embeddings": "weight", "position_embeddings": "embeddings"}


def as_they_store(tensors, kind, blocks):
    """Kernels are [in, out]. By default QKV is fused, and attention has no biases."""
    stored = {}
    for name, value in tensors.items():
        part, *path, leaf = name.split(".")[1:]
        leaf = ({"weight": "gamma", "bias": "beta"} if "LayerNorm" in name else {"weight": "kernel"}).get(leaf, leaf)
        if name.endswith("embeddings.weight"):
            stored[f"0/{TABLES.get(path[0], path[0])}"] = value
        elif part != "encoder":
            stored[f"{0 if part == 'embeddings' else blocks + 1}/{path[0]}/{leaf}"] = value.T
        else:
            _, block, *path = path
            attention, output, numbers = ATTENTION[kind]
            if path[0] == "attention":
                path[1] = (attention if path[1] == "self" else output).format(numbers[int(block)])
            path[0] = path[0].replace("output", "bert_output")
            if not (kind == "default" and path[0] == "attention" and leaf == "bias"):
                stored[f"{int(block) + 1}/{'/'.join(path)}/{leaf}"] = value.T
    for query in [name for name in stored if kind == "default" and name.endswith("query/kernel")]:
        kernels = [stored.pop(query.replace("query", role)) for role in ("query", "key", "value")]
        stored[query.replace("query/kernel", "qkv_weight")] = np.concatenate(kernels, 1)
    return {f"layer_with_weights-{name}/.ATTRIBUTES/VARIABLE_VALUE": value for name, value in stored.items()}


def save_as_they_do(prefix, tensors, kind="split"):
    stored = as_they_store(tensors, kind, 3)
    names, values = list(stored), [value.astype(np.float16) for value in stored.values()]
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)


@kit.needs_shared_data
@pytest.mark.parametrize("kind", ATTENTION)
def test_the_made_up_checkpoints_have_the_keys_of_the_real_ones(tmp_path, kind):
    tensors = kit.weights_in(kit.write_small_bert(tmp_path, num_hidden_layers=2))
    real = tf.train.list_variables(str(THEIRS / kind))
    without_heads = {name: shape for name, shape in real if name.partition("/")[0][-1] in "0123"}
    assert {name: list(value.shape) for name, value in as_they_store(tensors, kind, 2).items()} == without_heads


@pytest.mark.parametrize(("kind", "ending"), [("default", ""), ("split", "7.ckpt"), ("plain", "7.ckpt.index")])
def test_their_pretraining_checkpoints_load_by_name(options, model, tmp_path, kind, ending):
    tensors = {name: (-value).astype(np.float16).astype(np.float32) for name, value in kit.weights_in(model).items()}
    save_as_they_do(tmp_path / "7.ckpt", tensors, kind)

    start = set_up(options(pretrained_ckpt_path=str(tmp_path / ending))).task.initial_weights()
    biases = [n for n in tensors if n.endswith("bias") and "attention" in n and "LayerNorm" not in n]
    absent, loaded = biases if kind == "default" else [], dict(start)
    kit.assert_identical(
        {n: loaded[n] for n in tensors}, {n: value * (n not in absent) for n, value in tensors.items()}
    )
    assert start.new == ["classifier.weight", "classifier.bias"]


def test_a_copied_folder_stands_for_its_last_update(options, model, tmp_path):
    for time, update in enumerate([1000, 900]):  # as cp takes them, in the order of their names
        save_as_they_do(tmp_path / f"{update}.ckpt", kit.weights_in(model))
        os.utime(tmp_path / f"{update}.ckpt.index", (time, time))
    start = set_up(options(pretrained_ckpt_path=str(tmp_path))).task.initial_weights()
    assert start.store.name == str(tmp_path / "1000.ckpt")


def test_a_word_table_shorter_than_the_vocabulary_grows(options, model, tmp_path):
    """Their configs have 30,400 rows for a tokenizer of 30,522 tokens."""
    tensors, words = kit.weights_in(model), "bert.embeddings.word_embeddings.weight"
    short = tensors[words][:20].astype(np.float16)
    save_as_they_do(tmp_path / "7.ckpt", {**tensors, words: short})
    config = {name: value for name, value in kit.SMALL_BERT.items() if name != "model_type"}
    theirs = {"model": None, "tokenizer": model, "bert_config": {**config, "vocab_size": 20}}
    table = dict(set_up(options(**theirs, pretrained_ckpt_path=str(tmp_path))).task.initial_weights())[words]
    assert table.shape == (len(kit.VOCABULARY), 16)
    assert np.array_equal(table[:20], short)
    assert table[20:].all()


@pytest.mark.slow
@kit.needs_shared_data
@pytest.mark.parametrize("kind", ATTENTION)
def test_the_real_ones_give_the_applications_logits(options, tmp_path, kind):
    case = {name: np.array(value) for name, value in json.loads((THEIRS / f"{kind}.json").read_text()).items()}
    model = kit.write_small_bert(tmp_path / "model", num_hidden_layers=2, hidden_act="gelu_new")
    rows = kit.write_rows(tmp_path / "two.csv", kit.made_up_rows(20, 0, classes=("red", "green")))
    values = options.values(model=model, pretrained_ckpt_path=str(THEIRS / kind))
    with kit.started(pipetune.load_options(**{**values, "data.train_file": rows, "data.validation_file": rows})) as run:
        _, engine = run
        engine.assign("weights", [("classifier.weight", case["kernel"].T), ("classifier.bias", case["bias"])])
        inputs = encoder_inputs([[pair] for pair in zip(case["input_ids"], case["token_type_ids"])], None)
        nothing = np.zeros((2, 1), np.int32)
        (logits,) = kit.logits_of(engine, MicroBatch(inputs, nothing, nothing, nothing, 16, 16))
    np.testing.assert_allclose(logits[:, 0], case["logits"], atol=1e-4, rtol=0)
