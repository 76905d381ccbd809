"""Training an embedder: its negatives, what the run says, and its saved model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune import UserError
from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu.update_loss import differentiate
from pipetune.model.sentence_head import EMBEDDING
from pipetune.run.setup import set_up
from pipetune.tasks.embedding.losses import PASSAGE_NUMBER, QUERY_NUMBER
from tests import kit, pairs


def compared_texts(setup, update=0):
    """Returns each query of an update with its own passage and its negatives, which are those that its loss moves."""
    (batch,) = kit.micro_batches(setup, update)[0]
    assert len(batch.weights) == 1
    slots = range(batch.weights.shape[1])
    tokens = [batch.inputs["token_ids"][0][batch.inputs["segments"][0] == slot + 1][1:-1] for slot in slots]
    texts = [" ".join(kit.VOCABULARY[token] for token in ids) for ids in tokens]
    vectors = {EMBEDDING: 1 + 0.1 * np.random.RandomState(0).randn(1, len(slots), 16).astype(np.float32)}
    numbers = batch.targets[0]
    found = []
    for query in np.flatnonzero(numbers[:, QUERY_NUMBER]):
        alone = replace(batch, weights=np.eye(len(slots), dtype=np.float32)[[query]])
        _, (gradients,) = differentiate(setup.task.loss, [alone], [vectors], None, Cluster())
        (own,) = np.flatnonzero(numbers[:, PASSAGE_NUMBER] == numbers[query, QUERY_NUMBER])
        moved = set(np.flatnonzero(gradients[EMBEDDING][0].any(1))) - {query, own}
        found.append((texts[query], texts[own], sorted(texts[slot] for slot in moved)))
    return found


def from_rows(options, folder, rows, **changes):
    files = {"data.train_file": kit.write_rows(folder / "pairs.csv", rows), "data.validation_file": []}
    return options(task="embedding", do_validation=False, **files, **changes)


def test_no_passage_that_answers_a_query_is_its_negative_and_none_counts_twice(options, tmp_path):
    rows = [
        ("red", "red river", "cold train"),
        ("red", "red house", ""),  # a second answer
        ("river", "RED  River", "red house"),  # the first passage again, and another query's answer as a negative
        ("blue", "green", "green"),  # a file that contradicts itself
        ("green", "stone paper", ""),  # the query is a passage too, and a paraphrase of "blue"
    ]
    rows = [dict(zip(("query", "passage", "negative"), row)) for row in rows]
    assert sorted(compared_texts(set_up(from_rows(options, tmp_path, rows)))) == [
        ("blue", "green", ["cold train", "red house", "red river", "stone paper"]),
        ("green", "stone paper", ["cold train", "red house", "red river"]),
        ("red", "red house", ["cold train", "green", "stone paper"]),
        ("red", "red river", ["cold train", "green", "stone paper"]),
        ("river", "red river", ["cold train", "green", "red house", "stone paper"]),
    ]


def test_a_long_list_of_negatives_is_used_a_part_at_a_time(options, tmp_path):
    rows = pairs.made_up_pairs(1, 0, negatives=10)
    setup = set_up(from_rows(options, tmp_path, rows, num_epochs=12))
    drawn = [compared_texts(setup, update)[0][2] for update in range(12)]
    assert {len(negatives) for negatives in drawn} == {7}
    assert {text for negatives in drawn for text in negatives} == {rows[0][f"negative_{n}"] for n in range(1, 11)}


def test_mined_negatives_are_the_nearest_that_score_clearly_under_the_positive(options, tmp_path):
    rows = pairs.made_up_pairs(30, 0)
    model = pairs.write_small_embedder(tmp_path / "model")
    chosen = from_rows(options, tmp_path, rows, model=model, hard_negatives=2, max_seq_length=16)
    mined = set_up(chosen).task.collator.data.mined_negatives
    with pipetune.load(model) as embedder:
        cosines = embedder.embed([row["query"] for row in rows]) @ embedder.embed([row["passage"] for row in rows]).T
    expected = [[n for n in np.argsort(-own) if own[n] < 0.95 * own[query]][:2] for query, own in enumerate(cosines)]
    assert any(expected) and expected != [np.argsort(-own)[1:3].tolist() for own in cosines]
    assert mined == expected


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with only a model and a file, whose task is known by its columns."""
    folder = tmp_path_factory.mktemp("embedding")
    model = pairs.write_small_embedder(folder / "start", stddev=0.1)
    test = kit.write_rows(folder / "test.csv", pairs.made_up_pairs(40, 1))
    files = {
        "data.train_file": kit.write_rows(folder / "train.csv", pairs.made_up_pairs(300, 0)),
        "data.test_file": test,
    }
    rate = {"optimizer_opts.learning_rate.max_learning_rate": 0.003}
    results = pipetune.train({"model": model, **files, **rate, "dimensions": [8], "run_dir": folder / "run"})
    return folder, results


