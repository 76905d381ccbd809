"""The nine GLUE tasks: from the official TSV files, from the Hub's Parquet files, or made up."""

from __future__ import annotations

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np

from pipetune.data_utils.readers.delimited import filled_rows
from pipetune.data_utils.readers.formats import read
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.sniffing.columns import header_digest
from pipetune.data_utils.sniffing.encodings import sniff_encoding
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.utilities import hub
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_HUB_REPOSITORY = "nyu-mll/glue"


@dataclass(frozen=True)
class GlueTask:
    """How one task's official files and its copy on the Hub name their columns and classes, and its metrics."""

    folder: str  # also the stem of the submission file
    tsv_texts: tuple[str, ...]
    tsv_label: str
    hub_texts: tuple[str, ...]
    names: tuple[str, ...]  # in the Hub's order; empty for regression
    written: tuple[str, ...]  # the same classes, as TSV and submission files spell them
    metrics: tuple[str, ...] = ("accuracy",)

    @property
    def labels(self) -> LabelSpace:
        return LabelSpace("single_label", self.names) if self.names else LabelSpace("regression", ("similarity",))


_ONE, _TWO, _BITS = ("sentence",), ("sentence1", "sentence2"), ("0", "1")
_QUESTIONS, _ENTAILS = ("question1", "question2"), ("entailment", "not_entailment")
_THREE_WAY, _WITH_F1 = ("entailment", "neutral", "contradiction"), ("accuracy", "f1")

TASKS = {
    "cola": GlueTask("CoLA", _ONE, "label", _ONE, ("unacceptable", "acceptable"), _BITS, ("matthews_correlation",)),
    "mnli": GlueTask("MNLI", _TWO, "gold_label", ("premise", "hypothesis"), _THREE_WAY, _THREE_WAY),
    "mrpc": GlueTask(
        "MRPC", ("#1 String", "#2 String"), "Quality", _TWO, ("not_equivalent", "equivalent"), _BITS, _WITH_F1
    ),
    "qnli": GlueTask("QNLI", ("question", "sentence"), "label", ("question", "sentence"), _ENTAILS, _ENTAILS),
    "qqp": GlueTask("QQP", _QUESTIONS, "is_duplicate", _QUESTIONS, ("not_duplicate", "duplicate"), _BITS, _WITH_F1),
    "rte": GlueTask("RTE", _TWO, "label", _TWO, _ENTAILS, _ENTAILS),
    "sst2": GlueTask("SST-2", _ONE, "label", _ONE, ("negative", "positive"), _BITS),
    "stsb": GlueTask("STS-B", _TWO, "score", _TWO, (), (), ("pearson", "spearman")),
    "wnli": GlueTask("WNLI", _TWO, "label", _TWO, ("not_entailment", "entailment"), _BITS),
}

_DIALECT: dict[str, Any] = {"delimiter": "tab", "quoting": False}
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]  # its labelled files have no header
_GENERATED_ROWS = {"train": 12000, "validation": 400, "test": 400}
_GENERATED_WORDS = "the a river stone green quickly under seven house sings paper cold open morning train".split()  # noqa: SIM905


def _split_names(task_name: str, kind: str) -> list[str]:
    return [kind, f"{kind}_mismatched"] if task_name == "mnli" and kind != "train" else [kind]


def _official_split(task_name: str, split: str) -> str:
    return f"{split}_matched" if task_name == "mnli" and split in ("validation", "test") else split


def _targets(task: GlueTask, values: Iterable[Any]) -> np.ndarray:
    return np.array(list(values), np.int32 if task.names else np.float32)


def _parse_label(task: GlueTask, text: str, place: str) -> float:
    with suppress(ValueError):
        value = task.written.index(text.strip()) if task.names else float(text)
        if math.isfinite(value):
            return value
    expected = f"one of {', '.join(task.written)}" if task.names else "a number"
    raise UserError(f"{place}: the label is '{text}', but {task.folder} needs {expected}. Correct that line.")


