"""`pipetune embed`, `Predictor.embed` and `Predictor.rank`."""

import json
from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune import UserError, cli
from pipetune.data_utils.splits import single_texts
from tests import kit, pairs

ROWS = pairs.made_up_pairs(11, 0)
PASSAGES = [row["passage"] for row in ROWS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pairs.write_small_embedder(tmp_path_factory.mktemp("embedder"))


def vectors_of(model, texts, kind=None, **options):
    with pipetune.load(model, **options) as embedder:
        return embedder.embed(texts, kind)


def embed(model, *flags):
    return cli.main(["embed", "--model", model, *map(str, flags)])


def test_each_format_has_the_vectors_in_order_with_an_empty_row_counted(model, tmp_path, monkeypatch, capsys):
    from pyarrow import parquet

    monkeypatch.setattr(single_texts, "_CHUNK_ROWS", 4)
    rows = [{"id": row["id"], "text": row["passage"] * (index != 5)} for index, row in enumerate(ROWS)]
    path = kit.write_rows(tmp_path / "in.csv", rows)
    for suffix in ("npy", "parquet", "jsonl"):
        assert embed(model, "--input", path, "--output", tmp_path / f"out.{suffix}") == 0
    assert "1 row has no text" in capsys.readouterr().err
    array = np.load(tmp_path / "out.npy")
    assert array.dtype == np.float32
    np.testing.assert_allclose(array, vectors_of(model, [row["text"] for row in rows]), atol=1e-5)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for records in (lines, parquet.read_table(tmp_path / "out.parquet").to_pylist()):
        assert [record["id"] for record in records] == [row["id"] for row in rows]
        assert np.array_equal(np.array([record["embedding"] for record in records], np.float32), array)


def test_the_header_of_an_array_keeps_its_length_as_the_rows_grow():
    from pipetune.serving.vector_files import _npy_header

    assert len(_npy_header(0, 16384)) == len(_npy_header(10**15, 16384))


def test_a_file_is_not_replaced_unasked(model, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    output.write_text("mine")
    assert embed(model, "--text", "red", "--output", output) == 2
    assert "--overwrite" in capsys.readouterr().err and output.read_text() == "mine"
    assert embed(model, "--text", "red", "--output", output, "--overwrite") == 0


def test_the_kind_chooses_the_column_and_the_prefix(model, tmp_path, capsys):
    flags = [
        "--input",
        kit.write_rows(tmp_path / "in.csv", ROWS),
        "--document-prefix",
        "open ",
        "--output",
        tmp_path / "v.npy",
    ]
    assert embed(model, *flags) == 2
    assert "--kind" in capsys.readouterr().err
    assert embed(model, *flags, "--kind", "document") == 0
    np.testing.assert_allclose(
        np.load(tmp_path / "v.npy"), vectors_of(model, ["open " + text for text in PASSAGES]), atol=1e-5
    )


def test_a_title_is_joined_to_its_text_as_in_training(model, tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"_id": "a", "title": "red", "text": "cold river"}\n' * 2)
    assert embed(model, "--input", tmp_path / "corpus.jsonl", "--output", tmp_path / "v.npy") == 0
    np.testing.assert_allclose(np.load(tmp_path / "v.npy")[:1], vectors_of(model, "red cold river"), atol=1e-5)


def test_fewer_dimensions_are_the_first_ones_at_a_length_of_one(model):
    start = vectors_of(model, PASSAGES)[:, :6]
    np.testing.assert_allclose(
        vectors_of(model, PASSAGES, dimensions=6), start / np.linalg.norm(start, axis=1)[:, None], atol=1e-6
    )
    assert vectors_of(model, []).shape == (0, 16)


def test_an_int8_export_keeps_the_vectors_and_the_prefixes(model, tmp_path):
    source = pairs.write_small_embedder(tmp_path / "source", stddev=0.1)
    Path(source, "config_sentence_transformers.json").write_text('{"prompts": {"query": "seven sings "}}')
    pipetune.export(source, tmp_path / "int8", int8=True)
    expected = vectors_of(source, PASSAGES, "query")
    for options in ({}, {"fused_kernels": False}):
        error = np.abs(vectors_of(tmp_path / "int8", PASSAGES, "query", **options) - expected).max()
        assert 0 < error < np.abs(vectors_of(source, PASSAGES) - expected).max() / 3


@pytest.mark.parametrize(
    "module, name",
    [
        ({"path": "2_CNN", "type": "sentence_transformers.models.CNN"}, "sentence_transformers.models.CNN"),
        ({"path": "2_Dense", "type": "custom_code.Dense"}, "custom_code.Dense"),
        ({"path": "../2_Dense", "type": "sentence_transformers.models.Dense"}, "in the folder '../2_Dense'"),
    ],
)
def test_a_module_that_cannot_run_is_refused_by_name(tmp_path, module, name):
    path = Path(pairs.write_small_embedder(tmp_path), "modules.json")
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    with pytest.raises(UserError, match=name):
        pipetune.load(tmp_path)


def test_an_embedder_ranks_by_cosine_and_does_not_predict(model):
    with pipetune.load(model) as embedder:
        cosines = embedder.embed(PASSAGES) @ embedder.embed("red river")[0]
        ranked = embedder.rank("red river", PASSAGES, top_k=3)
        assert embedder.rank("red river", []) == []
        with pytest.raises(UserError, match=r"Predictor\.embed"):
            embedder.predict("red")
        with pytest.raises(UserError, match="top_k"):
            embedder.rank("red", PASSAGES, top_k=0)
        with pytest.raises(UserError, match="kind is 'passage'"):
            embedder.embed("red", "passage")
    assert [row["index"] for row in ranked] == np.argsort(-cosines)[:3].tolist()
    assert ranked[0]["score"] == pytest.approx(cosines.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("distance", "is_normalised", "ranks"),
    [("euclidean", True, True), ("euclidean", False, False), ("manhattan", True, False)],
)
def test_a_model_with_a_distance_of_its_own_is_never_ranked_in_another_order(tmp_path, distance, is_normalised, ranks):
    model = pairs.write_small_embedder(tmp_path)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"similarity_fn_name": distance}))
    if not is_normalised:
        modules = json.loads((tmp_path / "modules.json").read_text())
        (tmp_path / "modules.json").write_text(json.dumps(modules[:-1]))
    with pipetune.load(model) as embedder:
        distances = np.linalg.norm(embedder.embed(PASSAGES) - embedder.embed("red river"), axis=1)
        if ranks:
            assert [row["index"] for row in embedder.rank("red river", PASSAGES)] == np.argsort(distances).tolist()
        else:
            with pytest.raises(UserError, match=f"compares texts by '{distance}'"):
                embedder.rank("red river", PASSAGES)


@pytest.mark.parametrize(
    "classes, column",
    [
        (["score"], "prediction"),
        (["LABEL_0", "LABEL_1"], "prob_LABEL_1"),
        (["relevant", "unrelated"], "prob_relevant"),
        (["contradiction", "entailment", "neutral"], "prob_entailment"),
        (["cats", "dogs"], None),
    ],
)
def test_any_cross_encoder_ranks_by_what_means_a_match(tmp_path, classes, column):
    head = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(classes))}
    with pipetune.load(kit.write_small_bert(tmp_path, outputs=len(classes), **head)) as model:
        with pytest.raises(UserError, match="gives no vectors"):
            model.embed("red")
        if column is None:
            with pytest.raises(UserError, match="none of which plainly means a match"):
                model.rank("red river", PASSAGES)
            return
        scores = [row[column] for row in model.predict(["red river"] * len(PASSAGES), PASSAGES)]
        assert [row["score"] for row in model.rank("red river", PASSAGES)] == sorted(scores, reverse=True)
