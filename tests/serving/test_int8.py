"""`export --int8` keeps the answers, or refuses."""

import json
import shutil

import numpy as np
import pytest

import pipetune
from pipetune.serving.int8.changes import Change, change_between
from pipetune.serving.onnx.stored_weights import INDEX
from tests import kit

ROWS = kit.made_up_rows(100, seed=4)
TEXTS = [row["text"] for row in ROWS]
CLASSES = {"id2label": dict(enumerate(["red", "green", "blue"])), "architectures": ["BertForSequenceClassification"]}


def run_with_outliers(folder, layers=()):
    """Writes a run whose model has one huge activation in some places, as RoBERTa has. No weight reads it."""
    folder.mkdir()
    kit.write_small_bert(folder / "model", outputs=3, stddev=0.15, hidden_size=32, intermediate_size=64, **CLASSES)
    tensors = kit.weights_in(folder / "model")
    for name in tensors:  # so that the first token's state is mostly the mean of the text's words, and int8 keeps it
        if name.endswith("bias") or any(part in name for part in ("position", "token_type", "query", "intermediate")):
            tensors[name] *= 0.05
    tensors["bert.embeddings.word_embeddings.weight"][kit.VOCABULARY.index("[CLS]")] = 0
    for name in tensors:
        if name.endswith(("value.weight", "attention.output.dense.weight")):
            tensors[name] = 1.5 * np.eye(32, dtype=np.float32)
    for layer in layers:
        tensors[f"bert.encoder.layer.{layer}.intermediate.dense.bias"][0] = 3000
        tensors[f"bert.encoder.layer.{layer}.output.dense.weight"][:, 0] = 0
    kit.save_file(tensors, str(folder / "model/model.safetensors"))
    # The head is centred and scaled, so that the texts get different classes.
    logits = np.log(kit.probabilities(pipetune.predict(folder, text=TEXTS)))
    tensors["classifier.bias"] -= logits.mean(0)
    for name in ("classifier.weight", "classifier.bias"):
        tensors[name] /= (logits - logits.mean(1, keepdims=True)).std(0).mean()
    kit.save_file(tensors, str(folder / "model/model.safetensors"))
    (folder / "validation_texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return folder


def test_a_sensitive_matrix_stays_in_float32(export, tmp_path):
    run = run_with_outliers(tmp_path / "run", layers=[1])
    folder = export(run, "--int8")
    expected = pipetune.predict(run, text=TEXTS)
    for fused_kernels in (True, False):
        rows = pipetune.predict(folder, text=TEXTS, fused_kernels=fused_kernels)
        assert sum(row["prediction"] != old["prediction"] for row, old in zip(rows, expected)) <= 2
        assert sum(abs(row["prob_red"] - old["prob_red"]) for row, old in zip(rows, expected)) / len(rows) < 0.02
    types = {name: place[2] for name, place in json.loads((folder / INDEX).read_text())["tensors"].items()}
    assert types["bert.encoder.layer.1.output.dense.weight"] == "float32"
    assert list(types.values()).count("int8") == 16  # the word table, and all but 3 of the 18 matrices


@pytest.mark.slow
def test_a_model_whose_answers_still_change_is_refused(export, tmp_path, capsys):
    run = run_with_outliers(tmp_path / "run")
    tensors = kit.weights_in(run / "model")
    # The word table is always rounded. A huge column there, which the positions cancel, leaves it no precision.
    tensors["bert.embeddings.word_embeddings.weight"][:, 0] += 500
    tensors["bert.embeddings.position_embeddings.weight"][:, 0] -= 500
    kit.save_file(tensors, str(run / "model/model.safetensors"))
    assert not export(run, "--int8", status=2).exists()
    assert "Export it without --int8" in capsys.readouterr().err


@pytest.mark.slow
def test_the_check_is_on_the_users_own_texts_where_there_are_any(export, tmp_path, capsys):
    run = run_with_outliers(tmp_path / "run")
    rows = kit.write_rows(tmp_path / "rows.csv", ROWS[:30])
    for arguments, texts in [
        ([run], "the run's validation texts (100)"),
        ([run / "model"], "the run's validation texts (100)"),
        ([run, "--input", rows], "the rows of --input (30)"),
        ([shutil.copytree(run / "model", run / "copy")], "built-in sentences (42)"),
    ]:
        export(*arguments, "--int8")
        assert f"On {texts}, with 0 of 18 matrices in float32" in capsys.readouterr().out


def entities(*starts):
    return {"entities": [{"label": "colour", "start": start, "end": start + 1} for start in starts]}


def ranked(**scores):
    return [{"query": "q", "document": name, "rank": 0, "score": score} for name, score in scores.items()]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([{"prediction": "a", "prob_a": 0.75}], [{"prediction": "b", "prob_a": 0.25}], (1, 1, 0.5)),
        ([{"prediction": ["a", "b"]}], [{"prediction": ["a"]}], (0.5, 1.5, 0)),
        ([entities(0, 2), entities()], [entities(0, 4), entities()], (1, 2, 0, 0, 0.05)),
        ([{"prediction": 0.0}, {"prediction": 2.0}], [{"prediction": 0.1}, {"prediction": 2.5}], (1, 2, 0)),
        (ranked(a=2.0, b=1.9, c=0.0), ranked(b=2.0, a=1.9, c=1.0), (1, 3, 0)),
    ],
)
def test_every_tasks_changes_are_counted(before, after, expected):
    assert change_between(before, after) == Change(*expected)


@pytest.mark.parametrize(("spread", "is_tolerable"), [(0.4, True), (0.003, False)])
def test_toss_ups_may_change_unless_the_model_is_never_surer(spread, is_tolerable):
    def rows(probabilities):
        return [{"prediction": "ab"[value < 0.5], "prob_a": value} for value in probabilities]

    clear = [0.5 - spread, 0.5 + spread] * 5
    change = change_between(rows([*clear, *[0.502] * 5]), rows([*clear, *[0.498] * 5]))
    assert (change.changed, change.is_tolerable) == (5, is_tolerable)
