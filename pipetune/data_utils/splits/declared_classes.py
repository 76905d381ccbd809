"""Classes that are known before any file is read: those of `data.classes`, of a teacher, and `data.other_class`."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, NamedTuple

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.label_names import NameMatcher, near_duplicates, normalize_label
from pipetune.data_utils.schemas.rows import LabelCells, LabelSpace, Rows
from pipetune.data_utils.schemas.targets import TargetEncoder
from pipetune.data_utils.sniffing import label_spaces
from pipetune.options.data import DataOptions
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import listed, quoted


class Declared(NamedTuple):
    """A label space that the files must keep to, and the words for a file that does not."""

    labels: LabelSpace
    origin: str
    fix: str
    takes_positions: bool = False  # whether a file may number the classes from 0


def with_other_class(labels: LabelSpace, name: str | None) -> LabelSpace:
    """Returns `labels` with this class as the answer for "none of these". It is added if it is new."""
    if name is None:
        return labels
    if labels.problem != "single_label":
        raise UserError(f"data.other_class needs one class for each row, but this is {labels.problem}. Remove it.")
    index = NameMatcher(labels.names).by_name(name)
    if index is None:
        return replace(labels, names=(*labels.names, name), other=name)
    return replace(labels, other=labels.names[index])


def declared_by_options(data: DataOptions) -> Declared | None:
    """Returns the classes of `data.classes`, if that is set."""
    if not data.classes:
        return None
    if data.problem not in (None, "single_label"):
        raise UserError(f"data.classes needs one class for each row, but data.problem is {data.problem}. Remove one.")
    names = tuple(map(normalize_label, data.classes))
    if not all(names):
        raise UserError("data.classes has an empty name. Remove it.")
    for group in near_duplicates(names):
        raise UserError(f"data.classes names one class twice: {listed(group)}. Keep one.")
    labels = with_other_class(LabelSpace("single_label", names), data.other_class)
    if len(labels.names) < 2:
        raise UserError(
            f"data.classes has only {listed(names)}, so there is nothing to tell apart. List two names or more, as in "
            "`--data.classes billing delivery`, or put them in a --config."
        )
    return Declared(labels, "data.classes", "Correct the label, or list its class in --data.classes.")


def _check_names(declared: Declared, rows: Rows, encoder: TargetEncoder) -> None:
    label_format = encoder.label_format
    names = declared.labels.names
    found: dict[str, LabelCells] = {}  # name -> the first cells that hold it
    for cells in dict.fromkeys(rows.labels):
        if len(cells) == 1 and cells[0] not in label_format.missing_values:
            for name in [cells[0]] if cells[0] in names else label_format.probabilities_in(cells[0]):
                found.setdefault(name, cells)
    matcher = NameMatcher(names)
    unknown = [name for name in found if not matcher.knows(name)]
    if not unknown or (declared.takes_positions and matcher.covers(found, needs_every_position=True)):
        return
    if len(unknown) == len(found):
        raise UserError(
            f"No class of {declared.origin} ({listed(names, 8)}) matches a label of {rows.source} "
            f"({listed(unknown, 8)}). {declared.fix} If the labels are in another column, set --data.label-column."
        )
    raise UserError(
        f"{rows.location_of(found[unknown[0]])}: {quoted(unknown[0])} is not among the classes of {declared.origin}, "
        f"{listed(names, 8)}.{suggestion(unknown[0], names)} {declared.fix}"
    )


def declared_encoders(declared: Declared, labelled: Iterable[Rows], spec: ReadSpec) -> list[TargetEncoder]:
    """Returns an encoder for each split. A label outside the declared classes is an error."""
    encoders = []
    for rows in labelled:
        encoder = TargetEncoder(declared.labels, label_spaces.model_label_format(declared.labels, rows, spec))
        if declared.labels.problem != "regression" and encoder.label_format.form != "vectors":
            _check_names(declared, rows, encoder)
        encoders.append(encoder)
    return encoders
