"""The one training loop, and the callbacks that it reports to."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Iterator, Sequence

from pipetune.backends.engine import WEIGHTS, Engine, Lookahead
from pipetune.keras_extensions.callbacks.stock import restores_weights
from pipetune.keras_extensions.keras_view import KerasView
from pipetune.model.weights import checksum_of
from pipetune.optimization.outfeed import UpdateReport
from pipetune.run.callbacks.base import CallbackList, MetricsFile
from pipetune.run.callbacks.progress_bar import ProgressBar
from pipetune.run.checkpoints import CheckpointManager
from pipetune.run.cross_fitting import CrossFitter
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.run.state import TrainerState
from pipetune.tasks.task import Evaluation
from pipetune.utilities.arithmetic import ceil_div
from pipetune.utilities.errors import WorkerLost
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)


def _passes_multiple(updates: range, period: Any) -> bool:
    return isinstance(period, int) and updates.stop // period > updates.start // period


@dataclass
class _Sums:
    """Over some updates."""

    examples: int = 0
    loss: float = 0.0
    correct: float = 0.0
    counted: float = 0.0
    details: dict[str, float] = field(default_factory=dict)

    def add(self, reports: Sequence[tuple[UpdateReport, int]]) -> _Sums:
        self.examples += sum(size for _, size in reports)
        self.loss += sum(report.loss * size for report, size in reports)
        self.correct += sum(report.correct for report, _ in reports)
        self.counted += sum(report.counted for report, _ in reports)
        for report, size in reports:
            for name, value in report.details.items():
                self.details[name] = self.details.get(name, 0) + value * size
        return self

    def means(self) -> dict[str, float]:
        accuracy = {"accuracy": self.correct / self.counted} if self.counted else {}
        details = {name: total / self.examples for name, total in self.details.items()}
        return {"loss": self.loss / self.examples, **accuracy, **details}


class Trainer:
    """Lets an engine make the updates. Between its executions, it logs, validates, saves and decides when to stop."""

    def __init__(
        self, setup: Setup, engine: Engine, folder: RunFolder, state: TrainerState, cross_fitter: CrossFitter | None
    ) -> None:
        self._cross_fitter = cross_fitter
        self._setup, self._engine, self._folder, self._state = setup, engine, folder, state
        self._options, self._order = setup.options, setup.order
        validation = self._options.validation
        self._chooses = setup.exports_best or bool(validation.patience and validation.every != "end")
        self._checkpoints = CheckpointManager(folder, setup)
        self._stop = min(len(self._order), self._options.stop_after_updates or len(self._order))
        self._reports: list[tuple[UpdateReport, int]] = []  # not yet logged, each with its number of examples
        self._window_seconds = 0.0
        self._compile_seconds: float | None = None  # until it is logged
        self._is_warm = False
        self._epochs_done = sum(self._order.position(update).ends_epoch for update in range(state.update))
        self._epoch_logs: dict[str, Any] = {}
        self._epoch_sums = _Sums()
        self._clock = self._saved_at = time.perf_counter()
        self.validations: dict[int, Evaluation] = {}  # by update: the latest and the best
        self.restored_update: int | None = None  # whose weights a user's callback has put back at the end, if any has
        self._epoch_ends: dict[int, int] = {}  # the weights' checksum -> the update

    def _keras_view(self) -> KerasView:
        """Returns a model for users' callbacks, which reads and sets the engine's weights."""
        plan = self._setup.plan
        filler = self._setup.task.collator.collate([], {}, plan.batching.shape)
        read = partial(self._engine.tensors, WEIGHTS)
        write = partial(self._engine.assign, WEIGHTS)
        return KerasView(plan.blocks, list(filler.inputs), read, write)

    @contextlib.contextmanager
    def callbacks(self, users_callbacks: Sequence[Any]) -> Iterator[CallbackList]:
        """Opens the run's own callbacks, puts the user's after them, and closes them however the run ends."""
        options, folder, phases = self._options, self._folder, self._order.phases
        built_in: list[Any] = []
        if self._setup.cluster.is_chief:
            built_in.append(MetricsFile(folder.metrics, self._state.metrics_bytes))
            built_in.append(ProgressBar(self._state.update, self._stop, self._setup.leading_metric))
            if options.enable_wandb:
                from pipetune.run.callbacks.wandb_logger import WandbLogger

                built_in.append(WandbLogger(options, folder.path, self._setup.config))
            if options.enable_tensorboard:
                from pipetune.run.callbacks.tensorboard_logger import TensorBoardLogger

                built_in.append(TensorBoardLogger(folder.path / "tensorboard"))
        self._users_callbacks = users_callbacks
        view = self._keras_view()
        is_viewed = self._engine.model is None
        self._model = view if is_viewed else self._engine.model
        self._model.stop_training = False
        self._callbacks = CallbackList(built_in, users_callbacks, view.synchronised)
        epochs = sum(ceil_div(phase.examples, phase.sampler.epoch_size) for phase in phases)
        steps = phases[0].updates_per_epoch if phases else 0
        succeeded = False
        try:
            self._callbacks.call("set_model", self._model)
            self._callbacks.call("set_params", {"verbose": 0, "epochs": epochs, "steps": steps})
            yield self._callbacks
            if users_callbacks and is_viewed:
                view.detach()
            succeeded = True
        finally:
            self._callbacks.call("on_close", succeeded)

    def train(self, stop_requested: threading.Event) -> None:
        """Call it while `callbacks` are open."""
        self._stop_requested = stop_requested
        self._callbacks.call("on_train_begin", {})
        if self._state.update < self._stop and not self._state.stopped_early:
            self._checkpoints.prepare()
            self._callbacks.call("on_epoch_begin", self._epochs_done, {})
            self._clock = time.perf_counter()
            lookahead = Lookahead(self._may_pass, self._after_passed_updates)
            try:
                self._engine.fit(self._setup.feed, self._state.update, self._stop, self._after_execution, lookahead)
            except WorkerLost:
                self._save_what_is_left()
                raise

    def end(self) -> None:
        """Tells the callbacks, and notes what they have done to the weights."""
        if not self._users_callbacks:
            self._callbacks.call("on_train_end", {})
            return
        before = self._weights_checksum()
        self._callbacks.call("on_train_end", {})
        after = self._weights_checksum()
        self.validations.clear()  # any of their hooks may have changed the weights since
        if after != before or any(map(restores_weights, self._users_callbacks)):  # the last may be its best
            self.restored_update = self._epoch_ends.get(after, self._state.update)

    def _weights_checksum(self) -> int:
        with self._off_the_clock():
            return checksum_of(self._engine.tensors(WEIGHTS))

    def _save_what_is_left(self) -> None:
        """Saves after a worker's death. Devices that were in the middle of an update may have nothing to give."""
        state = self._state
        if not (self._setup.cluster.is_chief and state.update):
            return
        try:
            if self._engine.counters()["applied_updates"] == state.update - state.skipped_updates:
                self._save()
                log.info("Saved after update %d", state.update)
        except Exception as error:
            log.debug("The state after the last update cannot be saved: %s", error)

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._clock += time.perf_counter() - started

    def _count(self, reports: Sequence[UpdateReport]) -> range:
        """Returns the numbers of these updates."""
        state, now = self._state, time.perf_counter()
        seconds, self._clock = now - self._clock, now
        examples_before = state.examples
        for report in reports:
            self._reports.append((report, self._order.size(state.update)))
            state.record_update(report, self._reports[-1][1])
        self._window_seconds += seconds
        if self._is_warm:
            state.timed_seconds += seconds
            state.timed_examples += state.examples - examples_before
        else:  # the first execution also compiles
            self._is_warm, self._compile_seconds = True, seconds
        self._callbacks.call("on_update", state.update)
        return range(state.update - len(reports), state.update)

    def _is_overdue(self) -> bool:
        minutes = self._options.checkpoint.every_minutes
        return minutes is not None and time.perf_counter() - self._saved_at >= 60 * minutes

    def _may_pass(self, done: int) -> bool:
        """Returns whether nothing needs the weights, or can stop the run, after `done` updates."""
        options, is_alone = self._options, self._setup.cluster.size == 1
        periods = [options.validation.every, options.checkpoint.every_updates]
        if self._users_callbacks or not is_alone:  # callbacks may use the model, and workers vote on stopping
            periods.append(options.global_batches_per_log)
        if any(_passes_multiple(range(done - 1, done), period) for period in periods):
            return False
        is_urgent = is_alone and (self._stop_requested.is_set() or self._is_overdue())
        return not (is_urgent or self._order.position(done - 1).ends_epoch or self._model.stop_training)

    def _after_passed_updates(self, reports: Sequence[UpdateReport]) -> None:
        if _passes_multiple(self._count(reports), self._options.global_batches_per_log):
            self._log()
        self._state.check_finite(self._setup.plan.precision, at_end=False)

    def _after_execution(self, reports: Sequence[UpdateReport]) -> bool:
        options, state = self._options, self._state
        updates = self._count(reports)
        passed_multiple = partial(_passes_multiple, updates)
        positions = [self._order.position(update) for update in updates]
        ends_epoch = any(position.ends_epoch for position in positions)
        is_last = state.update == len(self._order)
        ends_phase = is_last or self._order.position(state.update).phase != positions[0].phase
        every = options.validation.every
        validates = ends_phase or passed_multiple(every) or (every == "epoch" and ends_epoch)
        if passed_multiple(options.global_batches_per_log) or validates or ends_epoch or state.update == self._stop:
            self._log()
        state.check_finite(self._setup.plan.precision, at_end=is_last)

        is_best = validates and "validation" in self._setup.task.splits and self._validate(ends_phase)
        if ends_epoch:
            if self._users_callbacks:
                self._epoch_ends[self._weights_checksum()] = state.update
            self._callbacks.call("on_epoch_end", self._epochs_done, self._epoch_logs)
            self._epochs_done, self._epoch_logs, self._epoch_sums = self._epochs_done + 1, {}, _Sums()
        if self._model.stop_training and not is_last:
            state.stopped_early = True

        flags = self._stop_requested.is_set(), state.stopped_early, self._is_overdue()
        interrupted, state.stopped_early, is_overdue = self._engine.any_worker(*flags)
        if interrupted:
            self._stop_requested.set()
        stops = interrupted or state.stopped_early or state.update == self._stop
        if stops or is_best or is_overdue or passed_multiple(options.checkpoint.every_updates):
            self._save()
        if ends_epoch and not stops:
            self._callbacks.call("on_epoch_begin", self._epochs_done, {})
        return stops

    def _log(self) -> None:
        if not self._reports:
            return
        state, last = self._state, self._reports[-1][0]
        sums = _Sums().add(self._reports)
        record: dict[str, Any] = {
            "update": state.update,
            "epoch": round(self._order.position(state.update - 1).epochs_done, 4),
            **sums.means(),
            "learning_rate": last.learning_rate,
            "grad_norm": last.grad_norm,
            "throughput": sums.examples / self._window_seconds,
            "num_samples": state.examples,
        }
        if self._setup.plan.precision in ("float16", "mixed_float16") or state.skipped_updates:
            record.update(loss_scale=last.loss_scale, skipped_updates=state.skipped_updates)
        self._epoch_logs.update(record, **self._epoch_sums.add(self._reports).means())  # the epoch's, as in Keras
        if self._compile_seconds is not None:
            record["compile_seconds"], self._compile_seconds = self._compile_seconds, None
        self._reports, self._window_seconds = [], 0.0
        self._callbacks.call("on_train_batch_end", state.update, record)

    def _validate(self, ends_phase: bool) -> bool:
        """Returns whether the model is the best so far."""
        setup, state = self._setup, self._state
        self._callbacks.call("on_test_begin", {})
        with self._off_the_clock():
            evaluation = setup.task.evaluate("validation", self._engine)
            is_best = state.record_validation(setup.leading_metric, evaluation.metrics) if self._chooses else False
            if setup.exports_best and self._cross_fitter and evaluation.outcomes is not None:
                self._cross_fitter.add(state.update, evaluation.outcomes)
        self.validations = {update: kept for update, kept in self.validations.items() if update == state.best_update}
        self.validations[state.update] = evaluation
        position = self._order.position(state.update - 1)
        record = {"update": state.update, "epoch": round(position.epochs_done, 4)}
        record.update({f"val_{name}": value for name, value in evaluation.metrics.items()})
        self._epoch_logs.update(record)
        self._callbacks.call("on_test_end", record)
        if ends_phase:
            state.phase_scores.append({"update": state.update, "validation": evaluation.metrics})

        patience = self._options.validation.patience
        if position.phase < len(self._order.phases) - 1:
            state.validations_since_best = 0  # a plateau must not cost the later phases
        elif patience and state.validations_since_best >= patience and state.update < len(self._order):
            log.info("Stopping early: %s has not improved in %s", setup.leading_metric, counted(patience, "validation"))
            state.stopped_early = True
        return is_best

    def _save(self) -> None:
        self._log()  # so that the log ends where a resume begins
        if self._setup.cluster.is_chief:
            with self._off_the_clock():
                self._state.metrics_bytes = self._folder.metrics.stat().st_size
                outcomes = self._cross_fitter.outcomes if self._cross_fitter else {}
                self._checkpoints.save(self._engine, self._state, outcomes)
        self._saved_at = time.perf_counter()
