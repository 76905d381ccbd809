"""Soft targets, and what the user says of the labels."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.options.migrations import migrated_model_config
from pipetune.run.setup import set_up
from pipetune.utilities.model_source import ModelSource
from tests import kit
from tests.data_utils.file_samples import CASES


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("shares", [([0.6, 0.3, 0.1], [0.1, 0.1, 0.8]), ([0.9, 0.7, 0.0], [0.2, 0.1, 0.4])])
def test_the_loss_of_soft_targets_is_that_of_transformers(options, tmp_path, shares, xla):
    path = kit.write_rows(tmp_path / "soft.csv", kit.made_up_rows(8, 1, [str(each) for each in shares]))
    data = {"data.train_file": path, "data.validation_file": path, "xla": xla, "num_epochs": 1}
    results = pipetune.train(options(**data, **{"optimizer_opts.learning_rate.max_learning_rate": 1e-12}))
    export, rows = f"{results['run_dir']}/model", kit.read_rows(path)
    inputs = transformers.AutoTokenizer.from_pretrained(export)(
        [r["text"] for r in rows], padding=True, return_tensors="pt"
    )
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(export)(**inputs).logits
    functions = torch.nn.functional
    loss = functions.cross_entropy if np.isclose(sum(shares[0]), 1) else functions.binary_cross_entropy_with_logits
    expected = loss(logits, torch.tensor([json.loads(row["label"]) for row in rows])).item()
    assert kit.read_records(results["run_dir"])[0]["loss"] == pytest.approx(expected, rel=1e-4)
    kit.assert_same_scores(pipetune.evaluate(export, path), results["validation"])


@pytest.mark.slow
def test_a_multi_label_model_that_does_not_say_so(options, tmp_path):
    path = CASES / "multi_names.csv"
    files = {"data.train_file": path, "data.validation_file": path, "data.calibrate": False}
    # The small model's vocabulary would make several of these texts alike, and rounding would then decide ROC AUC.
    results = pipetune.train(options(**files, model=kit.BERT_TINY))
    model = shutil.copytree(f"{results['run_dir']}/model", tmp_path / "bare")
    config = json.loads((model / "config.json").read_text())
    del config["problem_type"], config["pipetune"]
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(pipetune.UserError, match="has no problem_type, pass --problem multi_label"):
        pipetune.evaluate(model, path)
    kit.assert_same_scores(pipetune.evaluate(model, path, problem="multi_label"), results["validation"])


@pytest.mark.slow
def test_f1_is_that_of_the_positive_class(options):
    files = dict.fromkeys(["data.train_file", "data.validation_file"], CASES / "accept_reject.csv")
    scores = pipetune.train(options(**files, **{"data.positive_class": "accept"}))["validation"]
    assert scores["f1"] == scores["per_class"]["accept"]["f1"] != scores["per_class"]["reject"]["f1"]


def test_a_resumed_run_keeps_the_columns_that_it_began_with(options, model):
    files = dict.fromkeys(["data.train_file", "data.validation_file"], CASES / "query_text.csv")
    config = migrated_model_config({"pipetune": {"format_version": 1, "text_columns": ["text"]}}, "checkpoint")
    first_release = Tokenizer(ModelSource(str(model))), config
    resumed = set_up(options(**files), resumed=first_release).task.fingerprint()
    assert resumed == set_up(options(**files, **{"data.text_columns": "text"})).task.fingerprint()
    assert resumed != set_up(options(**files)).task.fingerprint()


def test_a_resumed_run_keeps_a_label_column_that_no_row_has(options, model, tmp_path):
    rows = [{"text": row["text"], "a": n % 2, "b": 0, "c": int(n > 9)} for n, row in enumerate(kit.made_up_rows(20, 1))]
    files = dict.fromkeys(["data.train_file", "data.validation_file"], kit.write_rows(tmp_path / "marks.csv", rows))
    head = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    first_release = Tokenizer(ModelSource(str(model))), {"architectures": ["BertForSequenceClassification"], **head}
    resumed = set_up(options(**files), resumed=first_release).task.fingerprint()
    assert resumed == set_up(options(**files, **{"data.label_column": list("abc")})).task.fingerprint()
    assert resumed != set_up(options(**files)).task.fingerprint()
