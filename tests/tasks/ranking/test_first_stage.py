"""A re-ranker from a table of pairs, whose candidates are found for it."""

from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune import UserError
from pipetune.run.setup import set_up
from pipetune.tasks.retrieval import search
from tests import kit, pairs


@pytest.fixture
def changes(tmp_path):
    return {**pairs.embedding(tmp_path), "task": "ranking", "candidates": 3, "pairs_per_epoch": 16}


def ranked_documents(run_dir):
    found = {}
    for line in Path(run_dir, "predictions/validation.run").read_text().splitlines():
        query, _, document, *_ = line.split()
        found.setdefault(query, set()).add(int(document[1:]))
    return list(found.values())


def test_held_out_queries_get_only_what_bm25_finds_and_evaluate_agrees(options, changes, tmp_path):
    model = kit.write_small_bert(
        tmp_path / "cross", outputs=1, architectures=["BertForSequenceClassification"], id2label={"0": "x"}
    )
    results = pipetune.train(options(**changes, model=model))
    rows = kit.read_rows(changes["data.validation_file"])
    hits = search.by_bm25([row["query"] for row in rows], [row["passage"] for row in rows], 3)
    assert ranked_documents(results["run_dir"]) == list(map(set, hits.passages.tolist()))
    assert list(results["baselines"]["validation"]) == ["First stage", "The untrained model"]
    kit.assert_same_scores(
        pipetune.evaluate(results["run_dir"], changes["data.validation_file"]), results["validation"]
    )
    assert "first_stage" in pipetune.evaluate(model, changes["data.validation_file"])


def test_an_embedder_finds_the_candidates_once(options, changes, tmp_path, capsys):
    embedder = pairs.write_small_embedder(tmp_path / "embedder")
    run_dir = pipetune.train(options(**changes, first_stage=embedder, stop_after_updates=1))["run_dir"]
    assert "Finding the candidates" in capsys.readouterr().out
    results = pipetune.train({"resume": run_dir})
    assert "Finding the candidates" not in capsys.readouterr().out
    assert results["finished"] and "untrained" not in results  # its head was new
    rows = kit.read_rows(changes["data.validation_file"])
    with pipetune.load(embedder) as model:
        cosines = model.embed([row["query"] for row in rows]) @ model.embed([row["passage"] for row in rows]).T
    assert ranked_documents(run_dir) == list(map(set, np.argsort(-cosines)[:, :3].tolist()))


def test_a_training_query_has_its_passage_and_its_negatives_even_if_the_search_misses_them(options, changes, tmp_path):
    rows = [{"query": "seven", "passage": "red river", "negative": "cold house"}]
    rows += [{"query": f"{word} sings", "passage": f"seven {word}", "negative": ""} for word in kit.WORDS[:5]]
    changes["data.train_file"] = kit.write_rows(tmp_path / "missed.csv", rows)
    relevant, others = set_up(options(**changes)).task.samplers[0].queries[0]
    assert (len(relevant), len(others)) == (1, 4)


def test_similarities_are_not_taken_for_relevance(options, tmp_path):
    changes = {**pairs.embedding(tmp_path, scored=True), "task": "ranking"}
    with pytest.raises(UserError, match="score-means relevance"):
        set_up(options(**changes))
    assert set_up(options(**changes, **{"data.score_means": "relevance"})).task.samplers


def test_e5_finds_candidates_with_its_prefixes(options, changes, tmp_path):
    embedder = pairs.write_small_embedder(tmp_path / "e5-small-v2")
    run_dir = pipetune.train(options(**changes, first_stage=embedder))["run_dir"]
    rows = kit.read_rows(changes["data.validation_file"])
    with pipetune.load(embedder) as model:
        queries = model.embed([f"query: {row['query']}" for row in rows])
        passages = model.embed([f"passage: {row['passage']}" for row in rows])
    assert ranked_documents(run_dir) == list(map(set, np.argsort(-queries @ passages.T)[:, :3].tolist()))


def test_a_run_on_trec_files_resumes_when_its_starting_weights_are_gone(options, tmp_path):
    model = kit.write_small_bert(tmp_path / "start", outputs=1)
    run_dir = pipetune.train(options(**kit.ranking(tmp_path), model=model, stop_after_updates=1))["run_dir"]
    Path(model, "model.safetensors").unlink()
    results = pipetune.train({"resume": run_dir})
    assert results["finished"] and "untrained" not in results


def test_inspect_shows_the_pairs_that_a_ranker_would_learn_from(changes):
    first = kit.read_rows(changes["data.train_file"])[0]
    shown = pipetune.inspect(changes["data.train_file"], task="ranking")
    assert shown[0] == {"text": first["query"], "text_pair": first["passage"]}
