"""Models that are not plain safetensors: ONNX as the Hub lays it out, and adapters."""

import json
import shutil
from pathlib import Path

import pytest

import pipetune
from pipetune.cli import main
from tests import kit
from tests.local_hub import LocalHub
from tests.serving.test_predict import CLASSIFIER

TEXT = "red river stone house"


@pytest.fixture
def nested(tmp_path):
    """An ONNX model whose graphs are in onnx/."""
    folder = tmp_path / "nested"
    assert main(["export", "--model", str(CLASSIFIER), "--output", str(folder)]) == 0
    (folder / "weights_index.json").unlink()
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    (folder / "onnx/model_quantized.onnx").write_text("not the one to use")
    return folder


def test_a_folder_with_its_graph_in_onnx_predicts_but_does_not_train(nested, options):
    (expected,) = pipetune.predict(CLASSIFIER, text=TEXT)
    assert pipetune.predict(nested, text=TEXT) == [pytest.approx(expected, abs=1e-5)]
    with pytest.raises(pipetune.UserError, match="is an ONNX folder, which can only predict"):
        pipetune.train(options(model=str(nested), fused_kernels=False))
    with pytest.raises(pipetune.UserError, match=r"has an ONNX graph, but no config\.json"):
        pipetune.load(nested / "onnx")


def test_an_onnx_encoder_without_a_head_is_not_sent_to_training(nested):
    (nested / "config.json").write_text(json.dumps({**kit.SMALL_BERT, "architectures": ["BertModel"]}))
    with pytest.raises(pipetune.UserError, match=r"no classification head.* the model that it was exported from"):
        pipetune.load(nested)


@pytest.mark.slow
def test_an_onnx_model_is_loaded_by_its_hub_name(nested, tmp_path):
    files = {path.relative_to(nested).as_posix(): path.read_bytes() for path in nested.rglob("*.*")}
    flags = "pipetune", "predict", "--model", "owner/graph", "--text", TEXT, "--output", str(tmp_path / "rows.jsonl")
    with LocalHub(tmp_path / "cache") as hub:
        hub.publish("owner/graph", files)
        kit.finished(kit.start_script(*flags, script="-m", **hub.environment()))
        kit.finished(kit.start_script(*flags, script="-m", **hub.environment(), HF_HUB_OFFLINE="1"))
    (expected,) = pipetune.predict(CLASSIFIER, text=TEXT)
    assert json.loads((tmp_path / "rows.jsonl").read_text()) == pytest.approx(expected, abs=1e-5)


def test_an_adapter_is_called_one(classifier_folder, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "owner/base"}))
    with pytest.raises(pipetune.UserError, match=r"is a PEFT adapter, .* changes to owner/base\. Merge the two"):
        pipetune.load(adapter)
    inside = shutil.copytree(adapter, classifier_folder / "adapter")
    with pytest.raises(pipetune.UserError, match=f"Give the whole model in {classifier_folder}"):
        pipetune.load(inside)


@pytest.fixture
def classifier_folder(tmp_path):
    return Path(shutil.copytree(CLASSIFIER / "model", tmp_path / "model"))
