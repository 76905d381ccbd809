"""How well tags and answers are learnt: the defaults on WNUT 17, and XQuAD beside PyTorch."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

import pipetune
from benchmarks.accuracy import SEEDS, Recipes, Row, split_files, spread, tiny
from benchmarks.harness import BERT_TINY, print_table, run_job
from benchmarks.samples import Rows
from pipetune.options.training import DEFAULT_ANSWERING_MODEL
from pipetune.tasks.question_answering import metrics

_EPOCHS = 6
_RATE = 5e-4
_SMALL_SET_SEEDS = 1984, 1, 2


def _scores(records: Sequence[dict[str, Any]], answers: Sequence[str]) -> dict[str, float]:
    return metrics.score(np.array([metrics.row_scores(text, [row["answer"]]) for row, text in zip(records, answers)]))


def _peer_answers(job: str, **arguments: Any) -> Any:
    return run_job("peer_spans", job, **arguments)["answers"]


class Spans(Recipes):
    def wnut(self) -> Iterator[Row]:
        names = {"train": "wnut17train.conll", "validation": "emerging.dev.conll", "test": "emerging.test.annotated"}
        results = self._train("WNUT 17", split_files(self._data / "tokens/wnut17", **names))
        for split in ("validation", "test"):
            yield "WNUT 17", f"{split} F1", f"{results[split]['f1']:.4f}"

    def small_tagger(self) -> Iterator[Row]:
        """The development file is the test file here, so it chooses nothing."""
        folder = self._data / "tokens/wnut17"
        sentences = re.split(r"\n\s*\n", (folder / "wnut17train.conll").read_text(encoding="utf-8"))
        train = self._runs / "wnut-300.conll"
        train.write_text("\n\n".join(sentences[:300]) + "\n", encoding="utf-8")
        files = {"data.train_file": str(train), "data.test_file": str(folder / "emerging.dev.conll")}
        runs = [self._train(f"WNUT 17, 300 sentences {seed}", {**files, "seed": seed}) for seed in _SMALL_SET_SEEDS]
        yield "300 sentences of WNUT 17", "development F1", spread([run["test"]["f1"] for run in runs])

    def published_reader(self) -> Iterator[Row]:
        """We read the official file, and the peer its questions as flat rows."""
        rows = Rows.of_xquad(self._data, DEFAULT_ANSWERING_MODEL)
        output = self._runs / "xquad-predictions.json"
        pipetune.predict(DEFAULT_ANSWERING_MODEL, input=self._data / Rows.XQUAD, output=output)
        ours = list(json.loads(output.read_text(encoding="utf-8")).values())
        theirs = _peer_answers("answer", model=DEFAULT_ANSWERING_MODEL, rows=rows.write(self._runs / "xquad.jsonl"))
        for name, answers in {"pipetune": ours, "PyTorch": theirs}.items():
            yield from ((name, metric, f"{score:.4f}") for metric, score in _scores(rows.records, answers).items())
        yield "both", "the same answer", f"{sum(a == b for a, b in zip(ours, theirs))} of {len(theirs)}"

    def trained_reader(self) -> Iterator[Row]:
        """Every fourth article is held out. The model has never seen SQuAD, so all that it scores is learnt here."""
        rows = Rows.of_xquad(self._data, BERT_TINY)
        titles = list(dict.fromkeys(row["title"] for row in rows.records))[::4]
        is_held = np.array([row["title"] in titles for row in rows.records])
        train = rows.write(self._runs / "xquad-train.jsonl", np.flatnonzero(~is_held))
        validation = rows.write(self._runs / "xquad-validation.jsonl", np.flatnonzero(is_held))
        held = [row for row in rows.records if row["title"] in titles]
        files = {"data.train_file": train, "data.validation_file": validation}
        options = {**tiny(_EPOCHS, _RATE), **files, "max_seq_length": 384, "max_answer_length": 30}
        recipe = {"model": BERT_TINY, "rows": train, "validation": validation, "epochs": _EPOCHS, "rate": _RATE}
        runs = {
            "untrained": [self._train("XQuAD, untrained", {**options, "do_training": False})["validation"]],
            "pipetune": [self._train(f"XQuAD {seed}", {**options, "seed": seed})["validation"] for seed in SEEDS],
            "Trainer": [_scores(held, _peer_answers("train_and_answer", **recipe, seed=seed)) for seed in SEEDS],
        }
        for name, own in runs.items():
            yield from ((name, metric, spread([run[metric] for run in own])) for metric in metrics.NAMES)


PARTS = "wnut", "small_tagger", "published_reader", "trained_reader"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True, help="See docs/benchmarks.md.")
    parser.add_argument("--runs", type=Path, default=Path("runs/spans"), help="Our runs in it are not repeated.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    spans = Spans(arguments.data, arguments.runs.resolve())
    for part in arguments.parts:
        print_table(part, ["run", "score", "value"], list(getattr(spans, part)()))


if __name__ == "__main__":
    main()
