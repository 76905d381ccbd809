"""The splits of a classifier's run, read from the files that its options name."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.rows import LabelSpace, Rows, Split
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.targets import RowWarnings, TargetEncoder, keep_all_rows, keep_complete_rows
from pipetune.data_utils.schemas.tfrecords import read_meta_data
from pipetune.data_utils.sniffing import label_spaces
from pipetune.data_utils.sniffing.missing_labels import are_placeholders
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.data_utils.splits.declared_classes import (
    Declared,
    declared_by_options,
    declared_encoders,
    with_other_class,
)
from pipetune.data_utils.splits.files import dataset_name, files_by_split, tests_last
from pipetune.data_utils.splits.folds import hold_out_fold
from pipetune.data_utils.splits.holdout import hold_out
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.splits.streaming import read_rows
from pipetune.data_utils.splits.unlabelled import read_unlabelled, row_limit
from pipetune.options.fields import flag
from pipetune.options.loading import replaced
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)

_ROWS_FOR_A_THRESHOLD = 30
_MOST_HELD_OUT = 0.25


def _read_splits(
    options: Options,
    files: dict[str, list[str]],
    reading: Reading,
    kept: KeptColumns,
    begun: LabelSpace | None,
    declared: Declared | None,
) -> tuple[list[Rows], dict[str, Rows]]:
    """Returns the rows of each phase, and those of the other splits."""
    data = options.data
    training = Request(CLASSIFICATION, "required", "train", None, data.group_column)
    declared_names = set(declared.labels.names if declared else ())
    rows: dict[str, Rows] = {}
    for split, paths in files.items():
        kind = split.partition("_")[0]
        class_names = declared_names.union(*map(label_spaces.names_in, rows.values()))
        request = replace(
            training, split=kind, class_names=class_names, labels="optional" if kind == "test" else "required"
        )
        # Version 0.1.0 stored no label columns, but it named a model's outputs after them.
        request = replace(request, output_names=label_spaces.columns_named_after(begun))
        overrides = {"text_columns": data.test_text_columns} if kind == "test" and data.test_text_columns else {}
        rows[split] = read_rows(paths, reading, request, kept, **overrides)
    phases = [rows.pop("train")] if "train" in rows else []
    if phases:
        phases += [read_rows(phase.train_file, reading, training, kept) for phase in options.later_phases]
    return phases, rows


def _check_id_column(name: str | None, reading: Reading) -> None:
    id_keys = {name_key(spec.id_column) for spec in reading.specs if spec.id_column}
    if name and name_key(name) not in id_keys and not (id_keys and name.isdigit()):
        raise UserError(f"--data.id-column: no file has a column {quoted(name)}. Check the name.")


def _label_cells(labelled: Iterable[Rows]) -> Counter[str]:
    """Counts how often each filled cell occurs."""
    return Counter(filter(None, chain.from_iterable(chain.from_iterable(rows.labels for rows in labelled))))


def _is_scored(test: Rows, labelled: list[Rows], spec: ReadSpec, begun: LabelSpace | None) -> bool:
    """Test files often fill the label column with one placeholder: -1, `?` or `NONE`, or 0 in TFRecords."""
    cells = set(_label_cells([test]))
    if test.tokens is not None:
        is_placeholder = cells <= {"0"}
    else:
        is_placeholder = are_placeholders(
            cells, _label_cells(labelled), detects_missing_values=not spec.is_given("no_label")
        )
    if is_placeholder and cells:
        log.info("%s: every label is %s, so the rows are predicted but not scored.", test.source, listed(sorted(cells)))
    if begun and not is_placeholder:  # a head that is half trained cannot take on a test file's other labels
        try:
            TargetEncoder(begun, label_spaces.model_label_format(begun, test, spec)).encode(test)
        except UserError as error:
            log.warning("%s is predicted but not scored, as a resumed run keeps its labels. %s", test.source, error)
            return False
    return not is_placeholder


def _encoders(
    labelled: list[Rows], first_path: str, reading: Reading, options: Options, known: LabelSpace | None
) -> list[TargetEncoder]:
    """Returns an encoder for each split, all of one label space.

    If the first split has a number for each label, another may still name each row's labels.
    """
    has_numbers = list(map(label_spaces.has_number_for_each_label, labelled))
    is_alike = [is_numbered or not has_numbers[0] for is_numbered in has_numbers]
    alike = [rows for rows, is_like_first in zip(labelled, is_alike) if is_like_first]
    meta = read_meta_data(first_path) if labelled[0].tokens is not None else None
    encoder, spec = label_spaces.choose_labels(alike, reading.label_spec(), options, known, meta)
    reading.note_labels(spec)
    space = with_other_class(encoder.labels, options.data.other_class if options.do_training else None)
    encoder = TargetEncoder(space, encoder.label_format)
    for_names = spec.model_copy(update={"label_form": None, "label_separator": options.data.label_separator})
    return [
        encoder if is_like_first else TargetEncoder(space, label_spaces.model_label_format(space, rows, for_names))
        for rows, is_like_first in zip(labelled, is_alike)
    ]


def _labelled_split(
    rows: Rows, encoder: TargetEncoder, *, uses_unlabelled: bool = False, may_be_empty: bool = False
) -> Split:
    warnings = RowWarnings()
    split = keep_complete_rows(rows, encoder, warnings, uses_unlabelled=uses_unlabelled)
    only_lacks_labels = may_be_empty and (rows.tokens is not None or not rows.empty_texts().all())
    if not (len(split) or only_lacks_labels):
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


def _present_labels(split: Split, labels: LabelSpace) -> set[int]:
    if split.targets is None:
        return set()
    is_multi_label = labels.problem == "multi_label"
    return set((np.flatnonzero(split.targets.any(axis=0)) if is_multi_label else np.unique(split.targets)).tolist())


def _warn_of_unseen_classes(labels: LabelSpace, phases: Sequence[Split], held_out: Iterable[Split]) -> None:
    trained = set().union(*(_present_labels(phase, labels) for phase in phases))
    for split in held_out:
        unseen = [labels.names[index] for index in sorted(_present_labels(split, labels) - trained)]
        unseen = [name for name in unseen if name != labels.other]  # which needs no examples
        if unseen:
            problem = f"{split.source} has labels that no training row has"
            log.warning("%s, so the model cannot learn them: %s.", problem, listed(unseen, 20))


class _Splits(NamedTuple):
    """The rows of a run's files, with their targets."""

    labels: LabelSpace
    phases: list[Split]
    held_out: dict[str, Split]
    unlabelled: list[tuple[Rows, np.ndarray]]  # the rows of each phase's files, and which of them have no label


