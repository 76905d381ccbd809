"""A pair has one score by every route, and whatever is cut of it is marked."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers

import pipetune
from pipetune import cli
from tests import kit
from tests.data_utils.file_samples import read_candidates

CROSS_ENCODER = {"outputs": 1, "architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
WITHOUT_TYPES = ["input_ids", "attention_mask"]
NO_LIMITS = ("max_query_length", "max_document_length")


def words(count, seed):
    return " ".join(np.random.RandomState(seed).choice(kit.WORDS, count))


class Pairs:
    """The same pairs as lists, as a table, and as a TREC run with its texts."""

    def __init__(self, folder, pairs):
        self.queries = [query for query, _ in pairs]
        self.documents = [document for _, document in pairs]
        self.table = kit.write_rows(folder / "pairs.csv", [{"query": a, "document": b} for a, b in pairs])
        self.run = folder / "pairs.run"
        self.run.write_text("".join(f"q{row} Q0 d{row} 1 1.0 first\n" for row in range(len(pairs))))
        self.texts = folder / "pairs.tsv"
        self.texts.write_text("".join(f"query\tq{row}\t{a}\ndoc\td{row}\t{b}\n" for row, (a, b) in enumerate(pairs)))

    def by_every_route(self, model, **options):
        """Asserts that the routes agree, and returns the scores and which pairs are marked as cut."""
        with pipetune.load(model, **options) as loaded:
            expected = loaded.predict(self.queries, self.documents)
        ranked = pipetune.predict(model, self.run, datafiles=self.texts, **options)
        routes = {
            "text": pipetune.predict(model, text=self.queries, text_pair=self.documents, **options),
            "table": pipetune.predict(model, self.table, text_columns=["query", "document"], **options),
            "run": [{**row, "prediction": row["score"]} for row in ranked],
        }
        scores = [row["prediction"] for row in expected]
        marks = [row.get("truncated", False) for row in expected]
        for route, rows in routes.items():
            assert [row["prediction"] for row in rows] == pytest.approx(scores, abs=1e-4), route
            assert [row.get("truncated", False) for row in rows] == marks, route
        return scores, marks

    def in_transformers(self, model, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        inputs = tokenizer(self.queries, self.documents, truncation=True, padding=True, return_tensors="pt", **options)
        network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
        return network(**inputs).logits[:, 0].tolist()


@pytest.fixture
def pairs(tmp_path):
    """Two pairs fit 32 tokens, one of them with a long query. The others have a long document, query or both."""
    lengths = [(3, 8), (20, 4), (4, 70), (60, 5), (40, 45), (2, 900)]
    return Pairs(tmp_path, [(words(a, a), words(b, b)) for a, b in lengths])


def train(options, folder, ranker="vanilla_bert", **changes):
    """Returns the folder of a run that was given no limits, and its files."""
    files = {name: value for name, value in kit.ranking(folder / "data", ranker).items() if name not in NO_LIMITS}
    return Path(pipetune.train(options(**{**files, "pairs_per_epoch": 8, **changes}))["run_dir"]), files


def test_a_published_cross_encoder_scores_as_in_transformers(tmp_path, pairs, capsys):
    model = kit.write_small_bert(tmp_path / "published", **CROSS_ENCODER)
    scores, marks = pairs.by_every_route(model)
    assert scores == pytest.approx(pairs.in_transformers(model, max_length=32), abs=1e-4)
    assert marks == [False, False, True, True, True, True]
    assert "4 candidates were cut: a pair keeps 32 tokens" in capsys.readouterr().err


def test_a_run_without_training_scores_a_published_cross_encoder_as_predict_does(options, tmp_path, pairs):
    model = kit.write_small_bert(tmp_path / "published", **CROSS_ENCODER)
    files = {
        "datafiles": str(pairs.texts),
        "test_run": str(pairs.run),
        "data.train_file": [],
        "data.validation_file": [],
    }
    run = pipetune.train(options(model=model, do_training=False, do_validation=False, **files))["run_dir"]
    scores = read_candidates(f"{run}/predictions/test.run").first_stage
    assert scores == pytest.approx(pairs.in_transformers(model, max_length=32), abs=1e-4)


def test_a_published_cross_encoder_reads_more_if_asked(tmp_path, pairs):
    model = kit.write_small_bert(tmp_path / "published", **CROSS_ENCODER)
    whole, marks = pairs.by_every_route(model, long_texts="windows")
    assert not any(marks)
    limited, marks = pairs.by_every_route(model, max_document_length=100)
    assert marks == [False] * 5 + [True]
    assert limited[:5] == pytest.approx(whole[:5], abs=1e-4)
    _, marks = pairs.by_every_route(model, long_texts="head_tail")
    assert sum(marks) == 4


@pytest.mark.slow
def test_ms_marco_minilm_scores_a_long_pair_as_in_transformers(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    document = "Berlin has about 3.7 million inhabitants. " + "The river runs past an old stone house. " * 120
    pairs = Pairs(tmp_path, [("How many people live in Berlin?", document.strip())])
    scores, marks = pairs.by_every_route(name)
    assert scores == pytest.approx(pairs.in_transformers(name), abs=1e-3)
    assert marks == [True]


@pytest.mark.slow
@pytest.mark.parametrize("ranker", ["vanilla_bert", "cedr_knrm"])
def test_a_trained_ranker_reads_documents_whole_by_every_route(options, tmp_path, pairs, ranker):
    run, _ = train(options, tmp_path, ranker, datafiles=[tmp_path / "data/datafiles", pairs.texts], test_run=pairs.run)
    scores, marks = pairs.by_every_route(run)
    assert scores == pytest.approx(read_candidates(str(run / "predictions/test.run")).first_stage, abs=1e-4)
    # A CEDR head has room for a query of a quarter of the run's 18 tokens.
    assert marks == [ranker != "vanilla_bert" and len(query.split()) > 4 for query in pairs.queries]

    start = pairs.documents[-1]
    with pipetune.load(run) as loaded:
        one, other = loaded.predict(["the river"] * 2, [f"{start} red red red", f"{start} cold paper train"])
    assert abs(one["prediction"] - other["prediction"]) > 1e-5

    assert cli.main(["export", "--model", str(run), "--output", str(tmp_path / "onnx")]) == 0
    exported, _ = pairs.by_every_route(tmp_path / "onnx", fused_kernels=False)
    assert exported == pytest.approx(scores, abs=1e-4)


@pytest.mark.slow
def test_limits_are_remembered_and_can_be_raised(options, tmp_path, pairs):
    run, _ = train(options, tmp_path, max_query_length=4, max_document_length=26)
    scores, marks = pairs.by_every_route(run)
    assert marks == [False] + [True] * 5
    assert pairs.by_every_route(run, max_query_length=4, max_document_length=26) == (scores, marks)
    raised, marks = pairs.by_every_route(run, max_document_length=900)
    assert marks == [False, True, False, True, True, False]
    assert raised[2] != pytest.approx(scores[2], abs=1e-3)


@pytest.mark.slow
def test_evaluate_scores_a_table_of_labelled_pairs(options, tmp_path, pairs):
    run, _ = train(options, tmp_path)
    rows = pipetune.predict(run, pairs.table, text_columns=["query", "document"], keep_columns=["query", "document"])
    labelled = [{"query": row["query"], "document": row["document"], "label": row["prediction"] + 2} for row in rows]
    scores = pipetune.evaluate(run, labelled, text_columns=["query", "document"])
    assert scores == pytest.approx({"rows": 6, "pearson": 1, "spearman": 1, "mse": 4, "mae": 2}, abs=1e-4)
    with pytest.raises(pipetune.UserError, match=r"is a TREC run.*--datafiles"):
        pipetune.predict(run, pairs.run)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_transformers_and_onnx_runtime_give_the_scores_of_a_run_that_cuts(options, tmp_path, pairs, family):
    config = kit.NEWER_FAMILIES.get(family, {})
    model = kit.write_small_bert(tmp_path / family, **config)
    if family == "modernbert":
        transformers.BertTokenizer.from_pretrained(model, model_input_names=WITHOUT_TYPES).save_pretrained(model)
    run, _ = train(options, tmp_path, model=model, long_texts="head")
    scores, _ = pairs.by_every_route(run)
    assert pairs.in_transformers(run / "model") == pytest.approx(scores, abs=1e-4)

    assert cli.main(["export", "--model", str(run), "--output", str(tmp_path / "onnx")]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx")
    inputs = tokenizer(pairs.queries, pairs.documents, truncation=True, padding=True, return_tensors="np")
    [logits] = onnxruntime.InferenceSession(str(tmp_path / "onnx/model.onnx")).run(["logits"], dict(inputs))
    assert logits[:, 0].tolist() == pytest.approx(scores, abs=1e-4)


def test_a_published_modernbert_keeps_its_mean_pooling(tmp_path, pairs):
    config = {**kit.NEWER_FAMILIES["modernbert"], "architectures": ["ModernBertForSequenceClassification"]}
    model = kit.write_small_bert(tmp_path / "published", **{**CROSS_ENCODER, **config})
    transformers.BertTokenizer.from_pretrained(model, model_input_names=WITHOUT_TYPES).save_pretrained(model)
    scores, _ = pairs.by_every_route(model)
    assert scores == pytest.approx(pairs.in_transformers(model, max_length=32), abs=1e-4)


@pytest.mark.slow
def test_the_docs_snippet_gives_a_runs_scores_in_transformers(options, tmp_path):
    run, files = train(options, tmp_path)
    *_, snippet = re.findall(r"```python\n(.*?)```", (kit.ROOT / "docs/ranking.md").read_text(), re.DOTALL)
    defined = {}
    exec(snippet.replace("runs/reranker", str(run)), defined)
    texts = dict(line.split("\t")[1:] for line in Path(files["datafiles"]).read_text().split("\n")[:-1])
    ranked = read_candidates(str(run / "predictions/validation.run"))
    theirs = [defined["score"](texts[query], texts[document]) for query, document in ranked.pairs]
    assert theirs == pytest.approx(ranked.first_stage, abs=1e-4)
    assert defined["tokenizer"].model_max_length == 18
