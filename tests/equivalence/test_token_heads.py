"""Taggers and readers: against `transformers`, on every layout, and as ONNX."""

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up
from tests import kit

TASKS = {"tags": kit.tagging, "answers": kit.answering}
CLASSES = {"tags": transformers.AutoModelForTokenClassification, "answers": transformers.AutoModelForQuestionAnswering}
AS_BERT = {"tokenizer_class": "BertTokenizer"}
FAMILIES = {
    "bert": {},
    "roberta": {"model_type": "roberta", **AS_BERT},
    "electra": {"model_type": "electra", "embedding_size": 8, **AS_BERT},
    "distilbert": {"model_type": "distilbert", "dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 24, **AS_BERT},
    **kit.NEWER_FAMILIES,
}


def inputs_of(examples, example, model):
    ids, types = (torch.tensor(array.astype(np.int64))[None] for array in examples.segment(example, 0))
    return {"input_ids": ids, **({"token_type_ids": types} if getattr(model.config, "type_vocab_size", 0) else {})}


def reference_loss(model, setup):
    """Of the first update, with the model's own loss on one unpadded window at a time."""
    collator, total, count = setup.task.collator, 0, 0
    for example in setup.order.examples(0):
        if setup.options.task == "token_classification":
            tags = torch.tensor(collator.targets[collator.examples.span(example, 0)].astype(np.int64))[None]
            targets, weight = {"labels": torch.where(tags < 0, -100, tags)}, int((tags >= 0).sum())
        else:
            start, end = torch.tensor(collator.answers[example].astype(np.int64))[:, None]
            targets, weight = {"start_positions": start, "end_positions": end}, 1
        total += weight * model(**inputs_of(collator.examples, example, model), **targets).loss
        count += weight
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", TASKS)
def test_the_export_has_the_same_loss_and_gradients_in_transformers(options, tmp_path, task, family):
    model = kit.write_small_bert(tmp_path / "start", **FAMILIES[family])
    (tmp_path / "export").mkdir()
    with kit.started(options(model=model, **TASKS[task](tmp_path / "data"))) as (setup, engine):
        ours = engine.gradients(kit.micro_batches(setup))
        setup.task.export(tmp_path / "export", engine.tensors("weights"))
    reference, report = CLASSES[task].from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values()), report
    loss = reference_loss(reference.eval(), setup)
    loss.backward()
    assert ours.loss == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: each.grad.numpy() for name, each in reference.named_parameters()}
    for name in set(expected) - set(ours.by_weight):
        assert np.abs(expected.pop(name)).max() < 1e-6, name  # the key's bias
    kit.assert_close(*kit.without_shifts(ours.by_weight, expected), relative=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_every_layout_gives_the_same_gradients_reports_and_scores(options, tmp_path, task):
    data, outcomes = TASKS[task](tmp_path / "data"), []
    for layout in (
        {},
        {**kit.exact(3, replicas=2), "fused_kernels": False, "packing": False},
        {"xla": True},
        {**kit.exact(2), "xla": True},
    ):
        with kit.started(options(**data, **layout)) as (setup, engine):
            gradients, scores = (
                kit.gradients_of(engine, kit.micro_batches(setup)),
                setup.task.evaluate("validation", engine),
            )
            (report,) = kit.fit(setup, engine, 0, 1)
            outcomes.append(
                (gradients, {**scores.metrics, **report.details, "loss": report.loss, "right": report.correct})
            )
    assert len(report.details) == (4 if task == "answers" else 0)
    for gradients, figures in outcomes[1:]:
        kit.assert_close(*kit.without_shifts(gradients, outcomes[0][0]), relative=2e-4)
        assert figures == pytest.approx(outcomes[0][1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_onnx_gives_what_transformers_does(options, tmp_path, task):
    data, folder = TASKS[task](tmp_path / "data"), tmp_path / "onnx"
    results = pipetune.train(options(**data))
    export, validation = f"{results['run_dir']}/model", data["data.validation_file"]
    assert cli.main(["export", "--model", export, "--output", str(folder), "--input", validation]) == 0
    for fused in (True, False):
        kit.assert_same_scores(pipetune.evaluate(folder, validation, fused_kernels=fused), results["validation"])

    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        ["red river", "a cold blue morning train"], padding=True
    )
    expected = CLASSES[task].from_pretrained(export)(**{name: torch.tensor(rows) for name, rows in inputs.items()})
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    is_real = np.array(inputs["attention_mask"], bool)
    for name, ours in zip(
        expected, session.run(list(expected), {name: np.array(rows) for name, rows in inputs.items()})
    ):
        np.testing.assert_allclose(ours[is_real], expected[name].detach().numpy()[is_real], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_peft_adds_the_adapter_and_the_head_to_the_base(options, model, tmp_path, task):
    chosen = options(**TASKS[task](tmp_path / "data"), **{"lora.rank": 2})
    export = f"{pipetune.train(chosen)['run_dir']}/model"
    merged = CLASSES[task].from_pretrained(export)
    base = CLASSES[task].from_pretrained(model, num_labels=merged.config.num_labels)
    # PEFT's wrapper for answers does not hand on token_type_ids, so the adapted model is called itself.
    adapted, setup = peft.PeftModel.from_pretrained(base, f"{export}/adapter").eval().get_base_model(), set_up(chosen)
    assert reference_loss(adapted, setup).item() == pytest.approx(reference_loss(merged, setup).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_ends_with_the_same_weights(options, tmp_path, task):
    data = {**TASKS[task](tmp_path / "data"), "dropout": 0.1}
    whole, stopped = pipetune.train(options(**data)), pipetune.train(options(**data, stop_after_updates=2))
    resumed = pipetune.train({"resume": stopped["run_dir"]})
    kit.assert_identical(kit.exported(resumed["run_dir"]), kit.exported(whole["run_dir"]))
    assert resumed["validation"] == whole["validation"]
