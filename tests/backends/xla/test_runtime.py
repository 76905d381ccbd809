"""Starting JAX on accelerators that are only pretended."""

import logging
import os
from types import SimpleNamespace

import pytest

import pipetune
from pipetune.backends import distributed, machine
from pipetune.backends.xla import cuda, runtime


@pytest.fixture
def jax_with(monkeypatch):
    def pretend(local_devices, **environment):
        monkeypatch.setattr("os.environ", environment)
        monkeypatch.setattr(runtime, "import_jax", lambda *given: SimpleNamespace(local_devices=local_devices))

    return pretend


def failing_plug_in(backend):
    """JAX logs why a plug-in does not load, and raises something else."""
    try:
        raise RuntimeError("Unable to load cuDNN. Is it installed?")
    except RuntimeError:
        logging.getLogger("jax._src.xla_bridge").exception("Jax plugin configuration error")
    raise RuntimeError("Backend 'cuda' is not in the list of known backends")


@pytest.mark.parametrize(
    ("versions", "advice"),
    [([], "Install JAX's CUDA plug-in"), ([12], "driver 525"), ([13], "driver 580"), ([12, 13], "both installed")],
)
def test_when_cuda_does_not_start_the_reason_is_jaxs_and_the_advice_fits(jax_with, monkeypatch, versions, advice):
    jax_with(failing_plug_in)
    monkeypatch.setattr(cuda, "installed_versions", lambda: versions)
    with pytest.raises(pipetune.UserError, match=f"Unable to load cuDNN.*{advice}") as raised:
        runtime.local_devices("gpu")
    assert ("Install JAX's CUDA plug-in" in str(raised.value)) == (not versions)


@pytest.mark.parametrize("own", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}])
def test_jax_takes_most_of_a_card_unless_the_user_has_said_how_much(jax_with, own):
    card = SimpleNamespace(compute_capability="7.5", memory_stats=lambda: {"bytes_limit": 2**33})
    jax_with(lambda backend: [card, card], **own)
    hardware = runtime.accelerators("gpu")
    assert (hardware.devices, hardware.memory, hardware.has_bfloat16) == (2, 2**33, False)
    assert os.environ == (own or {"XLA_CLIENT_MEM_FRACTION": "0.9"})


@pytest.mark.parametrize(("platforms", "found"), [("", True), ("cuda,cpu", True), ("cpu", False)])
def test_the_users_jax_platforms_can_hide_the_cards(monkeypatch, platforms, found):
    monkeypatch.setattr(machine, "_GPU_DEVICE_FILES", [__file__])
    monkeypatch.setattr("os.environ", {"JAX_PLATFORMS": platforms})
    assert machine.has_gpu() == found


@pytest.mark.parametrize(
    ("has_tpu", "environment", "hosts", "expected"),
    [(True, {}, 4, {}), (True, {}, 1, None), (False, {}, 4, None), (True, {"TPU_SKIP_MDS_QUERY": "1"}, 4, None)],
)
def test_the_hosts_of_a_pod_of_tpu_vms_meet(monkeypatch, has_tpu, environment, hosts, expected):
    """JAX's class, which would ask the cloud's metadata server, is replaced whole."""
    pod = SimpleNamespace(is_env_present=lambda: True, get_process_count=lambda: hosts)
    monkeypatch.setattr("jax._src.clusters.GceTpuCluster", pod)
    monkeypatch.setattr(distributed, "import_jax", lambda platform: None)
    monkeypatch.setattr(machine, "has_tpu", lambda: has_tpu)
    monkeypatch.setattr("os.environ", environment)
    assert distributed.meeting("tpu") == expected
