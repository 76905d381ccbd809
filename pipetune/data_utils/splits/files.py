"""Which files each split of a run is read from, and what the data is called."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypeVar

from pipetune.data_utils.readers.sources import unpacked_name
from pipetune.data_utils.sniffing.formats import splits_in
from pipetune.data_utils.splits.hub_datasets import download_splits
from pipetune.options.training import Options
from pipetune.utilities import hub
from pipetune.utilities.errors import UserError

_SPLIT_STEM = re.compile(r"(train(ing)?|valid(ation)?|val|dev|eval|test|data)([-_.]?\d.*)?", re.IGNORECASE)
_Rows = TypeVar("_Rows")


def files_by_split(options: Options, *, needs_labels: bool = True) -> tuple[dict[str, list[str]], str | None]:
    """Returns the files, and the Hub set's name with its commit. Files that are named outrank those of a Hub set.

    Training comes first, since the first file decides the columns. Without `needs_labels`, there may be no file.
    """
    data = options.data
    hub_name = None
    named = {"train": data.train_file, "validation": data.validation_file, "test": data.test_file}
    if options.do_test is False:
        del named["test"]
    if not options.do_validation:
        del named["validation"]
    files = {split: paths for split, paths in named.items() if paths}
    if len(data.train_file) == 1 and not data.sheet:
        inside = [split for split in splits_in(data.train_file[0], data.encoding) if split in named]
        files = {**dict.fromkeys(inside, data.train_file), **files}
    if data.hub_dataset:
        downloaded, hub_name = download_splits(data.hub_dataset, named.keys() - files.keys())
        files.update(downloaded)
    if options.do_training and "train" not in files and data.unlabelled_file and needs_labels:
        raise UserError(
            "Nothing says what the classes of data.unlabelled_file are. Add --data.classes, --data.train-file or "
            "--teacher."
        )
    if options.do_training and "train" not in files and needs_labels:
        lack = f"{data.hub_dataset} has no training split" if data.hub_dataset else "There is no training file"
        raise UserError(f"{lack}. Pass --data.train-file, or --do-training false to only score a model.")
    if options.do_test and "test" not in files:
        raise UserError("--do-test needs rows to predict. Pass --data.test-file, or leave --do-test out.")
    if not files and needs_labels:
        raise UserError("There is nothing to read. Pass --data.train-file, or leave validation or testing on.")
    return {split: files[split] for kind in named for split in files if split.partition("_")[0] == kind}, hub_name


def dataset_name(options: Options, first_path: str) -> str:
    if options.data.hub_dataset:
        name = hub.split_name(options.data.hub_dataset)[0].rpartition("/")[2]
    else:
        name = unpacked_name(first_path).stem
        if _SPLIT_STEM.fullmatch(name):
            name = Path(first_path).absolute().parent.name
    return re.sub(r"[^A-Za-z0-9_]+", "-", name)[:32].strip("-") or "data"


def tests_last(held_out: dict[str, _Rows]) -> dict[str, _Rows]:
    return {split: held_out[split] for split in sorted(held_out, key=lambda split: split.startswith("test"))}
