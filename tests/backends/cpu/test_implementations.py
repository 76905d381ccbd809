"""Which runs use the fused kernels, and what happens where they cannot be had."""

import importlib.util
import sys

import pytest

import pipetune
from pipetune.run.setup import set_up
from tests import kit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({}, True),
        ({"fused_kernels": False}, False),
        ({"xla": True}, False),
        ({"precision": "mixed_bfloat16"}, False),
        ({"backend": "gpu"}, False),
    ],
)
def test_which_runs_are_fused(options, changes, fused):
    assert pipetune.train(options(**changes, dry_run=True))["layout"].get("fused", False) is fused


def test_another_activation_keeps_its_traced_blocks(options, tmp_path):
    assert not set_up(options(model=kit.write_small_bert(tmp_path / "relu", hidden_act="relu"))).plan.fused


def test_without_numba_a_run_goes_on_and_says_what_it_misses(options, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "numba" else find(name))
    plan = set_up(options()).plan
    assert not plan.fused
    assert "pip install numba" in plan.notes[0]


def test_the_same_with_numbas_compiler_switched_off(options, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    plan = set_up(options()).plan
    assert not plan.fused
    assert "unset NUMBA_DISABLE_JIT" in plan.notes[0]


def test_kernels_that_do_not_import_are_a_clear_error(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "pipetune.backends.cpu.fused.encoder", None)
    with pytest.raises(pipetune.UserError, match="--fused-kernels false"):
        pipetune.train(options())


def test_a_stored_layout_that_names_no_kernels_resumes_without_them(options):
    setup = set_up(options())
    record = setup.plan.record()
    assert setup.backend.restore_plan(record, setup.workload.blocks).fused
    del record["fused"]
    assert not setup.backend.restore_plan(record, setup.workload.blocks).fused


@pytest.mark.slow
def test_predictions_can_do_without_the_kernels(options, monkeypatch):
    run = pipetune.train(options())["run_dir"]
    (fused,) = pipetune.predict(run, text=["red train"])
    monkeypatch.setitem(sys.modules, "pipetune.backends.cpu.fused.encoder", None)
    with pytest.raises(pipetune.UserError, match="--fused-kernels false"):
        pipetune.train(options())
    assert pipetune.predict(run, text=["red train"]) == [fused]  # its kernels are not Numba's
    monkeypatch.setitem(sys.modules, "pipetune.backends.cpu.serving.engine", None)
    assert pipetune.predict(run, text=["red train"], fused_kernels=False) == [pytest.approx(fused, abs=1e-5)]
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    assert pipetune.predict(run, text=["red train"]) == [pytest.approx(fused, abs=1e-5)]
