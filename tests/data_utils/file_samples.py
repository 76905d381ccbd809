"""Small files for the tests of the readers, and short ways to read them."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any, Iterable, Sequence

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits import ranking
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.loading import load_dataset
from pipetune.data_utils.splits.streaming import stream_split
from pipetune.options.reading import FileFormatOptions
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError

HEADER = ["id", "text", "label"]
TICKETS = [
    ["t1", "Where is my parcel, please?", "delivery"],
    ["t2", 'The café was "great" and cheap', "praise"],
    ["t3", "It doesn’t work; at all", "fault"],
    ["t4", "Send it to a PO box", "delivery"],
    ["t5", "Lovely fabric and quick delivery", "praise"],
    ["t6", "The zip broke on the first day", "fault"],
]


def as_csv(rows: Iterable[Sequence[Any]], **dialect: Any) -> str:
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


TICKETS_CSV = as_csv([HEADER, *TICKETS])
COLUMNS = {name: list(cells) for name, cells in zip(HEADER, zip(*TICKETS))}


def save(folder: Path, content: str | bytes, name: str = "tickets.csv") -> Path:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_workbook(folder: Path, **sheets: Any) -> Path:
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def save_parquet(folder: Path, columns: Any, features: Any = None) -> Path:
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(pyarrow.table(columns).replace_schema_metadata(metadata), folder / "rows.parquet")
    return folder / "rows.parquet"


def save_labels(folder: Path, labels: Iterable[Any], name: str = "labelled.csv") -> Path:
    """A file with these labels, and a text of its own in each row."""
    rows = [[f"row {number} of {name} says this", label] for number, label in enumerate(labels)]
    return save(folder, as_csv([["text", "label"], *rows]), name)


def load(train_file: Any = None, *, known: LabelSpace | None = None, run: Any = None, **data: Any) -> Dataset:
    """Holds nothing out unless told to. `run` has the options outside the data section."""
    return load_dataset(Options(data={"train_file": train_file, "validation_fraction": 0, **data}, **run or {}), known)


def refusal(train_file: Any = None, **settings: Any) -> str:
    with pytest.raises(UserError) as caught:
        load(train_file, **settings)
    return str(caught.value)


def labels_of(dataset: Dataset, split: Split | None = None) -> list[Any]:
    """For each row its label's name, the list of its labels' names, or its amount."""
    targets = (dataset.phases[0] if split is None else split).targets
    assert targets is not None
    names = dataset.labels.names
    if dataset.labels.problem == "multi_label":
        return [[name for name, applies in zip(names, row) if applies] for row in targets]
    return targets.tolist() if dataset.labels.problem == "regression" else [names[index] for index in targets]


def rows_of(dataset: Dataset) -> list[list[Any]]:
    train = dataset.phases[0]
    return [list(row) for row in zip(train.ids, *train.texts, labels_of(dataset))]


def streamed_texts(path: Path, **file_options: Any) -> list[str]:
    reading = Reading(FileFormatOptions(**file_options))
    return [text for split in stream_split([str(path)], reading) for text in split.texts[0]]


def warnings_in(caplog: pytest.LogCaptureFixture) -> str:
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


CASES = Path(__file__).parent.parent / "fixtures" / "cases"
TEAMS = ("billing", "login", "shipping")


def save_records(folder: Path, records: Iterable[Any], name: str = "records.jsonl") -> Path:
    return save(folder, "".join(json.dumps(record) + "\n" for record in records), name)


def read_candidates(path: Any, **options: Any) -> Any:
    return ranking.read_candidates(str(path), Reading(FileFormatOptions(**options)))


def read_qrels(path: Any, **options: Any) -> Any:
    return ranking.read_qrels(str(path), Reading(FileFormatOptions(**options)))


def read_texts(paths: Sequence[Any], lists: Any, **options: Any) -> Any:
    return ranking.read_texts(list(map(str, paths)), lists, Reading(FileFormatOptions(**options)))
