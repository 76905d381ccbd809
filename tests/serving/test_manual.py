"""The examples of docs/serving.md, run as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import pipetune
from pipetune.cli import main
from tests import kit


@pytest.mark.slow
def test_the_examples(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(classifier, "runs/RUN/model")
    Path("runs/RUN/model/tokenizer_config.json").write_text('{"model_max_length": 32}')  # as a run saves it
    for name in ("labelled.csv", "new.csv"):
        kit.write_rows(name, kit.made_up_rows(9, 0))
    names = {}
    for language, source in re.findall(r"```(\w+)\n(.*?)```", (kit.ROOT / "docs/serving.md").read_text(), re.DOTALL):
        if language == "sh":
            assert main(shlex.split(source)[1:]) == 0
        else:
            exec(source, names)
    assert len(kit.read_rows("labels.csv")) == 9
    assert names["rows"][0]["prediction"] == ["red", "green", "blue"][names["logits"].argmax()]
    long_text = " ".join(kit.WORDS * 4)
    (whole,) = pipetune.predict("runs/RUN/model", text=[long_text], long_texts="windows")
    probabilities = names["logits_of_long_text"](long_text).softmax(0).tolist()
    assert probabilities == pytest.approx([whole[f"prob_{name}"] for name in ("red", "green", "blue")], abs=1e-5)
    client = TestClient(names["app"])
    # The same batch, since without VNNI an int8 folder runs on ONNX Runtime, which has one scale for a batch.
    assert (
        client.post("/predict", json={"texts": ["I was charged twice", "Where is my parcel?"]}).json() == names["rows"]
    )
    assert client.post("/predict", json={"texts": ["a" * 10_000_001]}).status_code == 422
