"""The table of back ends."""

from typing import get_args

import pytest

import pipetune
from pipetune.backends import machine
from pipetune.backends.registry import BACKENDS, select_backend
from pipetune.backends.xla import backend as xla_backend
from pipetune.backends.xla import runtime
from pipetune.backends.xla.hardware import Hardware
from pipetune.options.fields import BackendName
from pipetune.run.setup import set_up


def test_the_table_has_the_back_ends_that_the_option_names():
    assert [backend.name for backend in BACKENDS.values()] == list(BACKENDS) == list(get_args(BackendName))


@pytest.fixture
def machine_with(monkeypatch):
    def pretend(kind, *, plug_in=True):
        monkeypatch.setattr(machine, "has_gpu", lambda: kind == "gpu")
        monkeypatch.setattr(machine, "has_tpu", lambda: kind == "tpu")
        monkeypatch.setattr(xla_backend, "_is_installed", lambda *modules: plug_in)
        monkeypatch.setattr(runtime, "accelerators", lambda platform: Hardware(platform, 1, 2**34))

    return pretend


@pytest.mark.parametrize(
    ("kind", "changes", "name", "note"),
    [
        (None, {}, "cpu", None),
        (None, {"xla": True}, "cpu", None),
        ("gpu", {"dry_run": True}, "gpu", None),
        ("gpu", {"dry_run": True, "xla": True}, "gpu", None),
        ("tpu", {"dry_run": True}, "tpu", None),
        ("gpu", {"dry_run": True, "backend": "cpu"}, "cpu", None),
        ("gpu", {"dry_run": True, "topology": "v3-8"}, "tpu", None),
        (None, {"dry_run": True, "backend": "gpu"}, "gpu", "the plan assumes 8"),
        (None, {"dry_run": True, "backend": "tpu"}, "tpu", "the plan assumes a v5e-8"),
    ],
)
def test_auto_takes_the_first_available_and_a_named_back_end_is_kept(options, machine_with, kind, changes, name, note):
    machine_with(kind)
    setup = set_up(options(**{"backend": "auto", **changes}))
    assert (setup.backend.name, setup.plan.backend) == (name, name)
    assert [note in text for text in setup.plan.notes] == ([True] if note else [])


@pytest.mark.parametrize("xla", [None, True])
@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_an_accelerator_without_its_plug_in_is_not_passed_over_in_silence(options, machine_with, kind, xla):
    machine_with(kind, plug_in=False)
    plan = set_up(options(backend="auto", xla=xla)).plan
    assert (plan.backend, f"pipetune[{kind}]" in plan.notes[0]) == ("cpu", True)


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_a_named_accelerator_that_is_absent_is_refused(options, machine_with, kind):
    machine_with(None)
    with pytest.raises(pipetune.UserError, match=f"--backend {kind}: this machine has no .* --backend cpu"):
        set_up(options(backend=kind))


def test_a_precision_that_the_back_end_lacks_is_refused(options):
    with pytest.raises(pipetune.UserError, match=r"no bfloat16\. Use --precision float16, mixed_float16 or float32"):
        select_backend(options(backend="ipu", precision="mixed_bfloat16"))


@pytest.mark.parametrize(
    ("precision", "through_xla"), [("float16", True), ("mixed_float16", True), ("mixed_bfloat16", False)]
)
def test_a_cpu_runs_float16_through_xla_and_says_so(options, caplog, precision, through_xla):
    with caplog.at_level("INFO", "pipetune"):
        setup = set_up(options(precision=precision, fused_kernels=True))
    assert isinstance(setup.backend, xla_backend.XlaCpuBackend) == through_xla
    assert ("through XLA" in caplog.text) == through_xla
    assert (f"No effect, as a CPU runs {precision} through XLA: fused_kernels" in setup.notes) == through_xla