def _check_some_label(labelled: Iterable[Rows]) -> None:
    for rows in labelled:
        if not any(map(any, rows.labels)):
            raise UserError(
                f"{rows.source}: {listed(rows.label_columns)} is empty in every row. Fill in the labels, or set "
                "--data.label-column. Rows without labels belong in --data.test-file, or in --data.unlabelled-file."
            )


def _uses_unlabelled(options: Options, space: LabelSpace) -> bool:
    """Several labels a row, or a number, can be had for an unlabelled text only from a teacher."""
    if not (options.do_training and row_limit(options)):
        return False
    if space.problem == "single_label" or options.teacher:
        return True
    if options.data.unlabelled_file:
        raise UserError(
            f"For {space.problem}, only a teacher can label the texts of data.unlabelled_file. Add --teacher, or leave "
            "the file out."
        )
    return False


def _with_targets(
    options: Options,
    files: dict[str, list[str]],
    reading: Reading,
    kept: KeptColumns,
    known: LabelSpace | None,
    declared: Declared | None,
) -> _Splits:
    begun = known if reading.stored or reading.is_format_1 else None
    phase_rows, others = _read_splits(options, files, reading, kept, begun, declared)
    tests = {split: others.pop(split) for split in list(others) if split.startswith("test")}
    labelled = [*phase_rows, *others.values()]
    may_be_empty = declared is not None and len(phase_rows) == 1
    _check_some_label(labelled[1:] if may_be_empty else labelled)
    scored = [split for split, test in tests.items() if _is_scored(test, labelled, reading.label_spec(), begun)]
    with_labels = [*labelled, *map(tests.__getitem__, scored)]
    first_path = next(iter(files.values()), [""])[0]
    encoders = []
    space = known
    if declared:
        encoders = declared_encoders(declared, with_labels, reading.label_spec())
        space = declared.labels
    elif with_labels:
        encoders = _encoders(with_labels, first_path, reading, options, known)
        space = encoders[0].labels
    if space is None:
        raise UserError(
            f"{first_path} has no labels, and the model is not fine-tuned, so there are no classes to predict. "
            "Pass --data.train-file, or a fine-tuned --model."
        )

    uses_unlabelled = _uses_unlabelled(options, space)
    phases = []
    unlabelled = []
    for rows, encoder in zip(phase_rows, encoders):
        is_used = uses_unlabelled and rows.tokens is None
        split = _labelled_split(rows, encoder, uses_unlabelled=is_used, may_be_empty=may_be_empty)
        if len(split):
            phases.append(split)
        if is_used and len(split) < len(rows):
            unlabelled.append((rows, encoder.encode(rows).unlabelled))
    held_out = dict(zip(others, map(_labelled_split, others.values(), encoders[len(phase_rows) :])))
    test_encoders = dict(zip(scored, encoders[len(labelled) :]))
    held_out.update({split: _test_split(test, test_encoders.get(split)) for split, test in tests.items()})
    return _Splits(space, phases, held_out, unlabelled)


