"""The one label space of a run's files: a fine-tuned model's own if the labels fit it, else the data's."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Sequence, cast

import numpy as np

from pipetune.data_utils.labels import problems
from pipetune.data_utils.labels.lists import as_named_shares, vector_length
from pipetune.data_utils.labels.marks import rare_marks
from pipetune.data_utils.labels.names import MAX_CLASSES, NameMatcher, distinct_names, near_duplicates
from pipetune.data_utils.labels.problems import LabelFormat
from pipetune.data_utils.labels.targets import TargetEncoder, column_shares
from pipetune.data_utils.splits.dataset import LabelSpace, Rows, Split
from pipetune.data_utils.tables.table import as_number, name_key
from pipetune.data_utils.tfrecords import MetaData
from pipetune.options.training import Options, Problem, named_character
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

log = logging.getLogger(__name__)

_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")


class _LabelColumn:
    """The filled cells of the label column, over all the files that have a single one."""

    def __init__(self, labelled: Sequence[Rows]) -> None:
        self._files = [rows for rows in labelled if len(rows.label_columns) == 1]
        self.counts: Counter[str] = Counter()
        for rows in self._files:
            self.counts.update({cells[0]: count for cells, count in Counter(rows.labels).items() if any(cells)})

    def without(self, marks: Sequence[str]) -> _LabelColumn:
        for mark in marks:
            del self.counts[mark]
        return self

    def locate(self, cell: str) -> str:
        return next(rows.location_of((cell,)) for rows in self._files if (cell,) in rows.labels)


def model_label_format(
    labels: LabelSpace, rows: Rows, separator_option: str | None, marks: Sequence[str] | None
) -> LabelFormat:
    """How `rows` write the labels of the problem that a model was trained for. Unset `marks` are detected."""
    column = _LabelColumn([rows])
    if marks is None:
        matcher = NameMatcher(labels.names)
        marks = rare_marks(column.counts, but=matcher.knows)
    # A model's own name may hold a comma, which then separates nothing.
    cells = [cell for cell in column.without(marks).counts if cell not in labels.names]
    separator = named_character(separator_option) or problems.separator_in(cells)
    are_vectors = vector_length(cells) == len(labels.names)
    # Under single_label too, so that a list of the model's labels is refused for what it is.
    is_list = separator and all(piece.strip() in labels.names for cell in cells for piece in cell.split(separator))
    return LabelFormat(
        labels.problem, separator if is_list or labels.problem == "multi_label" else None, are_vectors, marks=marks
    )


def columns_named_after(labels: LabelSpace | None) -> Sequence[str]:
    """The columns that a model's outputs may be named after. Numbers would be taken for positions."""
    if labels is None or labels.problem == "single_label" or any(name.isdigit() for name in labels.names):
        return ()
    return labels.names


def label_columns_differ(first: Rows, rows: Rows) -> UserError:
    return UserError(
        f"{first.source} has its labels in {listed(first.label_columns)}, but {rows.source} in "
        f"{listed(rows.label_columns)}. Name the columns that both have with --data.label-column."
    )


def has_number_for_each_label(rows: Rows) -> bool:
    """Returns whether the rows have a column for each label or a vector, and so do not name their labels."""
    return len(rows.label_columns) > 1 or bool(vector_length(_LabelColumn([rows]).counts))


def names_in(rows: Rows) -> set[str]:
    """Returns what another file's label column may hold, if it has the same labels as these rows."""
    if len(rows.label_columns) > 1:
        return {name.rpartition(".")[2] for name in rows.label_columns} | set(rows.label_columns)
    cells = set(_LabelColumn([rows]).counts)
    return cells.union(*(as_named_shares(cell) or () for cell in cells if cell.startswith("{")))


def _label_format(
    labelled: Sequence[Rows], column: _LabelColumn, problem: Problem | None, separator: str | None
) -> LabelFormat:
    first = labelled[0]
    if len(first.label_columns) == 1:
        return problems.infer_format(column.counts, column.locate, problem, separator)
    if problem == "regression":
        raise UserError(
            f"{first.source}: a regression learns one column, not {listed(first.label_columns)}. "
            "Name one with --data.label-column."
        )
    first_names = {name_key(name): name for name in reversed(first.label_columns)}
    for rows in labelled[1:]:
        if sorted(map(name_key, rows.label_columns)) != sorted(map(name_key, first.label_columns)):
            raise label_columns_differ(first, rows)
        rows.label_columns = [first_names[name_key(name)] for name in rows.label_columns]
    shares = [row for row in map(column_shares, set(first.labels)) if row and None not in row]
    return LabelFormat(problem or problems.problem_of_shares(cast(Any, shares), lambda: first.source))


def _declared_classes(column: _LabelColumn, count: int) -> tuple[str, ...]:
    names = tuple(map(str, range(count)))
    cell = min(column.counts.keys() - set(names), default=None)
    if cell is not None:
        raise UserError(
            f"{column.locate(cell)}: the label {quoted(cell)} is outside the {count} classes of the meta_data file. "
            "Correct its num_labels, or remove it."
        )
    return names


