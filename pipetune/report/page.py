"""report.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np
import yaml

from pipetune.backends.engine import Span
from pipetune.backends.plan_summary import headline
from pipetune.model import stages as staging
from pipetune.report import charts
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.tasks.task import Findings
from pipetune.utilities.writing import whole_file

_SAMPLED_UPDATES = 30
_MOST_CLASSES_DRAWN = 160


def number(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else value


def _curves(setup: Setup, folder: RunFolder, exported: int) -> list[charts.Chart]:
    records = [json.loads(line) for line in folder.metrics.read_text(encoding="utf-8").splitlines()]

    def points(name: str) -> list[tuple[float, float]]:
        return [(record["update"], record[name]) for record in records if record.get(name) is not None]

    metric = setup.leading_metric if setup.leading_metric != "loss" else setup.task.metric_names[0]
    drawn = [
        charts.curves("Loss", {"training": points("loss"), "validation": points("val_loss")}, exported),
        charts.curves(metric, {"training": points(metric), "validation": points(f"val_{metric}")}, exported),
        charts.curves("Learning rate", {"training": points("learning_rate")}),
    ]
    return [chart for chart in drawn if chart]


def _packing(setup: Setup) -> dict[str, Any] | None:
    """Measured on updates spread over the run."""
    if not len(setup.order):
        return None
    feed, batching = setup.feed, setup.plan.batching
    real = computed = padded = 0
    for update in np.unique(np.linspace(0, len(setup.order) - 1, _SAMPLED_UPDATES).astype(int)).tolist():
        batches = [batch for share in feed.micro_batches(update, range(batching.replicas)) for batch in share]
        real += sum(batch.real_tokens for batch in batches)
        computed += sum(batch.computed_tokens for batch in batches)
        if setup.plan.backend == "ipu":  # it also computes the filler up to its depth
            computed += (batching.micro_batches * batching.replicas - len(batches)) * batches[0].computed_tokens
        sizes = [piece.size for rows in feed.rows(update) for row in rows for piece in row]
        padded += max(sizes) * len(sizes)
    return {"fill": real / computed, "padded_fill": real / padded}


def _timeline(setup: Setup, spans: Sequence[Span]) -> dict[str, Any] | None:
    if not spans:
        return None
    seconds = max(span.end for span in spans)
    lanes = []
    for place in sorted({(span.replica, span.stage) for span in spans}):
        own = [span for span in spans if (span.replica, span.stage) == place]
        name = f"replica {place[0]}, " * (setup.plan.batching.replicas > 1) + f"stage {place[1]}"
        lanes.append(
            {
                "name": name,
                "blocks": staging.describe(setup.plan.stages[place[1]]),
                "idle": 1 - sum(span.end - span.start for span in own) / seconds,
                "spans": [(span.kind, span.start / seconds, (span.end - span.start) / seconds) for span in own],
            }
        )
    return {"seconds": seconds, "lanes": lanes}


def _confusion(names: Sequence[str], counts: np.ndarray) -> dict[str, Any]:
    """With very many classes, those that are involved in most mistakes."""
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(shown, shown)]
    counts = counts[np.ix_(shown, shown)]
    cells = [(int(i), int(j), int(counts[i, j]), float(shares[i, j])) for i, j in zip(*counts.nonzero())]
    return {"names": [names[index] for index in shown], "cells": cells, "left_out": len(names) - len(shown)}


def write_report(
    setup: Setup, folder: RunFolder, results: Mapping[str, Any], findings: Mapping[str, Findings], spans: Sequence[Span]
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = number
    task, lengths = setup.task, setup.task.token_lengths
    page = environment.get_template("report.html.j2").render(
        name=folder.path.resolve().name,
        model=task.pretrained.name,
        data=task.name,
        layout=headline(setup.plan),
        results=results,
        metric_names=task.metric_names,
        findings=findings,
        confusions={split: _confusion(*own.confusion) for split, own in findings.items() if own.confusion},
        scatters={split: charts.scatter(*own.scatter) for split, own in findings.items() if own.scatter},
        curves=_curves(setup, folder, results["train"]["exported_update"]),
        lengths=charts.histogram(lengths, setup.workload.max_length) if len(lengths) else None,
        longer=int((lengths > setup.workload.max_length).sum()),
        max_length=setup.workload.max_length,
        packing=_packing(setup),
        timeline=_timeline(setup, spans),
        options=yaml.safe_dump(setup.options.model_dump(exclude_unset=True), sort_keys=False, allow_unicode=True),
        frame=charts,
    )
    with whole_file(folder.report) as stream:
        stream.write(page)
