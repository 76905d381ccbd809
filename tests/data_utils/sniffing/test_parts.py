"""One JSON object of splits."""

import json

import pytest

from pipetune.utilities.errors import UserError
from tests.data_utils.file_samples import (
    CASES,
    COLUMNS,
    HEADER,
    TEAMS,
    TICKETS,
    load,
    rows_of,
    save,
    streamed_texts,
    warnings_in,
)


def test_splits_of_pairs():
    path = CASES / "splits_of_pairs.json"
    dataset, written = load(path), json.loads(path.read_text())
    assert dataset.labels.names == TEAMS
    for key, split in {
        "train": dataset.phases[0],
        "val": dataset.held_out["validation"],
        "test": dataset.held_out["test"],
    }.items():
        assert split.texts == [[text for text, _ in written[key]]]
    assert streamed_texts(path, sheet="test") == dataset.held_out["test"].texts[0]
    with pytest.raises(UserError, match=r"Choose one with --data\.sheet"):
        streamed_texts(path)


@pytest.mark.parametrize("part", [[dict(zip(HEADER, row)) for row in TICKETS], COLUMNS, [HEADER, *TICKETS]])
def test_each_split_may_have_any_shape_and_other_lists_are_named(tmp_path, caplog, part):
    dataset = load(save(tmp_path, json.dumps({"oos_train": [["a b", "oos"]], "dev": part, "Train": part}), "all.json"))
    assert (rows_of(dataset), list(dataset.held_out)) == (TICKETS, ["validation"])
    assert "'oos_train' are not the names of splits" in warnings_in(caplog)


def test_a_named_file_replaces_a_split():
    dataset = load(CASES / "splits_of_pairs.json", validation_file=CASES / "late_header.csv")
    assert len(dataset.held_out["validation"]) == 12


@pytest.mark.parametrize("keys", [("train_data", "dev_data"), ("trainSet", "validationSet"), ("train", "eval")])
@pytest.mark.parametrize("wrapped", [False, True])
def test_splits_under_other_names_or_in_a_wrapper(tmp_path, keys, wrapped):
    splits = dict.fromkeys(keys, COLUMNS)
    dataset = load(save(tmp_path, json.dumps({"version": 1, "data": splits} if wrapped else splits), "all.json"))
    assert (rows_of(dataset), list(dataset.held_out)) == (TICKETS, ["validation"])