def _check_needs_no_labels(options: Options) -> None:
    for name in ("folds", "fold", "later_phases"):
        if getattr(options, name):
            raise UserError(f"{flag(name)} needs labelled training rows. Add some, or leave it out.")


def _validation_fraction(options: Options, phases: Sequence[Split]) -> float | None:
    """Returns a larger share than usual, if that is left to us and the threshold of "other" needs more rows."""
    data = options.data
    if not (data.other_class and phases) or "validation_fraction" in data.model_fields_set:
        return None
    needed = round(_ROWS_FOR_A_THRESHOLD / len(phases[0]), 2)
    return min(needed, _MOST_HELD_OUT) if needed > data.validation_fraction else None


def load_dataset(
    options: Options,
    known: LabelSpace | None = None,
    history: History = NO_HISTORY,
    reading: Reading | None = None,
    declared: Declared | None = None,
) -> Dataset:
    """Reads the user's own data.

    `known` is the label space of a fine-tuned model, which is kept if the labels fit it, or that of a resumed run.
    `declared` is one that the labels must fit, such as a teacher's. Otherwise `data.classes` may declare one.
    """
    declared = declared or declared_by_options(options.data)
    files, hub_name = files_by_split(options, needs_labels=declared is None or not options.do_training)
    reading = reading or Reading.of_run(options, history)
    kept = KeptColumns(options.keep_columns)
    space, phases, held_out, without_label = _with_targets(options, files, reading, kept, known, declared)
    if options.do_training and not phases:
        _check_needs_no_labels(options)
    if phases and options.do_training and space.problem == "regression":
        _check_targets_vary(phases)
    fraction = _validation_fraction(options, phases)
    if fraction is not None:
        options = replaced(options, {"data.validation_fraction": fraction})
    folds = hold_out_fold(options, space, phases, held_out, history)
    split_off = hold_out(options, space, phases, held_out, history)
    held_out = tests_last(held_out)
    unlabelled = None
    if _uses_unlabelled(options, space):
        unlabelled = read_unlabelled(options, reading, without_label, phases, held_out.values())
    _check_id_column(options.data.id_column, reading)
    if not options.fold:
        kept.check([*held_out.values(), *(phases[:1] if folds is not None else [])])
    if not options.do_training:
        phases = []
    if phases and space.problem != "regression" and not declared:
        _warn_of_unseen_classes(space, phases, held_out.values())
    paths = [*files.get("train", ()), *options.data.unlabelled_file, *chain.from_iterable(files.values()), "classes"]
    name = dataset_name(options, paths[0])
    return Dataset(name, space, phases, held_out, (), reading, split_off, hub_name, folds, unlabelled, fraction)
