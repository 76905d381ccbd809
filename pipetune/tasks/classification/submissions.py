"""The submission files of GLUE and of competitions."""

from __future__ import annotations

import csv
import logging
import re
from pathlib import Path
from typing import Sequence

import numpy as np

from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.schemas.label_names import BINARY_VALUES
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.sniffing.sniff import read_table
from pipetune.data_utils.splits import glue
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.labels import positive_class
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import whole_file

log = logging.getLogger(__name__)

_NEGATIONS = ("no", "not", "non", "isnt")
_ARTICLES = ("a", "an", "the")
_OF_A_PROBABILITY = {"p", "pr", "prob", "probs", "proba", "probability", "of", "class", "label", "score", "pred"}


def write_glue_submission(task_name: str, split: str, labels: LabelSpace, logits: np.ndarray, folder: Path) -> None:
    task = glue.TASKS[task_name]
    stem = task.folder + ({"test": "-m", "test_mismatched": "-mm"}[split] if task_name == "mnli" else "")
    if labels.problem == "regression":
        values = [f"{value:.3f}" for value in np.clip(logits[:, 0], 0, 5)]  # the server refuses others
    else:
        written = [task.written[task.names.index(name.casefold())] for name in labels.names]
        values = [written[index] for index in logits.argmax(1)]
    with whole_file(folder / f"{stem}.tsv") as stream:
        stream.write("index\tprediction\n" + "".join(f"{index}\t{value}\n" for index, value in enumerate(values)))


def _words(name: str) -> list[str]:
    """`isFraud` and `is_fraud` both give is, fraud."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _class_named_in(column: str, labels: LabelSpace) -> int | None:
    """The one class that a column such as `fraud`, `is_fraud` or `prob_not_fraud` speaks of."""
    names = labels.names
    if column in names:
        return names.index(column)
    words, found = _words(column), []
    for index, name in enumerate(map(_words, names)):
        found += [(len(name), index, at) for at in range(len(words)) if name and words[at : at + len(name)] == name]
    longest = [match for match in found if match[0] == max(found)[0]]
    if len(longest) != 1:
        return None
    length, index, at = longest[0]
    before = [word for word in words[:at] if word not in _ARTICLES][-1:]
    after = words[at + length :][:1]
    if set(before) & set(_NEGATIONS) or after == ["free"]:
        return 1 - index if labels.problem == "single_label" and len(names) == 2 else None
    return index


def _asks_yes_or_no(column: str, names: Sequence[str]) -> bool:
    """`no_show` is a question that the classes yes and no answer, while `prob_no` names one of them."""
    answers = {name.casefold() for name in names}
    return answers <= BINARY_VALUES.keys() and not set(_words(column)) <= answers | _OF_A_PROBABILITY


def _outputs(template: str, columns: Sequence[str], labels: LabelSpace) -> list[int]:
    """The model's output for each column."""
    names = labels.names
    if labels.problem == "regression" and len(columns) == 1:
        return [0]
    named = [_class_named_in(column, labels) for column in columns]
    if len(columns) == 1 and labels.problem == "single_label" and len(names) == 2:
        if _asks_yes_or_no(columns[0], names):
            named = [None]
        if named[0] is not None and (columns[0] in names or not labels.positive):
            return [named[0]]
        index = positive_class(labels)
        if not labels.positive:
            log.warning(
                "The column '%s' of %s names no class, and gets the probability of '%s'. For that of '%s', set "
                "--data.positive-class",
                *(columns[0], template, names[index], names[1 - index]),
            )
        elif named[0] not in (None, index):
            message = "The column '%s' of %s gets the probability of '%s', as data.positive_class asks"
            log.warning(message, columns[0], template, names[index])
        return [index]
    indices = [index for index in named if index is not None]
    if labels.problem == "regression" or not columns or len(set(indices)) < len(columns):
        raise UserError(
            f"After its id, {template} has the columns {', '.join(columns) or '(none)'}. It needs one column per "
            f"class ({', '.join(names[:10])}), or a single one for two classes or a regression."
        )
    return indices


class Submission:
    """A template's ids, in its order, each with the test row of the same id. It is checked before training."""

    def __init__(self, template: str, labels: LabelSpace, test_ids: Sequence[str]) -> None:
        self._columns, rows = read_table(template)
        self._ids = [row[0] for row in rows]
        row_of = {normalize_cell(row_id): row for row, row_id in enumerate(test_ids)}
        if len(row_of) < len(test_ids):
            raise UserError(
                "data.submission_template is joined by id, but ids repeat in the test file. Make them unique."
            )
        missing = [row_id for row_id in self._ids if normalize_cell(row_id) not in row_of]
        if missing:
            raise UserError(
                f"{template} has {len(missing)} ids that the test file lacks, such as '{missing[0]}'. "
                "Name the test file's id column with --data.id-column, or use the matching template."
            )
        self._rows = [row_of[normalize_cell(row_id)] for row_id in self._ids]
        self._outputs = _outputs(template, self._columns[1:], labels)
        if labels.problem != "regression":
            meanings = [f"{column} = P({labels.names[i]})" for column, i in zip(self._columns[1:6], self._outputs)]
            log.info("Submission: %s%s", ", ".join(meanings), ", ..." * (len(self._outputs) > len(meanings)))

    def write(self, labels: LabelSpace, logits: np.ndarray, path: Path) -> None:
        """All text in it is the template's own, and a server matches it exactly, so none gets an apostrophe."""
        values = logits if labels.problem == "regression" else metrics.probabilities(labels, logits)
        with whole_file(path) as stream:
            writer = csv.writer(stream, lineterminator="\n")
            writer.writerow(self._columns)
            for row_id, row in zip(self._ids, values[self._rows][:, self._outputs]):
                writer.writerow([row_id, *(f"{value:.8g}" for value in row)])
