"""The splits of a run, read from the files that its options name."""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Iterable, TypeVar

import numpy as np

from pipetune.data_utils.dataset import Dataset, LabelSpace, Rows, Split
from pipetune.data_utils.folds import hold_out_fold
from pipetune.data_utils.formats.opening import splits_in
from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.holdout import hold_out
from pipetune.data_utils.hub_datasets import download_splits
from pipetune.data_utils.labels.columns import ColumnSpec
from pipetune.data_utils.labels.marks import are_placeholders
from pipetune.data_utils.labels.odd_rows import warn_of_odd_rows
from pipetune.data_utils.labels.spaces import (
    choose_labels,
    columns_named_after,
    has_number_for_each_label,
    model_label_format,
    names_in,
    warn_of_unseen_classes,
)
from pipetune.data_utils.labels.targets import RowWarnings, TargetEncoder, keep_all_rows, keep_complete_rows
from pipetune.data_utils.reading import Reading
from pipetune.data_utils.streaming import SplitReader
from pipetune.data_utils.tables.sources import unpacked_name
from pipetune.data_utils.tfrecords import read_meta_data
from pipetune.options.training import Options
from pipetune.utilities import hub
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)

_SPLIT_STEM = re.compile(r"(train(ing)?|valid(ation)?|val|dev|eval|test|data)([-_.]?\d.*)?", re.IGNORECASE)
_Rows = TypeVar("_Rows")


def files_by_split(options: Options) -> tuple[dict[str, list[str]], str | None]:
    """The files, and the Hub set's name with its commit. Files that are named outrank those of a Hub set.

    Training comes first, since the first file decides the columns.
    """
    data, hub_name = options.data, None
    named = {"train": data.train_file, "validation": data.validation_file, "test": data.test_file}
    if options.do_test is False:
        del named["test"]
    if not options.do_validation:
        del named["validation"]
    files = {split: paths for split, paths in named.items() if paths}
    if len(data.train_file) == 1:
        inside = [split for split in splits_in(data.train_file[0], data) if split in named]
        files = {**dict.fromkeys(inside, data.train_file), **files}
    if data.hub_dataset:
        downloaded, hub_name = download_splits(data.hub_dataset, named.keys() - files.keys())
        files.update(downloaded)
    if options.do_training and "train" not in files:
        lack = f"{data.hub_dataset} has no training split" if data.hub_dataset else "There is no training file"
        raise UserError(f"{lack}. Pass --data.train-file, or --do-training false to only score a model.")
    if options.do_test and "test" not in files:
        raise UserError("--do-test needs rows to predict. Pass --data.test-file, or leave --do-test out.")
    if not files:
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


def _label_cells(labelled: Iterable[Rows]) -> Counter[str]:
    """How often each filled cell occurs."""
    return Counter(filter(None, chain.from_iterable(chain.from_iterable(rows.labels for rows in labelled))))


def _column_spec(options: Options, split: str, earlier: Iterable[Rows] = ()) -> ColumnSpec:
    data, kind = options.data, split.partition("_")[0]
    class_names = set().union(*map(names_in, earlier))
    spec = ColumnSpec("required", data.text_columns, data.label_column, split=kind, class_names=class_names)
    spec = replace(spec, given_group=data.group_column)
    if kind != "test":
        return spec
    spec = replace(spec, labels="optional", text_flag="--data.test-text-columns")
    return replace(spec, given_texts=data.test_text_columns, overrides_texts=True) if data.test_text_columns else spec


def _has_real_labels(test: Rows, labelled: list[Rows], options: Options) -> bool:
    """Test files often fill the label column with one placeholder: -1, `?` or `NONE`, or 0 in TFRecords."""
    cells = set(_label_cells([test]))
    if test.tokens is not None:
        is_placeholder = cells <= {"0"}
    else:
        is_placeholder = are_placeholders(cells, _label_cells(labelled), detects_marks=options.data.no_label is None)
    if is_placeholder and cells:
        log.info("%s: every label is %s, so the rows are predicted but not scored.", test.source, listed(sorted(cells)))
    return not is_placeholder


def _has_only(labels: LabelSpace, test: Rows, options: Options) -> bool:
    """A head that is half trained cannot take on a test file's other labels."""
    label_format = model_label_format(labels, test, options.data.label_separator, options.data.no_label)
    try:
        TargetEncoder(labels, label_format).encode(test)
    except UserError as error:
        log.warning("%s is predicted but not scored, as a resumed run keeps its labels. %s", test.source, error)
        return False
    return True


def _naming_their_labels(labelled: list[Rows]) -> list[Rows]:
    """Returns the files that name each row's labels, if the first has a number for each label instead."""
    first, *others = labelled
    if not has_number_for_each_label(first):
        return []
    return [rows for rows in others if not has_number_for_each_label(rows)]


def _labelled_split(rows: Rows, encoder: TargetEncoder) -> Split:
    warnings = RowWarnings()
    split = keep_complete_rows(rows, encoder, warnings)
    if not len(split):
        raise UserError(
            f"{rows.source}: no row has both a text and a label. Check --data.text-columns and --data.label-column."
        )
    warnings.report()
    return split


