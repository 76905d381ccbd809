"""MPNet, DeBERTa-v3 and ModernBERT on every layout. test_transformers.py holds them to `transformers`."""

import tracemalloc

import jax
import numpy as np
import pytest

import pipetune
from pipetune.backends.xla import memory
from pipetune.backends.xla.ops import JaxOps
from pipetune.model import attention
from pipetune.model.numpy_ops import NumpyOps
from pipetune.run.setup import set_up
from tests import kit, numpy_ops

FAMILIES = list(kit.NEWER_FAMILIES)


def small(folder, family, **changes):
    return kit.write_small_bert(folder / family, **kit.NEWER_FAMILIES[family], **changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_gives_the_same_gradients(options, tmp_path, family):
    model = small(tmp_path, family)
    fused = kit.raw_gradients(options(model=model))
    for layout in (
        {**kit.exact(3), "fused_kernels": False, "packing": False},
        {**kit.exact(4, replicas=2), "enable_recomputation": True},
        {**kit.exact(2), "xla": True},
    ):
        kit.assert_close(kit.raw_gradients(options(model=model, **layout)), fused, relative=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_with_dropout_the_kernels_gradient_is_the_slope_of_their_loss(options, tmp_path, family):
    with kit.started(options(model=small(tmp_path, family), dropout=0.2)) as (setup, engine):
        batches, weights = kit.micro_batches(setup), kit.snapshot(engine)
        found = engine.gradients(batches)
        losses = []
        for step in (1e-3, -1e-3):
            engine.assign("weights", ((n, weights[n] + step * g / found.norm) for n, g in found.by_weight.items()))
            losses.append(engine.gradients(batches).loss)
        assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(found.norm, rel=0.01)
        assert found.loss != pytest.approx(
            numpy_ops.loss(setup, weights, [b for own in batches for b in own]), rel=0.01
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_ranker_trains_and_its_export_scores_the_same(options, tmp_path, family):
    ranking = kit.ranking(tmp_path / "ranking", "cedr_drmm")
    results = pipetune.train(options(model=small(tmp_path, family), **ranking, stop_after_updates=2))
    scores = pipetune.evaluate(
        results["run_dir"], ranking["valid_run"], **{k: ranking[k] for k in ("datafiles", "qrels")}
    )
    kit.assert_same_scores(scores, results["validation"])


@pytest.mark.slow
def test_chunks_of_a_long_row_change_nothing(options, tmp_path, monkeypatch):
    model = small(tmp_path, "modernbert", max_position_embeddings=24)
    whole = kit.raw_gradients(options(model=model))
    monkeypatch.setattr(attention, "_CHUNK", 5)
    kit.assert_close(kit.raw_gradients(options(model=model, fused_kernels=False)), whole)
    kit.assert_close(kit.raw_gradients(options(model=model, xla=True)), whole, relative=2e-4)


@pytest.mark.parametrize("window", [None, 2, 30])
def test_chunks_in_numpy_change_nothing(monkeypatch, window):
    arrays, segments = np.random.RandomState(0).randn(3, 2 * 23, 8), np.array([[1] * 9 + [2] * 12 + [0] * 2, [1] * 23])
    arguments = NumpyOps(), *arrays, segments, segments, attention.AttentionConfig(2, 0.5, 0, window), None, None
    whole = attention.attend(*arguments)
    monkeypatch.setattr(attention, "_CHUNK", 5)
    np.testing.assert_allclose(attention.attend(*arguments), whole, atol=1e-6)


def test_xla_holds_one_chunk_of_scores_at_a_time():
    """With the chunks written out, it ran them side by side, and held the whole square three times."""

    def total(queries, keys, values, segments):
        how = attention.AttentionConfig(heads=1, scale=0.5, dropout=0)
        return JaxOps().attend(queries, keys, values, segments, segments, how).sum()

    x, segments = jax.ShapeDtypeStruct((8192, 8), "float32"), jax.ShapeDtypeStruct((1, 8192), "int32")
    compiled = jax.jit(jax.grad(total, (0, 1, 2))).lower(x, x, x, segments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2 * 4 / 2


def long_rows(folder):
    rows = [{"text": " ".join(np.random.RandomState(0).choice(kit.WORDS, 8190)), "label": label} for label in "ab"]
    files = {"data.train_file": kit.write_rows(folder / "long.csv", rows), "global_batch.size": 1}
    model = small(folder, "modernbert", max_position_embeddings=8192, num_hidden_layers=2)
    return {"model": model, **files, "do_validation": False}


def test_xlas_estimate_for_8192_tokens_has_no_square_of_scores(options, tmp_path):
    setup = set_up(options(**long_rows(tmp_path), xla=True))
    assert 512 * 8192 * 4 < memory.peak_bytes(setup.plan, setup.options) < 2 * 8192**2 * 4  # of two heads


@pytest.mark.slow
def test_8192_tokens_need_no_square_of_scores(options, tmp_path):
    with kit.started(options(**long_rows(tmp_path))) as (setup, engine):
        batches = kit.micro_batches(setup)
        assert batches[0][0].real_tokens == 8192
        tracemalloc.start()  # it sees NumPy's arrays, which are also the kernels' memory
        norm = engine.gradients(batches).norm
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert norm > 0
    assert 8192 * 16 * 4 < peak < 8192**2 * 4 / 5  # a fifth of one head's scores


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("deberta-v3", {"conv_kernel_size": 3}, "conv_kernel_size = 3"),
        ("deberta-v3", {"share_att_key": False}, "share_att_key = False"),
        ("modernbert", {"hidden_size": 6}, "hidden_size = 6"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type = 'yarn'"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(tmp_path, family, changes, named):
    with pytest.raises(pipetune.UserError, match=named):
        kit.write_small_bert(tmp_path / "model", **{**kit.NEWER_FAMILIES[family], **changes})


def test_pooling_follows_what_each_family_can_export(options, tmp_path):
    models = {family: kit.as_sentence_encoder(small(tmp_path, family)) for family in FAMILIES}
    chosen = {family: set_up(options(model=model)).options.pooling for family, model in models.items()}
    assert chosen == {"mpnet": "first", "deberta-v3": "mean", "modernbert": "mean"}
    with pytest.raises(pipetune.UserError, match="Leave --pooling out"):
        set_up(options(model=models["mpnet"], pooling="mean"))


def test_classifier_pooling_is_a_setting_of_modernbert_alone(options, tmp_path):
    """transformers reads a BERT's first token, whatever that key says."""
    model = kit.write_small_bert(tmp_path / "bert", classifier_pooling="mean")
    assert set_up(options(model=model)).options.pooling == "first"


def test_a_modernbert_that_has_attention_biases_can_drop_them(options, tmp_path):
    model = small(tmp_path, "modernbert", attention_bias=True)
    start = dict(set_up(options(model=model, use_qkv_bias=False)).task.initial_weights())
    assert not start["model.layers.1.attn.Wqkv.bias"].any()
    assert start["model.layers.1.attn.Wo.bias"].all()
