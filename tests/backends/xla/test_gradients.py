"""On eight CPU devices, every layout gives the `cpu` back end's gradients, tensor by tensor, for every task."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from pipetune.backends.engine import WEIGHTS
from pipetune.data_utils.batching.even import FilledBatching, UpdateShape
from pipetune.run.setup import set_up
from tests import kit
from tests.backends.xla.layouts import LAYOUTS, TASKS, task_options
from tests.kit import assert_close, exact

UPDATES = (0, -1)  # a full one, and the epoch's short last one


def gradients_on(options, least_width=0.05, **plan_changes):
    """KNRM's kernel of width 0.001 magnifies rounding fifty times, which would hide a fault, so it is widened."""
    setup = set_up(options)
    setup = replace(setup, plan=replace(setup.plan, **plan_changes))
    engine = setup.start_engine()
    weights = dict(setup.task.initial_weights())
    if "cedr_knrm.widths" in weights:
        weights["cedr_knrm.widths"] = np.maximum(weights["cedr_knrm.widths"], least_width)
    engine.assign(WEIGHTS, weights.items())
    return [engine.gradients(kit.micro_batches(setup, update % len(setup.order))) for update in UPDATES]


@pytest.fixture(scope="module")
def references():
    return {}


def check(options, references, folder, task, layout):
    changes, (layout_options, plan_changes) = task_options(task, folder), LAYOUTS[layout]
    if task not in references:
        references[task] = gradients_on(options(**changes))
    found = gradients_on(options(**changes, **layout_options, xla=True), **plan_changes)
    for actual, expected in zip(found, references[task]):
        pair = actual.by_weight, expected.by_weight
        assert_close(*(kit.without_noise(*pair) if "ranker" in changes else pair), 2e-4)
        assert actual.loss == pytest.approx(expected.loss, rel=1e-4)
        assert actual.norm == pytest.approx(expected.norm, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("task", TASKS[:3])
def test_every_layout_of_every_task(options, references, tmp_path, task, layout):
    check(options, references, tmp_path / "task", task, layout)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS[3:])
def test_the_other_heads_and_losses(options, references, tmp_path, task):
    check(options, references, tmp_path / "task", task, "stages and replicas")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("triplets", "replicas"),  # in one pass, and with idle replicas in the short update
        ("triplets", "sharded moments"),  # in two passes
        ("triplets", "stages and replicas"),
        ("scored_pairs", "sharded weights and recomputation"),
    ],
)
def test_a_loss_that_couples_the_examples(options, references, tmp_path, task, layout):
    check(options, references, tmp_path / "task", task, layout)


@pytest.mark.slow
def test_a_second_pass_draws_the_masks_of_the_first(options, tmp_path):
    """Under fill_drain, stages keep their activations and make one pass."""
    changes = {**task_options("triplets", tmp_path), "global_batch.grad_acc_steps_per_replica": 2, "dropout": 0.3}
    once = kit.raw_gradients(options(**changes, **exact(2), **{"pipeline.schedule": "fill_drain"}, xla=True))
    assert_close(kit.raw_gradients(options(**changes, **exact(1), xla=True)), once, 2e-4)


@pytest.mark.slow
def test_knrm_with_its_narrowest_kernel(options, tmp_path):
    changes, (layout_options, plan_changes) = task_options("cedr_knrm", tmp_path), LAYOUTS["stages and replicas"]
    found = gradients_on(options(**changes, **layout_options, xla=True), least_width=0, **plan_changes)
    for actual, expected in zip(found, gradients_on(options(**changes), least_width=0)):
        assert_close(*kit.without_noise(actual.by_weight, expected.by_weight), 1e-3)
        assert actual.loss == pytest.approx(expected.loss, rel=1e-4)
        assert actual.norm == pytest.approx(expected.norm, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["fill_drain", "sequential"])
