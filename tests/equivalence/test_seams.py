"""Frozen weights, the update's seed and a head with several outputs, through a task that uses them all."""

import numpy as np
import pytest

from pipetune.model.blocks import parameters_of
from pipetune.run.setup import set_up
from tests import kit, numpy_ops, tagging_task

LAYOUTS = {
    "fused": {},
    "NumPy": {"fused_kernels": False},
    "fused, SGD, a stage for each block": {**kit.exact(5), **kit.PLAIN_SGD, "enable_recomputation": True},
    "NumPy, 3 stages, unpacked": {**kit.exact(3, replicas=2), "fused_kernels": False, "packing": False},
    "static shapes": {**kit.exact(2, micro_batch_size=2), "xla": True},
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    tagging_task.register(monkeypatch)


def all_batches(setup, update=0):
    return [batch for replica in kit.micro_batches(setup, update) for batch in replica]


@pytest.fixture(scope="module")
def slopes(module_options):
    """A random direction for each trainable weight, and the slope of NumPy's loss along it."""
    with pytest.MonkeyPatch.context() as patch:
        tagging_task.register(patch)
        setup = set_up(module_options())
    weights, batches, random = dict(setup.task.initial_weights()), all_batches(setup), np.random.RandomState(0)
    found = {}
    for name in (p.name for p in parameters_of(setup.workload.blocks) if p.trainable):
        direction = random.randn(*weights[name].shape)
        losses = [
            numpy_ops.loss(setup, {**weights, name: weights[name] + step * direction}, batches)
            for step in (1e-6, -1e-6)
        ]
        found[name] = direction, (losses[0] - losses[1]) / 2e-6
    return found


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_frozen_weights_are_used_and_left_alone_and_both_outputs_train(options, slopes, layout):
    with kit.started(options(**LAYOUTS[layout])) as (setup, engine):
        before, gradients = kit.snapshot(engine), kit.gradients_of(engine, kit.micro_batches(setup))
        assert sorted(gradients) == sorted(slopes)
        for name, (direction, slope) in slopes.items():
            bound = 1e-4 * float(np.linalg.norm(gradients[name]))
            assert np.sum(gradients[name] * direction) == pytest.approx(slope, abs=bound), name

        for batch, outputs in engine.predict(all_batches(setup)):
            expected = numpy_ops.forward(setup.workload.blocks, before, batch.inputs)
            assert sorted(outputs) == ["logits", "tag_logits"]
            for name, is_real in (("logits", batch.examples >= 0), ("tag_logits", batch.weights > 0)):
                np.testing.assert_allclose(outputs[name][is_real], expected[name][is_real], atol=1e-5)

        kit.fit(setup, engine, 0, 2)
        assert {name for name, value in kit.snapshot(engine).items() if (value != before[name]).any()} == set(slopes)
        for group in setup.options.optimizer_opts.moment_names:
            assert set(kit.snapshot(engine, group)) == set(slopes)
    assert not any("embeddings" in name or "layer.0." in name for name in slopes)
    assert "bert.encoder.layer.1.attention.self.value.bias" in set(before) - set(slopes)


def test_what_a_collator_draws_follows_the_seed_and_the_update_and_not_the_layout(options):
    def tags(update, **changes):
        """By example"""
        found = {}
        for batch in all_batches(set_up(options(**changes, num_epochs=2, **{"global_batch.size": 43})), update):
            for row, slot in zip(*np.nonzero(batch.examples >= 0)):
                tokens = batch.inputs["segments"][row] == slot + 1
                found[batch.examples[row, slot]] = batch.targets[row, tokens, 0].tolist()
        assert len(found) == 43
        return found

    assert tags(0) == tags(0, **kit.exact(2, replicas=3), packing=False)
    assert tags(1) != tags(0) != tags(0, seed=1)
