"""Planning, which needs no TensorFlow: stages, schedules, the host's choices and the SDK's rules."""

import pytest

import pipetune
from pipetune import cli
from pipetune.backends.cpu import estimates, schedules
from pipetune.backends.cpu.layout import plan_host
from pipetune.backends.cpu.machine import Gpu, Machine
from pipetune.run.setup import set_up

GB = 2**30


def planned(config="glue_base.yml", **changes):
    return set_up(pipetune.load_options(config, **{"dry_run": True, "backend": "cpu", **changes}))


def spelt(order):
    return " ".join(str(index) if kind == "forward" else "abcdef"[index] for kind, index in order)


@pytest.mark.parametrize(
    ("schedule", "first", "last"),
    [
        ("fill_drain", "0 1 2 3 d c b a", "0 1 2 3 d c b a"),
        ("1f1b", "0 1 2 a 3 b c d", "0 a 1 b 2 c 3 d"),
        ("sequential", "0 a 1 b 2 c 3 d", "0 a 1 b 2 c 3 d"),
    ],
)
def test_schedules(schedule, first, last):
    assert [spelt(schedules.steps(schedule, stage, 3, 4)) for stage in (0, 2)] == [first, last]
    idle = 2 / 3 if schedule == "sequential" else 2 / 6  # a pipeline idles for (stages - 1) / (batches + stages - 1)
    assert schedules.idle_shares(schedule, [1, 1, 1], 4) == pytest.approx([idle] * 3)


def test_graphcores_layout_runs_as_written_or_folds_with_the_same_recipe():
    written, folded = planned(layout="exact"), planned()
    assert [len(stage) for stage in written.plan.stages] == [1, 4, 4, 4, 2]
    assert written.plan.device_mapping == [0, 1, 2, 3, 0]
    assert len(folded.plan.stages) == 1
    assert "Folded" in folded.plan.notes[0]
    assert written.options.global_batch.size == folded.options.global_batch.size == 30


@pytest.mark.parametrize("layout", ["auto", "exact"])
@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ({"stages": [["emb"], ["hid"], ["pool", "head"]]}, "lists 'hid' 1 times, but the model has 2"),
        ({"stages": [["emb", "hid", "hdi", "pool"], ["head"]]}, "unknown block 'hdi'"),
        ({"stages": [["hid"], ["emb", "hid", "pool", "head"]]}, "before the block that feeds it"),
        ({"stages": [["emb", "hid", "hid"], ["hid"], ["pool", "head"]]}, "Stage 1 .* no block"),
        ({"stages": 9}, "at most 5"),
        ({"device_mapping": [0, 1]}, "2 entries, but pipeline.stages has 3"),
        ({"device_mapping": [0, 2, 0]}, "leaves device 1 unused"),
    ],
)
def test_a_bad_layout_is_refused_even_where_it_would_be_folded(layout, pipeline, message):
    with pytest.raises(pipetune.UserError, match=message):
        planned("glue_tiny.yml", layout=layout, pipeline=pipeline)


@pytest.mark.parametrize(
    ("gpus", "memory", "expected"),
    [(1, 80, (1, 1, False)), (4, 80, (1, 4, False)), (4, 2.2, (2, 2, False)), (1, 3.3, (1, 1, True))],
)
def test_the_automatic_layout_fits_the_devices(gpus, memory, expected):
    setup = planned(None, model="bert-base-uncased", max_seq_length=512 if gpus == 1 else 64)
    machine = Machine(16, 64 * GB, (Gpu(int(memory * GB), has_bfloat16=True),) * gpus)
    plan = plan_host(setup.options, setup.workload, machine, "gpu")
    assert (len(plan.stages), plan.batching.replicas, plan.recomputation) == expected
    assert estimates.fullest_device_bytes(plan, setup.options, setup.workload) < memory * GB
    assert (plan.xla, plan.precision) == (True, "mixed_bfloat16")


def test_balanced_stages_share_the_encoder_blocks():
    stages = planned(layout="exact", pipeline={"stages": 4}).plan.stages
    assert [sum(block.kind == "hid" for block in stage) for stage in stages] == [3, 3, 3, 3]


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ("--backend cpu --layout exact", 0, "idle"),
        ("--backend ipu", 0, "of 900 MB"),
        ("--backend ipu --global-batch.grad-acc-steps-per-replica 32", 2, "multiple of 10"),
        ("--backend ipu --pipeline.schedule Interleaved", 2, "two stages on one IPU"),
        ("--backend ipu --global-batch.replicas 3", 2, "powers of two"),
        ("--backend ipu --embedding-serialization-factor 4", 2, "does not divide"),
        ("--backend ipu --precision mixed_bfloat16", 2, "no bfloat16"),
        ("--backend ipu --ipu-config.matmul-available-memory-proportion-per-pipeline-stage .2 .2", 2, "per IPU"),
        ("--backend ipu --pipeline.stages 1 --precision float32 --optimizer-state-offchip no", 2, "needs at least"),
        ("--backend ipu --ipu-config.replicated-tensor-sharding --optimizer-state-offchip no", 2, "off-chip"),
        ("--backend ipu --dry-run no", 2, "Poplar SDK's `enable` script"),
        ("--backend ipu --dry-run no --compile-only", 2, "Poplar SDK's `enable` script"),
    ],
)
def test_dry_runs(capsys, flags, status, text):
    assert cli.main(["train", "--config", "glue_base.yml", "--dry-run", *flags.split()]) == status
    assert text in "".join(capsys.readouterr())
