"""All the splits of a run whose examples are the rows of a table."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from pipetune.data_utils.history import History, SplitRecord
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.unlabelled import Unlabelled


@dataclass
class Dataset:
    """All the splits of a run, with their targets in one label space."""

    name: str
    labels: LabelSpace
    phases: list[Split]  # the labelled training rows of each phase; empty if there are none
    held_out: dict[str, Split]  # validation, validation_mismatched, test, test_mismatched
    metrics: tuple[str, ...] = ()  # a benchmark's official metrics, which lead the others
    reading: Reading = field(default_factory=Reading)
    split_off: np.ndarray | None = None  # the numbers of the training file's rows that were taken for validation
    hub_name: str | None = None  # `data.hub_dataset`, with the commit that was read
    folds: np.ndarray | None = None  # int [rows of the training files]: the fold of each, from 1
    unlabelled: Unlabelled | None = None
    validation_fraction: float | None = None  # if it is not that of the options

    def split_record(self, history: History, *, trains_on_validation: bool = False) -> SplitRecord:
        phases = [phase.keys for phase in self.phases]
        validated = [split.keys for name, split in self.held_out.items() if name.startswith("validation")]
        trained = [*phases, *validated] if trains_on_validation else phases
        return SplitRecord.of(history, trained, validated, self.split_off, self.reading.column_names("label_column"))

    @property
    def text_columns(self) -> list[str]:
        """The names of the training file's text columns, if it has a header."""
        return self.reading.column_names("text_columns")
