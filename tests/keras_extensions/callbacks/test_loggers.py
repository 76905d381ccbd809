"""wandb, through its real client, and TensorBoard. What they wrote is read back."""

import json
import struct
from pathlib import Path

import keras
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import pipetune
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
    options = module_options(**tracking, num_epochs=2, run_dir=folder, **{"validation.every": 3})
    with pytest.raises(ZeroDivisionError):
        pipetune.train(options, [keras.callbacks.LambdaCallback(on_train_batch_end=crash)])
    pipetune.train({"resume": folder})
    return folder


def test_wandb_gets_every_record_once_and_the_results(run):
    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    starts = [record.run for record in records if record.HasField("run")]
    assert {(start.run_id, start.project, tuple(start.tags)) for start in starts} == {
        (starts[0].run_id, "mine", ("a",))
    }
    assert values(starts[0].config.update)["global_batch"]["size"] == 8

    history = [values(record.history.item) for record in records if record.HasField("history")]
    for theirs, ours in [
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


def test_tensorboard_shows_each_update_once(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    losses = {record["update"]: record["loss"] for record in kit.read_records(run) if "loss" in record}
    assert [event.step for event in events.Scalars("train/loss")] == list(losses) == list(range(1, 13))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(list(losses.values()))
    assert [event.step for event in events.Scalars("validation/accuracy")] == [3, 6, 9, 12]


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
    assert list(Path(tmp_path, "run").glob("wandb/offline-*/*.wandb"))
