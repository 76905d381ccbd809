"""Token classification, from a file to entities."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import transformers

import pipetune
from pipetune import cli
from pipetune.data_utils.readers.tags import entities_of
from pipetune.run.setup import set_up
from pipetune.tasks.token_classification.metrics import Comparison
from tests import kit
from tests.data_utils.schemas.test_tagging import lines_of, read, saved

WNUT = kit.SHARED / "tokens/wnut17"
LEARNS = {"num_epochs": 20, "optimizer_opts.learning_rate.max_learning_rate": 0.01}


@pytest.fixture(scope="module")
def run(module_options, tmp_path_factory):
    data = kit.tagging(tmp_path_factory.mktemp("data"), training_rows=1000)
    del data["task"]
    return pipetune.train(module_options(**data, **LEARNS | {"num_epochs": 3})), data


@pytest.mark.slow
def test_it_learns_and_evaluate_gives_its_scores_again(run):
    results, data = run
    assert results["validation"]["f1"] > 0.8
    assert sorted(results["validation"]["per_class"]) == ["colour", "place"]
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], data["data.validation_file"]), results["validation"])


def test_offsets_are_into_the_text_as_it_was_given_however_long(run):
    text = "  cafe\u0301 😀 " + "the cold river under a house " * 40
    with pipetune.load(run[0]["run_dir"]) as predictor:
        long, empty = predictor.predict([text, ""])
    places = [(each["start"], each["end"]) for each in long["entities"] if each["end"] > text.index("the")]
    assert places == [match.span() for match in re.finditer("river", text)]
    assert all(
        each["text"] == text[each["start"] : each["end"]] and 0 < each["score"] <= 1 for each in long["entities"]
    )
    assert (long["text"], empty["entities"]) == (text, [])


def test_predictions_in_files_and_on_the_terminal(run, tmp_path, capsys):
    model, texts = run[0]["run_dir"], saved(tmp_path, "new.txt", "the cold house\na river under a river\n")
    assert pipetune.predict(model, texts, tmp_path / "out.csv") == 2
    rows = [(row["id"], row["text"], row["label"], row["start"]) for row in kit.read_rows(tmp_path / "out.csv")]
    assert rows == [("0", "", "", ""), ("1", "river", "place", "2"), ("1", "river", "place", "16")]
    assert pipetune.predict(model, text="a river", output=tmp_path / "one.jsonl") == 1
    assert json.loads((tmp_path / "one.jsonl").read_text())["entities"][0]["end"] == 7
    assert cli.main(["predict", "--model", model, "--text", "a river"]) == 0
    assert "place: river (" in capsys.readouterr().out


def test_spans_become_tags_and_those_that_overlap_or_cut_a_word_are_reported(options, tmp_path, caplog):
    spans = [[0, 9, "a"], [4, 9, "b"], [11, 15, "b"]]
    path = saved(tmp_path, "spans.jsonl", lines_of([{"text": "red river stone.", "label": spans}] * 2))
    task = set_up(options(**{"data.train_file": path}, do_validation=False)).task
    assert task.collator.targets[:6].tolist() == [-1, 1, 2, 3, 0, -1]  # O, B-a, I-a, B-b, I-b
    task.describe()
    assert "2 spans overlapping another" in caplog.text
    assert "2 spans cutting a token or a word" in caplog.text


@pytest.mark.slow
def test_the_report_highlights_mistakes_and_keeps_markup_as_text(options, tmp_path):
    records = [{"text": "<b>red</b> river", "label": [[0, 10, "<i>"]]}, {"text": "a stone", "label": []}]
    path = saved(tmp_path, "spans.jsonl", lines_of(records))
    results = pipetune.train(options(**{"data.train_file": path, "data.validation_file": path}, enable_wandb=True))
    page = Path(results["run_dir"], "report.html").read_text()
    assert '<mark class="wrong">&lt;b&gt;red&lt;/b&gt; <small>&lt;i&gt;</small></mark> river' in page


@pytest.mark.slow
def test_parts_of_speech_keep_their_names_and_are_scored_by_word(options, tmp_path):
    path = saved(tmp_path, "words.conll", "red\tADJ\nblue\tADJ\nriver\tNOUN\n\ncold\tADJ\nstone\tNOUN\n")
    results = pipetune.train(options(**{"data.train_file": path, "data.validation_file": path}, **LEARNS))
    assert results["validation"]["per_class"]["ADJ"]["entities"] == 3
    (row,) = pipetune.predict(results["run_dir"], text="red blue river")
    assert [each["label"] for each in row["entities"]] == ["ADJ", "ADJ", "NOUN"]


def test_a_head_is_kept_only_for_tags_that_it_has(run, options, tmp_path):
    def new_weights(tag):
        path = saved(tmp_path, f"{tag}.conll", f"river\tB-{tag}\nstone\tO\n")
        chosen = options(model=run[0]["run_dir"], **{"data.train_file": path}, do_validation=False)
        return set_up(chosen).task.initial_weights().new

    assert (new_weights("place"), new_weights("thing")) == ([], ["classifier.weight", "classifier.bias"])


@pytest.mark.slow
def test_the_labelled_rows_of_a_test_file_are_scored(run, options, tmp_path):
    results, data = run
    labelled = [{"tokens": each.text.split(), "tags": each.tags} for each in read(data["data.validation_file"])]
    records = [{"tokens": ["red", "river"], "tags": None}, *labelled]
    files = {**data, "data.test_file": saved(tmp_path, "test.jsonl", lines_of(records))}
    scored = pipetune.train(options(**files, model=results["run_dir"], do_training=False))
    kit.assert_same_scores(scored["test"], results["validation"])
    assert len(Path(scored["run_dir"], "predictions/test.jsonl").read_text().splitlines()) == len(records)


def test_a_resample_counts_a_text_as_often_as_it_is_drawn():
    right, missed = entities_of(["B-a", "O"]), []
    texts = [(right, right, 2), (right, missed, 2), (missed, missed, 3)]
    assert Comparison(texts).score(np.array([0, 0, 1])) == Comparison([texts[0], *texts[:2]]).score()
    assert Comparison(texts).score() == pytest.approx({"f1": 2 / 3, "precision": 1, "recall": 0.5, "accuracy": 6 / 7})


@kit.needs_shared_data
def test_the_winner_of_wnut_17_gets_its_published_score():
    true, predicted = (read(str(WNUT / name)) for name in ("emerging.test.annotated", "uh_ritual"))
    compared = Comparison((entities_of(a.tags), entities_of(b.tags), len(a.tags)) for a, b in zip(true, predicted))
    assert round(compared.score()["f1"], 4) == 0.4186


@pytest.mark.slow
@kit.needs_shared_data
def test_a_published_tagger_finds_what_it_finds_in_transformers():
    name, squad = "dslim/bert-base-NER", json.loads((kit.SHARED / "answers/xquad/xquad.en.json").read_text())
    texts = [article["paragraphs"][0]["context"].partition(". ")[0] for article in squad["data"][::2]]
    expected = transformers.pipeline("token-classification", name, aggregation_strategy="first")(texts)
    ours = [row["entities"] for row in pipetune.predict(name, text=texts)]
    assert sum(map(len, ours)) > 20
    for own, theirs in zip(ours, expected):
        assert [(e["label"], e["start"], e["end"]) for e in own] == [
            (e["entity_group"], e["start"], e["end"]) for e in theirs
        ]
        assert [e["score"] for e in own] == pytest.approx([e["score"] for e in theirs], abs=1e-4)
