"""Exported graphs under plain ONNX Runtime, and the kernels of prediction, against `transformers`."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import pipetune
from pipetune.cli import main
from tests import kit
from tests.equivalence.test_transformers import COLUMNS, FAMILIES, load, small_classifier


def assert_same_logits(source, folder, max_length=64):
    assert main(["export", "--model", str(source), "--output", str(folder)]) == 0
    model, own_tokenizer = load(source)
    tokenizer, session = (
        transformers.AutoTokenizer.from_pretrained(folder),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    assert [each.shape for each in session.get_inputs()] == [["batch_size", "sequence_length"]] * len(
        session.get_inputs()
    )
    predictor = pipetune.load(folder, max_seq_length=max_length)
    for columns in (COLUMNS, COLUMNS[:1], [COLUMNS[0][:1]]):
        settings = {"padding": True, "truncation": True, "max_length": max_length}
        expected = model(**own_tokenizer(*columns, **settings, return_tensors="pt")).logits.detach()
        (logits,) = session.run(["logits"], dict(tokenizer(*columns, **settings, return_tensors="np")))
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        served = kit.probabilities(predictor.predict(*columns))
        np.testing.assert_allclose(served, expected.softmax(1), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    assert_same_logits(small_classifier(tmp_path / "source", family), tmp_path / "onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_special_tokens_that_a_text_spells_out(tmp_path, family):
    texts = ["Use <pad> to fill a row.", "<pad><pad>", "No such token", "a </s> b <s> c <mask> <pad> d <unk>", "<pad>"]
    source = small_classifier(tmp_path / "source", family)
    model, tokenizer = load(source)
    assert tokenizer.pad_token_id in tokenizer(texts[0])["input_ids"]
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach().softmax(1)
    assert main(["export", "--model", str(source), "--output", str(tmp_path / "onnx")]) == 0
    engines = {
        "kernels": (source, {}),
        "NumPy": (source, {"fused_kernels": False}),
        "JAX": (source, {"xla": True}),
        "ONNX Runtime": (tmp_path / "onnx", {"fused_kernels": False}),
    }
    for name, (folder, options) in engines.items():
        served = kit.probabilities(pipetune.predict(folder, text=texts, **options))
        np.testing.assert_allclose(served, expected, atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_other_activations(tmp_path, activation):
    assert_same_logits(small_classifier(tmp_path / "source", "bert", hidden_act=activation), tmp_path / "onnx")


@pytest.mark.slow
def test_a_real_model(tmp_path):
    assert_same_logits("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tmp_path / "onnx")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_graph_that_pytorch_exported_is_a_model_too(tmp_path):
    source, folder = small_classifier(tmp_path / "source", "distilbert"), tmp_path / "onnx"
    model, tokenizer = load(source)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs, names = tokenizer(COLUMNS[0], padding=True, return_tensors="pt"), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    settings = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(model, tuple(inputs[name] for name in names), folder / "theirs.onnx", **settings)
    theirs, ours = (pipetune.load(each).predict(*COLUMNS) for each in (folder, source))
    assert theirs == [pytest.approx(row, abs=1e-5) for row in ours]
