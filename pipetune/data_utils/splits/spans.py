"""A run's training, validation and test rows, for the tasks that find parts of a text."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Callable, Generic, Iterator, Sequence, TypeVar

import numpy as np

from pipetune.data_utils.history import NO_HISTORY, History, SplitRecord
from pipetune.data_utils.row_keys import RowKeys, group_numbers, hashed
from pipetune.data_utils.schemas.questions import Question
from pipetune.data_utils.schemas.tagging import Document
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.files import dataset_name, files_by_split, tests_last
from pipetune.data_utils.splits.holdout import new_rows, split_seed, validation_rows, whole_groups, without_common_texts
from pipetune.options.training import Options

_Row = TypeVar("_Row", Document, Question)


@dataclass
class Splits(Generic[_Row]):
    """`train` is empty if nothing is trained."""

    name: str = "data"
    train: list[_Row] = field(default_factory=list)
    held_out: dict[str, list[_Row]] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)
    hub_name: str | None = None  # `data.hub_dataset`, with the commit that was read
    record: SplitRecord = field(default_factory=SplitRecord)
    sources: dict[str, str] = field(default_factory=dict)  # the files of each split that was not split off

    @property
    def by_name(self) -> dict[str, list[_Row]]:
        return {**({"train": self.train} if self.train else {}), **self.held_out}


def cluster_keys(clusters: Sequence[str]) -> np.ndarray:
    return hashed(cluster.encode(errors="replace") for cluster in clusters)


def _held_rows(groups: np.ndarray, seed: int, is_eligible: np.ndarray, wanted: float) -> np.ndarray:
    """bool [rows]: whole groups, as near to `wanted` rows as they allow. The largest group is always trained on."""
    order = np.random.RandomState(seed).permutation(groups.max() + 1)
    largest = order[np.bincount(groups)[order].argmax()]
    return whole_groups(order[~np.isin(order, [largest, *groups[~is_eligible]])], groups, wanted)


def _held_rows_of_format_1(groups: np.ndarray, seed: int, is_eligible: np.ndarray, wanted: float) -> np.ndarray:
    """Draws the rows again that a stored run of format 1 held out: the second group, and any later ones that fit."""
    sizes = np.bincount(groups)
    taken: list[int] = []
    rows = 0
    for group in np.random.RandomState(seed).permutation(len(sizes))[1:]:
        if not taken or rows + sizes[group] / 2 <= wanted:
            taken.append(group)
            rows += sizes[group]
    return np.isin(groups, taken)


def load_splits(
    options: Options,
    read: Callable[..., Iterator[_Row]],
    keys_of: Callable[[Sequence[_Row]], RowKeys],
    clusters_of: Callable[[Sequence[_Row]], Sequence[str]],
    history: History = NO_HISTORY,
) -> Splits[_Row]:
    """`read` is as `read_documents`. Rows that share a text, a group or a cluster are held out together."""
    files, hub_name = files_by_split(options)
    reading = Reading.of_run(options, history)
    splits = {}
    for split, paths in files.items():
        kind = split.partition("_")[0]
        labels = "optional" if kind == "test" else "required"
        splits[split] = list(read(paths, reading, kind, labels, options.data.group_column))
    train = splits.pop("train", [])
    given = [name for name in splits if name.startswith("validation")]
    for name in given if options.do_training else ():
        kept = new_rows(keys_of(splits[name]), ", ".join(files[name]), history)
        splits[name] = [splits[name][row] for row in kept]

    split_off = None
    if train and options.do_validation and "validation" not in splits:
        keys = keys_of(train)
        clusters = cluster_keys(clusters_of(train))
        if history.is_format_1:
            draw = partial(_held_rows_of_format_1, group_numbers(clusters), split_seed(options))
        else:
            draw = partial(_held_rows, keys.group_numbers(clusters), split_seed(options))
        split_off = validation_rows(keys, ", ".join(files["train"]), options.data.validation_fraction, history, draw)
        held_rows = without_common_texts(keys, split_off, history)
        if len(held_rows):
            splits = {"validation": [train[row] for row in held_rows], **splits}
            train = [train[row] for row in np.delete(np.arange(len(train)), split_off)]
    if not options.do_training:
        train = []
    validated = [keys_of(rows) for name, rows in splits.items() if name.startswith("validation")]
    record = SplitRecord.of(history, [keys_of(train)], validated, split_off, options.data.label_column)
    name = dataset_name(options, next(iter(files.values()))[0])
    sources = {split: ", ".join(paths) for split, paths in files.items()}
    return Splits(name, train, tests_last(splits), reading, hub_name, record, sources)
