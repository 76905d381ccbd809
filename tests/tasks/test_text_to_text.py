"""T5 against transformers, its files, and whole runs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
import transformers

import pipetune
from pipetune import cli
from pipetune.data_utils.text_pairs import load_text_pairs
from pipetune.model.t5_spec import bucket_of
from pipetune.run.setup import set_up
from pipetune.tasks.text_to_text import metrics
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


def test_buckets():
    offsets = np.array([-200, -50, -20, -7, 0, 1, 20, 200])
    assert bucket_of(offsets, 32, 128, looks_ahead=True).tolist() == [15, 13, 10, 7, 0, 17, 26, 31]
    assert bucket_of(offsets, 32, 128, looks_ahead=False).tolist() == [31, 24, 17, 7, 0, 0, 0, 0]
    for looks_ahead in (True, False):
        theirs = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket(
            torch.arange(-130, 130), looks_ahead
        )
        assert bucket_of(np.arange(-130, 130), 32, 128, looks_ahead=looks_ahead).tolist() == theirs.tolist()


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_logits_and_greedy_output_of_real_models(options, tmp_path, name):
    path = kit.write_rows(tmp_path / "rows.csv", [{"source": a.strip(), "target": b} for a, b in SENTENCES])
    changes = {"task": "text_to_text", "model": name, "prefix": PREFIX, "max_target_length": 20}
    with kit.started(options(**changes, **{"data.train_file": path, "data.validation_file": path})) as (setup, engine):
        outputs = list(engine.predict(batch for share in kit.shares(setup) for batch in share))
        written = setup.task.score("validation", engine, setup.plan.batching).outputs
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    for row, (source, target) in enumerate(SENTENCES):
        inputs = tokenizer(f"{PREFIX} {source.strip()}", text_target=target, return_tensors="pt")
        ours = np.concatenate([logits[batch.examples == row] for batch, logits in outputs])
        np.testing.assert_allclose(ours, model(**inputs).logits[0].detach(), atol=1e-3, rtol=0)
        assert written[row] == tokenizer.decode(
            model.generate(inputs.input_ids, max_new_tokens=20)[0], skip_special_tokens=True
        )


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
            kit.assert_close(kit.gradients_of(engine, kit.shares(setup)), expected, relative=2e-4)
            assert engine._step_outfeed.dequeue()["loss"].sum() == pytest.approx(loss.item(), rel=1e-5)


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


def test_a_run_learns_by_the_users_own_measure(trained):
    results, run, path = trained
    said = [row["prediction"] for row in kit.read_rows(run / "predictions/validation.csv")]
    assert list(results["validation"])[:2] == ["rows", "first_word"]
    assert results["validation"]["first_word"] == max(r.get("val_first_word", 0) for r in kit.read_records(run)) > 0.6
    assert said[0] in (run / "report.html").read_text().partition("Samples")[2]
    assert [row["prediction"] for row in pipetune.predict(run, path)] == said
    assert pipetune.evaluate(run, path)["exact_match"] == results["validation"]["exact_match"]


@pytest.mark.parametrize("beams", [1, 3])
def test_the_export_generates_the_same_in_transformers(trained, beams):
    _, run, path = trained
    texts = [row["source"] for row in kit.read_rows(path)] + [row["text"][4:] for row in kit.made_up_rows(30, 9)[::3]]
    sources = padded(texts, 0)
    theirs = load(run / "model").generate(sources, attention_mask=sources > 0, num_beams=beams, max_new_tokens=4)
    expected = [" ".join(kit.WORDS[token - 3] for token in row if token > 2) for row in theirs.tolist()]
    ours = pipetune.predict(run, text=texts, num_beams=beams, max_target_length=4)
    assert [row["prediction"] for row in ours] == expected


def test_bleu_is_sacrebleus_corpus_score():
    said, meant = (
        ["The cat sat on a mat.", "", "Hello,  world"],
        ["The cat sat on the mat today.", "No.", "Hello, world"],
    )
    expected = {"bleu": sacrebleu.corpus_bleu(said, [meant]).score, "exact_match": 1 / 3}
    assert metrics.score(metrics.row_statistics(said, meant)) == pytest.approx(expected)


def test_an_own_head_is_found_although_the_config_says_tied(options, tmp_path):
    changes = kit.text_to_text(tmp_path, flan=True)
    config = json.loads((tmp_path / "t5/config.json").read_text())
    (tmp_path / "t5/config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    assert "lm_head.weight" in dict(set_up(options(**changes)).task.starting_weights())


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


def read(tmp_path, files, **options):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    named = {name: str(tmp_path / value) if value in files else value for name, value in options.items()}
    return load_text_pairs(pipetune.load_options(**named, do_validation=False)).phases[0].texts


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", 'source,target\n"One, two",Eins\nNA,null\n', {}),
        ("a.csv", "id;Text;Summary\r\n1;One, two;Eins\r\n2;NA;null\r\n3;No target;\r\n", {}),
        ("train.json", '{"text": "One, two", "label": "Eins"}\n{"text": "NA", "label": "null"}\n', {}),
        ("a.txt", "de\ten\nEins\tOne, two\nnull\tNA\n", {"data.source_column": "en", "data.target_column": "de"}),
    ],
)
def test_tables(tmp_path, name, text, columns):
    assert read(tmp_path, {name: text}, **{"data.train_file": name}, **columns) == [
        ["One, two", "NA"],
        ["Eins", "null"],
    ]


def test_lines_stay_aligned(tmp_path):
    pair = {"data.train_file": "a.en", "train_target_file": "a.de"}
    files = {"a.en": '\ufeff"One, two\r\n\r\nThree\r\nFour\u2028five', "a.de": "Eins\tzwei\nLeer\nDrei\nVier\n\n\n"}
    assert read(tmp_path, files, **pair) == [['"One, two', "Three", "Four\u2028five"], ["Eins\tzwei", "Drei", "Vier"]]
    with pytest.raises(pipetune.UserError, match=r"a\.de goes on at line 3, but .*a\.en has ended"):
        read(tmp_path, {"a.en": "a\nb\n", "a.de": "a\nb\nc\n"}, **pair)
    with pytest.raises(pipetune.UserError, match="--train-target-file"):
        read(tmp_path, files, **{"data.train_file": "a.en"})


@kit.needs_shared_data
@pytest.mark.skipif("PIPETUNE_LONG_TESTS" not in os.environ, reason="takes a minute; set PIPETUNE_LONG_TESTS=1")
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_greedy_output_on_100_sentences_of_multi30k(name):
    sources = (kit.SHARED / "translation/multi30k/val.en").read_text().splitlines()[:100]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer([f"{PREFIX} {source}" for source in sources], padding=True, return_tensors="pt")
    expected = tokenizer.batch_decode(load(name).generate(**inputs, max_new_tokens=48), skip_special_tokens=True)
    ours = pipetune.predict(name, text=sources, prefix=PREFIX, max_target_length=48)
    assert [row["prediction"] for row in ours] == [text.strip() for text in expected]
