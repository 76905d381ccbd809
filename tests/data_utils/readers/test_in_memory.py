"""Data frames, data sets and records give what the same data gives in a file."""

import datetime
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow
import pytest
import yaml

import pipetune
from pipetune.data_utils.splits.text_pairs import load_text_pairs
from pipetune.run.setup import set_up
from pipetune.run.table_copies import with_tables_saved
from tests import kit
from tests.data_utils.file_samples import COLUMNS, HEADER, TICKETS, labels_of, load, refusal, rows_of, warnings_in

CLASSIFIER = kit.ROOT / "tests/fixtures/release_5a1ba6f/stopped/classes-fused"
RECORDS = [dict(zip(HEADER, row)) for row in TICKETS]
TEXTS = COLUMNS["text"]
NAMES = ["praise", "fault", "delivery"]


def class_labelled(labels, feature):
    features = datasets.Features(id=datasets.Value("string"), text=datasets.Value("string"), label=feature)
    return datasets.Dataset.from_dict({**COLUMNS, "label": labels}, features)


TABLES = {
    "records": lambda: RECORDS,
    "columns": lambda: COLUMNS,
    "rows": lambda: list(map(tuple, [HEADER, *TICKETS])),
    "named tuples": lambda: list(pd.DataFrame(COLUMNS).itertuples(index=False)),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[9, 3, 3, 0, 7, 1]).astype({"label": "category"}),
    "named index": lambda: pd.DataFrame(COLUMNS).set_index("id"),
    "index and column": lambda: pd.DataFrame(COLUMNS).set_index("id", drop=False),
    "levels of columns": lambda: pd.DataFrame(
        {("id", ""): COLUMNS["id"], **{("a", n): COLUMNS[n] for n in HEADER[1:]}}
    ),
    "polars": lambda: pl.DataFrame(COLUMNS).cast({"label": pl.Enum(NAMES)}),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "datasets": lambda: class_labelled(list(map(NAMES.index, COLUMNS["label"])), datasets.ClassLabel(names=NAMES)),
    "reordered": lambda: datasets.Dataset.from_list(RECORDS[::-1]).select(range(5, -1, -1)).with_format("numpy"),
    "several": lambda: [pd.DataFrame(RECORDS[:2]), RECORDS[2:]],
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_and_its_copy_give_the_rows(tmp_path, kind):
    assert rows_of(load(TABLES[kind]())) == TICKETS
    tables = pipetune.load_options(data={"train_file": TABLES[kind]()}).data.train_file
    assert rows_of(load([tmp_path / path for path in with_tables_saved(tables, tmp_path)])) == TICKETS


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"text": TEXTS, "label": [1, 0, np.nan, 1, 0, 1]}),
        pd.DataFrame({"text": TEXTS, "label": pd.array([1, 0, pd.NA, 1, 0, 1], "Int64")}),
        pd.DataFrame({"text": TEXTS, "label": pd.Categorical([1, 0, None, 1, 0, 1])}),
        pd.DataFrame({"text": TEXTS, "label": [1, "0", pd.NaT, 1.0, np.int8(0), np.float32(1)]}),
        pl.DataFrame({"text": TEXTS, "label": [1, 0, None, 1, 0, 1]}),
        class_labelled([1, 0, -1, 1, 0, 1], datasets.ClassLabel(2)),
    ],
)
def test_every_missing_value_is_an_empty_cell_and_is_reported_by_its_row(table, caplog):
    assert labels_of(load(table)) == ["1", "0", "1", "0", "1"]
    assert "1 row without a label, taken as unlabelled text: <train_file>, row 2." in warnings_in(caplog)


def test_lists_of_labels():
    lists = [["fault", "praise"], [], ["fault"], ["delivery"], ["praise"], ["delivery", "fault"]]
    indices = [list(map(NAMES.index, labels)) for labels in lists]
    for table in (
        pd.DataFrame({"text": TEXTS, "label": list(map(np.array, lists))}),
        pd.DataFrame({"text": TEXTS, "label": list(map(set, lists))}),
        pl.DataFrame({"text": TEXTS, "label": lists}),
        class_labelled(indices, datasets.List(datasets.ClassLabel(names=NAMES))),
    ):
        assert labels_of(load(table)) == lists


def test_columns_that_are_numbered_from_0_and_an_index_without_a_name():
    frame = pd.DataFrame([row[1:] for row in TICKETS], index=list("abcdef"))
    dataset = load(frame, validation_file=frame, text_columns=0, label_column=1)
    assert rows_of(dataset) == [[str(index), *row[1:]] for index, row in enumerate(TICKETS)]
    assert dataset.held_out["validation"].texts == [TEXTS]


