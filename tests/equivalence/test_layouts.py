"""A layout never changes the recipe. Raw gradients are compared, since Adam would hide a wrong factor."""

import numpy as np
import pytest

from pipetune.backends.cpu.autodiff.array_ops import ArrayOps
from pipetune.data_utils.batching.packing import PackedSegment, Shape, pack_fixed
from tests import kit
from tests.kit import assert_close, assert_identical, exact, raw_gradients
from tests.numpy_ops import NumpyOps

NAIVE = {**exact(micro_batch_size=8), "packing": False}
LAYOUTS = {
    "auto": {},
    "one packed row": exact(micro_batch_size=1, grad_acc_steps_per_replica=1),
    "an example at a time": {**exact(micro_batch_size=1), "packing": False},
    "2 stages, 1f1b": exact(2, grad_acc_steps_per_replica=3),
    "2 stages, fill_drain, unpacked": {
        **exact(2, micro_batch_size=3),
        "pipeline.schedule": "fill_drain",
        "packing": False,
    },
    "2 stages, sequential": {**exact(2, micro_batch_size=2), "pipeline.schedule": "sequential"},
    "4 stages, 1f1b, more micro-batches than examples": exact(4, grad_acc_steps_per_replica=11),
    "4 stages, fill_drain": {**exact(4, micro_batch_size=2), "pipeline.schedule": "fill_drain"},
    "4 stages, sequential, unpacked": {
        **exact(4, micro_batch_size=5),
        "pipeline.schedule": "sequential",
        "packing": False,
    },
    "Graphcore's shape, 3 replicas, recomputed": {
        **exact([["emb"], ["hid", "hid"], ["hid"], ["pool", "glue_head"]], replicas=3),
        "pipeline.device_mapping": [0, 1, 2, 0],
        "enable_recomputation": True,
    },
    "the xla back end": {**exact(2, micro_batch_size=2), "xla": True},
}


@pytest.fixture(scope="module")
def naive(module_options):
    """Of a full update, and of the epoch's short last one. test_transformers.py ties this layout to PyTorch."""
    with kit.started(module_options(**NAIVE, fused_kernels=False)) as (setup, engine):
        return {update: kit.gradients_of(engine, kit.micro_batches(setup, update)) for update in (0, 5)}


CASES = [(layout, fused) for layout in LAYOUTS for fused in (False, True) if not (fused and "xla" in LAYOUTS[layout])]


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "fused"), CASES)
def test_every_layout_gives_the_same_gradients(options, naive, layout, fused):
    with kit.started(options(**LAYOUTS[layout], fused_kernels=fused)) as (setup, engine):
        assert ("fused kernels" in setup.plan.features) == fused
        for update, expected in naive.items():  # lengths vary within and between the two
            gradients = engine.gradients(kit.micro_batches(setup, update))
            assert_close(gradients.by_weight, expected)
            norm = np.sqrt(sum(np.square(value, dtype=np.float64).sum() for value in expected.values()))
            assert gradients.norm == pytest.approx(norm, rel=1e-4)


def one_row_each(setup, examples, weights):
    collator = setup.task.collator
    return collator.collate([[PackedSegment(collator.sizes(e)[0], e, 0)] for e in examples], weights, None)


@pytest.mark.parametrize("class_weights", [None, {"red": 5, "blue": 0.5}])
def test_micro_batches_of_one_and_seven_equal_one_of_eight(options, class_weights):
    with kit.started(options(**NAIVE, **{"data.class_weights": class_weights})) as (setup, engine):
        examples = setup.order.examples(0)
        weights = dict(zip(examples.tolist(), setup.task.collator.loss_weights(examples)))
        uneven = [one_row_each(setup, part, weights) for part in (examples[:1].tolist(), examples[1:].tolist())]
        assert_close(kit.gradients_of(engine, [uneven]), kit.gradients_of(engine, kit.micro_batches(setup)))
    labels = [row["label"] for row in kit.read_rows(options.files["train_file"])]
    assert weights == pytest.approx({e: (class_weights or {}).get(labels[e], 1) / 8 for e in weights})


def test_the_short_last_update_is_the_mean_over_what_remains(options, tmp_path):
    rows = kit.write_rows(tmp_path / "ten.csv", kit.made_up_rows(10, seed=3))
    with kit.started(options(**NAIVE, **{"data.train_file": rows})) as (setup, engine):
        assert [setup.order.size(update) for update in range(len(setup.order))] == [8, 2]
        first, second = (
            kit.gradients_of(engine, [[one_row_each(setup, [e], {e: 1.0})]]) for e in setup.order.examples(1).tolist()
        )
        mean = {name: (first[name] + second[name]) / 2 for name in first}
        assert_close(kit.gradients_of(engine, kit.micro_batches(setup, 1)), mean)


