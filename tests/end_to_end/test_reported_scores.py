"""What results.json reports is what `evaluate` finds of the export, however the weights were chosen."""

from pathlib import Path

import keras
import pytest

import pipetune
from tests import kit

RATE = "optimizer_opts.learning_rate"
UNSTEADY = {
    "num_epochs": 5,
    "validation.every": "epoch",
    f"{RATE}.max_learning_rate": 0.02,
    f"{RATE}.schedule_name": "constant",
}


class Spoiler(keras.callbacks.Callback):
    """From the second epoch on, ruins the weights in one of its hooks."""

    def __init__(self, hook):
        super().__init__()
        self.epoch = 0
        setattr(self, hook, self.spoil)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def spoil(self, *arguments, **keywords):
        if self.epoch:
            self.model.set_weights([-weight if weight.ndim == 1 else weight for weight in self.model.get_weights()])


def task_options(task, folder, files):
    """The run's options, and the arguments of `evaluate`."""
    if task == "ranking":
        changes = kit.ranking(folder)
        return changes, {"input": changes["valid_run"], "datafiles": changes["datafiles"], "qrels": changes["qrels"]}
    if task == "t5":
        changes = {**kit.text_to_text(folder), "num_beams": 2, "prefix": "the", "validation.metric": "bleu"}
        return changes, {"input": changes["data.validation_file"]}
    classes = {"classes": ("red", "green", "blue"), "multi_label": ("a;b", "b;c", "a"), "regression": (0.5, 1.25, 3.5)}
    paths = [kit.write_rows(folder / f"{n}.csv", kit.made_up_rows(n, n, classes[task])) for n in (43, 23)]
    return {
        "data.train_file": paths[0],
        "data.validation_file": paths[1],
        "long_texts": "windows",
        "max_seq_length": 12,
    }, {"input": paths[1]}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classes", "multi_label", "regression", "ranking", "t5"])
@pytest.mark.parametrize("chooser", ["patience", "phases", "EarlyStopping"])
def test_evaluate_reproduces_the_results(options, files, tmp_path, task, chooser):
    changes, arguments = task_options(task, tmp_path, files)
    callbacks = []
    if task == "regression":  # at the higher rate it gives every row one answer, and a correlation is only rounding
        changes[f"{RATE}.max_learning_rate"] = 0.005
    if chooser == "patience":
        changes["validation.patience"] = 1
    elif chooser == "phases" and task != "ranking":  # which has none, and shows the best model of a whole run
        lines = Path(changes["data.train_file"]).read_text().splitlines()
        validated = {line.split(",")[0] for line in Path(changes["data.validation_file"]).read_text().splitlines()[1:]}
        # A validation row that a later phase trains on would not be scored.
        later = [line for line in lines if task != "t5" or line.split(",")[0] not in validated]
        (tmp_path / "later.csv").write_text("\n".join(later))
        changes["later_phases"] = [{"train_file": tmp_path / "later.csv", "num_epochs": 2}]
    elif chooser == "EarlyStopping":  # on the highest loss, so that it restores other weights than we would
        callbacks.append(keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True))
    results = pipetune.train(options(**{**UNSTEADY, **changes}), callbacks)
    expected = kit.saved_models_scores(results, "validation")
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], **arguments), expected)
    if callbacks:
        ends = [record["update"] for record in kit.read_records(results["run_dir"]) if "loss" not in record]
        assert results["train"]["exported_update"] == ends[callbacks[0].best_epoch]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_end", "on_epoch_end", "on_train_end"])
@pytest.mark.parametrize(("every", "xla"), [("epoch", False), ("end", False), ("epoch", True)])
def test_whichever_hook_changes_the_weights(options, files, hook, every, xla):
    results = pipetune.train(options(num_epochs=2, xla=xla, **{"validation.every": every}), [Spoiler(hook)])
    expected = kit.saved_models_scores(results, "validation")
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], files["validation_file"]), expected)