def test_the_scores_are_those_of_the_saved_model_and_of_the_starting_one(run):
    folder, results = run
    assert results["test"]["ndcg_at_10"] > results["untrained"]["test"]["ndcg_at_10"] + 0.05
    evaluated = pipetune.evaluate(folder / "run", folder / "test.csv")
    kit.assert_same_scores(evaluated, results["test"])
    assert evaluated["baselines"]["BM25"] == results["baselines"]["test"]["BM25"]
    kit.assert_same_scores(pipetune.evaluate(folder / "start", folder / "test.csv"), results["untrained"]["test"])
    short = pipetune.evaluate(folder / "run", folder / "test.csv", dimensions=8)
    kit.assert_same_scores(short, results["test"]["by_dimension"]["8"])


def test_the_measures_follow_from_the_vectors(run):
    folder, results = run
    rows = kit.read_rows(folder / "test.csv")
    with pipetune.load(folder / "run") as model:
        cosines = model.embed([row["query"] for row in rows]) @ model.embed([row["passage"] for row in rows]).T
    ranks = (cosines > cosines.diagonal()[:, None]).sum(1) + 1
    expected = [np.mean((ranks <= 10) / np.log2(ranks + 1)), np.mean(ranks <= 10), np.mean(1 / ranks)]
    assert [results["test"][name] for name in ("ndcg_at_10", "recall_at_10", "mrr")] == pytest.approx(expected)
    found = kit.read_rows(folder / "run/predictions/test.csv")
    assert {row["id"]: int(row["rank"]) for row in found if row["is_relevant"] == "True"} == {
        row["id"]: rank for row, rank in zip(rows, ranks) if rank <= 10
    }


def test_the_report_says_that_keyword_search_wins_and_what_fails(run):
    folder, results = run
    baselines = results["baselines"]["test"]
    assert list(baselines) == ["The untrained model", "BM25", "BM25 fused with this model"]
    assert baselines["BM25"]["ndcg_at_10"] > results["test"]["ndcg_at_10"]
    page = (folder / "run/report.html").read_text()
    assert all(words in page for words in ("loses to the baseline", "Worst queries", "What shorter vectors cost"))


def test_long_passages_raise_the_models_limit_which_the_saved_model_keeps(run):
    folder, _ = run
    assert json.loads((folder / "run/model/sentence_bert_config.json").read_text())["max_seq_length"] == 32


def test_scored_pairs_are_judged_by_their_rank_correlation(options, tmp_path):
    from scipy import stats

    changes = pairs.embedding(tmp_path, scored=True)
    changes["data.validation_file"] = kit.write_rows(tmp_path / "more.csv", pairs.made_up_pairs(60, 1, scored=True))
    results = pipetune.train(options(**changes, query_prefix="seven "))
    rows = kit.read_rows(changes["data.validation_file"])
    with pipetune.load(results["run_dir"]) as model:
        first = model.embed([row["query"] for row in rows], "query")
        second = model.embed([row["passage"] for row in rows], "document")
    expected = stats.spearmanr([float(row["score"]) for row in rows], (first * second).sum(1))[0]
    assert results["validation"]["spearman"] == pytest.approx(expected)
    assert "spearman" in results["untrained"]["validation"]
    low, high = results["intervals"]["validation"]["spearman"]
    assert low < expected < high


