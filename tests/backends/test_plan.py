"""Layouts that are refused, and dry runs, on every back end."""

import pytest

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up


def planned(config="glue_base.yml", **changes):
    return set_up(pipetune.load_options(config, **{"dry_run": True, "backend": "cpu", **changes}))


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
