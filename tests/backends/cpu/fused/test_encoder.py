"""The fused block, against the traced blocks that it stands in for."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from pipetune.backends.cpu.fused import encoder, products, tiled
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from tests import kit
from tests.backends.cpu.fused.test_rowwise import factors
from tests.kit import assert_close, assert_identical, exact, raw_gradients


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {**exact(2, micro_batch_size=3), "packing": False}])
def test_gradients_and_logits_are_those_of_the_traced_blocks(options, layout):
    outcomes = []
    for fused in (True, False):
        with kit.started(options(**layout, fused_kernels=fused)) as (setup, engine):
            outcomes.append(kit.gradients_of(engine, kit.micro_batches(setup)))
            batch = kit.micro_batches(setup)[0][0]
            np.testing.assert_allclose(kit.logits_of(engine, batch)[0], engine.model(batch.inputs), atol=1e-5)
    assert_close(*outcomes)


@pytest.mark.slow
@pytest.mark.skipif(not tiled.SUITS_THIS_CPU, reason="BLAS does every product on this CPU")
def test_a_model_as_wide_as_a_tile_trains_on_the_tiled_product(options, monkeypatch):
    """The other models are narrower than a tile of AVX-512, which leaves their products to BLAS."""
    model = kit.write_small_bert(options.folder / "wide", hidden_size=64, intermediate_size=128)
    layout = {**exact(micro_batch_size=8), "packing": False}  # so that both have their logits in the same places

    def gradients_and_logits(*, fused):
        with kit.started(options(**layout, model=model, fused_kernels=fused)) as (setup, engine):
            ((batch,),) = kit.micro_batches(setup)
            return {**kit.gradients_of(engine, [[batch]]), "logits": kit.logits_of(engine, batch)[0]}

    compiled = gradients_and_logits(fused=True)
    assert_close(compiled, gradients_and_logits(fused=False))

    # A call between kernels cannot be watched, so the callers of the product now run as Python, to the same bits.
    for module, name in [(encoder, "forward_pass"), (encoder, "backward_pass"), (products, "_on_this_thread")]:
        monkeypatch.setattr(module, name, getattr(module, name).py_func)
    monkeypatch.setattr(tiled, "accepts", tiled.accepts.py_func)
    monkeypatch.setattr(tiled, "product", mock.Mock(wraps=tiled.product))
    assert_identical(gradients_and_logits(fused=True), compiled)
    assert tiled.product.call_count == 3 * 6 * 4  # blocks, dense layers, and three products to train and one to predict


@pytest.mark.slow
def test_dropout_acts_where_the_traced_blocks_have_it(options, monkeypatch):
    """A lone segment's masks have the same order in both, so the layers can be given the kernels' masks."""

    graphs = []  # a Python operation dies with the graph that it was traced in

    def with_fused_masks(self, x, rate, seed):
        graphs.append(tf.compat.v1.get_default_graph())
        drawn = tf.numpy_function(lambda size, seed: factors(size, rate, seed), [tf.size(x), seed], tf.float32)
        return x * tf.ensure_shape(tf.reshape(drawn, tf.shape(x)), x.shape)

    monkeypatch.setattr(TensorFlowOps, "dropout", with_fused_masks)
    monkeypatch.setattr("pipetune.keras_extensions.graphs._cache", {})
    model = kit.write_small_bert(options.folder / "m", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.4)
    alone = {**exact(micro_batch_size=1), "packing": False, "model": model, "dropout": None}
    assert_close(raw_gradients(options(**alone)), raw_gradients(options(**alone, fused_kernels=False)))


@pytest.mark.slow
def test_under_dropout_a_packed_rows_gradient_is_the_slope_of_its_loss(options):
    with kit.started(options(**exact(), dropout=0.3)) as (setup, engine):
        start, gradients = kit.snapshot(engine), kit.gradients_of(engine, kit.micro_batches(setup))
        name = "bert.encoder.layer.0.attention.self.query.weight"
        size, losses = np.linalg.norm(gradients[name]), []
        for step in (0.01, -0.01):
            engine.assign("weights", [(name, start[name] + step * gradients[name] / size)])
            losses.append(engine.gradients(kit.micro_batches(setup)).loss)
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(size, rel=0.01)
