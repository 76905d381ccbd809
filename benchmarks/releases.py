"""This checkout against another one, in turn on a quiet machine, in float32.

Both are driven only through the command and `pipetune.load`, so the other may be any release that has those.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Mapping, Sequence

from benchmarks.harness import BERT_TINY, ROOT, T5_SMALL, Figures, absolute, in_turn, positive, print_table, with_range
from benchmarks.samples import T5_PREFIX, Rows
from benchmarks.serving import MODELS, Case
from benchmarks.serving_peers import INT8
from benchmarks.training import CASES, load_case
from benchmarks.turns import THIS_CHECKOUT, Checkout, EpochTurns, TrainingCommand, Worker

FLOAT32 = {"backend": "cpu", "precision": "float32"}
PREDICTED_ROWS = 64
GENERATED_ROWS = 64
GENERATED_ALONE = 3
COLUMNS = ["", "this checkout", "the other", "this / the other"]


@dataclass
class Comparison:
    checkouts: Mapping[str, Checkout]  # this one first
    data: Path | None
    cases: Sequence[str]
    repeats: int
    updates: int | None
    work: Path
    folder: Path
    table: list[list[str]] = field(default_factory=list)

    @property
    def glue(self) -> str | None:
        return str(self.data / "glue") if self.data else None

    def _report(self, title: str, medians: Mapping[str, Figures], units: Mapping[str, str]) -> None:
        """Prints a row for each figure that `units` names, and keeps it for the last table."""
        this, other = medians.values()
        rows = [
            [f"{title}, {unit}", with_range(this, key, 2), with_range(other, key, 2), f"{this[key] / other[key]:.2f}"]
            for key, unit in units.items()
        ]
        print_table(title, COLUMNS, rows)
        self.table += rows

    def training(self) -> None:
        for case in filter(None, (load_case(name, self.data, self.updates) for name in self.cases)):
            options = {**case.options(self.folder), **FLOAT32}
            with contextlib.ExitStack() as closing:
                contestants = {
                    name: closing.enter_context(contextlib.closing(EpochTurns(options, case.updates, checkout))).turn
                    for name, checkout in self.checkouts.items()
                }
                medians = in_turn(contestants, self.repeats)
            self._report(f"Training {case.title}", medians, {"rate": "examples/s", "memory": "peak GB"})

    def _predict(self, title: str, **arguments: Any) -> None:
        with contextlib.ExitStack() as closing:
            workers = {}
            for name, checkout in self.checkouts.items():
                own = {**arguments, "checkout": str(checkout.folder)}
                worker = Worker("prediction", "predict", own, checkout.python)
                workers[name] = closing.enter_context(contextlib.closing(worker))
            for worker in workers.values():
                worker.turn(warms_up=True)
            medians = in_turn({name: worker.turn for name, worker in workers.items()}, self.repeats)
        self._report(title, medians, {"rate": "rows/s", "latency": "ms for one text", "memory": "peak GB"})

    def prediction(self) -> None:
        case = Case(MODELS["bert"], self.glue, self.work / "bert", PREDICTED_ROWS)
        rows = case.rows
        self._predict("BERT-base on MRPC in float32", model=str(case.source), rows=rows, options={})
        self._predict("BERT-base on MRPC in int8", model=str(case.exported(INT8)), rows=rows, options={})

    def generation(self) -> None:
        if self.data is None:
            print("generation is left out: it needs Multi30k under --data.")
            return
        sentences = Rows.of_multi30k(self.data, "val")
        rows = sentences.write(self.folder / "sources.jsonl", sentences.sample(GENERATED_ROWS))
        options = {**FLOAT32, "prefix": T5_PREFIX}
        self._predict(
            "Generating with t5-small", model=T5_SMALL, rows=rows, options=options, single_texts=GENERATED_ALONE
        )

    def _start(self, checkout: Checkout, caches: Path, *, to_the_end: bool) -> Figures:
        """Times the command to its first update. Compiled kernels are kept in `caches`, and models where they were."""
        usual_caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        environment = {
            "HF_HOME": os.environ.get("HF_HOME", str(usual_caches / "huggingface")),
            "XDG_CACHE_HOME": str(caches),
            "NUMBA_CACHE_DIR": str(caches / "numba"),  # where releases that used Numba kept their kernels
        }
        options = {**FLOAT32, "model": BERT_TINY, "glue_task": "mrpc", "dataset_dir": self.glue, "num_epochs": 1}
        started = time.perf_counter()
        with contextlib.closing(TrainingCommand(options, checkout, environment)) as command:
            command.wait_for_update(1)
            figures = {"first update": time.perf_counter() - started}
            if to_the_end:
                figures["memory"] = command.wait_for_end()
                figures["wall"] = time.perf_counter() - started
        return figures

    def start(self) -> None:
        filled_caches: dict[str, Path] = {}

        def cold(name: str) -> Figures:
            """The first run goes on to its end, and so leaves every kernel that the warm runs need."""
            caches = Path(tempfile.mkdtemp(dir=self.folder))
            figures = self._start(self.checkouts[name], caches, to_the_end=name not in filled_caches)
            filled_caches.setdefault(name, caches)
            return {"first update": figures["first update"]}

        def warm(name: str) -> Figures:
            return self._start(self.checkouts[name], filled_caches[name], to_the_end=True)

        medians = in_turn({name: partial(cold, name) for name in self.checkouts}, self.repeats)
        self._report("BERT-Tiny on MRPC, no kernels cached", medians, {"first update": "s to the first update"})
        medians = in_turn({name: partial(warm, name) for name in self.checkouts}, self.repeats)
        units = {"first update": "s to the first update", "wall": "s for a run of one epoch", "memory": "its peak GB"}
        self._report("BERT-Tiny on MRPC, kernels cached", medians, units)


PARTS = ("training", "prediction", "generation", "start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=absolute, help="The other checkout's folder.")
    parser.add_argument("--other-python", type=absolute, default=sys.executable, help="It has the other's libraries.")
    parser.add_argument("--data", type=absolute, help="See docs/benchmarks.md.")
    parser.add_argument("--work", type=absolute, default=ROOT / "build" / "serving", help="As for benchmarks.serving.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=["sst2", "minilm", "tiny", "modernbert", "t5"], help="Of training."
    )
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--updates", type=positive, help="Timed updates in a turn. Unset: by the case.")
    arguments = parser.parse_args()
    if not (arguments.other / "pipetune" / "__main__.py").is_file():
        parser.error(f"{arguments.other} is not a checkout of pipetune")
    checkouts = {"this checkout": THIS_CHECKOUT, "the other": Checkout(arguments.other, str(arguments.other_python))}
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(
            checkouts,
            arguments.data,
            arguments.cases,
            arguments.repeats,
            arguments.updates,
            arguments.work,
            Path(folder),
        )
        for part in arguments.parts:
            getattr(comparison, part)()
    print_table(f"This checkout against {arguments.other}", COLUMNS, comparison.table)


if __name__ == "__main__":
    main()
