"""Vectors, losses, gradients and saved folders against Sentence Transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

import pipetune
from pipetune.model.weights import comparable_name
from tests import kit, pairs

pytestmark = pytest.mark.slow

TEXTS = ["Red river", "", "the cold morning train sings under seven stone " * 5, "a house of paper .", "blue"]
PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


def saved_by_them(library, folder, pooling="mean", later=lambda modules, torch, width: [], **settings):
    """Returns their model with these modules after a small BERT, which they have also saved in `folder / "st"`."""
    import torch
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    encoder = modules.Transformer(kit.write_small_bert(folder / "bert", **no_dropout), max_seq_length=20)
    pool = modules.Pooling(16, pooling, include_prompt=settings.pop("include_prompt", True))
    layers = [encoder, pool, *later(modules, torch, pool.get_embedding_dimension())]
    model = settings.pop("kind", library.SentenceTransformer)(modules=layers, device="cpu", **settings)
    model.save_pretrained(str(folder / "st"))
    return model


def every_module(modules, torch, width):
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight, 1, 0.3)
    torch.nn.init.normal_(norm.norm.bias, 0, 0.3)
    return [
        modules.Dense(width, 12, use_residual=True),
        norm,
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]


def assert_same_vectors(folder, theirs, **options):
    with pipetune.load(folder, **options) as ours:
        np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)
        np.testing.assert_allclose(ours.embed(TEXTS, "query"), theirs.encode_query(TEXTS), atol=1e-4)
        np.testing.assert_allclose(ours.embed(TEXTS, "document"), theirs.encode_document(TEXTS), atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_gives_their_vectors_in_kernels_and_in_onnx(library, tmp_path, include_prompt):
    modes = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    prompts = {"query": "seven sings ", "document": "open "}
    theirs = saved_by_them(library, tmp_path, modes, prompts=prompts, include_prompt=include_prompt)
    assert_same_vectors(tmp_path / "st", theirs)
    pipetune.export(tmp_path / "st", tmp_path / "onnx")
    assert_same_vectors(tmp_path / "onnx", theirs)
    assert_same_vectors(tmp_path / "onnx", theirs, fused_kernels=False)  # which is ONNX Runtime


def test_modules_a_default_prompt_and_a_shorter_vector_are_read(library, tmp_path):
    settings = {"prompts": {"query": "seven ", "document": "open "}, "default_prompt_name": "document"}
    theirs = saved_by_them(library, tmp_path, "cls", every_module, truncate_dim=9, **settings)
    assert_same_vectors(tmp_path / "st", library.SentenceTransformer(str(tmp_path / "st")))
    assert theirs.encode(TEXTS).shape == (len(TEXTS), 9)
    pipetune.export(tmp_path / "st", tmp_path / "onnx")
    assert_same_vectors(tmp_path / "onnx", library.SentenceTransformer(str(tmp_path / "st")), fused_kernels=False)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_give_their_vectors(library, name):
    texts = ["How do I reset my password?", "Wo ist der nächste Bahnhof? 東京", "", "It was a long report. " * 120]
    with pipetune.load(name) as ours:
        np.testing.assert_allclose(ours.embed(texts), library.SentenceTransformer(name).encode(texts), atol=1e-4)


def test_a_published_graph_of_hidden_states_is_pooled(library):
    with pipetune.load("Xenova/all-MiniLM-L6-v2", pooling="mean") as ours:
        vectors = ours.embed(TEXTS)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors, library.SentenceTransformer(PUBLISHED[0]).encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("dimensions", [[], [4, 8]])
@pytest.mark.parametrize("kind", [{}, {"negatives": 2}, {"scored": True}], ids=["pairs", "triplets", "scored"])
def test_the_loss_and_every_gradient_are_theirs(library, tmp_path, options, kind, dimensions):
    import torch
    from sentence_transformers.sentence_transformer import losses

    theirs = saved_by_them(library, tmp_path, ("max", "mean"), every_module)
    rows = pairs.made_up_pairs(7, 0, **kind)  # one short update
    loss = losses.CoSENTLoss(theirs) if "score" in rows[0] else losses.MultipleNegativesRankingLoss(theirs)
    if dimensions:
        loss = losses.MatryoshkaLoss(theirs, loss, [12, *dimensions])
    columns = [name for name in rows[0] if name not in ("id", "score")]
    features = [theirs.preprocess([row[name] for row in rows]) for name in columns]
    value = loss(features, torch.tensor([row.get("score", 0.0) for row in rows]))
    value.backward()
    names = {"0.model.": "", "0.auto_model.": "", "2.": "2_Dense.", "3.": "3_LayerNorm.", "4.": "4_Dense."}
    expected = {}
    for name, weight in theirs.named_parameters():
        prefix = next(prefix for prefix in names if name.startswith(prefix))
        if weight.grad is not None and not name.endswith("key.bias"):  # whose gradient is only rounding
            expected[names[prefix] + name[len(prefix) :]] = weight.grad.numpy()

    changes = pairs.embedding(tmp_path, training_rows=7, **kind)
    chosen = options(**changes, model=str(tmp_path / "st"), dimensions=dimensions, max_seq_length=20)
    with kit.started(chosen) as (setup, engine):
        ours = engine.gradients(kit.micro_batches(setup))
    assert ours.loss == pytest.approx(value.item(), rel=1e-4)
    kit.assert_close({comparable_name(name): each for name, each in ours.by_weight.items()}, expected, 1e-3)


@pytest.mark.parametrize("changes", [{}, {"lora.rank": 2}], ids=["whole", "lora"])
def test_they_load_a_trained_model_with_its_modules_and_prefixes(library, tmp_path, options, changes, caplog):
    before = saved_by_them(library, tmp_path, "cls", every_module).encode(TEXTS)
    prefixes = {"query_prefix": "seven ", "document_prefix": "open "}
    chosen = options(**pairs.embedding(tmp_path), model=str(tmp_path / "st"), **prefixes, **changes)
    folder = Path(pipetune.train(chosen)["run_dir"], "model")
    theirs = library.SentenceTransformer(str(folder))
    assert theirs.prompts == {"query": "seven ", "document": "open "}
    assert np.abs(theirs.encode(TEXTS) - before).max() > 1e-2
    assert_same_vectors(folder, theirs)
    # text-embeddings-inference knows only the old spellings.
    assert json.loads((folder / "1_Pooling/config.json").read_text())["pooling_mode_cls_token"] is True
    assert all(".models." in entry["type"] for entry in json.loads((folder / "modules.json").read_text()))
    assert {"embeddings.word_embeddings.weight", "pooler.dense.weight"} <= kit.weights_in(folder).keys()


def test_a_cross_encoder_whose_head_is_in_modules_ranks_and_trains(library, tmp_path, options):
    import torch

    def head(modules, torch, width):
        last = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
        return [modules.Dense(16, 16, bias=False, activation_function=torch.nn.GELU()), modules.LayerNorm(16), last]

    def assert_same_scores(folder, theirs, **options):
        documents = [text for text in TEXTS if text]
        expected = theirs.predict([("red house", text) for text in documents], activation_fn=torch.nn.Identity())
        with pipetune.load(folder, **options) as ours:
            ranked = ours.rank("red house", documents)
        assert [row["index"] for row in ranked] == np.argsort(-expected).tolist()
        assert [row["score"] for row in ranked] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)

    theirs = saved_by_them(library, tmp_path, "cls", head, kind=library.CrossEncoder)
    assert_same_scores(tmp_path / "st", theirs)
    pipetune.export(tmp_path / "st", tmp_path / "onnx")
    assert_same_scores(tmp_path / "onnx", theirs, fused_kernels=False)
    changes = {**pairs.embedding(tmp_path), "task": "ranking", "pairs_per_epoch": 16, "long_texts": "head"}
    folder = Path(pipetune.train(options(**changes, model=str(tmp_path / "st")))["run_dir"], "model")
    assert_same_scores(folder, library.CrossEncoder(str(folder)))


def test_rank_gives_a_published_cross_encoders_order_and_scores(library):
    import torch

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    documents = ["We open at nine.", "Choose a new password on the login page.", "Passwords have eight letters."]
    expected = library.CrossEncoder(name).rank("reset password", documents, activation_fn=torch.nn.Identity())
    with pipetune.load(name) as ours:
        ranked = ours.rank("reset password", documents)
    assert [row["index"] for row in ranked] == [row["corpus_id"] for row in expected]
    assert [row["score"] for row in ranked] == pytest.approx([float(row["score"]) for row in expected], abs=1e-3)
