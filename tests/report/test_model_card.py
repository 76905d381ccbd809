"""The model card, and that a saved model says nothing of the disk that it was trained on."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import pipetune
from pipetune import cli
from pipetune.report.model_card import model_card
from tests import kit

TASKS = {
    "classification": lambda folder: {},
    "lora": lambda folder: {"lora.rank": 2},
    "ranking": kit.ranking,
    "text_to_text": kit.text_to_text,
    "token_classification": kit.tagging,
    "question_answering": kit.answering,
}


def files_with_canaries(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert folder / "config.json" in files
    return [path.name for path in files if b"canary" in path.read_bytes()]


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "canary_home"
    folder.mkdir()
    return folder


@pytest.fixture
def options(home, files):
    own_files = {name: str(shutil.copy(path, home)) for name, path in files.items()}
    return kit.OptionsMaker(kit.write_small_bert(home / "canary_model"), own_files, home)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_saved_model_names_no_folder(options, home, task):
    results = pipetune.train(options(**TASKS[task](home), name="canary_run", total_num_train_samples=8))
    assert files_with_canaries(Path(results["run_dir"], "model")) == []


@pytest.mark.slow
def test_paths_in_the_starting_models_files_reach_neither_a_saved_model_nor_an_onnx_folder(options, home):
    notes = {"_name_or_path": "canary", "name_or_path": "canary", "full_tokenizer_file": "canary", "by": str(home)}
    classifier = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "blue", 1: "green", 2: "red"}}
    start = kit.write_small_bert(home / "canary_start", outputs=3, **classifier, **notes)
    Path(start, "tokenizer_config.json").write_text(json.dumps(notes))
    for row in kit.made_up_rows(9, 1):
        (home / "texts.canary" / row["label"]).mkdir(parents=True, exist_ok=True)
        (home / "texts.canary" / row["label"] / f"{row['id']}.txt").write_text(row["text"])
    results = pipetune.train(options(model=start, **{"data.train_file": home / "texts.canary"}))
    assert files_with_canaries(Path(results["run_dir"], "model")) == []
    assert cli.main(["export", "--model", start, "--output", str(home / "onnx")]) == 0
    assert files_with_canaries(home / "onnx") == []


def card(results, **given):
    options = pipetune.load_options(
        lr=0.1, **{"optimizer_opts.learning_rate.head_learning_rate": 0.1, "max_seq_length": 8}, **given
    )
    results = {"train": {"updates": 1, "exported_update": 1}, **results}
    parts = {"analyses": {}, "metric_names": ["accuracy"], "epoch_sizes": [8], "precision": "float32"}
    return model_card(SimpleNamespace(options=options, results=results, model=options.model, data="mrpc", **parts))


def test_a_card_names_a_model_of_the_hub_and_a_benchmark():
    text = card({}, model=f"acme/bert@{'a' * 40}")
    assert "base_model: acme/bert\n" in text
    assert "---\n\n# acme/bert, fine-tuned on mrpc\n" in text


def test_the_card_of_a_failed_run_opens_with_that():
    results = {"failed": True, "warnings": ["It has learnt nothing.", "See canary.csv."]}
    text = card(results, model="folder", data={"train_file": "data/canary.csv"})
    body = text.split("---\n")[2].strip().splitlines()
    assert body[0] == "> **Training failed. Do not use this model.** It has learnt nothing."
    assert body[2] == "# A model fine-tuned for classification"
