"""bfloat16."""

import pytest

from pipetune.data_utils.batching.packing import Shape
from tests import kit


@pytest.fixture(scope="module")
def in_float32(module_options):
    with kit.started(module_options()) as (setup, engine):
        return kit.fit(setup, engine, 0, 1)[0]


@pytest.mark.slow
def test_bfloat16_logs_the_loss_and_norm_of_float32(options, in_float32):
    with kit.started(options(precision="mixed_bfloat16")) as (setup, engine):
        before, (report,) = kit.snapshot(engine), kit.fit(setup, engine, 0, 1)
        assert (report.loss, report.grad_norm) == pytest.approx((in_float32.loss, in_float32.grad_norm), rel=0.03)
        assert report.grad_norm != in_float32.grad_norm
        assert before["classifier.weight"].dtype == "float32"
        assert (kit.snapshot(engine)["classifier.weight"] != before["classifier.weight"]).any()

        all_padding = setup.task.collator.collate([], {}, Shape(2, 8, 2))
        assert all(not value.any() for value in kit.gradients_of(engine, [[all_padding]] * 4).values())
