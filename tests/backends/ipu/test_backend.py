"""The real entry script on the IPU back end, against the cpu back end that HOST_PYTHON runs.

With the stand-in on PYTHONPATH these run on the CPU. With a Poplar SDK they run on its IPUs, or on its emulator under
TF_POPLAR_FLAGS=--use_ipu_model; those that read the stand-in's log then skip.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pipetune.backends.ipu.sdk import sdk_is_installed
from tests import kit, pairs

pytestmark = [pytest.mark.ipu, pytest.mark.skipif(not sdk_is_installed(), reason="needs a Poplar SDK or the stand-in")]

# 6 updates in executions of 4, so that two updates only pad the last one.
ON_IPU = {"backend": "ipu", "precision": "float32", "global_batches_per_log": 4}
ENTRY = kit.ROOT / "run_seq_classification.py"
CEDR_RANKERS = "cedr_knrm", "cedr_pacrr", "cedr_drmm"
RECIPES = {
    "SGD": {**kit.PLAIN_SGD, "optimizer_opts.learning_rate.schedule_name": "constant"},
    "AdamW": {"optimizer_opts.weight_decay_rate": 0.3, "optimizer_opts.learning_rate.head_learning_rate": 0.006},
    "LAMB": {"optimizer_opts.name": "LAMB", "optimizer_opts.max_grad_norm": 0.1},
}


class Runner:
    def __init__(self, options):
        self.options, self.log = options, options.folder / "events.jsonl"
        self.environment = {"POPLAR_STANDIN_LOG": str(self.log), "XDG_CACHE_HOME": str(options.folder / "cache")}
        self.environment["HF_HOME"] = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")

    def flags(self, name, **changes):
        return self.options.flags(**changes, run_dir=str(self.options.folder / name))

    def script(self, *flags, status=0, script=ENTRY, sends_gradients=False):
        output = "".join(kit.run_script(*flags, status=status, script=script, **self.environment))
        # Whatever a test is about, each weight is updated where it lives. An outfeed of all gradients gathers them.
        if self.log.exists() and not sends_gradients:
            assert [crossing for event in self.events("placement") for crossing in event["crossings"]] == []
        return output

    def ipu(self, name="ipu", **changes):
        self.output = self.script(*self.flags(name, **{**ON_IPU, **changes}))
        return self.options.folder / name

    def host_script(self, *flags, script=ENTRY):
        if "HOST_PYTHON" not in os.environ:
            pytest.skip("HOST_PYTHON must name the Python of an environment with the cpu back end")
        command = [os.environ["HOST_PYTHON"], str(script), *flags]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(kit.ROOT)}, check=True)

    def host(self, name="host", **changes):
        if not (self.options.folder / name).exists():
            self.host_script(*self.flags(name, **changes))
        return self.options.folder / name

    def events(self, kind):
        if not self.log.exists():
            pytest.skip("reads the stand-in's log")
        return [event for event in map(json.loads, self.log.read_text().splitlines()) if event["event"] == kind]


@pytest.fixture
def run(options):
    return Runner(options)


@pytest.fixture(scope="module")
def shared_run(module_options):
    return Runner(module_options)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def assert_same_training(folder, expected, start):
    kit.assert_close(*kit.without_noise(kit.changes(folder, start), kit.changes(expected, start)), relative=1e-3)
    assert results(folder)["train"]["updates"] == results(expected)["train"]["updates"]
    assert results(folder)["validation"]["rows"] == results(expected)["validation"]["rows"]


@pytest.mark.parametrize(
    ("optimizer", "stages", "replicas", "schedule"),
    [
        ("SGD", 1, 1, None),
        ("SGD", 1, 2, None),
        ("SGD", 3, 1, "1f1b"),
        ("SGD", 3, 2, None),
        ("AdamW", 3, 2, "sequential"),
        ("LAMB", 3, 1, None),
    ],
)
def test_training_matches_the_host(run, shared_run, optimizer, stages, replicas, schedule):
    recipe = RECIPES[optimizer]
    layout = {"pipeline.stages": stages, "global_batch.replicas": replicas, "pipeline.schedule": schedule}
    layout["embedding_serialization_factor"] = 3 if stages > 1 else None  # pieces of the word table
    ours, expected = run.ipu(**recipe, **layout), shared_run.host(optimizer, **recipe)
    assert_same_training(ours, expected, run.options())
    assert results(ours)["validation"]["loss"] == pytest.approx(results(expected)["validation"]["loss"], rel=1e-3)

    logged, each = kit.read_records(ours)[0], kit.read_records(expected)[:4]
    assert logged["loss"] == pytest.approx(sum(record["loss"] for record in each) / 4, rel=1e-3)
    assert logged["accuracy"] == sum(record["accuracy"] for record in each) / 4
    assert [logged[n] for n in ("learning_rate", "grad_norm")] == pytest.approx(
        [each[-1][n] for n in ("learning_rate", "grad_norm")], rel=1e-3
    )
    for moment in Path(expected).glob("checkpoints/update-00000006/*_moment.safetensors"):
        kit.assert_close(
            *(kit.load_file(str(f / moment.relative_to(expected))) for f in (ours, expected)), relative=1e-3
        )


@pytest.mark.parametrize("task", ["vanilla_bert", *CEDR_RANKERS, "t5"])
def test_the_other_tasks_match_the_host(run, tmp_path, task):
    changes = kit.text_to_text(tmp_path / "data") if task == "t5" else kit.ranking(tmp_path / "data", task)
    changes.update(RECIPES["SGD"], stop_after_updates=2)
    changes["optimizer_opts.learning_rate.max_learning_rate"] = 0.02 if task == "t5" else 0.1
    ours, expected = run.ipu(**changes, **{"pipeline.stages": 3}), run.host(**changes)
    assert_same_training(ours, expected, run.options(**changes))
    assert results(ours)["validation"] == results(expected)["validation"]


@pytest.mark.parametrize(
    ("task", "stages", "replicas"), [("classification", 3, 2), ("cedr_pacrr", 1, 1), ("t5", 3, 1), ("tagging", 3, 2)]
)
def test_gradients_match_the_cpus(run, tmp_path, task, stages, replicas):
    """The tagging task has frozen weights and a head with two outputs, which are compared too."""
    changes = {}
    if task in ("cedr_pacrr", "t5"):
        changes = kit.text_to_text(tmp_path / "data") if task == "t5" else kit.ranking(tmp_path / "data", task)
    on_ipu = {**changes, **ON_IPU, "pipeline.stages": stages, "global_batch.replicas": replicas}
    script, ours, expected = Path(__file__).with_name("save_gradients.py"), tmp_path / "ipu.npz", tmp_path / "cpu.npz"
    run.script(json.dumps(run.options.values(**on_ipu)), str(ours), task, script=script, sends_gradients=True)
    run.host_script(json.dumps(run.options.values(**changes)), str(expected), task, script=script)
    kit.assert_close(*kit.without_noise(dict(np.load(ours)), dict(np.load(expected))), relative=2e-4)


@pytest.mark.parametrize(("kind", "stages"), [({"negatives": 1}, 3), ({"scored": True}, 1)])
def test_an_embedder_trains_as_on_the_cpu_with_each_update_in_one_micro_batch(run, tmp_path, kind, stages):
    changes = {**pairs.embedding(tmp_path / "data", **kind), **RECIPES["SGD"], "dimensions": [8]}
    changes["optimizer_opts.learning_rate.max_learning_rate"] = 0.0005  # these gradients have a norm of hundreds
    ours, expected = run.ipu(**changes, **{"pipeline.stages": stages}), run.host(**changes)
    start = kit.weights_in(run.options.model)
    moved = [
        {name: value - start[f"bert.{name}"] for name, value in kit.exported(each).items()} for each in (ours, expected)
    ]
    kit.assert_close(*moved, relative=2e-3)
    kit.assert_same_scores(results(ours)["untrained"], results(expected)["untrained"])


@pytest.mark.parametrize("task", [kit.tagging, kit.answering])
def test_a_head_that_reads_every_token_trains_as_on_the_cpu(run, tmp_path, task):
    changes = {**task(tmp_path / "data"), **RECIPES["SGD"]}
    ours, expected = run.ipu(**changes, **{"pipeline.stages": 3}), run.host(**changes)
    weights = kit.exported(ours), kit.exported(expected)
    kit.assert_close(*(kit.without_shifts(*weights) if task is kit.answering else weights))
    scores = [json.loads((folder / "results.json").read_text())["validation"] for folder in (ours, expected)]
    kit.assert_same_scores(*scores)
    names = {name for name in kit.read_records(expected)[0] if "positions" in name}
    assert names <= set(kit.read_records(ours)[0])


@pytest.mark.parametrize(
    ("family", "part"), [("mpnet", {"lora.rank": 2}), ("deberta-v3", {}), ("modernbert", {"freeze_layers": 2})]
)
def test_newer_families_and_partial_training_match_the_host(run, tmp_path, family, part):
    model = kit.write_small_bert(tmp_path / family, **kit.NEWER_FAMILIES[family])
    changes = {**RECIPES["SGD"], **part, "model": model, "stop_after_updates": 2}
    changes["optimizer_opts.learning_rate.max_learning_rate"] = 0.1
    ours, expected = run.ipu(**changes, **{"pipeline.stages": 3}), run.host(**changes)
    start = kit.weights_in(model)
    moved = [{n: value - start[n] for n, value in kit.exported(own).items() if n in start} for own in (ours, expected)]
    kit.assert_close(*moved, relative=2e-3)


def test_a_head_is_fitted_in_the_sdks_python_as_in_the_hosts(run):
    """The fit runs on the cpu back end, which under Python 3.8 is plain NumPy."""
    changes = {**RECIPES["SGD"], "head_start": "probe", "stop_after_updates": 2}
    kit.assert_close(kit.exported(run.ipu(**changes)), kit.exported(run.host(**changes)), relative=1e-3)


@pytest.mark.parametrize("xla", [False, True])
def test_a_run_moves_from_the_host_to_the_ipu_and_back(run, shared_run, xla):
    folder = run.host("moving", **RECIPES["AdamW"], xla=xla, stop_after_updates=2)
    resume = ["--resume", str(folder), "--precision", "float32"]
    run.script(*resume, "--backend", "ipu", "--pipeline.stages", "2", "--stop-after-updates", "5")
    run.host_script(*resume, "--backend", "cpu", "--xla", str(xla))
    assert_same_training(folder, shared_run.host("AdamW", **RECIPES["AdamW"]), run.options())


def test_compile_only_fills_the_cache_with_the_real_runs_graphs(run):
    changes = {"pipeline.stages": 3, "validation.every": 4, "data.test_file": run.options.files["validation_file"]}
    changes.update(precision="auto", dropout=0.1)
    assert not run.ipu("compiled", **changes, compile_only=True, enable_wandb=True).exists()
    assert "loss" not in run.output
    compiled = run.events("compilation")
    assert [event["cached"] for event in compiled] == [False, False]

    folder = run.ipu(**changes)
    again = run.events("compilation")[2:]  # two validations and a test share one
    assert [(event["hash"], event["cached"]) for event in again] == [(event["hash"], True) for event in compiled]
    assert "float16" in run.output
    assert kit.read_records(folder)[0]["loss_scale"] == 1024
    assert (results(folder)["train"]["skipped_updates"], results(folder)["test"]["rows"]) == (0, 23)


def test_an_overflow_shows_and_changes_nothing(run):
    changes = {**ON_IPU, "precision": "float16", "optimizer_opts.loss_scaling": 1e9, "checkpoint.every_updates": 4}
    assert "has not been finite" in run.script(*run.flags("ipu", **changes), status=1)
    saved = run.options.folder / "ipu/checkpoints/update-00000004"
    start = kit.weights_in(run.options.model)
    kit.assert_identical(
        {n: kit.weights_in(saved)[n] for n in start}, {n: v.astype("float16") for n, v in start.items()}
    )


LABELS = {"regression": (0.5, 1.25, 3.5), "multi_label": ('["a"]', '["a", "b"]', '["c"]')}
SOFT_TARGETS = "[0.7, 0.3, 0]", "[0.1, 0.8, 0.1]", "[0, 0.4, 0.6]"


def files_with(labels, folder):
    return {
        f"data.{name}_file": kit.write_rows(folder / f"{name}.csv", kit.made_up_rows(23, seed, labels))
        for seed, name in enumerate(["train", "validation"])
    }


@pytest.mark.parametrize("labels", [*LABELS.values(), SOFT_TARGETS], ids=[*LABELS, "soft_targets"])
def test_the_other_losses_match_the_host(run, tmp_path, labels):
    # Thresholds move the saved head in steps, so rounding could put the two runs a whole step apart.
    changes = {**files_with(labels, tmp_path), **RECIPES["SGD"], "data.calibrate": False}
    ours, expected = run.ipu(**changes, **{"pipeline.stages": 2}), run.host(**changes)
    start = run.options(**changes)
    kit.assert_close(kit.changes(ours, start), kit.changes(expected, start), relative=1e-3)
    assert results(ours)["validation"]["loss"] == pytest.approx(results(expected)["validation"]["loss"], rel=1e-3)


def assert_same_values(ours, expected):
    """Of JSON or of a table's cells. Numbers may differ by rounding, and nothing else may."""
    if isinstance(expected, (dict, list)):
        assert len(ours) == len(expected) > 0
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_values(ours[key], expected[key])
    elif ours != expected:
        assert float(ours) == pytest.approx(float(expected), abs=2e-4)


