"""The one label space of a run's files: a fine-tuned model's own if the labels fit it, else the data's."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Sequence, cast

from pipetune.data_utils.readers.cells import as_number, name_key
from pipetune.data_utils.readers.lists import as_named_probabilities, vector_length
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas import label_names
from pipetune.data_utils.schemas.label_names import MAX_CLASSES, NameMatcher, distinct_names, spelling_key
from pipetune.data_utils.schemas.rows import LabelSpace, Rows
from pipetune.data_utils.schemas.targets import LabelFormat, TargetEncoder, column_probabilities
from pipetune.data_utils.schemas.tfrecords import MetaData
from pipetune.data_utils.sniffing import missing_labels, odd_rows, problems
from pipetune.data_utils.sniffing.empty_rows import check_empty_rows
from pipetune.data_utils.sniffing.problems import LabelCounts
from pipetune.options.data import Problem
from pipetune.options.reading import named_character
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_MOSTLY_SINGLES = 0.7  # names for each row
_SHOWN_SPELLINGS = 10


def _cell_counts(rows: Rows) -> Counter[str]:
    """Counts the filled cells of a file that has a single label column."""
    counts = Counter(rows.labels if len(rows.label_columns) == 1 else ())
    return Counter({cells[0]: count for cells, count in counts.items() if any(cells)})


def _label_counts(labelled: Sequence[Rows], spec: ReadSpec) -> LabelCounts:
    """Counts the cells of all the files, but for those that mean no label."""

    def locate(cell: str) -> str:
        return next(rows.location_of((cell,)) for rows in labelled if (cell,) in rows.labels)

    counts: Counter[str] = sum(map(_cell_counts, labelled), Counter())
    return LabelCounts(counts, locate, spec)


def _without_missing_labels(labels: LabelCounts, found: Sequence[str]) -> LabelCounts:
    if not labels.spec.is_given("no_label"):
        for cell in filter(labels.counts.get, found):
            reading = f"{quoted(cell)} is read as no label, in {counted(labels.counts[cell], 'row')}"
            log.warning("%s. If it is a class, pass --data.no-label '[]'.", reading)
    return labels._replace(counts={cell: count for cell, count in labels.counts.items() if cell not in found})


def model_label_format(
    space: LabelSpace, rows: Rows, spec: ReadSpec, known_missing_values: Sequence[str] = ()
) -> LabelFormat:
    """Returns how `rows` write the labels of the problem that a model was trained for."""
    counts = _cell_counts(rows)
    found = list(spec.no_label or ())
    if not spec.is_given("no_label"):
        found += [*known_missing_values, *missing_labels.sure_values(counts, NameMatcher(space.names).knows)]
    # A model's own name may hold a comma, which then separates nothing.
    cells = [cell for cell in counts if cell not in found and cell not in space.names]
    separator = named_character(spec.label_separator) or problems.separator_in(cells)
    form = "vectors" if vector_length(cells) == len(space.names) else "lists"
    # Under single_label too, so that a list of the model's labels is refused for what it is.
    is_list = separator and all(piece.strip() in space.names for cell in cells for piece in cell.split(separator))
    if not (is_list or space.problem == "multi_label"):
        separator = None
    found = list(dict.fromkeys(found))
    return LabelFormat(space.problem, spec.label_form or form, separator, found, spec.empty_means, spec.decimal_sign)


def columns_named_after(space: LabelSpace | None) -> Sequence[str]:
    """Returns the columns that a model's outputs may be named after. Numbers would be taken for positions."""
    if space is None or space.problem == "single_label" or any(name.isdigit() for name in space.names):
        return ()
    return space.names


def label_columns_differ(first: Rows, rows: Rows) -> UserError:
    return UserError(
        f"{first.source} has its labels in {listed(first.label_columns)}, but {rows.source} in "
        f"{listed(rows.label_columns)}. Name the columns that both have with --data.label-column."
    )


def has_number_for_each_label(rows: Rows) -> bool:
    """Returns whether the rows have a column for each label or a vector, and so do not name their labels."""
    return len(rows.label_columns) > 1 or bool(vector_length(_cell_counts(rows)))


