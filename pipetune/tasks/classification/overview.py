"""A look at the data before training."""

from __future__ import annotations

import logging
from typing import Mapping

import numpy as np

from pipetune.data_utils.dataset import Dataset, LabelSpace
from pipetune.data_utils.examples import Examples
from pipetune.tasks import checks
from pipetune.tasks.classification.labels import class_counts, positive_class

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 8


def _classes(labels: LabelSpace, targets: np.ndarray) -> str:
    if labels.problem == "regression":
        return f"Regression: targets from {targets.min():.4g} to {targets.max():.4g}, mean {targets.mean():.4g}"
    counts = class_counts(labels, targets)
    entries = [f"{labels.names[index]} {counts[index]:,}" for index in np.argsort(-counts, kind="stable")]
    if len(entries) > _CLASSES_SHOWN:
        entries[_CLASSES_SHOWN // 2 : -_CLASSES_SHOWN // 2] = ["..."]
    line = f"{len(counts)} {'labels' if labels.problem == 'multi_label' else 'classes'}: {', '.join(entries)}"
    is_binary = labels.problem == "single_label" and len(counts) == 2
    return f"{line}; F1 is that of '{labels.names[positive_class(labels.names)]}'" if is_binary else line


def describe(dataset: Dataset, encoded: Mapping[str, Examples], max_length: int, long_texts: str) -> None:
    cut = checks.log_lengths(dataset.name, encoded, max_length)
    if long_texts == "head" and sum(cut.values()) > 0.1 * sum(map(len, encoded.values())):
        log.warning("Many rows lose their end. To keep more, raise --max-seq-length or use --long-texts windows")
    if dataset.phases and dataset.phases[0].targets is not None:
        log.info("%s", _classes(dataset.labels, dataset.phases[0].targets))
    for name, split in dataset.held_out.items():
        if split.targets is not None:
            checks.warn_of_shared_rows(name, split, dataset.phases)
