"""What `export` leaves in and beside its folder."""

import json
import signal

import pytest

from pipetune.serving import export as exporting
from tests import kit
from tests.serving.test_predict import CLASSIFIER

STALLED = """
import sys, time
from pipetune.cli import main
from pipetune.serving import export
export._compare = lambda *arguments: print("written", flush=True) or time.sleep(600)
main(["export", "--model", sys.argv[1], "--output", sys.argv[2]])
"""


def stalled_export(folder):
    process = kit.start_script(STALLED, str(CLASSIFIER), str(folder), script="-c")
    kit.wait_for_line(process, "written")
    return process


def graphs_under(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("model.onnx")]


@pytest.mark.slow
def test_a_terminated_export_leaves_nothing(tmp_path):
    process = stalled_export(tmp_path / "new/onnx")
    process.terminate()
    kit.finished(process, -signal.SIGTERM)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_next_export_sweeps_up_after_a_killed_one_but_not_a_live_one(export, tmp_path):
    process = stalled_export(tmp_path / "onnx")
    try:
        export(CLASSIFIER)
        assert len(graphs_under(tmp_path)) == 2
    finally:
        process.kill()
        process.communicate()
    export(CLASSIFIER)
    assert graphs_under(tmp_path) == ["onnx/model.onnx"]
    assert list(tmp_path.iterdir()) == [tmp_path / "onnx"]


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_a_users_files_are_kept(export, tmp_path, monkeypatch, when):
    files = {"config.json": "mine", **({"weights_index.json": "{}"} if when == "before" else {})}

    def write_files(*arguments):
        (tmp_path / "onnx").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / "onnx" / name).write_text(text)
        return []

    if when == "before":
        write_files()
    monkeypatch.setattr(exporting, "_compare", write_files)
    folder = export(CLASSIFIER, status=2)
    assert {path.name: path.read_text() for path in folder.iterdir()} == files


def test_the_tokenizer_has_the_length_of_the_run(export, tmp_path):
    source = kit.write_small_bert(tmp_path / "source", outputs=2, architectures=["BertForSequenceClassification"])
    config = json.loads((tmp_path / "source/config.json").read_text())
    config["pipetune"] = {"format_version": 1, "tokens_follow_transformers": True, "max_seq_length": 12}
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    assert json.loads((export(source) / "tokenizer_config.json").read_text())["model_max_length"] == 12
