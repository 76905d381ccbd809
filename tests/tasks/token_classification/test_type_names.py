"""Labelled files whose types are not spelt as the model's."""

import json
import shutil
from pathlib import Path

import pytest

import pipetune
from pipetune.run.setup import set_up
from pipetune.utilities.errors import UserError
from tests import kit


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return kit.tagging(tmp_path_factory.mktemp("data"), training_rows=200)


@pytest.fixture(scope="module")
def results(module_options, data):
    learns = {"num_epochs": 3, "optimizer_opts.learning_rate.max_learning_rate": 0.01}
    return pipetune.train(module_options(**data, **learns))


def renamed(data, folder, names, extra=""):
    text = Path(data["data.validation_file"]).read_text()
    for old, new in names.items():
        text = text.replace(f"-{old}", f"-{new}")
    path = folder / "renamed.conll"
    path.write_text(text + extra)
    return str(path)


@pytest.mark.slow
def test_types_in_another_case_get_the_same_scores(results, data, options, tmp_path):
    path = renamed(data, tmp_path, {"colour": "COLOUR", "place": "Place"})
    assert results["validation"]["f1"] > 0.3
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], path), results["validation"])
    scored = pipetune.train(
        options(**{**data, "data.validation_file": path}, model=results["run_dir"], do_training=False)
    )
    assert scored["validation"]["f1"] == results["validation"]["f1"]


@pytest.mark.slow
@pytest.mark.parametrize("names", [{"colour": "hue", "place": "location"}, {"place": "location"}])
def test_other_names_stop_evaluate_and_a_run(results, data, options, tmp_path, names):
    path = renamed(data, tmp_path, names)
    both_sets = r"renamed.conll has the types .*'location'.*, but the model has 'colour'.*'place'"
    with pytest.raises(UserError, match=both_sets):
        pipetune.evaluate(results["run_dir"], path)
    for option in ("data.validation_file", "data.test_file"):
        with pytest.raises(UserError, match=both_sets):
            set_up(options(**{**data, option: path}))


def test_a_model_without_names_for_its_tags_is_not_scored(results, data, tmp_path):
    folder = shutil.copytree(Path(results["run_dir"], "model"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["id2label"] = {index: f"LABEL_{index}" for index in config["id2label"]}
    del config["pipetune"], config["label2id"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"the model has 'LABEL_0'.* id2label"):
        pipetune.evaluate(folder, data["data.validation_file"])


def test_a_rare_extra_type_counts_as_missed(results, data, tmp_path):
    path = renamed(data, tmp_path, {}, extra="\nseven\tB-number\n")
    scores = pipetune.evaluate(results["run_dir"], path)
    assert scores["per_class"]["number"] == {"precision": 0, "recall": 0, "f1": 0, "entities": 1}
    assert 0 < scores["recall"] < results["validation"]["recall"]