def _read_tsv(task: GlueTask, path: Path, *, labelled: bool) -> Split:
    """GLUE's files have stray quotes and no quoting: one line is one row."""
    if not path.is_file():
        raise UserError(f"{path} is missing. --dataset-dir must hold GLUE's official TSV files.")
    lines = list(filled_rows(str(path), sniff_encoding([str(path)], ReadSpec(file=str(path), **_DIALECT))))
    header = _COLA_COLUMNS
    if lines and not (task.folder == "CoLA" and labelled):
        _, names = lines.pop(0)
        header = [name.strip() for name in names]
    if not lines:
        raise UserError(f"{path} has no rows. Download it again.")
    for name in (*task.tsv_texts, task.tsv_label) if labelled else task.tsv_texts:
        if name not in header:
            raise UserError(
                f"{path}, line 1: no column is called '{name}', as in GLUE's {task.folder} files. "
                "Restore the official file, or read your own with --data.train-file."
            )
    for number, cells in lines:
        if len(cells) != len(header):
            raise UserError(
                f"{path}, line {number}: {len(cells)} tab-separated cells where {len(header)} are expected. "
                "Correct or remove that line."
            )

    def column(name: str) -> list[str]:
        index = header.index(name)
        return [cells[index] for _, cells in lines]

    id_name = next((name for name in ("index", "id") if name in header), None)
    ids = column(id_name) if id_name else [str(row) for row in range(len(lines))]
    targets = None
    if labelled:
        written = zip(lines, column(task.tsv_label))
        targets = _targets(task, (_parse_label(task, cell, f"{path}, line {number}") for (number, _), cell in written))
    return Split(str(path), ids, [column(name) for name in task.tsv_texts], targets)


def _download(task_name: str, split: str, dataset_dir: str | None) -> Split:
    task = TASKS[task_name]
    filename = f"{task_name}/{_official_split(task_name, split)}-00000-of-00001.parquet"
    try:
        rows = read(str(hub.download(_HUB_REPOSITORY, filename, kind="dataset")), ReadSpec(format="parquet"))
        table = dict(zip(rows.names, map(list, zip(*(values for _, values in rows.rows)))))
    except (hub.HubError, UserError) as error:
        looked = f"{dataset_dir} has no {task.folder} folder, and " if dataset_dir else ""
        raise UserError(
            f"No data for {task_name}: {looked}the download from {_HUB_REPOSITORY} failed ({error}). "
            f"Point --dataset-dir at a folder that holds {task.folder}/train.tsv, or use --generated-dataset."
        ) from None
    return Split(
        f"{_HUB_REPOSITORY}/{filename}",
        [str(index) for index in table["idx"]],
        [table[name] for name in task.hub_texts],
        None if split.startswith("test") else _targets(task, table["label"]),
    )


def _generate(task: GlueTask, split: str) -> Split:
    """The first word gives the label away, so a working set-up learns."""
    random = np.random.RandomState(list(split.encode()))
    count = _GENERATED_ROWS[split.partition("_")[0]]
    values = random.randint(len(task.names) or 6, size=count)

    def sentence(value: int) -> str:
        return " ".join([_GENERATED_WORDS[value], *random.choice(_GENERATED_WORDS, random.randint(4, 30))])

    texts = [[sentence(value) for value in values] for _ in task.tsv_texts]
    targets = None if split.startswith("test") else _targets(task, values)
    return Split("generated rows", [str(row) for row in range(count)], texts, targets)


def task_folder(task: GlueTask, dataset_dir: str | None) -> Path | None:
    """`dataset_dir` may be the folder of all tasks, or the task's own."""
    root = Path(os.path.expanduser(dataset_dir)).resolve() if dataset_dir else None
    if root is None or not root.is_dir():
        return None
    wanted = task.folder.lower().replace("-", "")
    for folder in (*sorted(root.iterdir()), root):
        if folder.is_dir() and folder.name.lower().replace("-", "") == wanted and any(folder.glob("*.tsv")):
            return folder
    return None


def _reading(task: GlueTask) -> Reading:
    """Returns the specs by which `evaluate` and `predict` find their way in the Hub's files and the official ones."""
    official = ReadSpec(given=_DIALECT, suffix=".tsv", text_columns=list(task.tsv_texts), label_column=[task.tsv_label])
    reading = Reading()
    reading.specs = [official, ReadSpec(suffix=".parquet", text_columns=list(task.hub_texts), label_column=["label"])]
    if task.folder == "CoLA":
        by_number = {"text_columns": ["4"], "label_column": ["2"], "header_digest": header_digest([""] * 4)}
        reading.specs.append(official.model_copy(update=by_number))
    return reading


def load_glue(task_name: str, dataset_dir: str | None, kinds: Sequence[str], *, generated: bool = False) -> Dataset:
    """`kinds` are those of train, validation and test that the run needs."""
    task = TASKS[task_name]
    folder = task_folder(task, dataset_dir)
    if kinds and dataset_dir and not folder and not generated:
        log.warning("%s has no %s folder, so the data comes from %s", dataset_dir, task.folder, _HUB_REPOSITORY)

    def load(split: str) -> Split:
        if generated:
            return _generate(task, split)
        if folder is None:
            return _download(task_name, split, dataset_dir)
        stem = _official_split(task_name, split).replace("validation", "dev")
        return _read_tsv(task, folder / f"{stem}.tsv", labelled=not split.startswith("test"))

    splits = {split: load(split) for kind in kinds for split in _split_names(task_name, kind)}
    phases = [splits.pop("train")] if "train" in splits else []
    return Dataset(task_name, task.labels, phases, splits, task.metrics, _reading(task))
