"""What each kind of cluster makes a process ask of JAX."""

import json

import pytest

from pipetune.backends import distributed

LISTED = json.dumps({"cluster": {"chief": ["a:1"], "worker": ["b:2"]}, "task": {"type": "worker", "index": 0}})
STEP = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("platform", "environment", "expected"),
    [
        ("gpu", {}, None),
        ("gpu", {"SLURM_NTASKS": "4"}, None),
        ("gpu", {**STEP, "SLURM_NTASKS": "2"}, {"cluster_detection_method": "slurm", "local_device_ids": []}),
        ("gpu", {**STEP, "SLURM_NTASKS": "4", "TF_CONFIG": "{}"}, None),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
        ("cpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, None),
        (
            "gpu",
            {**STEP, "SLURM_NTASKS": "2", "TF_CONFIG": LISTED},
            {
                "coordinator_address": "a:1",
                "num_processes": 2,
                "process_id": 1,
                "cluster_detection_method": "deactivate",
            },
        ),
    ],
)
def test_whom_a_process_would_meet(monkeypatch, platform, environment, expected):
    monkeypatch.setattr("os.environ", environment)
    assert distributed.meeting(platform) == expected


@pytest.mark.parametrize(
    ("tasks_per_node", "visible", "on_node", "expected"),
    [
        (1, None, None, []),
        (1, "0,1,2,3", "4", []),
        (4, None, None, None),
        (4, "0,1,2,3", "4", [1]),
        (2, "0,1,2,3", "4", [2, 3]),
        (2, "2,3", "4", []),
        (4, "0", None, []),
    ],
)
def test_the_second_task_of_a_slurm_node_gets_cards_of_its_own(monkeypatch, tasks_per_node, visible, on_node, expected):
    cards = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": on_node}
    step = {**STEP, "SLURM_NTASKS": str(2 * tasks_per_node), "SLURM_LOCALID": "1"}
    monkeypatch.setattr("os.environ", {**step, **{name: value for name, value in cards.items() if value}})
    assert distributed.meeting("gpu")["local_device_ids"] == expected