def _names(
    labelled: Sequence[Rows], column: _LabelColumn, label_format: LabelFormat, meta: MetaData | None
) -> tuple[str, ...]:
    first = labelled[0]
    if label_format.problem == "regression":
        name = first.label_columns[0]
        return ("score" if name.isdigit() or first.tokens is not None else name,)
    if len(first.label_columns) > 1:
        return distinct_names(first.label_columns)
    if label_format.vectors:
        return tuple(map(str, range(vector_length(column.counts) or 0)))
    if meta and meta.class_count:
        return _declared_classes(column, meta.class_count)
    names = {name for cell in column.counts for name in label_format.shares_in(cell)}
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{first.source}: {listed(first.label_columns)} has {len(names):,} different labels; the limit is "
            f"{MAX_CLASSES:,}. Check --data.label-column, or pass --data.problem regression for amounts."
        )
    return distinct_names(names)


def _fits_model(known: LabelSpace, found: LabelSpace, options: Options) -> bool:
    # A file in which each row happens to have one label also fits a multi-label model.
    may_widen = (known.problem, found.problem, options.data.problem) == ("multi_label", "single_label", None)
    if known.problem != found.problem and not may_widen:
        return False
    matcher = NameMatcher(known.names)
    return known.problem == "regression" or matcher.covers(found.names, needs_every_position=options.do_training)


def _warn_of_odd_names(names: Sequence[str], column: _LabelColumn) -> None:
    for group in near_duplicates(names)[:10]:
        rarest = min(group, key=lambda name: column.counts[name])
        place = f" ({column.locate(rarest)})" if column.counts[rarest] else ""
        problem = f"The labels {listed(group)} differ only in case, spaces or a period{place}"
        log.warning("%s, and count as different. If they are one, spell them alike.", problem)
    words = [name for name in names if as_number(name) is None]
    strays = words if 2 * len(words) < len(names) else [name for name in words if name in _SPREADSHEET_ERRORS]
    for name in [name for name in strays if column.counts[name]][:5]:
        problem = f"{column.locate(name)}: {quoted(name)} counts as a class of its own"
        log.warning("%s. If it means that the label is missing, empty the cell.", problem)
    if len(names) > 4 and len(names) > 0.7 * sum(column.counts.values()) > 0:
        log.warning("Most of the %d labels occur only once. Is --data.label-column right?", len(names))


def _describe(labels: LabelSpace, label_format: LabelFormat, column: _LabelColumn) -> str:
    if labels.problem == "regression":
        example = next((cell for cell in column.counts if "," in cell), None)
        return "regression" + (f", reading {quoted(example)} as {as_number(example)}" if example else "")
    separated = f", separated by {label_format.separator!r}" if label_format.separator else ""
    separated = ", by their place in a vector" if label_format.vectors else separated
    noun = "classes" if labels.problem == "single_label" else "labels"
    return f"{labels.problem}, with {len(labels.names)} {noun}{separated}: {listed(labels.names, 5)}"


def choose_labels(
    labelled: Sequence[Rows], options: Options, known: LabelSpace | None, meta: MetaData | None
) -> TargetEncoder:
    """`labelled` holds the rows of every split that has labels, the training rows first."""
    column, problem, marks = _LabelColumn(labelled), options.data.problem, options.data.no_label
    if marks is None:
        marks = rare_marks(column.counts, but=NameMatcher(known.names if known else ()).knows)
    column = column.without(marks)
    if problem is None and meta and (meta.is_regression or meta.class_count) and not vector_length(column.counts):
        problem = "regression" if meta.is_regression else "single_label"
    if problem is None and known and not options.do_training and len(labelled[0].label_columns) == 1:
        problem = known.problem
    label_format = _label_format(labelled, column, problem, named_character(options.data.label_separator))
    label_format = label_format._replace(marks=marks)
    labels = LabelSpace(label_format.problem, _names(labelled, column, label_format, meta))
    if known and _fits_model(known, labels, options):
        labels = known
        log.info("The labels are those of the model, and keep its order.")
    elif labels.problem != "regression":
        if not label_format.vectors:
            _warn_of_odd_names(labels.names, column)
        if not (label_format.vectors or label_format.separator):
            problems.warn_of_combinations(column.counts, column.locate)
        if labels.problem == "single_label" and len(labels.names) == 1:
            raise UserError(
                f"{labelled[0].source}: every row has the label {listed(labels.names)}, so there is nothing to tell "
                "apart. Add rows of another class, or set --data.label-column."
            )
    override = "" if options.data.problem else " --data.problem overrides that."
    log.info("The problem is %s.%s", _describe(labels, label_format, column), override)
    return TargetEncoder(labels, label_format)


def _present_labels(split: Split, labels: LabelSpace) -> set[int]:
    if split.targets is None:
        return set()
    is_multi_label = labels.problem == "multi_label"
    return set((np.flatnonzero(split.targets.any(axis=0)) if is_multi_label else np.unique(split.targets)).tolist())


def warn_of_unseen_classes(labels: LabelSpace, phases: Sequence[Split], held_out: Sequence[Split]) -> None:
    if labels.problem == "regression" or not phases:
        return
    trained = set().union(*(_present_labels(phase, labels) for phase in phases))
    for split in held_out:
        unseen = [labels.names[index] for index in sorted(_present_labels(split, labels) - trained)]
        if unseen:
            problem = f"{split.source} has labels that no training row has"
            log.warning("%s, so the model cannot learn them: %s.", problem, listed(unseen, 20))
