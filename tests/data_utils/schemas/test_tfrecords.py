"""BERT's TFRecords. The files are encoded here by hand, so that the reader's message type is not its own witness."""

import json
import logging
import struct

import pytest

from pipetune.data_utils.readers.tf_examples import checksum
from tests.data_utils.file_samples import TICKETS_CSV, labels_of, load, refusal, save


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, content):
    return varint(number * 8 + 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def record(label, **changes):
    features = {
        "input_ids": [101, 20000, 102, 7, 102, 0],
        "input_mask": [1, 1, 1, 1, 1, 0],
        "segment_ids": [0, 0, 0, 1, 1, 0],
        "label_ids": [label],
        **changes,
    }
    entries = [field(1, name.encode()) + field(2, feature(values)) for name, values in features.items() if values]
    content = field(1, b"".join(field(1, entry) for entry in entries))
    length = struct.pack("<Q", len(content))
    return b"".join(part + checksum(part) for part in (length, content))


def save_records(folder, *records, name="task_train.tf_record"):
    return save(folder, b"".join(records), name)


def test_the_checksum_is_masked_crc32c():
    crc = 0xE3069283  # the standard's check value
    assert int.from_bytes(checksum(b"123456789"), "little") == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def test_padding_and_filler_are_left_out(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    filler = record(0, is_real_example=[0], input_mask=[0] * 6)
    dataset = load(save_records(tmp_path, record(1), filler, record(0, input_mask=[1, 1, 1, 0, 0, 0])))
    train = dataset.phases[0]
    assert (train.ids, train.texts, labels_of(dataset)) == (["0", "1"], [], ["1", "0"])
    assert train.tokens.token_ids.tolist() == [101, 20000, 102, 7, 102, 101, 20000, 102]
    assert train.tokens.type_ids.tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    assert "left out 1 filler record" in caplog.text


def test_float_labels_are_a_regression_and_ids_are_kept(tmp_path):
    dataset = load(save_records(tmp_path, record(0.5, example_id=[7]), record(4.0, example_id=[9])))
    assert (dataset.labels.problem, labels_of(dataset), dataset.phases[0].ids) == ("regression", [0.5, 4], ["7", "9"])


def test_meta_data_gives_the_problem_and_the_classes(tmp_path):
    path = save_records(tmp_path, record(0), record(2))
    save(tmp_path, json.dumps({"num_labels": 9}), "other_meta_data")
    save(tmp_path, json.dumps({"num_labels": 3}), "task_meta_data")
    assert load(path).labels.names == ("0", "1", "2")
    save(tmp_path, json.dumps({"task_type": "bert_regression"}), "task_meta_data")
    assert load(path).labels.problem == "regression"
    save(tmp_path, json.dumps({"num_labels": 2}), "task_meta_data")
    assert "record 2: the label '2' is outside" in refusal(path)
    save(tmp_path, "{", "task_meta_data")
    assert "task_meta_data is not the JSON object" in refusal(path)


@pytest.mark.parametrize("unlabelled", [record(0), record(0, label_ids=[])], ids=["dummy", "absent"])
def test_test_records_without_real_labels_are_not_scored(tmp_path, unlabelled):
    test = save_records(tmp_path, unlabelled, unlabelled, name="task_test.tf_record")
    assert load(save_records(tmp_path, record(0), record(1)), test_file=test).held_out["test"].targets is None


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (record(1)[:-9], "the file ends inside it"),
        (record(1).replace(b"input_mask", b"input_musk"), "its checksum is wrong"),
        (record(1, input_ids=[]), "has no input_ids"),
        (record(1, input_mask=[1]), "differ in length"),
        (record(1, input_ids=[2**40] * 6), "input_ids must be whole numbers"),
    ],
    ids=range(5),
)
def test_a_broken_record_is_refused_by_number(tmp_path, second, message):
    text = refusal(save_records(tmp_path, record(0), second))
    assert "record 2" in text
    assert message in text


def test_one_split_is_of_one_kind(tmp_path):
    assert "mix TFRecords with tables" in refusal([save_records(tmp_path, record(0)), save(tmp_path, TICKETS_CSV)])
