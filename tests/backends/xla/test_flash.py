"""Flash attention. JAX's own account of cuDNN's kernel stands in for it, since the kernel needs a card."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipetune.backends.xla import engine, flash, flash_check
from pipetune.backends.xla.ops import JaxOps
from pipetune.model.attention import AttentionConfig
from tests import kit


def output_and_gradients(attend, arrays):
    output, pullback = jax.vjp(attend, *arrays[:3])
    return dict(enumerate([output, *pullback(arrays[3])]))


@pytest.mark.parametrize("window", [None, 3, 64, 100])
def test_it_is_plain_attention_within_each_segment(window):
    lengths = [[1, 200, 7, 92], [2] * 140]
    segments = np.zeros((2, 320), np.int32)
    for row, sizes in zip(segments, lengths):
        row[: sum(sizes)] = np.repeat(np.arange(1, len(sizes) + 1), sizes)
    arrays = 3 * np.random.RandomState(0).randn(4, segments.size, 16).astype(np.float32)
    how = AttentionConfig(heads=2, scale=0.35, dropout=0, window=window)

    def plain(*inputs):
        return JaxOps().attend(*inputs, segments, segments, how, None, None)

    def through_flash(*inputs):
        return flash.attend(*inputs, segments, how, "xla")

    run = jax.jit(output_and_gradients, static_argnums=0)
    kit.assert_close(run(through_flash, arrays), run(plain, arrays), relative=1e-5)


@pytest.mark.parametrize(("dropout", "length", "is_flash"), [(0, 8192, True), (0.1, 512, False), (0, 256, False)])
def test_cudnn_gets_long_rows_without_dropout_and_no_square_mask(monkeypatch, dropout, length, is_flash):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    seed = jnp.zeros(2, jnp.int32) if dropout else None

    def total(x, segments):
        how = AttentionConfig(heads=12, scale=0.125, dropout=dropout)
        return JaxOps(flash_attention="cudnn").attend(x, x, x, segments, segments, how, None, seed).sum()

    shapes = jax.ShapeDtypeStruct((length, 768), jnp.bfloat16), jax.ShapeDtypeStruct((1, length), jnp.int32)
    program = str(jax.make_jaxpr(jax.grad(total))(*shapes))
    assert ("dot_product_attention_bwd" in program) == is_flash
    assert (f"{length},{length}]" in program) != is_flash


@pytest.fixture
def long_texts(options, tmp_path, monkeypatch):
    pytest.importorskip("jax", "0.12", reason="an older JAX's own attention refuses float16 on a CPU")
    monkeypatch.setitem(engine._FLASH_ATTENTION, "cpu", "xla")
    config = {**kit.NEWER_FAMILIES["modernbert"], "num_hidden_layers": 2, "max_position_embeddings": 512}
    rows = [{"text": " ".join(kit.WORDS * repeats), "label": repeats % 2} for repeats in (28, 9, 4, 1)]
    changes = {"data.train_file": kit.write_rows(tmp_path / "long.csv", rows), "do_validation": False}
    changes.update(model=kit.write_small_bert(tmp_path / "model", **config), xla=True, precision="mixed_float16")
    return lambda **more: options(**changes, **more)


def uses_flash(options):
    with kit.started(options) as (_, started):
        return started.stages[0].ops.flash_attention is not None


@pytest.mark.slow
def test_a_run_tries_each_kind_of_layer_and_then_uses_it(long_texts, monkeypatch):
    windows = []
    attend = flash.attend
    monkeypatch.setattr(flash, "attend", lambda *given: windows.append(given[4].window) or attend(*given))
    plain = kit.raw_gradients(long_texts(flash_attention=False))
    assert windows == []
    kit.assert_close(kit.raw_gradients(long_texts()), plain, relative=0.02)
    assert windows[:4] == [None, None, 3, 3] and set(windows[4:]) == {None, 3}


@pytest.mark.slow
def test_cudnns_calls_are_lowered_within_an_update_on_several_cards(long_texts, monkeypatch):
    """The check on the card calls them by themselves, and so would not show a clash with the rest of the program."""
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    monkeypatch.setitem(engine._FLASH_ATTENTION, "cpu", "cudnn")
    monkeypatch.setattr(flash_check, "objection", lambda *given: None)
    texts = []

    def lower(self, program, arguments):
        texts.append(program.jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text())
        raise InterruptedError

    monkeypatch.setattr("pipetune.backends.xla.launcher.Launcher.compile", lower)
    chosen = long_texts(**kit.exact(replicas=2), enable_recomputation=True)
    with kit.started(chosen) as (setup, started), pytest.raises(InterruptedError):
        kit.fit(setup, started, 0, 1)
    for kernel in ("fmhaSoftmax", "fmhaSoftmaxBackward", "fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"):
        assert f"@__cudnn${kernel}(" in texts[0]
    assert "CustomSPMDPartitioning" not in texts[0]


def refuse(*given):
    raise NotImplementedError("No engine for this graph.\nMuch more.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("_PENALTY", 0.0, "differs from plain attention"),
        ("_PENALTY", float("nan"), "differs from plain attention"),
        ("_within_window", refuse, "failed with NotImplementedError: No engine for this graph."),
    ],
)
def test_plain_attention_takes_over_from_a_faulty_kernel(long_texts, monkeypatch, name, fault, reason):
    warnings = []
    monkeypatch.setattr(flash, name, fault)
    monkeypatch.setattr(logging.getLogger(engine.__name__), "warning", lambda text, why: warnings.append(why))
    assert not uses_flash(long_texts())
    assert [reason in warning for warning in warnings] == [True]


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_in_prediction_fails_the_check(monkeypatch):
    attend = flash.attend

    def right_only_in_training(*given):
        output = jax.custom_jvp(lambda x: 2 * x)
        output.defjvp(lambda values, tangents: (values[0], tangents[0]))
        return output(attend(*given))

    monkeypatch.setattr(flash, "attend", right_only_in_training)
    trial = flash_check.Trial(AttentionConfig(1, 0.25, 0), length=512, width=16)
    assert "differs from plain attention" in flash_check.objection([trial], "bfloat16", jax.devices()[0], "xla")


@pytest.mark.slow
def test_rounding_alone_passes_the_check_in_bfloat16():
    trials = [flash_check.Trial(AttentionConfig(2, 0.125, 0, window), length=1280, width=128) for window in (None, 64)]
    assert flash_check.objection(trials, "bfloat16", jax.devices()[0], "xla") is None
