"""Public files in the field's formats. The counts were worked out without these readers."""

import pytest

from pipetune.data_utils.schemas.ranking import Candidates
from pipetune.tasks.ranking.runs import ranked
from tests import kit
from tests.data_utils.file_samples import load, read_candidates, read_qrels, read_texts

FOLDER = kit.SHARED / "formats"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="needs the public files in ../shared/data/formats")


@pytest.mark.parametrize(
    ("name", "rows", "labels", "texts"),
    [
        ("fasttext/cooking.stackexchange.txt", 15_404, 736, 1),
        ("trec_questions/train_5500.label", 5452, 50, 1),
        ("class_folders/aclImdb", 30, 2, 1),
        ("json_splits/data_small.json", 7500, 150, 1),
        ("label_studio/sentiment/train.json", 100, 3, 1),
        ("label_studio/taxonomy/train.json", 100, 12, 1),
        ("label_studio/reviews_genshin_impact_annotation.csv", 100, 3, 1),
        ("doccano/admin.jsonl", 100, 2, 1),
        ("prodigy/docs_issues_eval.jsonl", 500, 2, 1),
        ("prodigy/emerson_annotated_text.jsonl", 30, 3, 1),
        ("sms_spam/spam.csv", 5575, 2, 1),
        ("gnad/test.csv", 1028, 9, 1),
        ("wikiqa/WikiQA-dev.tsv", 2733, 2, 2),
    ],
)
def test_rows_and_labels(name, rows, labels, texts):
    # That export also has the reviews' own ratings.
    dataset = load(FOLDER / name, label_column="sentiment" if "genshin" in name else [])
    assert (len(dataset.phases[0]), len(dataset.labels.names), len(dataset.phases[0].texts)) == (rows, labels, texts)


@pytest.mark.parametrize(
    ("folder", "files", "judgements", "queries"),
    [
        ("beir/dbpedia", ("qrels/test.tsv", "queries.jsonl", "corpus.jsonl"), 3709, 40),
        ("msmarco/trec_dl_2019", ("qrels.txt", "queries.tsv", "collection.tsv"), 4102, 43),
    ],
)
def test_ranking_collections(folder, files, judgements, queries):
    qrels_path, *texts = (str(FOLDER / folder / name) for name in files)
    qrels = read_qrels(qrels_path)
    pairs = [(query, document) for query, grades in qrels.items() for document in grades]
    found, documents = read_texts(texts, [Candidates(qrels_path, pairs, [0] * len(pairs), None)])
    assert (len(pairs), len(found)) == (judgements, queries)
    assert all(found.values()) and all(documents.values())


def test_ms_marco_s_run_is_ordered_by_rank():
    run = read_candidates(str(FOLDER / "msmarco/dev_small/run.msmarco-passage.dev.small.tsv"))
    assert len(run) == 10_000
    assert [(row["query"], row["document"]) for row in ranked(run.scored(run.first_stage))] == run.pairs