def test_other_types_are_spelt_as_in_a_file():
    values = [np.True_, datetime.date(2024, 1, 2), np.datetime64("NaT", "s"), b"bytes", np.array([1, 2]), 2**70]
    table = [{**record, "value": value} for record, value in zip(RECORDS, values)]
    kept = load(table, run={"keep_columns": "value"}).phases[0].kept
    assert kept == {"value": ["true", "2024-01-02", "", "bytes", "[1, 2]", str(2**70)]}


def test_splits_go_to_their_options_unless_those_are_set(caplog):
    parts = {"train": RECORDS, "dev": RECORDS[:2], "test": RECORDS[:3], "unsupervised": RECORDS}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    held_out = load(splits, test_file=RECORDS[:1]).held_out
    assert {name: len(split) for name, split in held_out.items()} == {"validation": 2, "test": 1}
    assert "not used: 'test', 'unsupervised'" in warnings_in(caplog)
    with pytest.raises(pipetune.UserError, match="test_file holds the splits 'train', 'dev'"):
        pipetune.load_options(data={"test_file": splits})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(columns=HEADER), "<train_file> has no rows"),
        (pd.DataFrame(TICKETS, columns=["text", "text", "label"]), "<train_file> has several columns named 'text'"),
        ({"text": TEXTS, "label": ["a"]}, "different lengths: {'text': 6, 'label': 1}"),
        ([RECORDS, [RECORDS[0], 42]], "<train_file[1]>, row 1: '42' is not a record"),
        (pl.LazyFrame(COLUMNS), "Call its collect()"),
        (iter(RECORDS), "list_iterator, which is no path and no table"),
    ],
)
def test_mistakes_name_the_table(table, message):
    assert message in refusal(table)


def test_a_table_replaces_a_configs_files():
    data = pipetune.load_options("quickstart.yml", **{"data.train_file": pd.DataFrame(COLUMNS)}).data
    assert (data.train_file, data.validation_file, data.test_file) == (["<train_file>"], [], [])


def test_text_to_text():
    values = {
        "task": "text_to_text",
        "do_validation": False,
        "data.train_file": {"source": TEXTS, "target": TEXTS[::-1]},
    }
    assert load_text_pairs(pipetune.load_options(**values)).phases[0].texts == [TEXTS, TEXTS[::-1]]
    with pytest.raises(pipetune.UserError, match="Put the targets in a column of <train_file>"):
        load_text_pairs(pipetune.load_options(**values, train_target_file="targets.txt"))


@pytest.mark.slow
def test_predict_and_evaluate(files):
    path = files["validation_file"]
    frame = pd.read_csv(path)
    assert pipetune.predict(CLASSIFIER, frame) == pipetune.predict(CLASSIFIER, path)
    assert pipetune.evaluate(CLASSIFIER, pl.read_csv(path)) == pipetune.evaluate(CLASSIFIER, path)
    texts = frame["text"][3:6]
    with pipetune.load(CLASSIFIER) as predictor:
        expected = predictor.predict(list(texts))
        for series in (texts, pl.Series(list(texts)), texts.to_numpy(str)):
            assert predictor.predict(series) == expected
    assert pipetune.predict(CLASSIFIER, texts) == pipetune.predict(CLASSIFIER, text=texts) == expected
    frame.loc[4, "label"] = "mauve"
    with pytest.raises(pipetune.UserError, match="<input>, row 4: 'mauve' is not among"):
        pipetune.evaluate(CLASSIFIER, frame)


@pytest.mark.slow
def test_a_run_from_memory_has_the_data_of_the_files_and_resumes_from_its_copies(options, files, tmp_path):
    train, validation = files["train_file"], files["validation_file"]
    from_files = set_up(options(later_phases=[{"train_file": train}])).task.fingerprint()
    tables = {
        "data.train_file": pd.read_csv(train),
        "data.validation_file": pl.read_csv(validation),
        "data.test_file": [{"text": "red café", "ticket": "=7"}, {"text": "blue", "ticket": 8}],
        "later_phases": [{"train_file": kit.read_rows(train)}],
    }
    stopped = pipetune.train(options.values(**tables, stop_after_updates=1, keep_columns=["ticket", "label"]))
    moved = Path(shutil.move(stopped["run_dir"], tmp_path / "moved"))
    config = yaml.safe_load((moved / "config.yml").read_text())
    assert config["later_phases"][0]["train_file"] == ["data/later_phases-0.json"]
    assert set_up(pipetune.load_options(moved / "config.yml")).task.fingerprint() == from_files
    assert pipetune.train({"resume": moved})["train"]["updates"] == 12
    assert [row["ticket"] for row in kit.read_rows(moved / "predictions/test.csv")] == ["'=7", "8"]
    predicted = kit.read_rows(moved / "predictions/validation.csv")
    assert [row["label"] for row in predicted] == [row["label"] for row in kit.read_rows(validation)]
