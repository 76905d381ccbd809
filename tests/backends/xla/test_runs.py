"""Whole runs on this back end."""

import json
from pathlib import Path

import jax
import keras
import numpy as np
import pytest

import pipetune
from benchmarks import kill_and_resume
from tests import kit

WITHOUT_TENSORFLOW = (
    "import sys\nsys.modules.update(tensorflow=None, keras=None)\nfrom pipetune.cli import run\nrun()\n"
)


@pytest.mark.slow
def test_a_whole_run_and_its_predictions_need_no_tensorflow(options, tmp_path):
    script, run, cache = tmp_path / "main.py", tmp_path / "run", tmp_path / "cache"
    script.write_text(WITHOUT_TENSORFLOW)
    recipe = {"num_epochs": 2, "validation.every": "epoch", "enable_tensorboard": True}
    flags = options.flags(**recipe, xla=True, run_dir=str(run))
    keep_all = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    as_for_users = {"XDG_CACHE_HOME": str(cache)}
    _, errors = kit.finished(kit.start_script("train", *flags, script=script, **as_for_users, **keep_all))
    assert errors == ""
    assert (run / "report.html").is_file() and any((cache / "pipetune/xla").iterdir())
    kit.assert_close(kit.exported(run), kit.exported(pipetune.train(options(**recipe))["run_dir"]), relative=1e-3)

    rows, output = options.files["validation_file"], tmp_path / "out.csv"
    flags = ["--model", str(run), "--input", rows, "--output", str(output)]
    kit.finished(kit.start_script("predict", *flags, "--xla", script=script))
    expected = [row["prob_red"] for row in pipetune.predict(run, rows)]
    assert [float(row["prob_red"]) for row in kit.read_rows(output)] == pytest.approx(expected, abs=1e-5)
    kit.finished(kit.start_script("predict", *flags, script=script))


@pytest.mark.slow
def test_a_killed_run_with_dropout_resumes_bit_for_bit(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", kit.QUICK_XLA_FLAGS)  # so that the killed process rounds as this one does
    layout = {**kit.exact(replicas=2), "shard_optimizer_state": True, "xla": True}
    (kill,) = kill_and_resume.trial(options.values(**layout, dropout=0.2, num_epochs=12), count=1, folder=tmp_path)
    assert kill.is_identical


@pytest.mark.slow
def test_phases_and_checkpoints_move_between_back_ends(options, tmp_path):
    later = kit.write_rows(tmp_path / "later.csv", kit.made_up_rows(20, seed=5))
    recipe = {"later_phases": [{"train_file": later}], "optimizer_opts.learning_rate.max_learning_rate": 0.001}
    run = pipetune.train(options(**recipe, stop_after_updates=2))["run_dir"]
    pipetune.train({"resume": run, "xla": True, **kit.exact(2), "stop_after_updates": 7})
    assert json.loads(Path(run, "checkpoints/update-00000007/state.json").read_text())["layout"]["sharding"] == "none"
    assert len(pipetune.train({"resume": run, "xla": False})["train"]["phases"]) == 2
    whole = pipetune.train(options(**recipe))["run_dir"]
    kit.assert_close(kit.changes(run, options(**recipe)), kit.changes(whole, options(**recipe)), relative=2e-3)


class Meddler(keras.callbacks.Callback):
    """Uses the model in each way that a callback can."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, update, logs):
        self.seen.append((update, self.model.get_weights()))
        if update == 2:
            self.model.set_weights([0.9 * value for value in self.model.get_weights()])
        if update == 4:
            self.bias = self.model.get_layer("head").weights[1]
        if update >= 4:
            self.bias.assign_add(np.arange(3, dtype=np.float32))
        self.model.stop_training = update == 8


@pytest.mark.slow
def test_callbacks_see_and_change_the_model_as_on_the_cpu_back_end(options):
    recipe, meddlers = {**kit.PLAIN_SGD, "num_epochs": 2, "global_batches_per_log": 2}, (Meddler(), Meddler())
    runs = [pipetune.train(options(**recipe, xla=xla), [meddler]) for xla, meddler in zip((True, False), meddlers)]
    assert [[update for update, _ in meddler.seen] for meddler in meddlers] == [[2, 4, 6, 8]] * 2
    for (_, ours), (_, expected) in zip(meddlers[0].seen, meddlers[1].seen):
        kit.assert_close(dict(enumerate(ours)), dict(enumerate(expected)))
    kit.assert_close(*(kit.exported(results["run_dir"]) for results in runs))


def test_running_out_of_device_memory_is_explained(options, monkeypatch):
    def exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    monkeypatch.setattr("pipetune.backends.xla.launcher.Launcher.compile", exhausted)
    with pytest.raises(pipetune.TrainingError, match=r"Out of memory\. These need less"):
        pipetune.train(options(xla=True))
