"""Which runs use bfloat16 and the kernels, and what stays float32."""

import importlib.util

import numpy as np
import pytest

import pipetune
from pipetune.backends.cpu import layout
from pipetune.run.setup import set_up
from tests import kit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return kit.write_small_bert(folder, hidden_size=256, num_attention_heads=4, num_hidden_layers=2, stddev=0.05)


def cpu_has_bfloat16(monkeypatch, answer):
    monkeypatch.setattr(layout, "has_fast_bfloat16", lambda: answer)


def test_auto_picks_bfloat16_only_where_it_is_faster(options, wide, monkeypatch):
    cpu_has_bfloat16(monkeypatch, True)
    assert set_up(options(model=wide)).plan.precision == "mixed_bfloat16"
    for changes in ({"precision": "float32"}, {"fused_kernels": False}, {"model": options.model}):
        assert set_up(options(**{"model": wide, **changes})).plan.precision == "float32"
    cpu_has_bfloat16(monkeypatch, False)
    assert set_up(options(model=wide)).plan.precision == "float32"


@pytest.mark.parametrize("fused", [True, False])
def test_bfloat16_trains_nearly_as_float32_does_and_predicts_just_as_it_does(options, fused):
    found = []
    for precision in ("mixed_bfloat16", "float32"):
        with kit.started(options(precision=precision, fused_kernels=fused)) as (setup, engine):
            logits = kit.logits_of(engine, kit.micro_batches(setup)[0][0])
            found.append((logits, *kit.fit(setup, engine, 0, 1)))
            assert {value.dtype for _, value in engine.tensors("weights")} == {np.dtype("float32")}
    (logits, report), (expected_logits, expected) = found
    np.testing.assert_array_equal(logits, expected_logits)
    assert (report.loss, report.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=0.03)
    assert report.grad_norm != expected.grad_norm


@pytest.mark.slow
@pytest.mark.parametrize("model", [MINILM, "answerdotai/ModernBERT-base", "google-t5/t5-small"])
def test_each_gradient_of_a_real_model_points_where_float32s_does(options, model):
    """With a forward pass in bfloat16, most of ModernBERT's did not."""
    changes = {
        "model": model,
        "data.train_file": str(kit.ROOT / "configs/samples/tickets/train.csv"),
        "do_validation": False,
    }
    if "t5" in model:
        rows = [{"source": row["text"], "target": row["text"]} for row in kit.read_rows(changes["data.train_file"])]
        changes.update({"task": "text_to_text", "data.train_file": kit.write_rows(options.folder / "pairs.csv", rows)})
    changes["data.validation_file"] = []
    ours, expected = (kit.raw_gradients(options(**changes, precision=name)) for name in ("mixed_bfloat16", "float32"))
    cosines = {
        n: np.vdot(ours[n], value) / np.linalg.norm(ours[n]) / np.linalg.norm(value) for n, value in expected.items()
    }
    assert len(cosines) > 90
    assert {name: cosine for name, cosine in cosines.items() if not cosine >= 0.99} == {}


@pytest.mark.slow
@pytest.mark.parametrize("began_in_bfloat16", [True, False])
def test_a_run_resumes_bit_for_bit_in_its_precision_on_a_cpu_that_would_choose_another(
    options, wide, monkeypatch, began_in_bfloat16
):
    cpu_has_bfloat16(monkeypatch, began_in_bfloat16)
    whole = pipetune.train(options(model=wide, dropout=0.1))["run_dir"]
    stopped, moved = (pipetune.train(options(model=wide, dropout=0.1, stop_after_updates=3))["run_dir"] for _ in "ab")
    cpu_has_bfloat16(monkeypatch, not began_in_bfloat16)
    pipetune.train({"resume": stopped})
    kit.assert_identical(kit.exported(stopped), kit.exported(whole))
    pipetune.train({"resume": moved, "enable_recomputation": True})  # another layout, with the same masks
    kit.assert_identical(kit.exported(moved), kit.exported(whole))


@pytest.mark.slow
def test_prediction_is_float32_unless_asked(options, wide):
    run = pipetune.train(options(model=wide, precision="mixed_bfloat16", stop_after_updates=1))["run_dir"]
    usual, in_float32, asked = (
        pipetune.predict(run, text=["red train"], precision=name)[0] for name in ("auto", "float32", "mixed_bfloat16")
    )
    assert usual == in_float32 != asked
    assert asked == pytest.approx(usual, abs=0.01)


def test_without_llvmlite_a_run_goes_on_and_says_what_it_misses(options, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "llvmlite" else find(name))
    plan = set_up(options()).plan
    assert not plan.fused
    assert "pip install llvmlite" in plan.notes[0]


def test_a_run_that_had_no_kernels_for_its_model_resumes_with_them(options):
    setup = set_up(options())
    stored = setup.backend.restore_plan({**setup.plan.record(), "fused": False}, setup.workload.blocks)
    assert setup.plan.resuming(stored, keeps_layout=True, keeps_precision=True).fused
