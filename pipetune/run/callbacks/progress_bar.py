"""A progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import logging
import time
from typing import Any, Mapping

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pipetune.run.callbacks.base import RunCallback
from pipetune.utilities import terminal, wording

log = logging.getLogger(__name__)


class ProgressBar(RunCallback):
    """Shows the updates from `start` to `stop`, and logs each validation."""

    def __init__(self, start: int, stop: int, leading_metric: str) -> None:
        self._start, self._stop, self._leading_metric = start, stop, leading_metric
        self._first: tuple[int, float] | None = None  # the first execution compiles, so the estimate starts after it
        self._time_left = ""
        self._bar: Progress | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if terminal.console().is_terminal and log.isEnabledFor(logging.INFO) and self._start < self._stop:
            columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.fields[left]}  {task.description}")
            self._bar = Progress(*columns, console=terminal.console(), transient=True, refresh_per_second=2)
            self._task = self._bar.add_task("compiling", total=self._stop, completed=self._start, left="")
            self._bar.start()

    def on_update(self, update: int) -> None:
        now = time.perf_counter()
        if self._first is None:
            self._first = update, now
            if self._bar:
                self._bar.update(self._task, description="")
        else:
            pace = (now - self._first[1]) / (update - self._first[0])
            self._time_left = f"{wording.duration(pace * (self._stop - update))} left"
        if self._bar:
            self._bar.update(self._task, completed=update, left=self._time_left)

    def on_train_batch_end(self, batch: int, record: Mapping[str, Any]) -> None:
        if "compile_seconds" in record:
            log.info("Compilation and the first execution took %.1f s", record["compile_seconds"])
        scores = [f"{name}: {record[name]:.4f}" for name in ("loss", "accuracy") if name in record]
        skipped = [f"skipped: {record['skipped_updates']}"] if record.get("skipped_updates") else []
        if self._bar:
            description = "  ".join([*scores[:1], f"{record['throughput']:.1f}/s", *skipped])
            self._bar.update(self._task, description=description)
            return
        # Graphcore's benchmark scripts read the form of the throughput.
        rest = [f"learning_rate: {record['learning_rate']:.3g}", f"throughput: {record['throughput']:.2f} samples/sec"]
        parts = [*scores, *rest, *skipped, self._time_left]
        log.info("update %d/%d: %s", batch, self._stop, ", ".join(filter(None, parts)))

    def on_test_end(self, record: Mapping[str, Any]) -> None:
        shown = [name for name in dict.fromkeys([self._leading_metric, "loss"]) if f"val_{name}" in record]
        scores = ", ".join(f"{name} {record[f'val_{name}']:.4f}" for name in shown)
        log.info("Validation after update %d (epoch %.3g): %s", record["update"], record["epoch"], scores)

    def on_train_end(self, logs: Any = None) -> None:
        if self._bar:
            with contextlib.suppress(OSError):  # the terminal has hung up
                self._bar.stop()
            self._bar = None

    def on_close(self, succeeded: bool) -> None:
        self.on_train_end()
