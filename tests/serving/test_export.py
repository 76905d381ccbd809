"""`pipetune export`, and ONNX folders as models. tests/equivalence compares the graphs with transformers."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import pipetune
from pipetune.backends.cpu.backend import CpuBackend
from pipetune.cli import main
from pipetune.serving.onnx import graph, ops
from pipetune.serving.onnx.stored_weights import INDEX
from tests import kit
from tests.serving.test_predict import CLASSIFIER, T5

TEXTS = [row["text"] for row in kit.made_up_rows(20, seed=4)]


def probabilities(model, **options):
    rows = pipetune.predict(model, text=TEXTS, **options)
    return np.array([[value for name, value in row.items() if name.startswith("prob_")] for row in rows])


def test_a_graph_has_no_node_whose_result_goes_unread(export):
    graph = onnx.load(export(CLASSIFIER) / "model.onnx").graph
    read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    assert [node.name for node in graph.node if read.isdisjoint(node.output)] == []


@pytest.mark.parametrize("options", [{}, {"long_texts": "windows", "max_seq_length": 8}], ids=["head", "windows"])
def test_a_folder_predicts_as_its_source_by_the_kernels_and_by_onnx_runtime(export, capsys, options):
    folder = export(CLASSIFIER)
    differences = re.findall(r"(\S+) under ", capsys.readouterr().out)
    assert len(differences) == 2 and max(map(float, differences)) < 1e-5
    assert {path.name for path in folder.iterdir()} == {
        *("model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", INDEX)
    }
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    by_kernels = probabilities(folder, **options)
    assert "fused kernels" in capsys.readouterr().err
    by_runtime = probabilities(folder, fused_kernels=False, **options)
    assert "ONNX Runtime" in capsys.readouterr().err
    np.testing.assert_array_equal(by_kernels, probabilities(CLASSIFIER, **options))
    np.testing.assert_allclose(by_runtime, by_kernels, atol=1e-5)


@pytest.mark.slow
def test_int8_is_smaller_and_near_and_prints_the_change_in_score(classifier, export, capsys, tmp_path, monkeypatch):
    rows = kit.write_rows(tmp_path / "rows.csv", kit.made_up_rows(60, 0))
    folder = export(classifier, "--int8", "--input", rows)
    printed = capsys.readouterr().out
    before, after = (pipetune.evaluate(model, rows)["accuracy"] for model in (classifier, folder))
    assert f"accuracy on 60 rows: {before:.4f} from the source" in printed
    assert f"{after:.4f} ({after - before:+.4f}) under pipetune.load" in printed
    assert (folder / "model.onnx").stat().st_size < 0.35 * (export(classifier, name="f") / "model.onnx").stat().st_size
    exact = probabilities(classifier)
    assert 0 < np.abs(probabilities(folder) - exact).max() < 0.02
    monkeypatch.setattr(CpuBackend, "runs_int8", lambda self: False)  # a CPU without VNNI
    capsys.readouterr()
    assert 0 < np.abs(probabilities(folder) - exact).max() < 0.02
    assert "ONNX Runtime" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("ranker", ["vanilla_bert", "cedr_knrm", "cedr_pacrr", "cedr_drmm"])
def test_every_ranker(options, export, tmp_path, ranker):
    files = kit.ranking(tmp_path / "data", ranker)
    run = pipetune.train(options(**{**files, "pairs_per_epoch": 8}))["run_dir"]
    inputs = {"input": files["valid_run"], "datafiles": files["datafiles"]}
    folder = export(run, "--input", files["valid_run"], "--datafiles", files["datafiles"], "--qrels", files["qrels"])

    def scores(model, **changes):
        return {(row["query"], row["document"]): row["score"] for row in pipetune.predict(model, **inputs, **changes)}

    expected = scores(run)
    assert scores(folder) == expected
    assert scores(folder, fused_kernels=False) == pytest.approx(expected, abs=1e-4)
    lines = (tmp_path / "data/datafiles").read_text().splitlines()
    texts = {name: text for _, name, text in (line.split("\t") for line in lines)}
    (row,) = pipetune.load(folder).predict(texts["q7"], texts["d3"])
    assert row["prediction"] == pytest.approx(expected["q7", "d3"], abs=1e-5)


def test_weights_too_large_for_one_file_go_into_a_second(export, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(graph, "LARGEST_FILE", 100)
        folder = export(CLASSIFIER)
    assert (folder / "model.onnx_data").exists()
    capsys.readouterr()
    np.testing.assert_array_equal(probabilities(folder), probabilities(CLASSIFIER))
    assert "ONNX Runtime" not in capsys.readouterr().err
    assert not (export(CLASSIFIER) / "model.onnx_data").exists()  # an earlier export is replaced


def _swap_the_activation(model):
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sinh"  # of the same length


def _change_a_weight(model):
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "classifier.bias")
    bias.CopyFrom(numpy_helper.from_array(np.arange(bias.dims[0], dtype=np.float32), bias.name))


@pytest.mark.parametrize("change", [_swap_the_activation, _change_a_weight])
def test_a_graph_that_was_edited_runs_as_it_now_is(export, change):
    folder = export(CLASSIFIER)
    model = onnx.load(folder / "model.onnx")
    change(model)
    onnx.save(model, folder / "model.onnx")
    np.testing.assert_allclose(probabilities(folder), probabilities(folder, fused_kernels=False), atol=1e-5)
    assert np.abs(probabilities(folder) - probabilities(CLASSIFIER)).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("index", ["", "[]", '{"tensors": {"a": 1}}', None])
def test_the_index_is_not_needed(export, index):
    folder = export(CLASSIFIER)
    (folder / INDEX).unlink()
    if index is not None:
        (folder / INDEX).write_text(index)
    np.testing.assert_allclose(probabilities(folder), probabilities(CLASSIFIER), atol=1e-5)


def test_mistakes_with_a_folder_are_named(export, options):
    folder = export(CLASSIFIER)
    with pytest.raises(pipetune.UserError, match="runs on the CPU in its own precision"):
        pipetune.load(folder, backend="gpu")
    with pytest.raises(pipetune.UserError, match="is an ONNX folder, which can only predict"):
        pipetune.train(options(model=str(folder)))
    content = (folder / "model.onnx").read_bytes()
    (folder / "model.onnx").write_bytes(content[: len(content) // 2])
    with pytest.raises(pipetune.UserError, match=r"cannot open .*model\.onnx"):
        pipetune.load(folder)


def test_what_cannot_be_exported_is_refused_by_name(export, model, capsys):
    for source, message in (T5, "is a T5"), (model, "has no classification head"):
        assert not export(source, status=2).exists()
        assert message in capsys.readouterr().err
    export(export(CLASSIFIER), name="again", status=2)
    assert "is an ONNX folder" in capsys.readouterr().err


def test_nothing_but_an_earlier_export_is_written_over(export, classifier, tmp_path, capsys):
    own = shutil.copytree(classifier, tmp_path / "own")
    before = {path.name: path.read_bytes() for path in own.iterdir()}
    export(own, name="own", status=2)
    assert "already holds" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in own.iterdir()} == before


@pytest.mark.slow
def test_a_wrong_graph_is_caught_and_the_earlier_one_stays(export, classifier, monkeypatch, capsys):
    folder = export(CLASSIFIER)
    config = json.loads((folder / "config.json").read_text())
    monkeypatch.setattr(ops.OnnxOps, "gelu", lambda self, x, approximate: x)
    export(classifier, status=1)
    assert "nothing was written" in capsys.readouterr().err
    assert json.loads((folder / "config.json").read_text()) == config
    assert len(list(folder.iterdir())) == 5


def test_a_config_with_another_number_of_labels_is_named(export):
    folder = export(CLASSIFIER)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "id2label": {"0": "no", "1": "yes"}}))
    with pytest.raises(pipetune.UserError, match=r"gives 3 logits a row, where .* call for 2"):
        probabilities(folder)


@pytest.mark.slow
def test_the_folder_keeps_the_problem_that_it_was_told(export, classifier):
    folder = export(classifier, "--problem", "multi_label")
    np.testing.assert_array_equal(probabilities(folder), probabilities(classifier, problem="multi_label"))


@pytest.mark.slow
def test_a_failed_export_leaves_no_folder(export, classifier, monkeypatch, tmp_path):
    monkeypatch.setattr(ops.OnnxOps, "gelu", lambda self, x, approximate: x)
    export(classifier, name="new/onnx", status=1)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("output", "status", "message"), [("", 2, "is empty"), ("caf\udce9", 2, "not valid UTF-8"), ("~no one", 0, "")]
)
def test_awkward_outputs(tmp_path, monkeypatch, capsys, output, status, message):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "--model", str(CLASSIFIER), "--output", output]) == status
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ([] if status else [output])
