"""A worker that times prediction: of many rows in one call, and of one text at a time."""

from __future__ import annotations

import statistics
import sys
from pathlib import Path
from typing import Any, Callable, List, Mapping, Sequence

from benchmarks.harness import CLOSE_ENOUGH, ROOT, peak_memory
from benchmarks.turns import answer, read_rows, requests, seconds

SINGLE_TEXTS = 16

Texts = Sequence[Sequence[str]]  # a row is one text, or two
Predict = Callable[[Texts], List[str]]


def read_texts(path: str) -> list[list[str]]:
    """Returns the texts of each row of a file that `samples.Rows` wrote."""
    return [[row[name] for name in ("sentence1", "sentence2", "source") if name in row] for row in read_rows(path)]


def serve(ways: Sequence[Predict], one: Predict, rows: str, single_texts: int = SINGLE_TEXTS) -> None:
    """Answers with the rate of the fastest of the `ways` to predict many rows, and with the latency of `one`.

    The first request must say that it `warms_up`. OpenVINO prepares each shape when it first meets it, so the warm-up
    covers all that will be timed. Ways that are far behind are left out of later turns.
    """
    texts = read_texts(rows)
    labels = [row.get("label") for row in read_rows(rows)]
    singles = texts[:: max(1, len(texts) // single_texts)][:single_texts]
    for request in requests():
        if request.get("warms_up"):
            for way in ways:
                predictions = way(texts)
            for row in singles:
                one([row])
            answer({"accuracy": statistics.mean(predicted == label for predicted, label in zip(predictions, labels))})
            continue
        rates = [len(texts) / seconds(way, texts) for way in ways]
        ways = [way for way, rate in zip(ways, rates) if rate >= CLOSE_ENOUGH * max(rates)]
        latency = 1000 * statistics.median(seconds(one, [row]) for row in singles)
        answer({"rate": max(rates), "latency": latency, "memory": peak_memory()})


def predict(
    model: str, rows: str, options: Mapping[str, Any], checkout: str = str(ROOT), single_texts: int = SINGLE_TEXTS
) -> None:
    """Serves turns with the `Predictor` of a checkout of pipetune."""
    sys.path.insert(0, checkout)
    import pipetune

    assert Path(pipetune.__file__).parent == Path(checkout, "pipetune")
    with pipetune.load(model, logging="ERROR", **options) as predictor:

        def predictions(texts: Texts) -> list[str]:
            first, *second = map(list, zip(*texts))
            return [str(row["prediction"]) for row in predictor.predict(first, second[0] if second else None)]

        serve([predictions], predictions, rows, single_texts)
