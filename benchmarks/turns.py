"""Contestants that start once, and sleep between their turns. That spares all but one start and one warm-up.

This module imports no pipetune, so that a job can choose the checkout that it times.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from benchmarks.harness import BATCH, ROOT, Figures, peak_memory

MOST_TURNS = 50
_ANSWER = "FIGURES "
_SETTLING_SECONDS = 0.3  # until the threads of the contestant before have stopped spinning
_POLLING_SECONDS = 0.01


@dataclass(frozen=True)
class Checkout:
    """A version of pipetune, and the Python that has its dependencies."""

    folder: Path = ROOT
    python: str = sys.executable


THIS_CHECKOUT = Checkout()


def read_rows(path: str | Path) -> list[dict[str, Any]]:
    """Reads a file that `samples.Rows` wrote."""
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns how long one call takes."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def requests() -> Iterator[dict[str, Any]]:
    """In a worker's job, says that it has started, and yields each request. The job must `answer` every one."""
    answer({})
    return map(json.loads, sys.stdin)


def answer(figures: Mapping[str, float]) -> None:
    """In a worker's job, ends a turn."""
    print(f"\n{_ANSWER}{json.dumps(figures)}", flush=True)


class Worker:
    """A function of benchmarks/`module`.py in a process of its own, which starts at once and then serves `requests`."""

    def __init__(self, module: str, job: str, arguments: Mapping[str, Any], python: str = sys.executable) -> None:
        code = f"import json, sys; from benchmarks.{module} import {job}; {job}(**json.loads(sys.argv[1]))"
        self._name = f"{module}.{job}"
        self._has_started = False
        self._process = subprocess.Popen(
            [python, "-c", code, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=ROOT,
        )

    def wait_for_start(self) -> None:
        if not self._has_started:
            self._read_answer()
            self._has_started = True

    def turn(self, **request: Any) -> Figures:
        self.wait_for_start()
        time.sleep(_SETTLING_SECONDS)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._read_answer()

    def _read_answer(self) -> Figures:
        printed = ""
        for line in self._process.stdout or ():
            if line.startswith(_ANSWER):
                return json.loads(line[len(_ANSWER) :])
            printed += line
        raise SystemExit(f"{self._name} failed:\n{printed[-3000:]}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class TrainingCommand:
    """`pipetune train` in the background, followed through its metrics.jsonl."""

    def __init__(
        self, options: Mapping[str, Any], checkout: Checkout = THIS_CHECKOUT, environment: Mapping[str, str] = {}
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.run = Path(self._folder.name, "run")
        self._log = Path(self._folder.name, "log")
        config = Path(self._folder.name, "config.json")
        config.write_text(json.dumps({**options, "run_dir": str(self.run), "global_batches_per_log": 1}))
        with self._log.open("w") as log:
            # `python -m pipetune` takes the package of the folder that it is started in.
            self.process = subprocess.Popen(
                [checkout.python, "-m", "pipetune", "train", "--config", str(config)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=checkout.folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            )

    def wait_for_update(self, count: int) -> dict[str, Any]:
        """Returns the record of an update as soon as it is logged. No validation may come before it."""
        metrics = self.run / "metrics.jsonl"
        while True:
            has_ended = self.process.poll() is not None
            whole_lines = metrics.read_bytes().split(b"\n")[:-1] if metrics.exists() else []
            if len(whole_lines) >= count:
                return json.loads(whole_lines[count - 1])
            if has_ended:
                raise self._failure()
            time.sleep(_POLLING_SECONDS)

    def wait_for_end(self) -> float:
        """Returns the peak resident memory of the whole run, in GB."""
        peak = 0.0
        while self.process.poll() is None:
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                peak = max(peak, peak_memory(self.process.pid))
            time.sleep(_POLLING_SECONDS)
        if self.process.returncode:
            raise self._failure()
        return peak

    def output(self) -> str:
        """Returns what the command has printed so far."""
        return self._log.read_text()

    def _failure(self) -> SystemExit:
        return SystemExit(f"pipetune train failed:\n{self.output()[-3000:]}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


class EpochTurns:
    """A training command that makes one epoch of `updates` in each turn, and is suspended in between.

    Its first epoch warms up. It is killed in the end, so it never spends time on a checkpoint or an export.
    """

    def __init__(self, options: Mapping[str, Any], updates: int, checkout: Checkout = THIS_CHECKOUT) -> None:
        endless = {"num_epochs": MOST_TURNS, "do_validation": False, "checkpoint.every_minutes": 24 * 60}
        self._command = TrainingCommand({**options, **endless}, checkout)
        self._updates = updates
        self._epochs = 0
        try:
            self.turn()
        except BaseException:
            self.close()
            raise

    @property
    def precision(self) -> str:
        """The precision that the run has chosen."""
        return re.findall(r"Layout: .*?(\w*float\d\d)", self._command.output())[0]

    def turn(self) -> Figures:
        process = self._command.process
        self._epochs += 1
        time.sleep(_SETTLING_SECONDS)
        started = time.perf_counter()
        process.send_signal(signal.SIGCONT)
        record = self._command.wait_for_update(self._epochs * self._updates)
        process.send_signal(signal.SIGSTOP)
        taken = time.perf_counter() - started
        if record["num_samples"] != self._epochs * self._updates * BATCH:
            raise SystemExit(f"The run does not make updates of {BATCH} examples: {record}")
        return {"rate": self._updates * BATCH / taken, "memory": peak_memory(process.pid)}

    def close(self) -> None:
        self._command.close()
