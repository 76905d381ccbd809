"""mT5 against transformers, and when it becomes the default. Its weights are random, and its vocabulary made up."""

import json
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune.options.training import DEFAULT_T5, MULTILINGUAL_T5
from pipetune.run.setup import set_up
from pipetune.tasks.text_to_text import default_model
from tests import kit

SENTENCES = {
    "en": ["Where is the parcel that I ordered last week?", "I cannot log in to my account since this morning."],
    "de": ["Wo ist das Paket, das ich letzte Woche bestellt habe?", "Ich kann mich seit heute früh nicht anmelden."],
    "es": ["¿Dónde está el paquete que pedí la semana pasada?", "No puedo entrar en mi cuenta desde esta mañana."],
    "zh": ["我上周订的包裹在哪里", "今天早上开始我就无法登录账户"],
    "nl": ["waar is mijn pakketje gebleven", "ik kan niet meer inloggen"],
    "keywords": ["lego ninjago", "matcha latte kit"],
}


def pairs(folder, source, target):
    rows = [{"source": a, "target": b} for a, b in zip(SENTENCES[source], SENTENCES[target])]
    path = kit.write_rows(folder / "pairs.csv", rows)
    return {"task": "text_to_text", "data.train_file": path, "data.validation_file": path}


def write_mt5(folder, has_own_head=True):
    characters = sorted(set("".join(chain(*SENTENCES.values()))) - {" "})
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *characters]]
    transformers.T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    sizes = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    torch.manual_seed(0)
    model = transformers.MT5ForConditionalGeneration(transformers.MT5Config(vocab_size=len(pieces), **sizes))
    if has_own_head:  # as the published ones have
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    model.save_pretrained(folder)
    return str(folder)


def load(folder):
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert isinstance(model, transformers.MT5ForConditionalGeneration) and not any(report.values()), report
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("has_own_head", [True, False])
def test_gradients_and_the_export_match_transformers(options, tmp_path, has_own_head):
    changes = {**pairs(tmp_path, "es", "zh"), "model": write_mt5(tmp_path / "mt5", has_own_head)}
    model, tokenizer = load(changes["model"])
    inputs = tokenizer(SENTENCES["es"], text_target=SENTENCES["zh"], padding=True, return_tensors="pt")
    labels = inputs.pop("labels")
    loss = model(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss
    loss.backward()
    with kit.started(options(**changes, **{"global_batch.size": 2})) as (setup, engine):
        gradients = engine.gradients(kit.micro_batches(setup))
    expected = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    assert ("lm_head.weight" in expected) == has_own_head
    kit.assert_close(gradients.by_weight, expected, relative=2e-4)
    assert gradients.loss == pytest.approx(loss.item(), rel=1e-5)

    recipe = {"num_epochs": 40, "validation.every": "end", "optimizer_opts.learning_rate.max_learning_rate": 0.03}
    run = Path(pipetune.train(options(**changes, **recipe, max_target_length=20))["run_dir"])
    exported, tokenizer = load(run / "model")
    theirs = tokenizer.batch_decode(exported.generate(**inputs), skip_special_tokens=True)
    assert [row["prediction"] for row in pipetune.predict(run, text=SENTENCES["es"])] == theirs == SENTENCES["zh"]
    assert json.loads((run / "model/config.json").read_text())["architectures"] == [type(exported).__name__]
    assert not np.array_equal(exported.shared.weight.detach(), model.shared.weight.detach())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "is_multilingual"),
    [
        *((*pair.split(), True) for pair in ("zh en", "en es", "de zh", "en nl", "nl en")),
        *((*pair.split(), False) for pair in ("en de", "en keywords", "keywords en")),
    ],
)
def test_the_default_follows_the_languages(tmp_path, monkeypatch, source, target, is_multilingual):
    mt5 = write_mt5(tmp_path / "mt5")
    monkeypatch.setattr(default_model, "MULTILINGUAL_T5", mt5)
    chosen = set_up(pipetune.load_options(**pairs(tmp_path, source, target))).options.model
    assert chosen.partition("@")[0] == (mt5 if is_multilingual else DEFAULT_T5)


def test_a_named_model_stays_and_the_warnings_name_another(tmp_path, capsys):
    pipetune.train({**pairs(tmp_path, "zh", "es"), "model": DEFAULT_T5, "dry_run": True})
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.endswith(f"such as {MULTILINGUAL_T5}")]
    assert len(warnings) == 2 and "unknown to" in warnings[0] and "cannot write" in warnings[1]


def test_the_usual_model_stays_if_the_multilingual_one_cannot_be_had(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(default_model, "MULTILINGUAL_T5", str(tmp_path / "absent"))
    pipetune.train({**pairs(tmp_path, "zh", "en"), "dry_run": True})
    output = capsys.readouterr().out
    assert "(it looks like 'zh'), but it stays" in output and f"is unknown to {DEFAULT_T5}" in output


@pytest.mark.slow
@pytest.mark.parametrize("loader", [transformers.AutoModel, transformers.AutoModelForSeq2SeqLM])
def test_a_head_that_was_lost_in_converting_gets_a_warning(tmp_path, capsys, loader):
    folder = write_mt5(tmp_path / "mt5")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "converted")
    loader.from_pretrained(folder).save_pretrained(tmp_path / "converted")
    pipetune.train(
        {**pairs(tmp_path, "es", "zh"), "model": tmp_path / "converted", "num_epochs": 1, "run_dir": tmp_path / "run"}
    )
    assert ("has no lm_head.weight" in capsys.readouterr().out) == (loader is transformers.AutoModel)
