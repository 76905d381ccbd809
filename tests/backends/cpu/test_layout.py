"""The layouts that the planner chooses."""

import pytest

import pipetune
from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import estimates
from pipetune.backends.cpu.layout import Planner
from pipetune.backends.cpu.machine import Gpu, Machine
from pipetune.model.blocks import parameter_count
from pipetune.run.setup import set_up

GB = 2**30


def planned(config="glue_base.yml", **changes):
    return set_up(pipetune.load_options(config, **{"dry_run": True, "backend": "cpu", **changes}))


def test_graphcores_layout_runs_as_written_or_folds_with_the_same_recipe():
    written, folded = planned(layout="exact"), planned()
    assert [len(stage) for stage in written.plan.stages] == [1, 4, 4, 4, 2]
    assert written.plan.device_mapping == [0, 1, 2, 3, 0]
    assert len(folded.plan.stages) == 1
    assert "Folded" in folded.plan.notes[0]
    assert written.options.global_batch.size == folded.options.global_batch.size == 30


@pytest.mark.parametrize(
    ("gpus", "memory", "expected"),
    [(1, 80, (1, 1, False)), (4, 80, (1, 4, False)), (4, 2.2, (2, 2, False)), (1, 3.3, (1, 1, True))],
)
def test_the_automatic_layout_fits_the_devices(gpus, memory, expected):
    setup = planned(None, model="bert-base-uncased", max_seq_length=512 if gpus == 1 else 64)
    machine = Machine(16, 64 * GB, (Gpu(int(memory * GB), has_bfloat16=True),) * gpus)
    plan = Planner(setup.options, setup.workload, machine, Cluster()).plan()
    assert (len(plan.stages), plan.batching.replicas, plan.recomputation) == expected
    # A weight, its gradient and two moments take 16 bytes; BERT-base's 110 million do not fit one card of 2.2 GB.
    assert all(16 * parameter_count(stage) + estimates.RUNTIME_BYTES < memory * GB for stage in plan.stages)
    assert (plan.xla, plan.precision) == (True, "mixed_bfloat16")


def test_balanced_stages_share_the_encoder_blocks():
    stages = planned(layout="exact", pipeline={"stages": 4}).plan.stages
    assert [sum(block.kind == "hid" for block in stage) for stage in stages] == [3, 3, 3, 3]