def names_in(rows: Rows) -> set[str]:
    """Returns what another file's label column may hold, if it has the same labels as these rows."""
    if len(rows.label_columns) > 1:
        return {name.rpartition(".")[2] for name in rows.label_columns} | set(rows.label_columns)
    cells = set(_cell_counts(rows))
    return cells.union(*(as_named_probabilities(cell) or () for cell in cells if cell.startswith("{")))


def _format_of_columns(labelled: Sequence[Rows], spec: ReadSpec, problem: Problem | None) -> LabelFormat:
    """Returns the format of files with a column for each label, and gives them all the first file's titles."""
    first = labelled[0]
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
    distinct = {cells for rows in labelled[: 1 if spec.is_format_1 else None] for cells in rows.labels}
    probabilities = [row for row in map(column_probabilities, distinct) if row and None not in row]
    return LabelFormat(problem or problems.problem_of_probabilities(cast(Any, probabilities), spec))


def _one_spelling_each(labels: LabelCounts, label_format: LabelFormat, first: Rows) -> list[str]:
    """Returns the names in the cells. Of a name's spellings, it keeps the commonest in the first file."""
    uses: Counter[str] = Counter()
    in_first = _cell_counts(first)
    for cell in labels.counts:
        uses.update(dict.fromkeys(label_format.probabilities_in(cell), in_first[cell]))
    if not labels.spec.merge_spellings:
        return list(uses)
    by_use = [name for name, _ in uses.most_common()]
    for group in label_names.near_duplicates(by_use)[:_SHOWN_SPELLINGS]:
        reading = f"The labels {listed(group)} are read as one, {quoted(group[0])}"
        log.warning("%s. If they differ, pass --data.merge-spellings false.", reading)
    commonest = {spelling_key(name): name for name in reversed(by_use)}
    return [label_names.FASTTEXT_PREFIX.sub("", name) for name in commonest.values()]


def _names(first: Rows, labels: LabelCounts, label_format: LabelFormat, meta: MetaData | None) -> tuple[str, ...]:
    if label_format.problem == "regression":
        name = first.label_columns[0]
        return ("score" if name.isdigit() or first.tokens is not None else name,)
    if len(first.label_columns) > 1:
        return distinct_names(first.label_columns)
    if label_format.form == "vectors":
        return tuple(map(str, range(vector_length(labels.counts) or 0)))
    if meta and meta.class_count:
        declared = tuple(map(str, range(meta.class_count)))
        for cell in sorted(labels.counts.keys() - set(declared)):
            raise UserError(
                f"{labels.locate(cell)}: the label {quoted(cell)} is outside the {len(declared)} classes of the "
                "meta_data file. Correct its num_labels, or remove it."
            )
        return declared
    names = _one_spelling_each(labels, label_format, first)
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{first.source}: {listed(first.label_columns)} has {len(names):,} different labels; the limit is "
            f"{MAX_CLASSES:,}. Check --data.label-column, or pass --data.problem regression for numbers."
        )
    return distinct_names(names)


def _fits_model(known: LabelSpace, found: LabelSpace, options: Options) -> bool:
    # A file in which each row happens to have one label also fits a multi-label model.
    may_widen = (known.problem, found.problem, options.data.problem) == ("multi_label", "single_label", None)
    if known.problem != found.problem and not may_widen:
        return False
    matcher = NameMatcher(known.names)
    return known.problem == "regression" or matcher.covers(found.names, needs_every_position=options.do_training)


def _check_new_names(space: LabelSpace, first: Rows, labels: LabelCounts) -> None:
    count = len(space.names)
    if space.problem == "single_label" and count == 1:
        raise UserError(
            f"{first.source}: every row has the label {listed(space.names)}, so there is nothing to tell apart. Add "
            "rows of another class, or set --data.label-column."
        )
    if count > 4 and count > _MOSTLY_SINGLES * sum(labels.counts.values()) > 0:
        if labels.spec.exporter == "chat":
            raise UserError(f"{first.source}: the answers seldom recur, as classes would. Pass --task text_to_text.")
        log.warning("Most of the %d labels occur only once. Is --data.label-column right?", count)


