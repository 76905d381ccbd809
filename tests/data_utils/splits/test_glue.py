"""GLUE from the official files, from a Hub on loopback, and made up."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import pipetune
from pipetune.data_utils.splits.glue import TASKS, load_glue
from tests import kit
from tests.local_hub import LocalHub

KINDS = ("train", "validation", "test")
NO_FILES = {"data.train_file": [], "data.validation_file": []}


@pytest.mark.slow
@kit.needs_shared_data
@pytest.mark.parametrize("name", TASKS)
def test_every_line_of_the_official_files_is_a_row(name):
    dataset = load_glue(name, str(kit.SHARED / "glue"), KINDS)
    assert len(dataset.held_out) == (4 if name == "mnli" else 2)
    for split in (*dataset.phases, *dataset.held_out.values()):
        lines = Path(split.source).read_text("utf-8-sig").replace("\r", "").rstrip("\n").split("\n")
        assert len(split) == len(lines) - (name != "cola" or split.targets is None)
        assert all(column[-1] in lines[-1].split("\t") for column in split.texts)
    assert len(np.unique(dataset.phases[0].targets)) == (len(TASKS[name].names) or 140)


def write_rte(folder, *lines):
    (folder / "RTE").mkdir()
    for stem in ("train", "dev"):
        (folder / "RTE" / f"{stem}.tsv").write_text("\n".join(["index\tsentence1\tsentence2\tlabel", *lines]))
    return str(folder)


def test_stray_quotes_are_text(tmp_path):
    folder = write_rte(tmp_path, '0\t"open\ta\tentailment', '1\tnull\tclosed"\tnot_entailment')
    (train,) = load_glue("rte", folder, ["train"]).phases
    assert (train.texts, train.targets.tolist()) == ([['"open', "null"], ["a", 'closed"']], [0, 1])


@pytest.mark.parametrize(("line", "message"), [("1\ta\tentailment", "3 tab-separated"), ("1\ta\tb\tyes", "'yes'")])
def test_a_broken_line_is_named(tmp_path, line, message):
    with pytest.raises(pipetune.UserError, match=rf"train.tsv, line 3: .*{message}"):
        load_glue("rte", write_rte(tmp_path, "0\ta\tb\tentailment", line), ["train"])


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_generated_rows_fit_every_task(name):
    dataset = load_glue(name, None, KINDS, generated=True)
    assert len(dataset.phases[0].texts) == (1 if name in ("cola", "sst2") else 2)
    assert len(set(dataset.phases[0].targets)) == (len(TASKS[name].names) or 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scores", "submissions"),
    [
        ("mnli", ["accuracy"], {"MNLI-m.tsv", "MNLI-mm.tsv"}),
        ("stsb", ["pearson", "spearman"], {"STS-B.tsv"}),
    ],
)
def test_a_run_scores_and_writes_submissions(options, name, scores, submissions):
    changes = {"glue_task": name, "generated_dataset": True, "do_test": True, "total_num_train_samples": 16}
    results = pipetune.train(options(**NO_FILES, **changes))
    for split in ["validation", *["validation_mismatched"] * (name == "mnli")]:
        assert list(results[split])[: len(scores) + 1] == ["rows", *scores]
    files = list(Path(results["run_dir"], "submission").iterdir())
    assert {path.name for path in files} == submissions
    header, *lines = (line.split("\t") for line in files[0].read_text().splitlines())
    assert (header, [line[0] for line in lines]) == (["index", "prediction"], list(map(str, range(400))))
    assert all(value in TASKS[name].written if name == "mnli" else 0 <= float(value) <= 5 for _, value in lines)


@pytest.mark.slow
@kit.needs_shared_data
@pytest.mark.parametrize("name", TASKS)
def test_evaluate_reads_the_official_files_as_the_run_did(options, tmp_path, name):
    # With unknown words or cut rows, many texts would be alike, and rounding would order them for the ROC curve.
    model = kit.write_small_bert(tmp_path / "model", vocab_size=30522, max_position_embeddings=128)
    changes = {"glue_task": name, "dataset_dir": str(kit.SHARED / "glue"), "total_num_train_samples": 8}
    changes.update(model=model, tokenizer=kit.BERT_TINY)
    results = pipetune.train(options(**NO_FILES, **changes))
    (validation,) = load_glue(name, changes["dataset_dir"], ["validation"]).held_out["validation"].source.split(", ")
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], validation), results["validation"])


@pytest.fixture
def hub(tmp_path):
    """Serves STS-B as the Hub does."""
    table = {"sentence1": ["a", "b", "c"], "sentence2": ["d", "e", "f"], "label": [0.5, 4.25, 2], "idx": [0, 1, 2]}
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(table), content)
    with LocalHub(tmp_path / "cache") as server:
        files = {f"stsb/{split}-00000-of-00001.parquet": content.getvalue() for split in KINDS}
        server.publish("datasets/nyu-mll/glue", files)
        yield server


@pytest.mark.slow
def test_a_download_is_cached(hub, tmp_path):
    script = tmp_path / "load.py"
    script.write_text(
        "from pipetune.data_utils.splits.glue import load_glue\n"
        "print(load_glue('stsb', None, ['train', 'validation']).phases[0].targets.tolist())"
    )
    for environment in (hub.environment(), hub.environment(reachable=False)):
        assert json.loads(kit.run_script(script=script, **environment)[0]) == [0.5, 4.25, 2]
    assert {path.rpartition("/")[2] for path in hub.asked if "stsb" in path} == {
        "train-00000-of-00001.parquet",
        "validation-00000-of-00001.parquet",
    }


@pytest.mark.slow
@pytest.mark.parametrize("answers", [True, False])
def test_a_failed_download_names_the_way_out(options, hub, tmp_path, answers):
    environment = hub.environment(reachable=answers)
    _, errors = kit.finished(kit.start_script(*options.flags(**NO_FILES), **environment), status=2, timeout=60)
    assert "--dataset-dir" in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_compile_only_needs_no_weights_and_no_data_and_writes_nothing(options, hub, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text(json.dumps(kit.SMALL_BERT))
    changes = {"model": str(tmp_path / "bare"), "output_dir": str(tmp_path / "runs"), "enable_wandb": True, "xla": True}
    flags = options.flags(**NO_FILES, **changes, **kit.exact(2), compile_only=True)
    output, errors = kit.run_script(*flags, **hub.environment())
    assert "Compiled every graph" in output
    assert "cpu:1" in output
    assert (errors, hub.asked, (tmp_path / "runs").exists()) == ("", [], False)
