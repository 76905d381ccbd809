"""wandb, through its real client, and TensorBoard. What they wrote is read back."""

import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import pipetune
from pipetune.options.config_files import SHIPPED
from tests import kit

_BLOCK, _HEADER = 32768, 7


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of its own."""
    content, at, payload = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        if _BLOCK - at % _BLOCK < _HEADER:
            at += _BLOCK - at % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        payload, at = payload + content[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(payload)
            payload = b""


def logged(folder):
    """The records of all offline runs under `folder`, and their starts and rows of history."""
    records = [record for path in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    history = [values(record.history.item) for record in records if record.HasField("history")]
    return records, [record.run for record in records if record.HasField("run")], history


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def run(module_options):
    """It crashes after update 5, and resumes from the checkpoint of update 3."""

    def crash(update, logs):
        if update == 5:
            raise ZeroDivisionError

    folder = module_options.folder / "run"
    tracking = {"enable_wandb": True, "wandb_tags": ["a"], "wandb_project_name": "mine", "enable_tensorboard": True}
    tracking.update(wandb_log_texts=True, name="typed")
    options = module_options(**tracking, num_epochs=2, run_dir=folder, **{"validation.every": 3})
    with pytest.raises(ZeroDivisionError):
        pipetune.train(options, [keras.callbacks.LambdaCallback(on_train_batch_end=crash)])
    pipetune.train({"resume": folder})
    return folder


@pytest.mark.slow
def test_wandb_gets_every_record_once_and_the_results(run):
    records, starts, history = logged(run)
    assert {(start.run_id, start.project, tuple(start.tags)) for start in starts} == {
        (starts[0].run_id, "mine", ("a",))
    }
    assert {start.display_name for start in starts} == {"typed"}
    assert values(starts[0].config.update)["global_batch"]["size"] == 8

    for theirs, ours in [
        ("loss",) * 2,
        ("glue_loss", "loss"),
        ("glue_accuracy", "accuracy"),
        ("val_accuracy",) * 2,
        ("learning_rate",) * 2,
    ]:
        expected = [(record["update"], record[ours]) for record in kit.read_records(run) if ours in record]
        assert [(row["update"], row[theirs]) for row in history if theirs in row] == expected != []
    assert {"throughput", "num_samples", "Compilation Time"} <= set(history[0])
    assert any(key.startswith("validation/confusion_matrix") for key in history[-1])
    assert any(key.startswith("validation/most_confident_mistakes") for key in history[-1])

    summary = {key: value for record in records for key, value in values(record.summary.update).items()}
    assert summary["validation/accuracy"] == json.loads((run / "results.json").read_text())["validation"]["accuracy"]


def test_a_resumed_offline_run_goes_on_under_its_id(run):
    _, starts, history = logged(run)
    assert [row["_step"] for row in history] == list(range(len(history)))
    assert {start.run_id for start in starts} == {json.loads((run / "wandb.json").read_text())["id"]}


@pytest.mark.slow
def test_a_run_that_the_user_opened_gets_the_metrics_and_stays_open(options, tmp_path):
    with wandb.init(dir=tmp_path, config={"seed": "mine"}, settings=wandb.Settings(silent=True)) as own:
        run = Path(pipetune.train(options(enable_wandb=True, wandb_tags=["a"]))["run_dir"])
        assert wandb.run is own
        assert (own.config["seed"], own.config["global_batch"]["size"], own.tags) == ("mine", 8, ("a",))
        own.log({"afterwards": 1})
    _, starts, history = logged(tmp_path)
    assert ({start.run_id for start in starts}, (run / "wandb").exists()) == ({own.id}, False)
    assert [row["update"] for row in history if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert history[-1]["afterwards"] == 1
    assert "train_file" not in own.config["data"]
    assert not any(key.startswith("validation/") for row in history for key in row)  # no tables


@pytest.mark.slow
def test_wandb_gets_nothing_of_the_users_data_or_machine(tmp_path):
    """Everything that is the user's has `canary` in it. The run is a process of its own, started by their script."""
    home = tmp_path / "canary_home"
    home.mkdir()
    rows = [
        {"canary_key": f"canary{row['id']}", "canary_text": f"{row['text']} canary", "canary_class": row["label"]}
        for row in kit.made_up_rows(30, 1, ["canary_a", "canary_b"])
    ]
    data = {"train_file": kit.write_rows(home / "train.csv", rows), "class_weights": {"canary_a": 2}}
    data.update(text_columns="canary_text", label_column="canary_class", id_column="canary_key")
    data["positive_class"] = "canary_b"
    config = {"model": kit.write_small_bert(home / "canary_model"), "data": data, "keep_columns": "canary_class"}
    config.update(later_phases=[{"train_file": data["train_file"]}], num_epochs=1, enable_wandb=True, backend="cpu")
    (home / "canary_config.yml").write_text(yaml.safe_dump(config))
    script = shutil.copy(kit.ROOT / "run_seq_classification.py", home / "canary_script.py")
    git = ["git", "-C", str(home), "-c", "user.name=canary", "-c", "user.email=canary@example.com"]
    for command in ("init", "remote add origin file:///canary.git", "commit --allow-empty -m canary"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)

    flags = ["--config", str(home / "canary_config.yml"), "--output-dir", str(home / "canary_runs")]
    kit.finished(kit.start_script(*flags, script=script, USER="canary", LOGNAME="canary", WANDB_SAVE_CODE="true"))

    [run] = (home / "canary_runs").iterdir()
    records, [start], history = logged(run)
    [offline] = run.glob("wandb/offline-*")
    files = [path for path in offline.glob("files/**/*") if path.is_file()]  # all that `wandb sync` adds to the records
    sent = b"".join([*(record.SerializeToString() for record in records), *map(Path.read_bytes, files)])
    for private in ("canary", str(tmp_path), sys.prefix):
        assert private.encode() not in sent
    assert start.host != socket.gethostname()

    sent_config = values(start.config.update)
    assert sent_config["optimizer_opts"]["name"] == "AdamW"
    assert sent_config["later_phases"][0]["num_epochs"] == 1
    assert any("loss" in row for row in history)
    summary = {key: value for record in records for key, value in values(record.summary.update).items()}
    assert summary["validation/accuracy"] == json.loads((run / "results.json").read_text())["validation"]["accuracy"]


