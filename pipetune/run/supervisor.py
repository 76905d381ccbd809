"""What happens between executions: logging, validating, saving and deciding to stop."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from typing import Any, Iterator, Sequence

from pipetune.backends.engine import Engine
from pipetune.backends.plan_summary import plan_record
from pipetune.keras_extensions.callbacks.base import Audience
from pipetune.keras_extensions.outfeed import UpdateReport
from pipetune.run.checkpoints import Checkpoints
from pipetune.run.folder import RunFolder
from pipetune.run.progress import Progress
from pipetune.run.setup import Setup
from pipetune.tasks.task import Scored

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        folder: RunFolder,
        checkpoints: Checkpoints,
        audience: Audience,
        progress: Progress,
    ) -> None:
        self._setup, self._engine, self._folder = setup, engine, folder
        self._checkpoints, self._audience, self._progress = checkpoints, audience, progress
        self._options, self._order = setup.options, setup.order
        self._stop = min(len(self._order), self._options.stop_after_updates or len(self._order))
        self._about = {"layout": plan_record(setup.plan), "data": setup.task.fingerprint()}
        self._reports: list[tuple[UpdateReport, int]] = []  # not yet logged, each with its number of examples
        self._window_seconds = 0.0
        self._compile_seconds: float | None = None  # until it is logged
        self._is_warm = False
        self._epochs_done = sum(self._order.position(update).ends_epoch for update in range(progress.update))
        self._epoch_logs: dict[str, Any] | None = None
        self._clock = self._saved_at = time.perf_counter()
        self.validations: dict[int, Scored] = {}  # by update: the latest and the best

    def train(self, stop_requested: threading.Event) -> None:
        self._stop_requested = stop_requested
        if self._progress.update < self._stop and not self._progress.stopped_early:
            self._begin_epoch()
            self._clock = time.perf_counter()
            self._engine.fit(self._setup.feed, self._progress.update, self._stop, self._after_execution)

    def _begin_epoch(self) -> None:
        self._audience.tell("on_epoch_begin", self._epochs_done, {})

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._clock += time.perf_counter() - started

    def _count(self, reports: Sequence[UpdateReport]) -> None:
        progress, now = self._progress, time.perf_counter()
        seconds, self._clock = now - self._clock, now
        examples_before = progress.examples
        for report in reports:
            self._reports.append((report, self._order.size(progress.update)))
            progress.count(report, self._reports[-1][1])
        self._window_seconds += seconds
        if self._is_warm:
            progress.timed_seconds += seconds
            progress.timed_examples += progress.examples - examples_before
        else:  # the first execution also compiles
            self._is_warm, self._compile_seconds = True, seconds

    def _after_execution(self, reports: Sequence[UpdateReport]) -> bool:
        options, progress = self._options, self._progress
        made = range(progress.update, progress.update + len(reports))
        self._count(reports)
        self._audience.tell("on_update", progress.update)

        def passed_multiple(period: Any) -> bool:
            return isinstance(period, int) and made.stop // period > made.start // period

        positions = [self._order.position(update) for update in made]
        ends_epoch = any(position.ends_epoch for position in positions)
        is_last = progress.update == len(self._order)
        ends_phase = is_last or self._order.position(progress.update).phase != positions[0].phase
        every = options.validation.every
        validates = ends_phase or passed_multiple(every) or (every == "epoch" and ends_epoch)
        if passed_multiple(options.global_batches_per_log) or validates or ends_epoch or progress.update == self._stop:
            self._log()
        progress.check_finite(self._setup.plan.precision, at_end=is_last)

        is_best = validates and "validation" in self._setup.task.splits and self._validate(ends_phase)
        if ends_epoch:
            self._audience.tell("on_epoch_end", self._epochs_done, self._epoch_logs or {})
            self._epochs_done, self._epoch_logs = self._epochs_done + 1, None
        if self._engine.model.stop_training and not is_last:
            progress.stopped_early = True

        minutes = options.checkpoint.every_minutes
        is_overdue = minutes is not None and time.perf_counter() - self._saved_at >= 60 * minutes
        wishes = self._stop_requested.is_set(), progress.stopped_early, is_overdue
        interrupted, progress.stopped_early, is_overdue = self._engine.agree(*wishes)
        if interrupted:
            self._stop_requested.set()
        stops = interrupted or progress.stopped_early or progress.update == self._stop
        if stops or is_best or is_overdue or passed_multiple(options.checkpoint.every_updates):
            self._save()
        if ends_epoch and not stops:
            self._begin_epoch()
        return stops

    def _log(self) -> None:
        if not self._reports:
            return
        progress, last = self._progress, self._reports[-1][0]
        examples = sum(size for _, size in self._reports)
        counted = sum(report.counted for report, _ in self._reports)
        record: dict[str, Any] = {
            "update": progress.update,
            "epoch": round(self._order.position(progress.update - 1).epochs_done, 4),
            "loss": sum(report.loss * size for report, size in self._reports) / examples,
            **({"accuracy": sum(report.correct for report, _ in self._reports) / counted} if counted else {}),
            "learning_rate": last.learning_rate,
            "grad_norm": last.grad_norm,
            "throughput": examples / self._window_seconds,
            "num_samples": progress.examples,
        }
        if self._setup.plan.precision in ("float16", "mixed_float16") or progress.skipped_updates:
            record.update(loss_scale=last.loss_scale, skipped_updates=progress.skipped_updates)
        if self._compile_seconds is not None:
            record["compile_seconds"], self._compile_seconds = self._compile_seconds, None
        self._reports, self._window_seconds = [], 0.0
        self._epoch_logs = {**(self._epoch_logs or {}), **record}
        self._audience.tell("on_train_batch_end", progress.update, record)

    def _validate(self, ends_phase: bool) -> bool:
        """Whether the model is the best so far."""
        setup, progress = self._setup, self._progress
        with self._off_the_clock():
            scored = setup.task.score("validation", self._engine, setup.plan.batching)
        score = scored.metrics.get(setup.leading_metric, math.nan)
        is_best = self._options.validation.every != "end" and progress.record_validation(setup.leading_metric, score)
        self.validations = {u: s for u, s in self.validations.items() if u == progress.best_update}
        self.validations[progress.update] = scored
        position = self._order.position(progress.update - 1)
        record = {"update": progress.update, "epoch": round(position.epochs_done, 4)}
        record.update({f"val_{name}": value for name, value in scored.metrics.items()})
        self._epoch_logs = {**(self._epoch_logs or {}), **record}
        self._audience.tell("on_test_end", record)
        if ends_phase:
            progress.phase_scores.append({"update": progress.update, "validation": scored.metrics})

        patience = self._options.validation.patience
        if position.phase < len(self._order.phases) - 1:
            progress.validations_since_best = 0  # a plateau must not cost the later phases
        elif patience and progress.validations_since_best >= patience and progress.update < len(self._order):
            log.info("Stopping early: %s has not improved since update %s", setup.leading_metric, progress.best_update)
            progress.stopped_early = True
        return is_best

    def _save(self) -> None:
        self._log()  # so that the log ends where a resume begins
        if self._engine.is_chief:
            with self._off_the_clock():
                self._progress.metrics_bytes = self._folder.metrics.stat().st_size
                moments = self._options.optimizer_opts.moment_names
                self._checkpoints.save(self._engine, self._setup.task, moments, self._progress, self._about)
        self._saved_at = time.perf_counter()
