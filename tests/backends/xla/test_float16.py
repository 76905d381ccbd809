"""float16 on a CPU, which needs no --xla to come here."""

import pytest

import pipetune
from pipetune.data_utils.batching.packing import Shape
from tests import kit


@pytest.fixture(scope="module")
def in_float32(module_options):
    with kit.started(module_options()) as (setup, engine):
        return kit.fit(setup, engine, 0, 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "mixed_float16"])
def test_it_logs_the_loss_and_norm_of_float32_and_padding_has_no_gradient(options, in_float32, precision):
    with kit.started(options(precision=precision, **{"optimizer_opts.loss_scaling": 256})) as (setup, engine):
        before = kit.snapshot(engine)
        (report,) = kit.fit(setup, engine, 0, 1)
        assert (report.loss, report.grad_norm) == pytest.approx((in_float32.loss, in_float32.grad_norm), rel=0.03)
        assert report.grad_norm != in_float32.grad_norm
        assert (kit.snapshot(engine)["classifier.weight"] != before["classifier.weight"]).any()

        all_padding = setup.task.collator.collate([], {}, Shape(2, 8, 2))
        assert all(not value.any() for value in kit.gradients_of(engine, [[all_padding]]).values())


@pytest.mark.slow
def test_it_predicts_nearly_as_float32_does(tmp_path):
    head = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate("abc"))}
    model = kit.write_small_bert(tmp_path / "classifier", outputs=3, **head)
    texts = [row["text"] for row in kit.made_up_rows(5, 0)]
    expected = pipetune.predict(model, text=texts)
    with pipetune.load(model, precision="float16") as predictor:
        rows = predictor.predict(texts)
    assert rows != expected
    for row, expected_row in zip(rows, expected, strict=True):
        assert row == pytest.approx(expected_row, abs=0.01)