@pytest.mark.slow
def test_the_command_line_and_the_environment_of_a_sweeps_agent(tmp_path, model):
    """The agent's own code writes the arguments, from values as the server draws them for the shipped sweep."""
    sweep = yaml.safe_load((SHIPPED / "sweeps/learning_rate.yml").read_text())

    def drawn(parameters):
        return {
            name: drawn(part["parameters"]) if "parameters" in part else part.get("values", [part.get("min")])[0]
            for name, part in parameters.items()
        }

    arguments = {name: {"value": value} for name, value in drawn(sweep["parameters"]).items()}
    words = {
        "${env}": [],
        "${interpreter}": [sys.executable],
        "${args}": create_sweep_command_args({"args": arguments})["args"],
    }
    command = [word for part in sweep["command"] for word in words.get(part, [part])]
    small = ["--model", model, "--pipeline.stages", "1", "--max-seq-length", "32", "--num-epochs", "0.1"]
    (tmp_path / "swept.yaml").write_text(yaml.safe_dump({"wandb_version": 1, **arguments}))
    environment = {"WANDB_RUN_ID": "trial7", "WANDB_NAME": "seventh", "WANDB_TAGS": "x,y", "WANDB_PROJECT": "swept"}
    environment.update(
        WANDB_SWEEP_ID="s1", WANDB_SWEEP_PARAM_PATH=str(tmp_path / "swept.yaml"), WANDB_DIR=str(tmp_path)
    )
    flags = [*small, "--wandb-tags", "z", "--run-dir", str(tmp_path / "run")]
    subprocess.run([*command, *flags], env={**os.environ, **environment}, cwd=kit.ROOT, check=True, capture_output=True)

    config = pipetune.load_options(tmp_path / "run")
    optimizer = config.optimizer_opts
    assert (optimizer.learning_rate.max_learning_rate, optimizer.max_grad_norm, config.global_batch.size) == (
        2e-5,
        None,
        8,
    )
    records, (start, *_), _ = logged(tmp_path)
    assert (start.run_id, start.display_name, list(start.tags)) == ("trial7", "seventh", ["x", "y", "z"])
    assert (start.project, start.sweep_id) == ("swept", "s1")
    assert any(sweep["metric"]["name"] in values(record.summary.update) for record in records)


@pytest.mark.slow
def test_with_many_classes_wandb_gets_tables_of_a_bounded_size(options, tmp_path):
    rows = kit.write_rows(tmp_path / "rows.csv", kit.made_up_rows(1200, 1, [f"c{index}" for index in range(1200)]))
    files = {"data.train_file": rows, "data.validation_file": rows, "data.problem": "single_label"}
    files["wandb_log_texts"] = True
    run = Path(pipetune.train(options(**files, enable_wandb=True, total_num_train_samples=8))["run_dir"])
    tables = {key: count for key, count in logged(run)[2][-1].items() if key.endswith(".nrows")}
    assert "validation/commonest_confusions.nrows" in tables
    assert max(tables.values()) == 1000


def test_tensorboard_shows_each_update_once(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    losses = {record["update"]: record["loss"] for record in kit.read_records(run) if "loss" in record}
    assert [event.step for event in events.Scalars("train/loss")] == list(losses) == list(range(1, 13))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(list(losses.values()))
    assert [event.step for event in events.Scalars("validation/accuracy")] == [3, 6, 9, 12]


@pytest.mark.slow
@pytest.mark.parametrize(("key", "text"), [("", "has no login"), ("a" * 40, "cannot be reached")])
def test_without_a_login_or_a_server_the_run_goes_offline(options, tmp_path, key, text):
    environment = {
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": f"http://127.0.0.1:{kit.free_port()}",
        "WANDB_API_KEY": key,
        "NETRC": str(tmp_path / "netrc"),
        "WANDB_CONFIG_DIR": str(tmp_path),
    }
    output, _ = kit.run_script(*options.flags(enable_wandb=True, run_dir=str(tmp_path / "run")), **environment)
    assert text in output
    _, starts, history = logged(tmp_path / "run")
    assert {start.run_id for start in starts} == {json.loads((tmp_path / "run/wandb.json").read_text())["id"]}
    assert len(history) > 6