def cells(path):
    return [re.split(r"[,\s]", line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("task", ["classes", "windows", *LABELS, "vanilla_bert", *CEDR_RANKERS, "t5"])
def test_validation_predict_and_evaluate_match_the_host(run, tmp_path, task):
    """With the same weights: validation through three stages on two replicas, and the other two as `auto` has them."""
    changes = {"max_seq_length": 8, "long_texts": "windows"} if task == "windows" else {}
    if task in LABELS:
        changes = files_with(LABELS[task], tmp_path)
    elif task not in ("classes", "windows"):
        changes = kit.text_to_text(tmp_path / "data") if task == "t5" else kit.ranking(tmp_path / "data", task)
    values = run.options.values(**changes)
    labelled = {"input": values.get("valid_run") or values["data.validation_file"]}
    labelled.update({name: values[name] for name in ("datafiles", "qrels") if name in values})
    layout = {**ON_IPU, "pipeline.stages": 3, "global_batch.replicas": 2}

    host, ipu, script = tmp_path / "host", tmp_path / "ipu", Path(__file__).with_name("apply_model.py")
    job = {"model": str(host / "model"), **labelled, "precision": "float32"}
    run.host_script(json.dumps([{**values, "run_dir": str(host)}, {**job, "backend": "cpu"}]), script=script)
    again = {**values, **layout, "model": job["model"], "do_training": False, "run_dir": str(ipu)}
    run.script(json.dumps([again, {**job, "backend": "ipu"}]), script=script)

    assert [event["kind"] for event in run.events("compilation")] == ([] if task == "t5" else ["predict"] * 3)
    assert_same_values(results(ipu)["validation"], kit.saved_models_scores(results(host), "validation"))
    (written,) = (path.relative_to(host) for path in host.glob("predictions/validation.*"))
    assert_same_values(cells(ipu / written), cells(host / written))
    assert_same_values(*(json.loads((folder / "applied.json").read_text()) for folder in (ipu, host)))


def test_graphcores_config_runs_unchanged_and_auto_picks_the_ipu(run, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(kit.graphcore_config(tmp_path)))
    flags = "--generated-dataset true --total-num-train-samples 30 --max-seq-length 16"
    output = run.script("--config", str(tmp_path / "tiny.json"), *flags.split())
    assert "Layout: ipu, 3 stages" in output
    assert " samples/sec" in output


@kit.needs_shared_data
def test_mrpc_validation_scores_408_rows(run):
    glue = {"data.train_file": [], "data.validation_file": [], "dataset_dir": str(kit.SHARED / "glue")}
    folder = run.ipu(**glue, do_training=False, **{"pipeline.stages": 3, "global_batch.replicas": 2})
    assert results(folder)["validation"]["rows"] == len(kit.read_rows(folder / "predictions/validation.csv")) == 408


def test_two_popdist_instances_match_the_host(run, shared_run, tmp_path):
    pytest.importorskip("poplar_standin", reason="a real launch needs poprun")
    (tmp_path / "exchange").mkdir()
    launch = {f"POPLAR_STANDIN_{name}": "2" for name in ("REPLICAS", "INSTANCES")}
    launch.update(run.environment, POPLAR_STANDIN_EXCHANGE=str(tmp_path / "exchange"))
    flags = run.flags("ipu", **ON_IPU, **RECIPES["SGD"], **{"pipeline.stages": 2})
    for process in [kit.start_script(*flags, **launch, POPLAR_STANDIN_INSTANCE=index) for index in "01"]:
        kit.finished(process)
    assert_same_training(tmp_path / "ipu", shared_run.host("SGD", **RECIPES["SGD"]), run.options())