@pytest.mark.slow
def test_accumulation_and_stages_leave_clipped_adamw_updates_unchanged(options):
    recipe = {"global_batch.size": 12, "optimizer_opts.max_grad_norm": 0.05, "optimizer_opts.weight_decay_rate": 0.3}
    recipe["optimizer_opts.learning_rate.warmup_frac"] = 0.5
    outcomes = []
    for layout in (exact(micro_batch_size=12), exact(4, micro_batch_size=4, grad_acc_steps_per_replica=3)):
        with kit.started(options(**recipe, **layout)) as (setup, engine):
            before, reports = kit.snapshot(engine), kit.fit(setup, engine, 0, 3)
            assert all(report.grad_norm > 0.05 for report in reports)
            moved = {name: value - before[name] for name, value in kit.snapshot(engine).items()}
            outcomes.append((moved, kit.snapshot(engine, "first_moment")))  # the moment shows the clipping's factor
    assert_close(outcomes[1][0], outcomes[0][0], relative=1e-3)
    assert_close(outcomes[1][1], outcomes[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_recomputation_reuses_the_dropout_masks(options, naive, fused):
    layout = {**exact(2, micro_batch_size=4), "dropout": 0.5, "fused_kernels": fused}
    kept = raw_gradients(options(**layout, enable_recomputation=False))
    assert_identical(raw_gradients(options(**layout, enable_recomputation=True)), kept)
    with pytest.raises(AssertionError):
        assert_close(kept, naive[0], relative=0.1)


@pytest.mark.slow
def test_masks_differ_across_updates_micro_batches_and_blocks(options, monkeypatch):
    with kit.started(options(**exact(micro_batch_size=4), dropout=0.5, fused_kernels=False)) as (setup, engine):
        masks = []

        def recording(self, x, rate, seed, original=ArrayOps.dropout):
            masks.append(original(self, np.ones(64, np.float32), rate, seed).tobytes())
            return x

        monkeypatch.setattr(ArrayOps, "dropout", recording)
        for update in (0, 1):
            engine.gradients(kit.micro_batches(setup, update))
    # The backward pass draws each mask again.
    assert len(set(masks)) == len(masks) / 2 == 2 * 2 * (1 + 3 * 3 + 1)


def test_an_example_has_the_same_logits_packed_and_alone(options):
    with kit.started(options(**exact(micro_batch_size=1, grad_acc_steps_per_replica=1))) as (setup, engine):
        (packed,) = kit.micro_batches(setup)[0]
        assert packed.examples.shape == (1, 8)
        alone = [one_row_each(setup, [example], {}) for example in packed.examples[0].tolist()]
        together, *apart = kit.logits_of(engine, packed, *alone)
        np.testing.assert_allclose(together[0], [logits[0, 0] for logits in apart], atol=1e-5)

        packed.inputs["token_ids"][packed.inputs["segments"] == 3] = 9
        (after,) = kit.logits_of(engine, packed)
        assert (after != together).any(-1)[0].tolist() == [slot == 2 for slot in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("red", "green", "blue"), (0.5, 1.25, 3.5), ('["a"]', '["a", "b"]', '["c"]')])
def test_filler_changes_no_loss_or_gradient(options, tmp_path, labels):
    def figures(engine, batch):
        """The gradients, and the loss with the counts of right answers"""
        ((_, outputs),) = engine.predict([batch])
        gradients = engine.gradients([[batch]])
        sums = setup.task.loss(NumpyOps(), outputs, batch.targets, batch.weights)
        return gradients.by_weight, (gradients.loss, sums["correct"], sums["counted"])

    rows = kit.write_rows(tmp_path / "rows.csv", kit.made_up_rows(9, seed=4, classes=labels))
    with kit.started(options(**NAIVE, **{"data.train_file": rows, "data.validation_file": []})) as (setup, engine):
        collator, shape = setup.task.collator, Shape(rows=4, length=32, slots=3)
        (placed,) = pack_fixed({example: collator.sizes(example) for example in (0, 1, 2)}, shape)
        batch = collator.collate(placed, {0: 0.5, 1: 0.25, 2: 0.25}, shape)
        clean = figures(engine, batch)
        batch.inputs["token_ids"][batch.inputs["segments"] == 0] = 7
        batch.targets[batch.examples < 0] = 1
        changed = figures(engine, batch)
    assert_close(changed[0], clean[0], relative=1e-6)
    assert changed[1] == clean[1]


@pytest.mark.slow
def test_windows_of_a_long_text_give_the_mean_of_their_logits_on_any_layout(options):
    windows = {"max_seq_length": 8, "long_texts": "windows"}
    with kit.started(options(**NAIVE, **windows)) as (setup, engine):
        expected = kit.gradients_of(engine, kit.micro_batches(setup))
        (batch,) = kit.micro_batches(setup)[0]
        groups = batch.inputs["groups"][:, 0].copy()
        (pooled,) = kit.logits_of(engine, batch)
        batch.inputs["groups"] = np.arange(len(groups), dtype=np.int32)[:, None]
        (each,) = kit.logits_of(engine, batch)
    assert len(set(groups)) == 8 < len(groups)
    for leader in set(groups):
        np.testing.assert_allclose(pooled[leader, 0], each[groups == leader, 0].mean(0), atol=1e-6)
    assert_close(raw_gradients(options(**exact(3, replicas=2), **windows)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "modernbert", "mpnet", "t5"])
def test_the_kernels_and_numpy_drop_the_same_values(options, tmp_path, model):
    changes = kit.text_to_text(tmp_path) if model == "t5" else {}
    changes.setdefault("model", kit.write_small_bert(tmp_path / "model", **kit.NEWER_FAMILIES.get(model, {})))
    changes.update(exact(micro_batch_size=2), dropout=0.2)
    assert_close(raw_gradients(options(**changes)), raw_gradients(options(**changes, fused_kernels=False)))