def _test_split(rows: Rows, encoder: TargetEncoder | None) -> Split:
    """Every row is predicted, and those that have a label are scored."""
    warnings = RowWarnings()
    split = keep_all_rows(rows, None, warnings)
    if encoder:
        targets, unlabelled, _ = encoder.encode(rows)
        warnings.add(rows, unlabelled, "without a label, predicted but not scored")
        if not unlabelled.all():
            split = replace(split, targets=targets, has_label=~unlabelled if unlabelled.any() else None)
    warnings.report()
    return split


def _check_targets_vary(phases: list[Split]) -> None:
    targets = np.concatenate([phase.targets for phase in phases])
    if targets.min() == targets.max():
        raise UserError(
            f"{phases[0].source}: every row has the target {targets[0]:g}, so there is nothing to learn. Add rows with "
            "other targets, or set --data.label-column."
        )


def load_dataset(
    options: Options, known: LabelSpace | None = None, resumed: Reading | None = None, history: History = NO_HISTORY
) -> Dataset:
    """The user's own data. `known` is the label space of a fine-tuned model, which is kept if the labels fit it.

    A `resumed` run reads the columns that it began with, and `known` has its labels.
    """
    files, hub_name = files_by_split(options)
    reader = SplitReader(options.data, trained=resumed, keep_columns=options.keep_columns)
    begun_labels = known if resumed else None
    rows: dict[str, Rows] = {}
    for split, paths in files.items():
        spec = _column_spec(options, split, rows.values())
        # The first release stored no label columns, but it named a model's outputs after them.
        rows[split] = reader.read(paths, replace(spec, preferred_labels=columns_named_after(begun_labels)))
    phase_rows = [rows.pop("train")] if "train" in rows else []
    if phase_rows:
        phase_rows += [reader.read(phase.train_file, _column_spec(options, "train")) for phase in options.later_phases]
    if options.data.id_column and not reader.found_id_column:
        raise UserError(f"--data.id-column: no file has a column {quoted(options.data.id_column)}. Check the name.")

    tests = {split: rows.pop(split) for split in list(rows) if split.startswith("test")}
    labelled = [*phase_rows, *rows.values()]
    for split_rows in labelled:
        if not any(map(any, split_rows.labels)):
            raise UserError(
                f"{split_rows.source}: {listed(split_rows.label_columns)} is empty in every row. Fill in the labels, "
                "or set --data.label-column. Rows without labels belong in --data.test-file."
            )
    scored_tests = [split for split, test in tests.items() if _has_real_labels(test, labelled, options)]
    if begun_labels:
        scored_tests = [split for split in scored_tests if _has_only(begun_labels, tests[split], options)]
    labelled += [tests[split] for split in scored_tests]
    first_path = next(iter(files.values()))[0]
    named_apart: list[Rows] = []
    if labelled:
        meta = read_meta_data(first_path) if labelled[0].tokens is not None else None
        named_apart = _naming_their_labels(labelled)
        alike = [each for each in labelled if not any(each is other for other in named_apart)]
        encoder = choose_labels(alike, options, known, meta)
        if encoder.label_format.marks:
            reader.reading.options["no_label"] = list(encoder.label_format.marks)
    elif known:
        encoder = TargetEncoder(known)
    else:
        raise UserError(
            f"{first_path} has no labels, and the model is not fine-tuned, so there are no classes to predict. "
            "Pass --data.train-file, or a fine-tuned --model."
        )

    def encoder_for(split_rows: Rows) -> TargetEncoder:
        if not any(split_rows is other for other in named_apart):
            return encoder
        data = options.data
        label_format = model_label_format(encoder.labels, split_rows, data.label_separator, data.no_label)
        return TargetEncoder(encoder.labels, label_format)

    phases = [_labelled_split(phase, encoder_for(phase)) for phase in phase_rows]
    if phases and options.do_training and encoder.labels.problem == "regression":
        _check_targets_vary(phases)
    held_out = {split: _labelled_split(validation, encoder_for(validation)) for split, validation in rows.items()}
    for split_rows in (*phase_rows, *rows.values()):
        warn_of_odd_rows(split_rows, encoder.labels.problem, reader.reading.column_names)
    for split, test in tests.items():
        held_out[split] = _test_split(test, encoder_for(test) if split in scored_tests else None)
    folds = hold_out_fold(options, encoder.labels, phases, held_out, history)
    split_off = hold_out(options, encoder.labels, phases, held_out, history)
    held_out = tests_last(held_out)
    if not options.fold:
        reader.kept.check([*held_out.values(), *(phases[:1] if folds is not None else [])])
    if not options.do_training:
        phases = []
    warn_of_unseen_classes(encoder.labels, phases, list(held_out.values()))
    name = dataset_name(options, first_path)
    return Dataset(
        name,
        encoder.labels,
        phases,
        held_out,
        reading=reader.reading,
        hub_name=hub_name,
        folds=folds,
        split_off=split_off,
    )
