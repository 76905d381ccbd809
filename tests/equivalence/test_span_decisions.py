"""The manual's code for transformers and ONNX Runtime makes a run's decisions from its saved model."""

import json
import re
from pathlib import Path

import pytest
import transformers

import pipetune
from pipetune import cli
from tests import kit

TEXTS = [
    "Send the kettle to Ada Byron in Oslo.",
    "Mirela Danvik's bakery (in Zürich!) opened on 3.5.2019, didn't it...",
    '"Brightmoor-Tools" e-mailed @leeds_fc:  #unbelievable 😀 £1,250',
]
WORDPIECE = pytest.param("distilbert/distilbert-base-uncased", id="WordPiece")
TOKENIZERS = [
    WORDPIECE,
    pytest.param("FacebookAI/roberta-base", id="BPE"),
    pytest.param("FacebookAI/xlm-roberta-base", id="SentencePiece", marks=pytest.mark.slow),
]


def each_runtime(heading):
    """Yields the names that a section's code defines: first for transformers, and then for ONNX Runtime."""
    page = (kit.ROOT / "docs/transformers.md").read_text()
    section = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    *_, for_transformers, for_onnx = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    export = re.search(r"pipetune (export .*)", section)[1]
    names = {}
    exec(for_transformers, names)
    yield names
    assert cli.main(export.split()) == 0
    exec(for_onnx, names)
    yield names


def train_a_tagger(options, tokenizer):
    """Its weights stay near their random start, so that tokens of one word often disagree."""
    size = len(transformers.AutoTokenizer.from_pretrained(tokenizer))
    model = kit.write_small_bert(Path("start").resolve(), vocab_size=size, max_position_embeddings=64)
    changes = {**kit.tagging(Path("data").resolve(), training_rows=4), "max_seq_length": 48, "head_start": "random"}
    changes["optimizer_opts.learning_rate.max_learning_rate"] = 1e-6
    changes["seed"] = 1  # with some others, the random head finds no entity at all
    pipetune.train(options(**changes, model=model, tokenizer=tokenizer, run_dir="runs/tagger"))
    rows = pipetune.predict("runs/tagger", text=TEXTS)
    found = [[{key: each[key] for key in ("label", "start", "end")} for each in row["entities"]] for row in rows]
    assert sum(map(len, found)) > 10
    return found


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_the_manuals_code_finds_a_taggers_entities(options, tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    expected = train_a_tagger(options, tokenizer)
    for names in each_runtime("Entities"):
        assert names["tokenizer"].model_max_length == 48
        assert list(map(names["find_entities"], TEXTS)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [WORDPIECE])
def test_the_pipeline_finds_a_taggers_entities_with_wordpiece(options, tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    expected = train_a_tagger(options, tokenizer)
    pipeline = transformers.pipeline("token-classification", "runs/tagger/model", aggregation_strategy="first")
    for found, own in zip(pipeline(TEXTS), expected):
        assert [{"label": each["entity_group"], "start": each["start"], "end": each["end"]} for each in found] == own


@pytest.mark.slow
def test_the_manuals_code_gives_a_runs_answers(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = kit.answering(tmp_path / "data")
    learns = {"num_epochs": 8, "optimizer_opts.learning_rate.max_learning_rate": 0.01}
    pipetune.train(options(**data, **learns, run_dir="runs/answers"))
    expected = json.loads(Path("runs/answers/predictions/validation.json").read_text())
    assert 0 < sum(map(bool, expected.values())) < len(expected)
    rows = kit.read_rows(data["data.validation_file"])
    for names in each_runtime("Answers"):
        assert names["tokenizer"].model_max_length == data["max_seq_length"]
        assert {row["id"]: names["find_answer"](row["question"], row["context"]) for row in rows} == expected
