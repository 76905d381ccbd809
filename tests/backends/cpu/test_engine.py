"""Half precision and overflow."""

import pytest

from pipetune.data_utils.batching.packing import Shape
from tests import kit


@pytest.fixture(scope="module")
def in_float32(module_options):
    with kit.started(module_options()) as (setup, engine):
        return kit.fit(setup, engine, 0, 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "mixed_float16", "mixed_bfloat16"])
def test_half_precision_logs_the_loss_and_norm_of_float32(options, in_float32, precision):
    with kit.started(options(precision=precision, **{"optimizer_opts.loss_scaling": 256})) as (setup, engine):
        before, (report,) = kit.snapshot(engine), kit.fit(setup, engine, 0, 1)
        assert (report.loss, report.grad_norm) == pytest.approx((in_float32.loss, in_float32.grad_norm), rel=0.03)
        assert report.grad_norm != in_float32.grad_norm
        assert before["classifier.weight"].dtype == ("float16" if precision == "float16" else "float32")
        assert (kit.snapshot(engine)["classifier.weight"] != before["classifier.weight"]).any()

        all_padding = setup.task.collator.collate([], {}, Shape(2, 8, 2))
        assert all(not value.any() for value in kit.gradients_of(engine, [[all_padding]] * 4).values())


@pytest.mark.slow
def test_an_overflow_skips_the_update_on_every_stage_and_lowers_the_scale(options):
    with kit.started(options(precision="mixed_float16", **kit.exact(3))) as (setup, engine):

        def state():
            return {
                (g, n): v
                for g in ("weights", "first_moment", "second_moment")
                for n, v in kit.snapshot(engine, g).items()
            }

        engine.restore_counters({"applied_updates": 0, "loss_scale": 64, "clean_updates": 0})
        assert not kit.fit(setup, engine, 0, 1)[0].skipped
        before = state()
        engine.restore_counters({"applied_updates": 1, "loss_scale": 2.0**30, "clean_updates": 1})
        assert kit.fit(setup, engine, 1, 2)[0].skipped
        kit.assert_identical(state(), before)
        assert engine.counters() == {"applied_updates": 1, "loss_scale": 2.0**29, "clean_updates": 0}
