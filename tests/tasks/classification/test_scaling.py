"""Regression in any units."""

import numpy as np
import pytest
import torch
import transformers

import pipetune
from tests import kit
from tests.data_utils.file_samples import CASES


def amounts(folder, scale, offset):
    rows = kit.made_up_rows(43, 1, [offset + scale * value for value in (0.5, 1.25, 3.5)])
    path = kit.write_rows(folder / f"{scale}.csv", rows)
    return {"data.train_file": path, "data.validation_file": path, "data.problem": "regression", "num_epochs": 3}


def predictions(run, path):
    return np.array([row["prediction"] for row in pipetune.predict(run, path)])


@pytest.mark.slow
def test_scale_and_offset_change_nothing_but_the_units(options, tmp_path):
    found = []
    for scale, offset in [(1, 0), (200, 5000), (1e-4, 0)]:
        data = amounts(tmp_path, scale, offset)
        found.append(
            (predictions(pipetune.train(options(**data))["run_dir"], data["data.train_file"]) - offset) / scale
        )
    assert found[0].std() > 0.01
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-3)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_its_checkpoint_and_its_sequel_keep_the_units(options, tmp_path):
    data = amounts(tmp_path, 200, 5000)
    whole = pipetune.train(options(**data))["run_dir"]
    stopped = pipetune.train(options(**data, stop_after_updates=7))["run_dir"]
    path, expected = data["data.train_file"], predictions(stopped, data["data.train_file"])
    np.testing.assert_array_equal(predictions(f"{stopped}/checkpoints/update-00000007", path), expected)
    still = {"optimizer_opts.learning_rate.max_learning_rate": 1e-12, "stop_after_updates": 1}
    sequel = pipetune.train(options(**data, **still, pretrained_ckpt_path=stopped))["run_dir"]
    np.testing.assert_allclose(predictions(sequel, path), expected, rtol=1e-5)
    pipetune.train({"resume": stopped})
    kit.assert_identical(kit.exported(stopped), kit.exported(whole))


@pytest.mark.slow
def test_prices_are_learnt_and_transformers_predicts_them(tmp_path):
    path = CASES / "prices.csv"
    files = {"data.train_file": path, "data.validation_file": path, "validation.every": "end"}
    results = pipetune.train({"model": kit.BERT_TINY, "num_epochs": 60, "output_dir": tmp_path, **files})
    assert results["validation"]["pearson"] > 0.99
    assert results["validation"]["mae"] < 40
    export, text = f"{results['run_dir']}/model", kit.read_rows(path)[0]["text"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    with torch.no_grad():
        theirs = model(**transformers.AutoTokenizer.from_pretrained(export)(text, return_tensors="pt")).logits.item()
    assert theirs == pytest.approx(predictions(export, path)[0], rel=1e-4)
