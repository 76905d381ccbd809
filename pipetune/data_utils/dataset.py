"""What every reader returns: rows of text with their targets, before tokenising."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import numpy as np

from pipetune.data_utils.examples import Examples
from pipetune.options.training import Problem


@dataclass(frozen=True)
class LabelSpace:
    """The outputs of a head: one per class or label, or the single output of a regression."""

    problem: Problem
    names: tuple[str, ...]


@dataclass
class Split:
    """The rows of one split, in input order.

    `targets` is None for unlabelled rows. Otherwise it is int32 [rows] (indices into the label names) for
    single_label, float32 [rows, labels] of 0 and 1 for multi_label, and float32 [rows] for regression.
    """

    source: str  # the files, for messages
    ids: list[str]
    texts: list[list[str]]  # [column][row]; one column, or two for pairs
    targets: np.ndarray | None
    tokens: Examples | None = None  # set, with `texts` empty, by files that are already tokenised

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Sequence[int] | np.ndarray) -> Split:
        rows = np.asarray(rows, dtype=np.int64)
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            texts=[[column[row] for row in rows] for column in self.texts],
            targets=None if self.targets is None else self.targets[rows],
            tokens=None if self.tokens is None else self.tokens.take(rows),
        )


@dataclass
class Dataset:
    name: str
    labels: LabelSpace
    phases: list[Split]  # the training rows of each phase; empty if nothing is trained
    held_out: dict[str, Split]  # validation, validation_mismatched, test, test_mismatched
    metrics: tuple[str, ...] = ()  # a benchmark's official metrics, which lead the others
    text_columns: list[str] = field(default_factory=list)  # their names, so that `predict` can find them again
