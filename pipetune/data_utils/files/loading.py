"""The splits of a run, read from the files that its options name."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np

from pipetune.data_utils.dataset import Dataset, LabelSpace, Split
from pipetune.utilities.options import Options


def load_dataset(options: Options, known: LabelSpace | None = None) -> Dataset:
    data = options.data
    files = {"train": data.train_file, "validation": data.validation_file, "test": data.test_file}
    text_columns = data.text_columns or ["text"]
    label = (data.label_column or ["label"])[0]
    tables: dict[str, list[dict[str, str]]] = {}
    for name, paths in files.items():
        for path in paths:
            with open(path, encoding="utf-8-sig", newline="") as stream:
                tables.setdefault(name, []).extend(csv.DictReader(stream))
    names = {row[label] for rows in tables.values() for row in rows if label in row}
    labels = known if known and names <= set(known.names) else LabelSpace("single_label", tuple(sorted(names)))
    splits = {
        name: Split(
            ", ".join(files[name]),
            [row.get("id", str(index)) for index, row in enumerate(rows)],
            [[row[column] for row in rows] for column in text_columns],
            np.array([labels.names.index(row[label]) for row in rows], np.int32) if label in rows[0] else None,
        )
        for name, rows in tables.items()
    }
    phases = [splits.pop("train")] if "train" in splits else []
    return Dataset(Path(next(iter(sum(files.values(), [])))).stem, labels, phases, splits, text_columns=text_columns)
