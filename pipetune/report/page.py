"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np
import yaml

from pipetune.backends.engine import TimeSpan
from pipetune.options.training import Options
from pipetune.report import charts
from pipetune.report.distillation import side_by_side
from pipetune.utilities.analysis import Confidence, ErrorAnalysis, ReportTable
from pipetune.utilities.writing import whole_file

_MOST_CLASSES_DRAWN = 160
_MOST_DOUBTFUL_ROWS = 100


@dataclass(frozen=True)
class RunSummary:
    """A finished or stopped run as plain data, from which the report and the model card are made."""

    name: str
    model: str
    data: str
    options: Options  # resolved
    results: Mapping[str, Any]  # as in results.json
    analyses: Mapping[str, ErrorAnalysis]  # by split
    doubtful_rows: Mapping[str, ReportTable]  # by the name of the file that has them all
    defeats: Sequence[str]  # by baselines, in words
    metric_names: Sequence[str]
    records: Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl
    epoch_sizes: Sequence[int]  # by phase
    token_lengths: np.ndarray  # of the training examples, before any are cut
    layout: str
    precision: str
    replicas: int
    stages: Sequence[str]  # the blocks of each, in words
    packing: Mapping[str, float] | None  # `fill` and `padded_fill`
    spans: Sequence[TimeSpan]  # of one update


def number(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else value


def _curves(run: RunSummary) -> list[charts.Chart]:
    def points(name: str) -> list[tuple[float, float]]:
        return [(record["update"], record[name]) for record in run.records if record.get(name) is not None]

    exported, metric = run.results["train"]["exported_update"], run.options.validation.metric
    if metric is None or metric == "loss":
        metric = run.metric_names[0]
    drawn = [
        charts.curves("Loss", {"training": points("loss"), "validation": points("val_loss")}, exported),
        charts.curves(metric, {"training": points(metric), "validation": points(f"val_{metric}")}, exported),
        charts.curves("Learning rate", {"training": points("learning_rate")}),
    ]
    return [chart for chart in drawn if chart]


def _timeline(run: RunSummary) -> dict[str, Any] | None:
    if not run.spans:
        return None
    seconds = max(span.end for span in run.spans)
    lanes = []
    for replica, stage in sorted({(span.replica, span.stage) for span in run.spans}):
        spans = [span for span in run.spans if (span.replica, span.stage) == (replica, stage)]
        lane = {
            "name": f"replica {replica}, stage {stage}" if run.replicas > 1 else f"stage {stage}",
            "blocks": run.stages[stage],
            "idle": 1 - sum(span.end - span.start for span in spans) / seconds,
            "spans": [(span.kind, span.start / seconds, (span.end - span.start) / seconds) for span in spans],
        }
        lanes.append(lane)
    return {"seconds": seconds, "lanes": lanes}


def _confusion(names: Sequence[str], counts: np.ndarray) -> dict[str, Any]:
    """Returns the confusion matrix to draw. Of very many classes, it keeps those with the most mistakes."""
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(shown, shown)]
    counts = counts[np.ix_(shown, shown)]
    cells = [(int(i), int(j), int(counts[i, j]), float(shares[i, j])) for i, j in zip(*counts.nonzero())]
    return {"names": [names[index] for index in shown], "cells": cells, "left_out": len(names) - len(shown)}


def _confidence(confidence: Confidence) -> list[charts.Chart]:
    return [charts.reliability(confidence.reliability), charts.coverage(confidence.coverage)]


def write_report(run: RunSummary, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = number
    lengths, max_length = run.token_lengths, run.options.max_seq_length
    assert max_length is not None
    page = environment.get_template("report.html.j2").render(
        vars(run),
        confusions={split: _confusion(*each.confusion) for split, each in run.analyses.items() if each.confusion},
        scatters={split: charts.scatter(*each.scatter) for split, each in run.analyses.items() if each.scatter},
        confidences={split: _confidence(each.confidence) for split, each in run.analyses.items() if each.confidence},
        most_doubtful_rows=_MOST_DOUBTFUL_ROWS,
        distillation=side_by_side(run.results, run.metric_names),
        curves=_curves(run),
        lengths=charts.histogram(lengths, max_length) if len(lengths) else None,
        longer=int((lengths > max_length).sum()),
        max_length=max_length,
        timeline=_timeline(run),
        options=yaml.safe_dump(run.options.model_dump(exclude_unset=True), sort_keys=False, allow_unicode=True),
        frame=charts,
    )
    with whole_file(path) as stream:
        stream.write(page)
