"""A task's analysis of its results, as plain data for the report, wandb and the terminal."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any, Callable, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

RESAMPLES = 200
TO_LABEL = "to_label.csv"

Curve = List[Tuple[float, float]]


@dataclass(frozen=True)
class ReportTable:
    """Rows to show under a title. Cells may hold users' text, so whoever shows them must escape them."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Mark(NamedTuple):
    """A stretch of a `Highlighted` text."""

    start: int
    end: int
    kind: str  # right or wrong
    label: str = ""


@dataclass(frozen=True)
class Highlighted:
    """A cell of a `ReportTable` in which some stretches are marked."""

    text: str
    marks: Sequence[Mark]

    @property
    def parts(self) -> list[tuple[str, str, str]]:
        """Returns the text as parts of (text, kind, label). Those between the marks have the kind `plain`."""
        parts, position = [], 0
        for start, end, kind, label in self.marks:
            parts += [(self.text[position:start], "plain", ""), (self.text[start:end], kind, label)]
            position = end
        return [*parts, (self.text[position:], "plain", "")]

    def __str__(self) -> str:
        return "".join(
            text if kind == "plain" else f"[{text}|{label}]" if label else f"[{text}]"
            for text, kind, label in self.parts
        )


@dataclass(frozen=True)
class Confidence:
    """How far a model's probabilities can be trusted on one split."""

    reliability: dict[str, Curve]  # (probability, share that came true), as trained and once calibrated
    errors: dict[str, float]  # the expected calibration error of each
    coverage: Curve  # (share of the rows, surest first, and the accuracy on those)
    cuts: ReportTable


@dataclass
class Findings:
    """What a task has fitted and found once training was over, apart from the scores."""

    recorded: dict[str, Any] = field(default_factory=dict)  # for results.json
    notes: dict[str, list[str]] = field(default_factory=dict)  # by split: what else its rows were used for
    tables: dict[str, ReportTable] = field(default_factory=dict)  # of doubtful rows, by the name of their file
    advice: str = ""  # what to try, should a baseline win


@dataclass(frozen=True)
class Resamples:
    """A model's scores on bootstrap resamples. Equal digests mean the same rows, drawn in the same way."""

    digest: str
    rows: int
    scores: dict[str, list[float]]


@dataclass
class ErrorAnalysis:
    """How a model compares with baselines on one split, and where it fails."""

    baselines: dict[str, dict[str, float]] = field(default_factory=dict)  # the scores of each, by its name
    resamples: Resamples | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, by metric
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # names, and counts [true, predicted]
    scatter: tuple[np.ndarray, np.ndarray] | None = None  # true and predicted values
    confidence: Confidence | None = None
    tables: list[ReportTable] = field(default_factory=list)
    samples: ReportTable | None = None  # a few predictions for the terminal


def bootstrap(
    rows: Sequence[object], groups: np.ndarray, score: Callable[[np.ndarray], Mapping[str, float]]
) -> Resamples:
    """Returns what `score` gives for the row numbers of groups that are drawn with replacement.

    `rows` are plain values, such as text and label, and `groups` numbers them from 0. Stored runs are compared resample
    by resample, so a change to the drawing must also change the digest.
    """
    count = int(groups.max()) + 1
    drawing: tuple[object, ...] = (RESAMPLES, list(rows))
    if count < len(rows):
        drawing += (groups.tolist(),)
    random = np.random.RandomState(0)
    samples = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(random.randint(count, size=count), minlength=count)
        samples.append(score(np.repeat(np.arange(len(rows)), times_drawn[groups])))
    digest = hashlib.sha256(ascii(drawing).encode()).hexdigest()[:16]
    return Resamples(digest, count, {name: [float(sample[name]) for sample in samples] for name in samples[0]})
