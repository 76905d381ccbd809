"""A task's analysis of its results, as plain data for the report, wandb and the terminal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence

import numpy as np

RESAMPLES = 200


@dataclass(frozen=True)
class Table:
    """Rows to show under a title. Cells may hold users' text, so whoever shows them must escape them."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass
class ErrorAnalysis:
    """How a model compares with a baseline on one split, and where it fails."""

    baseline_name: str = ""
    baseline: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, by bootstrap
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # names, and counts [true, predicted]
    scatter: tuple[np.ndarray, np.ndarray] | None = None  # true and predicted values
    tables: list[Table] = field(default_factory=list)
    samples: Table | None = None  # a few predictions for the terminal


def bootstrap(rows: int, score: Callable[[np.ndarray], Mapping[str, float]]) -> dict[str, tuple[float, float]]:
    """The central 95% of each metric that `score` gives for row numbers drawn with replacement."""
    random = np.random.RandomState(0)
    samples = [score(random.randint(rows, size=rows)) for _ in range(RESAMPLES)]
    intervals = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples if np.isfinite(sample[name])]
        if values:
            low, high = np.percentile(values, [2.5, 97.5])
            intervals[name] = float(low), float(high)
    return intervals
