"""Runs contestants in turn, each in a process of its own, and prints tables."""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Collection, Dict, Mapping, Sequence

BERT_BASE = "google-bert/bert-base-uncased"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
T5_SMALL = "google-t5/t5-small"
BATCH = 32  # examples in an update
SEED = 1
# A rival with less than this share of the best rival's rate in the first round takes no more turns.
CLOSE_ENOUGH = 0.8
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ROOT = Path(__file__).resolve().parent.parent

Figures = Dict[str, float]

# Linux counts the memory of a parent in its child's peak, so a small process goes between them.
_MEASURER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call([sys.executable, *sys.argv[1:]])
print(f"\\n{time.perf_counter() - started} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}", end="")
sys.exit(bool(status))
"""


def run_python(*arguments: str) -> tuple[str, Figures]:
    """A process's output, its wall time in seconds and its peak resident memory in GB."""
    command = [sys.executable, "-c", _MEASURER, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT)
    text, _, figures = process.stdout.rpartition("\n")
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{text[-3000:]}")
    wall, peak = map(float, figures.split())
    return text, {"wall": wall, "memory": peak / (2**30 if sys.platform == "darwin" else 2**20)}


def run_job(module: str, job: str, **arguments: Any) -> Figures:
    """Calls a function of benchmarks/`module`.py in a new process, and adds that process's figures to its result."""
    code = (
        f"import json, sys; from benchmarks.{module} import {job}; "
        f"print('\\nFIGURES', json.dumps({job}(**json.loads(sys.argv[1]))))"
    )
    text, figures = run_python("-c", code, json.dumps(arguments))
    return {**json.loads(text.rpartition("\nFIGURES")[2].splitlines()[0]), **figures}


def run_pipetune(options: Mapping[str, Any]) -> tuple[dict[str, Any], Figures]:
    """The real command: its results.json, and its process's figures."""
    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "config.json"), Path(folder, "run")
        config.write_text(json.dumps({**options, "run_dir": str(run)}))
        _, figures = run_python("run_seq_classification.py", "--config", str(config))
        return json.loads((run / "results.json").read_text()), figures


def train_pipetune(options: Mapping[str, Any]) -> Figures:
    results, figures = run_pipetune(options)
    return {"rate": results["train"]["examples_per_second"], **figures}


def peak_memory(process: int | str = "self") -> float:
    """Returns the peak resident memory in GB of a process that is running. Only Linux tells it."""
    status = Path("/proc", str(process), "status")
    if not status.exists():
        return math.nan
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**20


def say(message: str) -> None:
    """Reports progress, apart from the tables."""
    print(f"  {message}", file=sys.stderr, flush=True)


def far_behind(rates: Mapping[str, float], share: float) -> set[str]:
    """Returns the names of the rates that are below `share` of the best."""
    return {name for name, rate in rates.items() if rate < share * max(rates.values())}


def in_turn(
    contestants: Mapping[str, Callable[[], Figures]], repeats: int, rivals: Collection[str] = ()
) -> dict[str, Figures]:
    """Returns the median, `lowest` and `highest` of each figure. Taking turns spreads a machine's drift over all.

    Of the contestants named in `rivals` only the best matters, so those far behind it stop after one round.
    """
    runs: dict[str, list[Figures]] = {name: [] for name in contestants}
    dropped: set[str] = set()
    for repeat in range(repeats):
        for name, contestant in contestants.items():
            if name in dropped:
                continue
            runs[name].append(contestant())
            shown = ", ".join(f"{key} {value:.4g}" for key, value in runs[name][-1].items())
            say(f"{repeat + 1}/{repeats} {name}: {shown}")
        dropped = far_behind({name: runs[name][0]["rate"] for name in rivals}, CLOSE_ENOUGH)
    kinds: dict[str, Any] = {"": statistics.median, "lowest ": min, "highest ": max}
    return {
        name: {kind + key: pick(run[key] for run in own) for key in own[0] for kind, pick in kinds.items()}
        for name, own in runs.items()
    }


def with_range(figures: Figures, key: str, decimals: int = 1) -> str:
    """Formats a median, with the lowest and the highest figure if there are several."""
    median, lowest, highest = (figures.get(kind + key, figures[key]) for kind in ("", "lowest ", "highest "))
    if lowest == highest:
        return f"{median:.{decimals}f}"
    return f"{median:.{decimals}f} ({lowest:.{decimals}f} to {highest:.{decimals}f})"


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (columns, ["---"] * len(columns), *rows)]
    print(f"\n{title}\n\n" + "\n".join(lines) + "\n", flush=True)


def absolute(path: str) -> Path:
    """Parses a path on the command line. Jobs run in another folder."""
    return Path(path).expanduser().absolute()


def positive(text: str) -> int:
    """Parses a count on the command line."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
