"""Where a worker listens. Names and interfaces are made up, so nothing here uses the network."""

import pytest

import pipetune
from pipetune.backends import addresses, distributed

HOSTS = {"both": ["127.0.1.1", "192.0.2.1"], "hidden": ["127.0.1.1"], "far": ["192.0.2.2"], "::1": ["::1"]}


@pytest.fixture(autouse=True)
def made_up_network(monkeypatch):
    monkeypatch.setattr(addresses, "_ip_addresses", lambda host: HOSTS.get(host, []))
    monkeypatch.setattr(addresses, "_is_this_machines", lambda ip_address: ip_address != "192.0.2.2")


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [("both:7", "far:7", "192.0.2.1"), ("hidden:7", "hidden:8", "127.0.1.1"), ("[::1]:7", "[::1]:8", "::1")],
)
def test_it_is_the_address_at_which_the_others_reach_it(own, other, expected):
    assert addresses.listening_address(own, [own, other]) == (expected, 7)


@pytest.mark.parametrize(
    ("own", "message"),
    [("hidden:7", "other machines cannot reach"), ("far:7", "not an address of this machine"), ("both", "and a port")],
)
def test_an_address_that_cannot_work_is_refused(own, message):
    with pytest.raises(pipetune.UserError, match=message):
        addresses.listening_address(own, [own, "far:8"])


def test_under_slurm_the_first_task_listens_on_its_nodes_name(monkeypatch):
    step = {"SLURM_STEP_NODELIST": "both,far", "SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "1"}
    for name, value in {**step, "SLURM_PROCID": "0", "JAX_COORDINATOR_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    assert distributed.own_address("gpu") == ("192.0.2.1", 7)


def test_under_slurm_a_later_cpu_task_listens_on_its_own_nodes_name(monkeypatch):
    step = {"SLURM_STEP_NODELIST": "far,both", "SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
    monkeypatch.setattr("os.environ", {**step, "SLURMD_NODENAME": "both"})
    assert distributed.own_address("cpu") == ("192.0.2.1", 0)
    monkeypatch.setattr("os.environ", {**step, "SLURMD_NODENAME": "hidden"})
    with pytest.raises(pipetune.UserError, match=r"cannot reach\. Give each task a TF_CONFIG"):
        distributed.own_address("cpu")
