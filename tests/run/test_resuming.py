"""Checkpoints, resuming and faults."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import pytest

import pipetune
from benchmarks import kill_and_resume
from pipetune.run import checkpoints
from pipetune.run.folder import open_run_folder
from pipetune.run.setup import set_up
from pipetune.tasks.classification.task import ClassificationTask
from tests import kit

RECIPE = {"dropout": 0.2, "num_epochs": 3, "checkpoint.every_updates": 2, "validation.every": "epoch"}  # 18 updates
FORMAT_1 = kit.ROOT / "tests" / "fixtures" / "format_1"


def steady(records):
    return [{key: value for key, value in r.items() if key not in ("throughput", "compile_seconds")} for r in records]


def saved(run):
    return sorted(int(path.name[-8:]) for path in Path(run).glob("checkpoints/update-*[0-9]"))


@pytest.fixture(scope="module")
def unbroken(module_options):
    return pipetune.train(module_options(**RECIPE))["run_dir"]


@pytest.fixture(scope="module")
def stopped_once(module_options):
    return pipetune.train(module_options(**RECIPE, stop_after_updates=8))["run_dir"]


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """In the middle of the second epoch."""
    return Path(shutil.copytree(stopped_once, tmp_path / "stopped"))


def assert_same_run(run, unbroken):
    last = "checkpoints/update-00000018"
    kit.assert_identical(kit.weights_in(Path(run, last)), kit.weights_in(Path(unbroken, last)))
    kit.assert_identical(kit.exported(run), kit.exported(unbroken))
    assert steady(kit.read_records(run)) == steady(kit.read_records(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("further_stops", [[], [12], [9]], ids=["mid-epoch", "at an epoch's end", "twice in an epoch"])
def test_a_stopped_run_ends_as_an_unbroken_one(stopped, unbroken, further_stops):
    for stop in further_stops:
        assert not pipetune.train({"resume": stopped, "stop_after_updates": stop})["finished"]
    assert pipetune.train({"resume": stopped})["finished"]
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_damaged_and_half_written_checkpoints_are_passed_over(stopped, unbroken, capsys):
    newest = stopped / "checkpoints/update-00000008"
    shutil.copytree(newest, stopped / "checkpoints/update-00000010.partial")
    content = bytearray((newest / "second_moment.safetensors").read_bytes())
    content[-5] ^= 1
    (newest / "second_moment.safetensors").write_bytes(content)
    pipetune.train({"resume": stopped})
    output = capsys.readouterr().out
    assert all(text in output for text in ("half-written", "update-00000008 is damaged", "Resuming after update 6"))
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_run_begun_on_one_stage_goes_on_on_three(options):
    recipe = {"num_epochs": 2, "optimizer_opts.learning_rate.max_learning_rate": 0.001}
    whole = pipetune.train(options(**recipe))["run_dir"]
    run = pipetune.train(options(**recipe, **kit.exact(1), stop_after_updates=4))["run_dir"]
    pipetune.train({"resume": run, **kit.exact(3, replicas=2)})
    assert len(json.loads(Path(run, "checkpoints/update-00000012/state.json").read_text())["layout"]["stages"]) == 3
    kit.assert_close(kit.changes(run, options()), kit.changes(whole, options()), relative=1e-3)


def test_a_changed_recipe_or_changed_data_is_refused_by_name(stopped, files, tmp_path):
    with pytest.raises(pipetune.UserError, match="seed was 1984, and is now 1"):
        pipetune.train({"resume": stopped, "seed": 1})
    rows = kit.read_rows(files["train_file"])
    rows[7]["text"] += " red"
    with pytest.raises(pipetune.UserError, match=r"The data has changed .*: the train rows differ"):
        pipetune.train({"resume": stopped, "data.train_file": kit.write_rows(tmp_path / "edited.csv", rows)})


@pytest.mark.slow
def test_a_resume_may_be_told_how_to_read_its_files_if_that_gives_the_same_examples(stopped, unbroken, files, tmp_path):
    rows = [{"a": row["id"], "b": row["text"], "c": row["label"]} for row in kit.read_rows(files["train_file"])]
    moved = {"resume": stopped, "data.train_file": kit.write_rows(tmp_path / "renamed.csv", rows), "data.header": True}
    with pytest.raises(pipetune.UserError, match=r"now read differently: the train rows .* --data\.label-column"):
        pipetune.train({**moved, "data.text_columns": "1", "data.label_column": "3"})
    assert pipetune.train({**moved, "data.text_columns": "2", "data.label_column": "3"})["finished"]
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_run_is_neither_overwritten_nor_shared(unbroken, stopped, options):
    before = Path(unbroken, "results.json").stat().st_mtime_ns
    with pytest.raises(pipetune.UserError, match="never overwritten"):
        pipetune.train(options(run_dir=unbroken))
    assert pipetune.train({"resume": unbroken})["finished"]
    assert Path(unbroken, "results.json").stat().st_mtime_ns == before
    with open_run_folder(options(resume=str(stopped)), "data"):
        assert "Another process is running" in kit.run_script("--resume", str(stopped), status=2)[1]


@pytest.mark.parametrize("part", ["", "model", "checkpoints/update-00000008"])
def test_a_new_run_starts_from_saved_weights(stopped, options, part):
    start = set_up(options(model=None, pretrained_ckpt_path=str(stopped / part))).task.initial_weights()
    kit.assert_identical(dict(start), kit.weights_in(stopped / (part or "model")))


@pytest.mark.slow
def test_the_best_model_is_kept_and_exported_and_patience_survives_a_resume(options, monkeypatch):
    accuracies, score = {3: 0.5, 6: 0.9, 9: 0.9, 12: 0.7, 15: 0.6}, ClassificationTask.evaluate
    seen, weights = [], {}

    def scripted(self, *arguments):
        scored = score(self, *arguments)
        scored.metrics["accuracy"] = accuracies.get(seen[-1], 0)
        scored.metrics["loss"] = seen[-1]  # which settles the tie for the earlier model
        return scored

    class Watcher(keras.callbacks.Callback):
        def on_train_batch_end(self, update, logs=None):
            seen.append(update)
            weights[update] = self.model.get_layer("head").get_weights()[0]

    monkeypatch.setattr(ClassificationTask, "evaluate", scripted)
    recipe = {"num_epochs": 5, "validation": {"every": 3, "patience": 3}, "checkpoint": {"every_updates": 5, "keep": 1}}
    recipe["data.calibrate"] = False  # or the saved head would have a temperature in it
    run = pipetune.train(options(**recipe, stop_after_updates=10), [Watcher()])["run_dir"]
    assert saved(run) == [6, 10]
    train = pipetune.train({"resume": run}, [Watcher()])["train"]
    assert (train["updates"], train["exported_update"], train["stopped_early"], saved(run)) == (15, 6, True, [6, 15])
    assert (kit.exported(run)["classifier.weight"] == weights[6]).all()


@pytest.mark.slow
def test_checkpoints_follow_the_clock_too(options):
    run = pipetune.train(options(checkpoint={"every_minutes": 1e-9, "keep": 10}))["run_dir"]
    assert saved(run) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, unbroken, monkeypatch):
    def no_room(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(pipetune.TrainingError, match=r"disk is full.*--resume"):
        patch.setattr(checkpoints, "save_tensors", no_room)
        pipetune.train({"resume": stopped})
    assert saved(stopped)[-1] == 8
    pipetune.train({"resume": stopped})
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_real_write_failure_of_the_tensor_library_counts_as_a_full_disk(options, tmp_path):
    script = tmp_path / "limited.py"
    script.write_text(
        "import resource, sys; from pipetune.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (15000, 15000)); sys.exit(main(['train', *sys.argv[1:]]))"
    )
    _, errors = kit.run_script(*options.flags(), script=script, status=1, PYTHONDONTWRITEBYTECODE="1")
    assert errors.startswith("Error: The disk is full")


@pytest.mark.slow
def test_a_disk_that_is_full_from_the_start_gets_advice_that_works(options, tmp_path, monkeypatch):
    def no_room(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    same = options(run_dir=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(pipetune.UserError, match="Free some space"):
        patch.setattr("pipetune.run.folder.tempfile", SimpleNamespace(TemporaryFile=no_room))
        pipetune.train(same)
    with monkeypatch.context() as patch, pytest.raises(pipetune.TrainingError, match=r"run the command again\.$"):
        patch.setattr("yaml.safe_dump", no_room)
        pipetune.train(same)
    assert pipetune.train(same)["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "checkpoints"])
def test_resuming_in_a_read_only_folder_gets_advice_that_works(stopped, unbroken, tmp_path, part):
    (stopped / part).chmod(0o555)
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*unprivileged, sys.executable, str(kit.ROOT / "run_seq_classification.py"), "--resume", str(stopped)]
    refused = subprocess.run(command, capture_output=True, text=True)
    (stopped / part).chmod(0o755)
    assert refused.returncode == 2, refused.stderr
    assert "Make it writable, or copy the folder to another place and --resume the copy" in refused.stderr
    assert_same_run(pipetune.train({"resume": shutil.copytree(stopped, tmp_path / "copy")})["run_dir"], unbroken)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_tokens_though_the_models_files_change(options, model, unbroken, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    run = pipetune.train(options(**RECIPE, model=str(copy), stop_after_updates=8))["run_dir"]
    (copy / "vocab.txt").write_text("\n".join([*kit.VOCABULARY[:6], *kit.WORDS[::-1]]))
    assert_same_run(pipetune.train({"resume": run})["run_dir"], unbroken)


@pytest.mark.slow
def test_running_out_of_memory_names_what_helps(options):
    import tensorflow as tf

    greedy = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: tf.ones([2**25, 2**25]))
    with pytest.raises(pipetune.TrainingError, match=r"Out of memory.*--enable-recomputation"):
        pipetune.train(options(), [greedy])


@contextlib.contextmanager
def hang_ups(handler):
    """A child inherits whether they are ignored."""
    before = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_prints_the_command_that_resumes(options, tmp_path, number):
    run = tmp_path / "my run"
    with hang_ups(signal.SIG_DFL):
        process = kit.start_script(*options.flags(num_epochs=10_000, run_dir=str(run)))
    kit.wait_for_line(process, "update 3/")
    process.send_signal(number)
    assert f"pipetune train --resume '{run}'" in kit.finished(process, status=1)[1]
    assert saved(run) == [kit.read_records(run)[-1]["update"]]


@pytest.mark.slow
def test_under_nohup_a_hang_up_is_ignored(options):
    hang_up = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGHUP))
    with hang_ups(signal.SIG_IGN):
        assert pipetune.train(options(), [hang_up])["finished"]


@pytest.mark.slow
def test_a_run_whose_terminal_is_closed_saves(options, tmp_path):
    run, (ours, theirs) = tmp_path / "run", os.openpty()
    flags = options.flags(num_epochs=10_000, run_dir=str(run))
    command = ["setsid", "--ctty", "--wait", sys.executable, str(kit.ROOT / "run_seq_classification.py"), *flags]
    with hang_ups(signal.SIG_DFL):
        process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"first execution took" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert process.wait(120) == 1
    assert saved(run) == [kit.read_records(run)[-1]["update"]]


def test_a_second_interrupt_does_not_wait(options, tmp_path):
    def press_twice(update, logs):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="--resume"):
        pipetune.train(
            options(run_dir=tmp_path / "run"), [keras.callbacks.LambdaCallback(on_train_batch_end=press_twice)]
        )
    assert saved(tmp_path / "run") == []


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_weights(options, tmp_path):
    kills = kill_and_resume.trial(options.values(dropout=0.2, num_epochs=5), count=3, folder=tmp_path)
    assert [(kill.is_identical, kill.during_save) for kill in kills if kill.during_save][:1] == [(True, True)]
    assert all(kill.is_identical for kill in kills)


@pytest.mark.slow
def test_a_run_of_format_1_resumes_and_its_export_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "stored"))
    rows = pipetune.predict("run/model", "validation.csv")
    expected = kit.read_rows("run/predictions/validation.csv")
    assert [row["prob_red"] for row in rows] == pytest.approx([float(row["prob_red"]) for row in expected], abs=1e-5)

    start = kit.weights_in("run/checkpoints/update-00000003")
    assert pipetune.train({"resume": "run"})["train"]["updates"] == 6
    ours, expected = (
        {name: end[name] - start[name] for name in start} for end in (kit.exported("run"), kit.weights_in("end"))
    )
    kit.assert_close(ours, expected, relative=1e-3)
