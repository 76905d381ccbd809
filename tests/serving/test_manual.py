"""The examples of docs/serving.md, run as they are written, with small models and on free ports."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from pipetune.cli import main
from pipetune.options.serving import API_KEY_VARIABLE, ServeOptions
from pipetune.serving.http import command
from pipetune.serving.http.server import running
from tests import kit
from tests.serving.http.servers import write_models

PAGE = (kit.ROOT / "docs/serving.md").read_text()
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_examples(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copytree(classifier, "runs/tickets/model")
    shutil.copytree(write_models(tmp_path)["embedder"], EMBEDDER)
    Path("runs/tickets/model/tokenizer_config.json").write_text('{"model_max_length": 32}')  # as a run saves it
    Path("configs/samples/tickets").mkdir(parents=True)
    kit.write_rows("configs/samples/tickets/test.csv", kit.made_up_rows(9, 0))
    urls = {}
    names = {}
    with contextlib.ExitStack() as servers:

        def serve_in_the_background(options):
            server = servers.enter_context(running(options.model_copy(update={"port": 0})))
            urls[f"http://{options.host}:{options.port}"] = server.url

        monkeypatch.setattr(command, "serve_command", serve_in_the_background)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
            source = block.splitlines()[0].removeprefix("$ ") if language == "console" else block
            source = re.sub(r"http://[\d.:]+", lambda match: urls[match[0]], source)
            if language == "python":
                exec(source, names)
            elif source.startswith("curl"):
                labels = json.loads(subprocess.run(shlex.split(source), check=True, capture_output=True).stdout)
            else:
                assert main(shlex.split(source)[1:]) == 0
    assert list(labels[0]) == ["label", "score", "predicted"]
    assert len(names["reply"].data[0].embedding) == kit.SMALL_BERT["hidden_size"]
    assert len(kit.read_rows("labels.csv")) == 9
    assert labels[0]["label"] == names["rows"][0]["prediction"] == ["red", "green", "blue"][names["logits"].argmax()]


def test_the_limits_are_the_defaults():
    limits = re.findall(r"\| `--([\w-]+)`[^|]*\| ([\d,]+) \|", PAGE)
    assert len(limits) == 4
    for flag, default in limits:
        assert ServeOptions.model_fields[flag.replace("-", "_")].default == int(default.replace(",", ""))