def test_other_schedules_with_two_stages_on_one_device(options, schedule):
    layout = {**exact(3, grad_acc_steps_per_replica=5), "pipeline.device_mapping": [0, 1, 0], "packing": False}
    found = kit.raw_gradients(options(**layout, **{"pipeline.schedule": schedule}, xla=True))
    assert_close(found, kit.raw_gradients(options()))


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_with_dropout_recomputation_changes_nothing(options, stages):
    layout = {**exact(stages, replicas=2, grad_acc_steps_per_replica=2), "xla": True}
    kept = kit.raw_gradients(options(**layout, dropout=0.3, enable_recomputation=False))
    # XLA fuses the two programs differently, so they round differently. One other mask would be off by far more.
    assert_close(kit.raw_gradients(options(**layout, dropout=0.3, enable_recomputation=True)), kept, relative=1e-5)
    with pytest.raises(AssertionError):
        assert_close(kept, kit.raw_gradients(options()), relative=0.1)


@pytest.mark.slow
def test_stages_draw_the_masks_of_one_stage(options):
    layout = {"global_batch.grad_acc_steps_per_replica": 2, "xla": True, "dropout": 0.3}
    assert_close(kit.raw_gradients(options(**exact(3), **layout)), kit.raw_gradients(options(**exact(1), **layout)))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("mixed_bfloat16", 0.15), ("mixed_float16", 0.02), ("float16", 0.02)])
def test_half_precision_keeps_float32_weights_and_nearly_the_gradients(options, precision, error):
    with kit.started(options(xla=True, precision=precision)) as (setup, engine):
        kit.assert_identical(kit.snapshot(engine), dict(setup.task.initial_weights()))
        found = kit.gradients_of(engine, kit.micro_batches(setup))
    expected = kit.raw_gradients(options())
    whole = [np.concatenate([gradients[name].ravel() for name in expected]) for gradients in (found, expected)]
    assert 1e-4 < np.linalg.norm(whole[0] - whole[1]) / np.linalg.norm(whole[1]) < error


def error_in_bfloat16(options, **changes):
    found = kit.raw_gradients(options(**changes, xla=True, precision="mixed_bfloat16"))
    expected = kit.raw_gradients(options(**changes))
    difference = np.concatenate([(found[name] - value).ravel() for name, value in expected.items()])
    return np.linalg.norm(difference) / np.sqrt(sum(np.square(value).sum() for value in expected.values()))


@pytest.mark.slow
def test_modernbert_keeps_what_its_layers_add_to_a_huge_activation(options, tmp_path):
    """In bfloat16 the residual stream would then move in steps of 8. That reversed a gradient of ModernBERT-base."""
    model = kit.write_small_bert(tmp_path / "model", **kit.NEWER_FAMILIES["modernbert"], mlp_bias=True)
    weights = kit.weights_in(model)
    weights["model.layers.0.mlp.Wo.weight"][:] = 0
    weights["model.layers.0.mlp.Wo.bias"][:] = 1024
    save_file(weights, f"{model}/model.safetensors")
    assert 1e-4 < error_in_bfloat16(options, model=model) < 0.15


@pytest.mark.slow
def test_t5_in_bfloat16_has_nearly_the_gradients_in_stages_too(options, tmp_path):
    assert 1e-4 < error_in_bfloat16(options, **kit.text_to_text(tmp_path / "task"), **exact(2)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_one_program_serves_updates_that_fill_unlike_numbers_of_micro_batches(options, replicas):
    shape = UpdateShape(rows=1, length=32, slots=8, depth=8)
    setup = set_up(options(xla=True, **exact(replicas=replicas)))
    setup = replace(setup, plan=replace(setup.plan, batching=FilledBatching(replicas, shape=shape)))
    engine = setup.start_engine()
    engine.assign(WEIGHTS, setup.task.initial_weights())
    updates = [kit.micro_batches(setup, update % len(setup.order)) for update in UPDATES]
    assert len(updates[0][0]) > len(updates[1][0])
    for micro_batches, expected in zip(updates, gradients_on(options())):
        assert_close(kit.gradients_of(engine, micro_batches), expected.by_weight, 2e-4)
    assert engine.launcher.compilations == {"gradients": 1}
