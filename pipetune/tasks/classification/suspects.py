"""Rows whose labels look wrong.

Two judges give each row a loss, and the mean is its suspicion. The fine-tuned model knows more, but has seen the labels
of its training rows and may have learnt them by heart. A linear model never judges a row that it has seen.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.analysis import SHOWN_CHARACTERS, answers, row_text
from pipetune.tasks.classification.labels import class_counts
from pipetune.utilities.analysis import ReportTable

# The fine-tuned model reads only the rows of each split that the linear one doubts most.
_SHARE_JUDGED, _FEWEST_JUDGED, _MOST_JUDGED = 0.25, 100, 2000
_MOST_LISTED = 1000
_MOST_OF_A_CLASS = 0.5
_OUTLYING = 3.0  # a regression's error, in root mean squares of the linear model's errors


class Judged(NamedTuple):
    """Labelled rows, with both judges' logits."""

    name: str
    rows: Split
    by_model: np.ndarray
    by_linear: np.ndarray
    usual_loss: float  # the linear model's mean over the whole split, of which `rows` are the worst


def most_doubted(losses: np.ndarray) -> np.ndarray:
    """The numbers of the rows that are worth the model's time, in order. `losses` are the linear model's."""
    count = int(np.clip(_SHARE_JUDGED * len(losses), _FEWEST_JUDGED, _MOST_JUDGED))
    return np.sort(np.argsort(-losses, kind="stable")[:count])


def _disagreements(labels: LabelSpace, part: Judged, suggested: np.ndarray) -> np.ndarray:
    """bool [rows, outputs]: for a class or a label, whether the row has it though the judges would not give it."""
    assert part.rows.targets is not None
    if labels.problem == "multi_label":
        return (part.rows.targets > 0.5) & (suggested < 0.5)
    return (part.rows.targets[:, None] == np.arange(len(labels.names))) & (suggested != part.rows.targets)[:, None]


def _suggestions(labels: LabelSpace, parts: Sequence[Judged], targets: np.ndarray) -> list[np.ndarray]:
    """Returns what the judges together would answer for each part's rows. `targets` are those of all rows.

    Judges that doubt most rows of a class have not learnt that class, so its rows keep it.
    """
    plain = replace(labels, temperature=1.0, thresholds=None)
    suggested = [metrics.decisions(plain, (part.by_model / labels.temperature + part.by_linear) / 2) for part in parts]
    if labels.problem == "regression":
        return suggested
    doubted = [_disagreements(labels, part, answer) for part, answer in zip(parts, suggested)]
    is_unlearnt = np.concatenate(doubted).sum(0) > _MOST_OF_A_CLASS * class_counts(labels, targets)
    for part, answer, is_doubted in zip(parts, suggested, doubted):
        assert part.rows.targets is not None
        stays = is_doubted & is_unlearnt
        if labels.problem == "single_label":
            stays = stays.any(1)
        answer[stays] = part.rows.targets[stays]
    return suggested


def listed(labels: LabelSpace, parts: Sequence[Judged], all_targets: np.ndarray) -> ReportTable:
    """The rows on which the judges together disagree with the label, the most suspect first."""
    plain = replace(labels, temperature=1.0, thresholds=None)
    lines: list[list[Any]] = []
    for part, suggested in zip(parts, _suggestions(labels, parts, all_targets)):
        targets = part.rows.targets
        assert targets is not None
        model_losses = metrics.row_losses(plain, targets, part.by_model / labels.temperature)
        suspicion = (model_losses + metrics.row_losses(plain, targets, part.by_linear)) / 2
        if labels.problem == "regression":
            disagree = np.abs(suggested - targets) > _OUTLYING * np.sqrt(part.usual_loss)
        else:
            disagree = (suggested != targets).reshape(len(targets), -1).any(1)
        found = np.flatnonzero(disagree)
        found = found[np.argsort(-suspicion[found], kind="stable")[:_MOST_LISTED]]
        for row, label, other in zip(
            found.tolist(), answers(labels, targets[found]), answers(labels, suggested[found])
        ):
            text = row_text(part.rows, row, SHOWN_CHARACTERS)
            lines.append([part.name, part.rows.ids[row], text, label, other, float(f"{suspicion[row]:.4g}")])
    lines.sort(key=lambda line: -line[-1])
    columns = ["split", "id", "text", "label", "suggested", "suspicion"]
    return ReportTable("Labels that look wrong", columns, lines[:_MOST_LISTED])
