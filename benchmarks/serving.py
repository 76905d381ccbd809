"""pipetune's Predictor against ONNX Runtime and OpenVINO, in turn on a quiet machine, and the cost of one command."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import shutil
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from benchmarks.harness import (
    BATCH,
    BERT_BASE,
    MODERNBERT,
    ROOT,
    SEED,
    Figures,
    absolute,
    in_turn,
    positive,
    print_table,
    run_job,
    run_python,
    say,
    with_range,
)
from benchmarks.prediction import read_texts
from benchmarks.samples import Rows
from benchmarks.serving_peers import BFLOAT16, FLOAT32, GRAPHS, INT8, ONNX_RUNTIME, OPENVINO
from benchmarks.turns import Worker
from pipetune.data_utils.splits.glue import TASKS
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource

OURS = "pipetune"
RUNTIMES = {"pipetune": OURS, "onnxruntime": ONNX_RUNTIME, "openvino": OPENVINO}  # by the package's name
CALIBRATION_ROWS = 300  # NNCF's default
TUNING_ROWS = 1024

# `python -m pipetune` takes the package of the folder that it is started in.
_IN_FOLDER = "import os, sys; os.chdir(sys.argv[1]); os.execv(sys.executable, [sys.executable, *sys.argv[2:]])"


@dataclass(frozen=True)
class Model:
    """A model, and the rows of GLUE that it is timed on."""

    name: str
    task: str
    has_head: bool = False  # if not, it is first fine-tuned on `TUNING_ROWS`
    split: str = "validation"


MODELS = {
    "distilbert": Model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2", has_head=True),
    "bert": Model(BERT_BASE, "mrpc"),
    "modernbert": Model(MODERNBERT, "sst2"),
    "deberta": Model("cross-encoder/nli-deberta-v3-xsmall", "mnli", has_head=True, split="train"),
    "mpnet": Model("sentence-transformers/all-mpnet-base-v2", "sst2"),
}


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Case:
    """A model with the files that are made from it, each on first use."""

    model: Model
    glue: str | None
    folder: Path
    limit: int | None  # of the timed rows

    def _rows(self, split: str) -> Rows:
        """The labels are the names that the model predicts."""
        rows = Rows.of_glue(self.model.task, split, self.glue, self.model.name)
        names = list(TASKS[self.model.task].labels.names)
        if self.model.has_head:
            own_names = ModelSource(self.model.name).config()["id2label"].values()
            names = [next(own for own in own_names if own.lower() == name) for name in names]
        return Rows([{**record, "label": names[record["label"]]} for record in rows.records], rows.lengths)

    def _training_rows(self, count: int) -> str:
        path = self.folder / f"train-{count}.jsonl"
        if not path.exists():
            rows = self._rows("train")
            rows.write(path, np.random.RandomState(SEED).permutation(len(rows.records))[:count])
        return str(path)

    @cached_property
    def rows(self) -> str:
        """With a limit they are runs of like length, so that a peer pads no more than on the whole set."""
        rows = self._rows(self.model.split)
        chosen = np.sort(rows.sorted_batches(max(1, self.limit // BATCH))) if self.limit else None
        self.folder.mkdir(parents=True, exist_ok=True)
        return rows.write(self.folder / f"timed-{self.limit or 'all'}.jsonl", chosen)

    @cached_property
    def source(self) -> Path:
        """The model's folder, so that no timed process asks the Hub."""
        if not self.model.has_head:
            return self._fine_tuned()
        source = ModelSource(self.model.name)
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"):
            source.find(name)
        return source.weight_files()[0].parent.resolve()

    def _fine_tuned(self) -> Path:
        folder = self.folder / "model"
        if not folder.exists():
            say(f"Fine-tuning {self.model.name}")
            run = self.folder / "run"
            shutil.rmtree(run, ignore_errors=True)
            files = ["--data.train-file", self._training_rows(TUNING_ROWS), "--run-dir", str(run)]
            recipe = ["--epochs", "1", "--lr", "5e-5", "--head-start", "random", "--do-validation", "false"]
            run_python("-m", "pipetune", "train", "--model", self.model.name, "--backend", "cpu", *files, *recipe)
            (run / "model").rename(folder)
            shutil.rmtree(run)
        return folder

    def exported(self, precision: str) -> Path:
        """Made again whenever the code that exports has changed."""
        code = [path.read_bytes() for path in sorted((ROOT / "pipetune/serving/onnx").rglob("*.py"))]
        folder = self.folder / f"pipetune-{precision}-{_digest(code)}"
        if not folder.exists():
            say(f"Exporting in {precision}")
            for stale in self.folder.glob(f"pipetune-{precision}-*"):
                shutil.rmtree(stale)
            unfinished = folder.with_suffix(".part")
            flags = ["--int8"] if precision == INT8 else []
            run_python("-m", "pipetune", "export", "--model", str(self.source), "--output", str(unfinished), *flags)
            unfinished.rename(folder)
        return folder

    def converted(self, package: str, precision: str) -> Path:
        folder = self.folder / f"{package}-{version(package)}"
        for job in ("convert", "quantise") if precision == INT8 else ("convert",):
            done = folder / f"{job}.done"
            if not done.exists():
                say(f"{RUNTIMES[package]}: {job}")
                files = {"folder": str(folder), "training_rows": self._training_rows(CALIBRATION_ROWS)}
                run_job("serving_peers", job, runtime=RUNTIMES[package], model=str(self.source), **files)
                done.touch()
        return folder

    def _peer_arguments(self, package: str, precision: str) -> dict[str, Any]:
        """They include its best settings. Their file also holds the figures of those that lost."""
        folder = self.converted(package, precision)
        arguments = {"runtime": RUNTIMES[package], "folder": str(folder), "rows": self.rows}
        path = folder / f"settings-{precision}-{Path(self.rows).stem}.json"
        if not path.exists():
            say(f"Searching the settings of {RUNTIMES[package]} in {precision}")
            path.write_text(json.dumps(run_job("serving_peers", "search", precision=precision, **arguments), indent=2))
        return {**arguments, **json.loads(path.read_text())["best"]}

    def prepare(self, packages: Sequence[str], precision: str) -> dict[str, dict[str, Any]]:
        """Does all that needs no quiet machine, and returns the arguments of each contestant's job."""
        jobs: dict[str, dict[str, Any]] = {}
        for package in packages:
            name = RUNTIMES[package]
            if name == OURS:
                model = self.exported(INT8) if precision == INT8 else self.source
                options = {"precision": "mixed_bfloat16"} if precision == BFLOAT16 else {}
                jobs[name] = {"model": str(model), "rows": self.rows, "options": options}
            elif (name, precision) in GRAPHS:
                jobs[name] = self._peer_arguments(package, precision)
        return jobs

    def warm(self, packages: Sequence[str], precision: str, repeats: int) -> None:
        jobs = self.prepare(packages, precision)
        with contextlib.ExitStack() as closing:
            workers = {}
            for name, arguments in jobs.items():
                worker = Worker("prediction" if name == OURS else "serving_peers", "predict", arguments)
                workers[name] = closing.enter_context(contextlib.closing(worker))
            for worker in workers.values():
                worker.wait_for_start()
            accuracies = {name: worker.turn(warms_up=True)["accuracy"] for name, worker in workers.items()}
            medians = in_turn({name: worker.turn for name, worker in workers.items()}, repeats)
        ours = medians.get(OURS)
        table = []
        for name, own in medians.items():
            rate_lead = f"{ours['rate'] / own['rate']:.2f}x" if ours else ""
            latency_lead = f"{own['latency'] / ours['latency']:.2f}x" if ours else ""
            settings = "" if name == OURS else "{graph}, batch {batch}; {graph_for_one}".format(**jobs[name])
            many = [with_range(own, "rate"), rate_lead, f"{accuracies[name]:.4f}"]
            table.append([name, *many, with_range(own, "latency", 2), latency_lead, settings])
        title = f"{self.model.name} in {precision}, warm, on {len(read_texts(self.rows))} rows of {self.model.task}."
        if ours and len(medians) > 1:
            rate, fastest = max((own["rate"], name) for name, own in medians.items() if name != OURS)
            title += f" pipetune's lead over the fastest peer, {fastest}: {ours['rate'] / rate:.2f}x."
        columns = ["", "rows/s", "pipetune's lead", "accuracy", "one text, ms", "pipetune's lead"]
        print_table(title, [*columns, "settings for rows; for one text"], table)

    def command(self, precisions: Sequence[str], baseline: Path | None, repeats: int) -> None:
        row = read_texts(self.rows)[0]
        flags = [part for pair in zip(("--text", "--text-pair"), row) for part in pair]

        def predict(checkout: Path, model: Path) -> Figures:
            command = "-m", "pipetune", "predict", "--model", str(model), *flags
            return run_python("-c", _IN_FOLDER, str(checkout), *command)[1]

        contestants = {"the baseline": partial(predict, baseline, self.source)} if baseline else {}
        contestants["the model's folder"] = partial(predict, ROOT, self.source)
        for precision in precisions:
            if precision != BFLOAT16:
                contestants[f"ONNX folder, {precision}"] = partial(predict, ROOT, self.exported(precision))
        for contestant in contestants.values():
            contestant()  # fills the caches of kernels, bytecode and files
        medians = in_turn(contestants, repeats)
        first = next(iter(medians.values()))
        table = [
            [
                *(name, with_range(own, "wall", 2), f"{own['wall'] / first['wall']:.3f}"),
                *(f"{own['memory']:.2f}", f"{own['memory'] / first['memory']:.3f}"),
            ]
            for name, own in medians.items()
        ]
        columns = ["", "wall s", "of the first's", "peak GB", "of the first's"]
        print_table(f"{self.model.name}: one text, whole process", columns, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=absolute, help="See docs/benchmarks.md.")
    parser.add_argument(
        "--work",
        type=absolute,
        default=ROOT / "build" / "serving",
        help="Keeps converted models and searched settings. Delete its settings-*.json files to search again.",
    )
    parser.add_argument("--baseline", type=absolute, help="An older checkout, for the command part.")
    for option, choices in {
        "--parts": ["prepare", "warm", "command"],
        "--cases": list(MODELS),
        "--contestants": list(RUNTIMES),
        "--precisions": [FLOAT32, BFLOAT16, INT8],
    }.items():
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--rows", type=positive, help="Times only so many rows, in multiples of 32.")
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "pipetune" / "__main__.py").is_file():
        parser.error(f"--baseline {arguments.baseline} is not a checkout of pipetune")
    glue = str(arguments.data / "glue") if arguments.data else None
    cases = [Case(MODELS[name], glue, arguments.work / name, arguments.rows) for name in arguments.cases]
    try:
        for case in cases:
            say(f"{case.model.name}: {Path(case.rows).parent}")  # what is missing shows now, and not minutes later
    except UserError as error:
        raise SystemExit(str(error)) from None
    if "prepare" in arguments.parts:
        for case, precision in itertools.product(cases, arguments.precisions):
            case.prepare(arguments.contestants, precision)
    for case in cases:
        if "warm" in arguments.parts:
            for precision in arguments.precisions:
                case.warm(arguments.contestants, precision, arguments.repeats)
        if "command" in arguments.parts and "pipetune" in arguments.contestants:
            case.command(arguments.precisions, arguments.baseline, arguments.repeats)


if __name__ == "__main__":
    main()