@pytest.mark.parametrize("names, prefix", [(("query", "passage"), "open"), (("sentence1", "sentence2"), "seven")])
def test_a_scored_passage_has_the_prefix_of_a_document_and_a_sentence_that_of_a_query(options, tmp_path, names, prefix):
    rows = [(row["query"], row["passage"], row["score"]) for row in pairs.made_up_pairs(9, 0, scored=True)]
    rows = [dict(zip((*names, "score"), row)) for row in rows]
    setup = set_up(from_rows(options, tmp_path, rows, query_prefix="seven ", document_prefix="open "))
    assert kit.VOCABULARY[setup.task.collator.data.passages.examples.token_ids[1]] == prefix


def test_an_empty_prefix_replaces_a_prompt_of_another_name(tmp_path):
    model = pairs.write_small_embedder(tmp_path / "model")
    Path(model, "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"passage": "open "}}))
    with pipetune.load(model, document_prefix="") as embedder:
        assert np.array_equal(embedder.embed("red", "document"), embedder.embed("red"))


def test_a_published_e5_says_which_prefixes_it_lacks(tmp_path, capsys):
    model = pairs.write_small_embedder(tmp_path / "e5-small-v2")
    pipetune.load(model, query_prefix="query: ").close()
    assert "expects prefixes" not in capsys.readouterr().err
    pipetune.load(model).close()
    assert "expects prefixes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes", [{"task": "embedding"}, {"task": "ranking", "candidates": 2, "pairs_per_epoch": 16}]
)
def test_a_table_in_memory_resumes_with_its_negatives_and_its_ids(options, changes):
    rows = pairs.made_up_pairs(20, 0, negatives=1)
    rows = [{**row, "passage_id": f"doc{number}", "author": "Ann"} for number, row in enumerate(rows)]
    files = {"data.train_file": rows, "data.validation_file": []}
    run_dir = pipetune.train(options(**changes, **files, stop_after_updates=1))["run_dir"]
    copy = json.loads(Path(run_dir, "data/train_file.json").read_text())
    assert list(copy[0]) == ["id", "query", "passage", "negative_1", "passage_id"]
    assert pipetune.train({"resume": run_dir})["finished"]


def test_e5_gets_its_prefixes_unless_others_are_given(options, tmp_path):
    changes = {**pairs.embedding(tmp_path), "model": pairs.write_small_embedder(tmp_path / "e5-small-v2")}
    chosen = set_up(options(**changes)).options
    assert (chosen.query_prefix, chosen.document_prefix) == ("query: ", "passage: ")
    assert set_up(options(**changes, query_prefix="")).options.document_prefix == ""


def test_a_run_goes_on_from_an_earlier_one_with_its_prefixes(options, tmp_path):
    changes = pairs.embedding(tmp_path)
    first = pipetune.train(options(**changes, document_prefix="open "))
    second = pipetune.train(options(**changes, model=first["run_dir"]))
    assert second["untrained"]["validation"]["mrr"] == pytest.approx(first["validation"]["mrr"])
    prompts = json.loads(Path(second["run_dir"], "model/config_sentence_transformers.json").read_text())["prompts"]
    assert prompts == {"query": "", "document": "open "}


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ({}, {"dimensions": [17]}, "have only 16"),
        ({}, {"global_batch.size": 1}, "Raise --batch-size"),
        ({"scored": True}, {"hard_negatives": 1}, "Leave --hard-negatives out"),
        ({}, {"data.train_file": [], "data.validation_file": []}, "Pass --data.train-file"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(options, tmp_path, kind, changes, message):
    with pytest.raises(UserError, match=message):
        set_up(options(**{**pairs.embedding(tmp_path, **kind), **changes}))


@pytest.mark.parametrize("switch", ["dry_run", "compile_only"])
def test_a_run_is_checked_without_mining(options, tmp_path, switch, capsys):
    pipetune.train(options(**pairs.embedding(tmp_path), hard_negatives=2, **{switch: True}))
    output = capsys.readouterr().out
    assert "and up to 2 more for each" in output and "Mining" not in output
