"""The table of back ends."""

from typing import get_args

import pytest

import pipetune
from pipetune.backends.cpu import backend as cpu_backend
from pipetune.backends.cpu.machine import Gpu, Machine
from pipetune.backends.registry import BACKENDS, select_backend
from pipetune.options.fields import BackendName
from pipetune.run.setup import set_up


def test_the_table_has_the_back_ends_that_the_option_names():
    assert [backend.name for backend in BACKENDS.values()] == list(BACKENDS) == list(get_args(BackendName))


@pytest.mark.parametrize(
    ("gpus", "changes", "name", "note"),
    [
        (0, {}, "cpu", None),
        (1, {"dry_run": True}, "gpu", None),
        (1, {"dry_run": True, "backend": "cpu"}, "cpu", None),
        (0, {"dry_run": True, "backend": "gpu"}, "gpu", "the plan assumes 8"),
    ],
)
def test_auto_takes_the_first_available_and_a_named_back_end_is_kept(options, monkeypatch, gpus, changes, name, note):
    monkeypatch.setattr(cpu_backend, "this_machine", lambda: Machine(2, 2**35, (Gpu(2**34, True),) * gpus))
    setup = set_up(options(**{"backend": "auto", **changes}))
    assert (setup.backend.name, setup.plan.backend) == (name, name)
    assert [note in text for text in setup.plan.notes] == ([True] if note else [])


def test_a_gpu_that_tensorflow_cannot_use_is_passed_over_or_refused(options, monkeypatch):
    monkeypatch.setattr(cpu_backend, "this_machine", lambda: Machine(2, 2**35, (Gpu(2**34, True),)))
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
    plan = set_up(options(backend="auto")).plan
    assert (plan.backend, "and-cuda" in plan.notes[0]) == ("cpu", True)
    with pytest.raises(pipetune.UserError, match="cannot use this machine's GPU"):
        set_up(options(backend="gpu"))


def test_a_precision_that_the_back_end_lacks_is_refused(options):
    with pytest.raises(pipetune.UserError, match=r"no bfloat16\. Use --precision float16, mixed_float16 or float32"):
        select_backend(options(backend="ipu", precision="mixed_bfloat16"))