def _doubt_rows(first: Rows, labels: LabelCounts, label_format: LabelFormat, given_problem: Problem | None) -> None:
    """Stops if the training rows could be read in another way, which would train another model."""
    spec = labels.spec
    if len(first.label_columns) > 1 or not first.texts or label_format.form == "vectors":
        return
    in_first = {cell: count for cell, count in _cell_counts(first).items() if cell in labels.counts}
    odd_rows.doubt_ends(first, spec, in_first, label_format.problem)
    if label_format.problem != "regression" and not label_format.separator and given_problem != "single_label":
        problems.doubt_combinations(labels)
    if label_format.problem == "single_label" and not (given_problem or spec.repeated_texts):
        odd_rows.doubt_repeated_texts(first, spec)
    if label_format.problem == "multi_label" and not str(spec.exporter).startswith("label_studio"):
        empty = {(cell,) for cell in ("", *labels.counts) if not label_format.probabilities_in(cell)}
        check_empty_rows(spec, first.origins[-1], first.numbers, [cells in empty for cells in first.labels])


def describe_labels(encoder: TargetEncoder) -> str:
    space = encoder.labels
    if space.problem == "regression":
        return "regression"
    separator = encoder.label_format.separator
    written = f", separated by {separator!r}" if separator and separator.isprintable() else ""
    if encoder.label_format.form == "vectors":
        written = ", by their place in a vector"
    noun = "classes" if space.problem == "single_label" else "labels"
    return f"{space.problem}, with {len(space.names)} {noun}{written}: {listed(space.names, 5)}"


def _settled_problem(
    first: Rows, labels: LabelCounts, options: Options, known: LabelSpace | None, meta: MetaData | None
) -> Problem | None:
    if options.data.problem:
        return options.data.problem
    if meta and (meta.is_regression or meta.class_count) and not vector_length(labels.counts):
        return "regression" if meta.is_regression else "single_label"
    is_resumed = labels.spec.label_form and not labels.spec.is_given("label_form")
    if known and (is_resumed or (not options.do_training and len(first.label_columns) == 1)):
        return known.problem
    return None


def choose_labels(
    labelled: Sequence[Rows], spec: ReadSpec, options: Options, known: LabelSpace | None, meta: MetaData | None
) -> tuple[TargetEncoder, ReadSpec]:
    """Returns the encoder of all the `labelled` splits, and the first one's spec with the form of its labels."""
    first = labelled[0]
    is_settled = spec.label_form is not None
    spec = spec.choose("people seldom mean a difference in case or spacing", merge_spellings=not spec.is_format_1)
    labels = _label_counts(labelled, spec)
    if spec.no_label is None:
        known_names = list(known.names) if known else []
        if options.data.other_class:  # whose name, such as -1 or N/A, may well look like a mark
            known_names.append(options.data.other_class)
        is_known = NameMatcher(known_names).knows
        missing_labels.stop_if_unsure(labels.counts, is_known, spec, labels.locate)
        found = missing_labels.sure_values(labels.counts, is_known)
        spec = spec.choose("no other cell is a rare sign or a spreadsheet's error", no_label=found)
    labels = _without_missing_labels(labels, spec.no_label or ())

    problem = _settled_problem(first, labels, options, known, meta)
    if len(first.label_columns) > 1:
        label_format = _format_of_columns(labelled, spec, problem)
    else:
        label_format = problems.infer_format(labels, problem)
    label_format = label_format._replace(
        missing_values=spec.no_label or (), empty_means=spec.empty_means, decimal_sign=spec.decimal_sign
    )
    space = LabelSpace(label_format.problem, _names(first, labels, label_format, meta))
    if known and _fits_model(known, space, options):
        space = known
        log.info("The labels are those of the model, and keep its order.")
        is_settled = is_settled or not options.do_training
    elif space.problem != "regression":
        _check_new_names(space, first, labels)
    if not is_settled:
        _doubt_rows(first, labels, label_format, options.data.problem)

    encoder = TargetEncoder(space, label_format)
    with_comma = next((cell for cell in labels.counts if "," in cell and space.problem == "regression"), None)
    example = (
        f", reading {quoted(with_comma)} as {as_number(with_comma)}" if with_comma and not spec.decimal_sign else ""
    )
    override = "" if options.data.problem else " --data.problem overrides that."
    log.info("The problem is %s%s.%s", describe_labels(encoder), example, override)
    separator = label_format.separator or ("none" if label_format.form == "lists" else None)
    return encoder, spec.choose("the cells are written so", label_form=label_format.form, label_separator=separator)
