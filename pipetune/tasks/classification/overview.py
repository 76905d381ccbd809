"""A look at the data before training."""

from __future__ import annotations

import logging
from typing import Hashable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.data_utils.dataset import Dataset, LabelSpace, Split
from pipetune.data_utils.examples import Examples
from pipetune.tasks.classification.labels import class_counts, positive_class
from pipetune.utilities import terminal

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 8


def length_row(name: str, full_lengths: np.ndarray, cut: int) -> list[str]:
    low, middle, high = np.percentile(full_lengths, [0, 50, 100]).astype(int)
    return [name, f"{len(full_lengths):,}", f"{low} / {middle} / {high}", f"{cut:,}"]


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


def _contents(split: Split) -> Iterator[Hashable]:
    tokens = split.tokens
    if tokens is not None:
        return (tokens.segment(row, 0)[0].tobytes() for row in range(len(split)))
    return zip(*((text.strip() for text in column) for column in split.texts))


def shared_rows(held_out: Split, training: Sequence[Split]) -> int:
    """How many held-out rows have the text of a training row."""
    own = list(_contents(held_out))
    wanted = set(own)
    seen = {content for split in training for content in _contents(split) if content in wanted}
    return sum(content in seen for content in own)


def describe(dataset: Dataset, encoded: Mapping[str, Examples], max_length: int, long_texts: str) -> None:
    cut = {name: int(np.sum(examples.lengths < examples.full_lengths)) for name, examples in encoded.items()}
    rows = [length_row(name, examples.full_lengths, cut[name]) for name, examples in encoded.items()]
    columns = ["split", "rows", "tokens: min / median / max", f"cut at {max_length}"]
    log.info("Data: %s\n%s", dataset.name, terminal.table(columns, rows))
    if long_texts == "head" and sum(cut.values()) > 0.1 * sum(map(len, encoded.values())):
        log.warning("Many rows lose their end. To keep more, raise --max-seq-length or use --long-texts windows")
    if dataset.phases and dataset.phases[0].targets is not None:
        log.info("%s", _classes(dataset.labels, dataset.phases[0].targets))
    for name, split in dataset.held_out.items():
        shared = shared_rows(split, dataset.phases) if split.targets is not None else 0
        if shared:
            log.warning(
                "%s of the %s %s rows have the text of a training row, which flatters the score",
                *(f"{shared:,}", f"{len(split):,}", name),
            )
