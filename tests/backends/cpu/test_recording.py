"""Every family's layers as recorded programs."""

import pytest

from pipetune.backends.cpu.recording import kernel_ops, tables
from tests import kit

FAMILIES = ["bert", *kit.NEWER_FAMILIES, "t5"]


def family_options(options, tmp_path, family, **changes):
    if family == "t5":
        return options(**kit.text_to_text(tmp_path, flan=True), **changes)
    return options(model=kit.write_small_bert(tmp_path / "model", **kit.NEWER_FAMILIES.get(family, {})), **changes)


def programs_of(engine):
    return {key[0]: program for key, (program, *_) in engine._pipeline.stages[0][0].ops._blocks.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_is_recorded_whole(options, tmp_path, family):
    with kit.started(family_options(options, tmp_path, family)) as (setup, engine):
        engine.gradients(kit.micro_batches(setup))
        layers = [programs_of(engine)[block.name] for block in setup.plan.blocks if block.is_layer]
    assert len(layers) == 3
    assert None not in layers


def test_berts_element_wise_operations_take_no_step_of_their_own(options):
    with kit.started(options(dropout=0.1)) as (setup, engine):
        engine.gradients(kit.micro_batches(setup))
        forward, backward = programs_of(engine)["hid_0"]._passes
    names = [[step.kernel.function.__name__ for step, _ in each.steps] for each in (forward, backward)]
    assert names[0] == [*["matmul"] * 3, "attend", "matmul", "normalize", "matmul", "matmul", "normalize"]
    assert "elementwise" not in names[1]
    assert forward.awaited == [0, 0, 0, 3, 4, 5, 6, 7, 8]  # queries, keys and values do not wait for each other


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_threads_that_run_ahead_of_each_other_change_no_bit(options, tmp_path, monkeypatch, family):
    monkeypatch.setattr(tables, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(kernel_ops, "_program", kernel_ops._record)  # which has no tables yet
    changes = {"dropout": 0.1, "precision": "mixed_bfloat16", "global_batch.size": 24}
    with kit.started(family_options(options, tmp_path, family, **changes)) as (setup, engine):
        ops = engine._pipeline.stages[0][0].ops
        batches = kit.micro_batches(setup)
        ops.threads = 1
        expected = kit.gradients_of(engine, batches)
        for turn in range(10):
            ops.threads = 2 + turn % 2
            kit.assert_identical(kit.gradients_of(engine, batches), expected)
