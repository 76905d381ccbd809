"""What earlier training means for a run's splits, and what the run stores so that later ones can know."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.row_keys import NO_KEYS, RowKeys, all_keys


@dataclass(frozen=True)
class History:
    """What is known before the data is read."""

    # The keys of the rows that the starting model has learnt.
    learnt: np.ndarray = field(default_factory=lambda: NO_KEYS)
    # In a resumed run, the numbers of the training rows that it split off for validation.
    validation_rows: np.ndarray | None = None
    # Format 1 did not store those numbers, so a resume draws them again as it did: without regard to groups.
    is_format_1: bool = False
    # Whether the starting model is from a run whose rows are no longer known.
    is_incomplete: bool = False
    # In a resumed run, how it read each of its files.
    read_specs: Sequence[ReadSpec] = ()
    # In a resumed run, what it worked out with a model before training, such as hard negatives.
    computed: Mapping[str, np.ndarray] = field(default_factory=dict)


NO_HISTORY = History()


@dataclass(frozen=True)
class SplitRecord:
    """How a run has divided its data."""

    learnt: np.ndarray = field(default_factory=lambda: NO_KEYS)  # by the end of the run, the starting model's included
    validation_rows: np.ndarray | None = None  # as in `History`
    data_digest: str | None = None  # of the training and validation texts together, however they are divided
    computed: Mapping[str, np.ndarray] = field(default_factory=dict)  # as in `History`

    @classmethod
    def of(
        cls,
        history: History,
        trained: Sequence[RowKeys],
        validated: Sequence[RowKeys],
        validation_rows: np.ndarray | None = None,
        label_columns: Sequence[str] = (),
    ) -> SplitRecord:
        """Two label columns of one file make two data sets, so their titles count for the digest."""
        texts = np.unique(np.concatenate([NO_KEYS, *(part.texts for part in (*trained, *validated))]))
        digest = hashlib.sha256(texts.tobytes() + ascii(list(label_columns)).encode()).hexdigest()[:16]
        return cls(all_keys(trained, history.learnt), validation_rows, digest)
