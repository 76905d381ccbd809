"""T5's lengths follow the data, and whatever is cut is marked."""

import json
from pathlib import Path

import pytest
import transformers
import yaml

import pipetune
from pipetune.backends.cpu import estimates
from pipetune.run.setup import set_up
from tests import kit


def without_limits(folder, rows):
    changes = kit.text_to_text(folder)
    del changes["max_seq_length"], changes["max_target_length"]
    return {**changes, "data.train_file": kit.write_rows(folder / "long.csv", rows)}


def test_long_sources_and_targets_are_trained_on_whole(options, tmp_path):
    rows = [{"source": "the " * 700 + "red", "target": "a " * 150 + "blue"}, {"source": "green", "target": "green"}]
    setup = set_up(options(**without_limits(tmp_path, rows)))
    assert setup.task.collator.sizes(0) == [702 + 152]
    assert setup.config["max_seq_length"] == 2048
    assert setup.config["max_target_length"] == 384


def test_the_default_lengths_are_bounded(options, tmp_path, capsys):
    rows = [{"source": "the " * 3000 + "red", "target": "a " * 2000 + "blue"}, {"source": "green", "target": "green"}]
    changes = without_limits(tmp_path, rows)
    assert set_up(options(**changes)).task.collator.sizes(0) == [2048 + 1024]
    pipetune.train(options(**changes, dry_run=True))
    printed = "".join(capsys.readouterr())
    assert "1 row was cut at 2048 tokens" in printed
    assert "Targets that are cut" in printed


def test_giving_the_chosen_lengths_changes_nothing(options, tmp_path):
    changes = without_limits(tmp_path, [{"source": "red river", "target": "red"}, {"source": "a", "target": "a"}])
    unset = set_up(options(**changes))
    given = set_up(options(**changes, max_seq_length=2048, max_target_length=128, long_texts="head"))
    assert given.config == unset.config
    assert given.workload.max_length == unset.workload.max_length == 512
    assert given.workload.sides == unset.workload.sides


@pytest.mark.slow
def test_a_pretrained_model_reads_past_512_tokens_and_writes_past_128(tmp_path):
    model = kit.write_small_t5(tmp_path / "t5", flan=False)  # whose random weights never end a text
    [row] = pipetune.predict(model, text="the " * 600)
    assert len(row["prediction"].split()) == 512
    assert row["truncated"] is True


@pytest.fixture(scope="module")
def run(module_options):
    """The model answers `red river` to everything, and reads 12 tokens."""
    folder = module_options.folder / "data"
    changes = kit.text_to_text(folder)
    rows = [{"source": row["text"], "target": "red river"} for row in kit.made_up_rows(60, 0)]
    changes["data.train_file"] = kit.write_rows(folder / "train.csv", rows)
    recipe = {"max_seq_length": 12, "num_epochs": 6, "optimizer_opts.learning_rate.max_learning_rate": 0.03}
    return Path(pipetune.train(module_options(**{**changes, **recipe}))["run_dir"])


@pytest.mark.slow
def test_cut_sources_are_marked_by_every_route(run):
    [path] = yaml.safe_load((run / "config.yml").read_text())["data"]["validation_file"]
    sources = [row["source"] for row in kit.read_rows(path)]
    expected = [len(source.split()) >= 12 for source in sources]
    assert any(expected) and not all(expected)
    written = kit.read_rows(run / "predictions/validation.csv")
    assert [row["truncated"].lower() == "true" for row in written] == expected
    assert [row["truncated"] for row in pipetune.predict(run, path)] == expected
    with pipetune.load(run) as loaded:
        assert [row["truncated"] for row in loaded.predict(sources)] == expected
    assert not any("truncated" in row for row in pipetune.predict(run, path, max_seq_length=24))


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_a_text_that_has_not_ended_at_the_limit_is_marked(run, capsys, beams):
    table = [{"source": "blue stone"}]
    assert pipetune.predict(run, table, num_beams=beams, max_target_length=3) == [
        {"id": "0", "prediction": "red river"}
    ]
    cut = [{"id": "0", "prediction": "red", "truncated": True}]
    assert pipetune.predict(run, table, num_beams=beams, max_target_length=1) == cut
    assert "1 generated text was cut at 1 tokens" in capsys.readouterr().err
    with pipetune.load(run, num_beams=beams, max_target_length=1) as loaded:
        assert loaded.predict("blue stone") == cut


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_transformers_writes_a_runs_texts_from_the_saved_folder_alone(options, tmp_path, beams):
    changes = {**kit.text_to_text(tmp_path, flan=True), "max_seq_length": 10, "num_beams": beams}
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (tmp_path / "t5/tokenizer_config.json").write_text(json.dumps(settings))
    run = Path(pipetune.train(options(**changes))["run_dir"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.model_max_length == 10
    sources = [row["source"] for row in kit.read_rows(changes["data.validation_file"])]
    inputs = tokenizer(sources, truncation=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "model")
    theirs = tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    assert [row["prediction"] for row in kit.read_rows(run / "predictions/validation.csv")] == theirs
    assert len(set(theirs)) > 1


def test_the_memory_estimate_counts_the_attention_of_one_long_source(options, tmp_path):
    rows = [{"source": "the " * 2000, "target": "a"}, *[{"source": "green", "target": "green"}] * 40]
    setup = set_up(options(**without_limits(tmp_path, rows), fused_kernels=False))
    attention_bytes = 2 * 2 * 2000**2 * 4  # of the encoder's two blocks, with two heads each
    assert sum(estimates.bytes_per_stage(setup.plan, setup.options, setup.workload)) > attention_bytes
