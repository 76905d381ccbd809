"""The geometry of the report's charts. The template turns it into SVG, and escapes every label."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from pipetune.utilities.analysis import Curve
from pipetune.utilities.arithmetic import ceil_div

WIDTH, HEIGHT = 380, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 368, 10, 186
_MOST_POINTS, _MOST_DOTS = 120, 2000


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto pixels."""

    low: float
    high: float
    start: float  # in pixels
    end: float
    step: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float, *, whole: bool = False) -> Axis:
        """Returns an axis that covers the values, from one round tick to another."""
        low, high = min(values), max(values)
        span = high - low or abs(high) or 1
        power = 10 ** math.floor(math.log10(span / 5))
        step = max(next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 5), 1 if whole else 0)
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return cls(low, max(high, low + step), start, end, step)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = self.low + self.step * np.arange(round((self.high - self.low) / self.step) + 1)
        return [(self(value), f"{value if abs(value) > self.step / 2 else 0:.6g}") for value in values]


@dataclass
class Chart:
    """All that the template needs to draw one chart, in pixels."""

    title: str
    x_label: str
    x: Axis
    y: Axis
    lines: list[tuple[str, list[tuple[float, float]]]] = field(default_factory=list)  # (name, pixels)
    bars: list[tuple[float, float, float, bool]] = field(default_factory=list)  # (left, width, top, is marked)
    dots: list[tuple[float, float]] = field(default_factory=list)
    marker: tuple[float, str] | None = None  # a labelled vertical line


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Means over runs of points, which also takes the noise out of a curve that was logged at every update."""
    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return [(float(part[-1, 0]), float(part[:, 1].mean())) for part in parts]


def curves(title: str, series: dict[str, list[tuple[float, float]]], exported: int | None = None) -> Chart | None:
    series = {name: _thinned(points) for name, points in series.items() if points}
    points = [point for curve in series.values() for point in curve]
    if not points:
        return None
    x = Axis.covering([0, *(update for update, _ in points)], LEFT, RIGHT, whole=True)
    y = Axis.covering([value for _, value in points], BOTTOM, TOP)
    lines = [(name, [(x(update), y(value)) for update, value in curve]) for name, curve in series.items()]
    return Chart(title, "update", x, y, lines, marker=(x(exported), "saved") if exported else None)


def histogram(lengths: np.ndarray, limit: int) -> Chart:
    """The longest percent share the last bar, so that one huge text does not flatten the rest."""
    top = int(np.percentile(lengths, 99)) + 1
    width = ceil_div(top, 40)
    counts = np.bincount(np.minimum(lengths, top) // width)
    x = Axis.covering([0, len(counts) * width], LEFT, RIGHT, whole=True)
    y = Axis.covering([0, int(counts.max())], BOTTOM, TOP, whole=True)
    bars = [(x(i * width), x(width) - x(0), y(count), i * width > limit) for i, count in enumerate(counts) if count]
    marker = (x(limit), "limit") if limit < x.high else None
    return Chart("Training rows by length", "tokens", x, y, bars=bars, marker=marker)


def scatter(true: np.ndarray, predicted: np.ndarray) -> Chart:
    extent = [float(min(true.min(), predicted.min())), float(max(true.max(), predicted.max()))]
    x, y = Axis.covering(extent, LEFT, RIGHT), Axis.covering(extent, BOTTOM, TOP)
    rows = np.unique(np.linspace(0, len(true) - 1, _MOST_DOTS).astype(int))
    diagonal = [("exact", [(x(x.low), y(y.low)), (x(x.high), y(y.high))])]
    dots = [(x(float(true[row])), y(float(predicted[row]))) for row in rows]
    return Chart("Prediction against label", "label", x, y, diagonal, dots=dots)


def reliability(curves: Mapping[str, Curve]) -> Chart:
    x, y = Axis.covering([0, 1], LEFT, RIGHT), Axis.covering([0, 1], BOTTOM, TOP)
    series = {"exact": [(0.0, 0.0), (1.0, 1.0)], **curves}
    lines = [(name, [(x(claimed), y(share)) for claimed, share in curve]) for name, curve in series.items()]
    return Chart("Share that came true", "probability", x, y, lines)


def coverage(curve: Curve) -> Chart:
    x, y = Axis.covering([0, 1], LEFT, RIGHT), Axis.covering([1, min(0.9, *(point[1] for point in curve))], BOTTOM, TOP)
    line = [(x(share), y(accuracy)) for share, accuracy in curve]
    return Chart("Accuracy against coverage", "share of rows answered, the surest first", x, y, [("accuracy", line)])
