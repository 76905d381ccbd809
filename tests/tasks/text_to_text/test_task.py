"""T5 against transformers, and whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pipetune
from pipetune import cli
from pipetune.run.setup import set_up
from tests import kit

PREFIX = "translate English to German:"
SENTENCES = [
    ("Two dogs run across a snowy field.", "Zwei Hunde rennen über ein verschneites Feld."),
    ("Thanks!", "Danke!"),
    ("An old man in a green coat is selling flowers beside the station. " * 3, "Ein alter Mann verkauft Blumen."),
]


def load(folder):
    model, report = transformers.T5ForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def padded(texts, filler):
    """The small T5's ids"""
    rows = [torch.tensor([*(kit.WORDS.index(word) + 3 for word in text.split()), 1]) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_logits_and_greedy_output_of_real_models(options, tmp_path, name):
    path = kit.write_rows(tmp_path / "rows.csv", [{"source": a.strip(), "target": b} for a, b in SENTENCES])
    changes = {"task": "text_to_text", "model": name, "precision": "float32", "prefix": PREFIX, "max_target_length": 20}
    with kit.started(options(**changes, **{"data.train_file": path, "data.validation_file": path})) as (setup, engine):
        outputs = list(engine.predict(batch for share in kit.micro_batches(setup) for batch in share))
        written = setup.task.evaluate("validation", engine).outputs.texts
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    for row, (source, target) in enumerate(SENTENCES):
        inputs = tokenizer(f"{PREFIX} {source.strip()}", text_target=target, return_tensors="pt")
        ours = np.concatenate([by_name["logits"][batch.examples == row] for batch, by_name in outputs])
        np.testing.assert_allclose(ours, model(**inputs).logits[0].detach(), atol=1e-3, rtol=0)
        assert written[row] == tokenizer.decode(
            model.generate(inputs.input_ids, max_new_tokens=20)[0], skip_special_tokens=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("flan", [False, True])
def test_gradients_match_transformers_on_every_layout(options, tmp_path, flan):
    changes = kit.text_to_text(tmp_path, flan=flan)
    rows = [kit.read_rows(changes["data.train_file"])[row] for row in set_up(options(**changes)).order.examples(0)]
    model, sources = load(changes["model"]), padded([row["source"] for row in rows], 0)
    loss = model(sources, sources > 0, labels=padded([row["target"] for row in rows], -100)).loss
    loss.backward()
    expected = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    staged = {**kit.exact([["emb", "enc"], ["enc", "dec"], ["dec", "head"]], replicas=2), "enable_recomputation": True}
    static = {**kit.exact(3, micro_batch_size=2), "xla": not flan}
    for layout in ({**kit.exact(1), "packing": False}, kit.exact(1), staged, {**staged, "packing": False}, static):
        with kit.started(options(**changes, **layout)) as (setup, engine):
            gradients = engine.gradients(kit.micro_batches(setup))
        kit.assert_close(gradients.by_weight, expected, relative=2e-4)
        assert gradients.loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.fixture(scope="module", params=[False, True], ids=["t5", "flan"])
def trained(request, module_options):
    def evaluator(sources, predictions, references):
        return {
            "first_word": np.mean(
                [said.split()[:1] == source.split()[:1] for source, said in zip(sources, predictions)]
            )
        }

    changes = kit.text_to_text(module_options.folder / str(request.param), flan=request.param, training_rows=601)
    recipe = {
        "num_epochs": 7,
        "global_batch.size": 16,
        "validation.every": 50,
        "optimizer_opts.learning_rate.max_learning_rate": 0.01,
    }
    results = pipetune.train(module_options(**changes, **recipe), evaluator=evaluator)
    return results, Path(results["run_dir"]), changes["data.validation_file"]


@pytest.mark.slow
def test_a_run_learns_by_the_users_own_measure(trained):
    results, run, path = trained
    said = [row["prediction"] for row in kit.read_rows(run / "predictions/validation.csv")]
    assert list(results["validation"])[:2] == ["rows", "first_word"]
    assert (
        results.get("in_sample", results)["validation"]["first_word"]
        == max(r.get("val_first_word", 0) for r in kit.read_records(run))
        > 0.6
    )
    assert said[0] in (run / "report.html").read_text().partition("Samples")[2]
    assert [row["prediction"] for row in pipetune.predict(run, path)] == said
    assert pipetune.evaluate(run, path)["exact_match"] == results.get("in_sample", results)["validation"]["exact_match"]


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_the_export_generates_the_same_in_transformers(trained, beams):
    _, run, path = trained
    texts = [row["source"] for row in kit.read_rows(path)] + [row["text"][4:] for row in kit.made_up_rows(30, 9)[::3]]
    sources = padded(texts, 0)
    theirs = load(run / "model").generate(sources, attention_mask=sources > 0, num_beams=beams, max_new_tokens=4)
    expected = [" ".join(kit.WORDS[token - 3] for token in row if token > 2) for row in theirs.tolist()]
    ours = pipetune.predict(run, text=texts, num_beams=beams, max_target_length=4)
    assert [row["prediction"] for row in ours] == expected


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_transformers_generates_with_the_runs_length_and_beams(options, tmp_path, beams):
    """The model has hardly learnt to stop, so it goes on past the 20 tokens that are transformers' default."""
    changes = {**kit.text_to_text(tmp_path), "max_target_length": 30, "num_beams": beams, "total_num_train_samples": 8}
    run = Path(pipetune.train(options(**changes))["run_dir"])
    sources = padded([row["source"] for row in kit.read_rows(changes["data.validation_file"])], 0)
    theirs = load(run / "model").generate(sources, attention_mask=sources > 0)
    words = ["<pad>", "</s>", "<unk>", *kit.WORDS]
    texts = [" ".join(words[token] for token in row[1:]).partition("</s>")[0].strip() for row in theirs.tolist()]
    assert [row["prediction"] for row in kit.read_rows(run / "predictions/validation.csv")] == texts
    assert max(len(text.split()) for text in texts) == 30


def test_an_own_head_is_found_although_the_config_says_tied(options, tmp_path):
    changes = kit.text_to_text(tmp_path, flan=True)
    config = json.loads((tmp_path / "t5/config.json").read_text())
    (tmp_path / "t5/config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    assert "lm_head.weight" in dict(set_up(options(**changes)).task.initial_weights())


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ("--precision float16", 2, "mixed_bfloat16"),
        ("--precision mixed_float16 --backend ipu", 2, "exceed float16's range"),
        ("--backend ipu --pipeline.stages 3", 0, "float32"),
        ("--backend ipu --pipeline.stages 3 --pipeline.device-mapping 0 1 2", 2, "share shared.weight"),
        ("--task classification", 2, "--task text_to_text"),
        ("--dry-run no --compile-only", 0, "Compiled every graph"),
    ],
)
def test_checks(options, tmp_path, capsys, flags, status, text):
    assert cli.main(["train", *options.flags(**kit.text_to_text(tmp_path)), "--dry-run", *flags.split()]) == status
    assert text in "".join(capsys.readouterr())


@kit.needs_shared_data
@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_greedy_output_on_100_sentences_of_multi30k(name):
    sources = (kit.SHARED / "translation/multi30k/val.en").read_text().splitlines()[:100]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer([f"{PREFIX} {source}" for source in sources], padding=True, return_tensors="pt")
    expected = tokenizer.batch_decode(load(name).generate(**inputs, max_new_tokens=48), skip_special_tokens=True)
    ours = pipetune.predict(name, text=sources, prefix=PREFIX, max_target_length=48)
    assert [row["prediction"] for row in ours] == [text.strip() for text in expected]
