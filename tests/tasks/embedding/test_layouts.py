"""The loss sees the whole update, so no layout changes it."""

import re

import numpy as np
import pytest

import pipetune
from pipetune.backends.cpu.stage import Stage
from pipetune.run.setup import set_up
from tests import kit, pairs

KINDS = {"triplets": {"negatives": 1}, "scored": {"scored": True}}
ONE_PASS = {"enable_recomputation": False}
ON_THREADS = {
    "two passes": kit.exact(grad_acc_steps_per_replica=3),
    "one pass, accumulated": {**kit.exact(grad_acc_steps_per_replica=3), **ONE_PASS},
    "replicas and stages": kit.exact(2, replicas=2, grad_acc_steps_per_replica=3),
    "replicas and stages in one pass": {**kit.exact(3, replicas=3), **ONE_PASS},
    "recomputed, in NumPy, not packed": {"enable_recomputation": True, "fused_kernels": False, "packing": False},
}


def gradients(options, update):
    with kit.started(options) as (setup, engine):
        return engine.gradients(kit.micro_batches(setup, update))


def assert_same_update(options, changes, layout):
    short_update = 2
    expected = gradients(options(**changes), short_update)
    actual = gradients(options(**changes, **layout), short_update)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
    kit.assert_close(actual.by_weight, expected.by_weight, 2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ON_THREADS)
def test_every_layout_gives_the_same_loss_and_gradients(options, tmp_path, kind, layout):
    assert_same_update(options, {**pairs.embedding(tmp_path, **KINDS[kind]), "dimensions": [8]}, ON_THREADS[layout])


def test_a_second_pass_draws_the_same_dropout_and_is_made_only_where_needed(options, tmp_path, monkeypatch):
    changes = {**pairs.embedding(tmp_path), "dropout": 0.3}
    passes = []
    forward = Stage.forward
    monkeypatch.setattr(Stage, "forward", lambda *given, **named: passes.append(1) or forward(*given, **named))
    once = gradients(options(**changes, **ON_THREADS["one pass, accumulated"]), 0)
    assert len(passes) == 3
    twice = gradients(options(**changes, **ON_THREADS["two passes"]), 0)
    assert len(passes) == 3 + 5  # the last micro-batch keeps its activations
    kit.assert_close(twice.by_weight, once.by_weight, 1e-5)


def test_a_usual_update_takes_one_pass_and_a_large_one_holds_no_more(options, tmp_path):
    changes = pairs.embedding(tmp_path, training_rows=300)
    usual, large = (set_up(options(**changes, **{"global_batch.size": size})) for size in (32, 256))
    assert usual.plan.held_tokens >= sum(batch.computed_tokens for batch in kit.micro_batches(usual)[0])
    assert large.plan.held_tokens == usual.plan.held_tokens
    assert ["twice" in " ".join(setup.plan.notes) for setup in (usual, large)] == [False, True]


@pytest.mark.slow
def test_two_workers_learn_what_one_does(options, tmp_path):
    """The last update has one pair, which leaves a worker without any."""
    changes = {**pairs.embedding(tmp_path, training_rows=17, negatives=1), **kit.PLAIN_SGD}
    alone = pipetune.train(options(**changes))["run_dir"]
    flags = options.flags(**changes, run_dir=str(tmp_path / "both"))
    for worker in kit.start_workers(flags, flags):
        kit.finished(worker)
    kit.assert_close(kit.exported(tmp_path / "both"), kit.exported(alone), 1e-5)
    losses = [
        [record["loss"] for record in kit.read_records(run) if "loss" in record] for run in (tmp_path / "both", alone)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_with_the_negatives_that_it_mined(options, tmp_path):
    changes = {**pairs.embedding(tmp_path, training_rows=60), "dropout": 0.1, "hard_negatives": 2, "num_epochs": 12}
    changes.update({**ON_THREADS["two passes"], "checkpoint.every_updates": 2, "validation.every": "epoch"})
    unbroken = pipetune.train(options(**changes))
    process = kit.start_script(*options.flags(**changes, run_dir=str(tmp_path / "killed")))
    kit.wait_for_line(process, "ndcg_at_10")
    process.kill()
    process.communicate()
    assert not (tmp_path / "killed/results.json").exists()
    output, _ = kit.run_script("--resume", str(tmp_path / "killed"))
    assert "Resuming after update" in output and "Mining" not in output
    kit.assert_identical(kit.exported(tmp_path / "killed"), kit.exported(unbroken["run_dir"]))
    assert pipetune.train({"resume": tmp_path / "killed"})["untrained"] == unbroken["untrained"]


@pytest.mark.parametrize("layout", [{"global_batch.replicas": 2}, kit.exact(micro_batch_size=2)])
def test_an_ipu_layout_that_would_divide_an_update_is_refused_with_one_that_does_not(options, tmp_path, layout):
    changes = {**pairs.embedding(tmp_path), **layout, "backend": "ipu", "dry_run": True}
    with pytest.raises(pipetune.UserError, match="must share one micro-batch") as refusal:
        set_up(options(**changes))
    flags = re.findall(r"--global-batch\.([\w-]+) (\d+)", str(refusal.value))
    fix = {f"global_batch.{name.replace('-', '_')}": int(value) for name, value in flags}
    feed = set_up(options(**{**changes, **fix})).feed
    assert {len(feed.rows(update)) for update in range(len(feed.order))} == {1}
