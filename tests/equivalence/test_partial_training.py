"""Frozen layers and LoRA: against full training and PEFT, in checkpoints and in exports."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import pipetune
from pipetune.backends.cpu.stage import Stage
from pipetune.run.setup import set_up
from tests import kit
from tests.equivalence.test_transformers import COLUMNS, TARGETS, load, pairs, small_classifier  # noqa: F401

LORA = {"lora.rank": 2, "lora.alpha": 6}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {**kit.exact(4), "fused_kernels": False}, {**kit.exact(3), "xla": True}])
def test_frozen_layers_leave_the_other_gradients_as_they_are(options, layout):
    frozen = ("bert.embeddings.", "bert.encoder.layer.0.", "bert.encoder.layer.1.")
    expected = {name: value for name, value in kit.raw_gradients(options()).items() if not name.startswith(frozen)}
    with kit.started(options(freeze_layers=2, **layout)) as (setup, engine):
        kit.assert_close(kit.gradients_of(engine, kit.micro_batches(setup)), expected, relative=2e-4)
        before = kit.snapshot(engine)
        kit.fit(setup, engine, 0, 2)
        changed = {name for name, value in kit.snapshot(engine).items() if (value != before[name]).any()}
        assert changed == set(expected) == set(kit.snapshot(engine, "first_moment"))


@pytest.mark.slow
def test_the_backward_pass_stops_at_the_lowest_trained_block(options, monkeypatch):
    blocks, taped = set(), Stage._taped
    monkeypatch.setattr(
        Stage, "_taped", lambda stage, block, arrays: blocks.add(block.name) or taped(stage, block, arrays)
    )
    kit.raw_gradients(options(freeze_layers=1))
    assert blocks == {"hid_1", "hid_2", "pool", "head"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, {}) for family in ("bert", "roberta", "distilbert", "mpnet", "deberta-v3", "modernbert")),
        ("bert", {"fused_kernels": False}),
        ("bert", {"xla": True}),
    ],
)
def test_gradients_export_and_adapter_are_pefts(options, pairs, tmp_path, family, layout):  # noqa: F811
    folder, export, random = small_classifier(tmp_path / "start", family), tmp_path / "export", np.random.RandomState(0)
    export.mkdir()
    with kit.started(options(model=folder, **pairs, **LORA, **layout)) as (setup, engine):
        trained = kit.gradients_of(engine, kit.micro_batches(setup))
        weights = kit.snapshot(engine)
        engine.assign(
            "weights",
            ((n, weights[n] + np.float32(0.1) * random.randn(*weights[n].shape).astype("f")) for n in trained),
        )
        gradients = kit.gradients_of(engine, kit.micro_batches(setup))
        ours = setup.task.evaluate("validation", engine).outputs
        setup.task.export(export, engine.tensors("weights"))

    merged, tokenizer = load(export)
    inputs = tokenizer(*COLUMNS, padding=True, truncation=True, max_length=64, return_tensors="pt")
    np.testing.assert_allclose(merged(**inputs).logits.detach(), ours, atol=2e-5, rtol=0)
    adapted = peft.PeftModel.from_pretrained(load(folder)[0], export / "adapter", is_trainable=True).eval()
    logits = adapted(**inputs).logits
    np.testing.assert_allclose(logits.detach(), ours, atol=2e-5, rtol=0)
    torch.nn.functional.cross_entropy(logits, TARGETS).backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""): p.grad.numpy()
        for name, p in adapted.named_parameters()
        if p.grad is not None
    }
    kit.assert_close(gradients, expected, relative=2e-4)


@pytest.mark.slow
def test_with_mean_pooling_the_adapter_is_for_the_bare_encoder(options, tmp_path):
    model = kit.as_sentence_encoder(kit.write_small_bert(tmp_path / "start"))
    assert set_up(options(model=model, **LORA)).options.pooling == "first"
    export = Path(pipetune.train(options(model=model, pooling="mean", **LORA))["run_dir"], "model")
    ids = torch.tensor([[2, 6, 9, 11, 3]])
    start = transformers.AutoModel.from_pretrained(model).eval()
    before = start(ids).last_hidden_state.detach()
    adapted = peft.PeftModel.from_pretrained(start, export / "adapter")(ids).last_hidden_state.detach()
    merged = load(export)[0](ids, output_hidden_states=True).hidden_states[-2].detach()
    np.testing.assert_allclose(adapted, merged, atol=1e-5)
    assert (adapted - before).abs().max() > 0.01


def exported_at_once(options, folder):
    folder.mkdir()
    task = set_up(options).task
    task.export(folder, task.initial_weights())
    return folder


def test_an_adapter_names_no_path(options, tmp_path):
    export = exported_at_once(options(**LORA), tmp_path / "export")
    assert Path(options.model).name not in (export / "adapter/adapter_config.json").read_text()


def test_an_adapter_holds_only_what_is_right_on_its_base(options, tmp_path):
    """PEFT would load the rest without a word, and give other logits than the export does."""
    modernbert = kit.write_small_bert(tmp_path / "modernbert", **kit.NEWER_FAMILIES["modernbert"])
    with_one_more_layer = str(exported_at_once(options(pooling="mean"), tmp_path / "mean"))
    cases = [
        ({"model": modernbert}, "SEQ_CLS"),
        ({"model": modernbert, "pooling": "first"}, "FEATURE_EXTRACTION"),
        ({"model": with_one_more_layer, "pooling": "first"}, "FEATURE_EXTRACTION"),
        ({"use_qkv_bias": False}, None),
    ]
    for index, (changes, kind) in enumerate(cases):
        config = exported_at_once(options(**changes, **LORA), tmp_path / str(index)) / "adapter/adapter_config.json"
        assert (json.loads(config.read_text())["task_type"] if config.exists() else None) == kind, changes


@pytest.mark.slow
def test_checkpoints_hold_the_trained_weights_alone_and_resume_exactly(options, tmp_path):
    model = kit.write_small_bert(tmp_path / "start")
    changes = {"model": model, **LORA, "freeze_layers": 1, "dropout": 0.1, "validation.every": 2}
    whole = pipetune.train(options(**changes))["run_dir"]
    run = Path(pipetune.train(options(**changes, stop_after_updates=3))["run_dir"])
    newest = max(run.glob("checkpoints/*"))
    files = {path.stem: set(load_file(path)) for path in newest.glob("*.safetensors")}
    adapters = {
        f"bert.encoder.layer.{layer}.attention.self.{role}.lora_{side}.weight"
        for layer in (1, 2)
        for role in ("query", "value")
        for side in "AB"
    }
    head = {f"{module}.{part}" for module in ("bert.pooler.dense", "classifier") for part in ("weight", "bias")}
    assert files == dict.fromkeys(["trained", "first_moment", "second_moment"], adapters | head)
    with pytest.raises(pipetune.UserError, match="only the weights that were not frozen"):
        set_up(options(pretrained_ckpt_path=str(newest)))
    with pytest.raises(pipetune.UserError, match="only the weights that were not frozen"):
        pipetune.load(newest)
    other_rows = kit.write_rows(tmp_path / "other.csv", kit.made_up_rows(43, seed=5))
    with pytest.raises(pipetune.UserError, match=r"Otherwise start a new run\.$"):  # and not from this checkpoint
        pipetune.train({"resume": run, "data": {"train_file": other_rows}})

    start, name = kit.weights_in(model), "bert.embeddings.LayerNorm.bias"
    save_file({**start, name: start[name] + 1}, f"{model}/model.safetensors")
    with pytest.raises(pipetune.UserError, match=r"frozen weights .* have changed"):
        pipetune.train({"resume": run})
    save_file(start, f"{model}/model.safetensors")
    pipetune.train({"resume": run})
    kit.assert_identical(kit.exported(run), kit.exported(whole))
    card = (run / "model/README.md").read_text()
    assert "| Frozen | the embeddings and 1 block |\n| LoRA | rank 2, alpha 6," in card


def test_too_many_frozen_layers_are_refused(options):
    assert set_up(options(freeze_layers=3)).options.freeze_layers == 3
    for changes, most in (({"freeze_layers": 4}, 3), ({"freeze_layers": 3, **LORA}, 2)):
        with pytest.raises(pipetune.UserError, match=f"--freeze-layers to at most {most}"):
            set_up(options(**changes))
