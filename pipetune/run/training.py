"""`pipetune.train`: checks, trains, scores and saves."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import sys
import time
import zlib
from typing import Any, Iterator, Mapping, Sequence

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.keras_extensions.callbacks.stock import Logged, check_callbacks
from pipetune.model.weights import InitialWeights, checksum_of
from pipetune.options.loading import as_options
from pipetune.options.roles import shared_by_workers
from pipetune.options.training import Options
from pipetune.run import cross_validation, resuming, split_files
from pipetune.run.checkpoints import Checkpoint, CheckpointManager, set_aside
from pipetune.run.cross_fitting import CrossFitter
from pipetune.run.finishing import finish
from pipetune.run.folder import RunFolder, open_run_folder
from pipetune.run.histories import history_of
from pipetune.run.setup import Setup, host_engine, set_up
from pipetune.run.signals import stop_requests
from pipetune.run.state import TrainerState
from pipetune.run.table_copies import with_read_columns
from pipetune.run.trainer import Trainer
from pipetune.run.verdict import log_results
from pipetune.tasks.task import LOWER_IS_BETTER, Evaluator
from pipetune.utilities import terminal
from pipetune.utilities.errors import Interrupted, TrainingError, UserError, is_disk_full
from pipetune.utilities.memory import released_afterwards

log = logging.getLogger(__name__)


@released_afterwards()
def train(
    options: Options | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    callbacks: Sequence[Any] = (),
    *,
    evaluator: Evaluator | None = None,
) -> dict[str, Any]:
    """Runs `options` (or a mapping of them, or a config's path) and returns results.json's content, plus `run_dir`.

    `callbacks` are Keras callbacks. For text_to_text, `evaluator(sources, predictions, references)` returns a score
    or a mapping of scores. A dry or compile-only run returns its `layout` alone.
    """
    given = cross_validation.without_submission_in_a_fold(as_options(options))
    stored = resuming.stored_options(given) if given.resume else None
    if stored:
        given = resuming.resumed_options(stored, given)
    with terminal.logging_to(sys.stdout, given.logging):
        if given.resume:
            folder = RunFolder(given.resume)
            results = folder.finished_results()
            if results:
                log.info("The run in %s has already finished; its model is %s", folder.path, folder.model)
                return {**results, "run_dir": str(folder.path)}
        setup = set_up(given, evaluator, resuming.stored_model(given) if stored else None, history_of(given))
        _check_callbacks(setup, callbacks)
        cross_validation.check(setup)
        if not (given.dry_run or given.compile_only):
            return _run(setup, stored, callbacks, evaluator)
        setup.describe()
        cross_validation.describe(setup)
        if given.dry_run:
            log.info("Dry run: the options and the layout are sound")
        else:
            _compile(setup)
        return {"layout": setup.plan.record()}


def _check_callbacks(setup: Setup, callbacks: Sequence[Any]) -> None:
    options, metrics = setup.options, setup.task.metric_names
    is_regression = options.task == "classification" and "accuracy" not in metrics
    validation = [f"val_{name}" for name in metrics] if "validation" in setup.task.splits else []
    logged = Logged(
        ["loss"] if is_regression else ["loss", "accuracy"], validation, options.validation.every == "epoch"
    )
    check_callbacks(callbacks, logged, LOWER_IS_BETTER)


def _compile(setup: Setup) -> None:
    started = time.perf_counter()
    with _errors_explained(None), contextlib.closing(setup.start_engine()) as engine:
        options = setup.options
        if options.do_training:
            engine.compile_training(setup.feed)
        if options.do_validation or options.do_test or setup.task.splits:
            setup.task.compile_evaluation(engine)
        summary = engine.compilation_summary()
    log.info("%s in %.1f s; nothing was trained or saved", summary, time.perf_counter() - started)


def _run(setup: Setup, stored: Options | None, callbacks: Sequence[Any], evaluator: Evaluator | None) -> dict[str, Any]:
    """`stored` are the options of the run that is resumed, if one is."""

    def train_fold(fold_options: Options) -> dict[str, Any]:
        # Copies, so that the best score that a callback saw in one fold does not stop the next.
        return train(fold_options, [copy.copy(callback) for callback in callbacks], evaluator=evaluator)

    options, is_chief = setup.options, setup.cluster.is_chief
    # Fetched and checked first, so that a mistake leaves no run folder behind.
    start: Checkpoint | InitialWeights | None = None if stored else setup.task.initial_weights()
    read_only = RunFolder(options.resume or options.run_dir or options.output_dir)
    opened = open_run_folder(options, setup.task.name) if is_chief else contextlib.nullcontext(read_only)
    with opened as folder, _errors_explained(folder):
        if stored:
            start, damaged = CheckpointManager(folder, setup).latest()
            if start:
                resuming.check_same_data(setup, start.state["data"], start)
                setup = resuming.on_stored_layout(setup, start, stored)
            elif not cross_validation.is_wanted(setup):  # whose folds come before its first checkpoint
                log.warning("%s has no whole checkpoint, so the run starts again from its beginning", folder.path)
            cross_validation.check_same_data(setup, folder)
            set_aside(damaged if is_chief else [])
        start = start or setup.task.initial_weights()
        setup.describe()
        log.info("Run folder: %s", folder.path)
        if is_chief:
            _write_beginning(setup, folder, is_resumed=stored is not None)
        fold_results = cross_validation.run_folds(setup, folder, train_fold)
        with contextlib.closing(setup.start_engine()) as engine:
            state = _load(setup, engine, start)
            _check_workers_agree(setup, engine, state)
            cross_fitter = _cross_fitter(setup, start)
            results = _train_and_finish(setup, engine, folder, state, cross_fitter, callbacks, fold_results)
        cross_validation.log_results(results, folder)
    return {**results, "run_dir": str(folder.path)}


def _write_beginning(setup: Setup, folder: RunFolder, *, is_resumed: bool) -> None:
    """A new run begins with config.yml, which makes its folder a run's.

    A resumed run writes that last, since the version that it states may promise the other files.
    """
    config = with_read_columns(setup.config, setup.options, setup.task.reading)
    if not is_resumed:
        folder.write_config(config)
    split_files.write_splits(folder.path, setup.history, setup.task.split_record)
    split_files.write_reading(folder.path, setup.task.reading)
    if "validation" in setup.task.splits:
        split_files.write_validation_texts(folder.path, setup.task.input_texts("validation"))
    if is_resumed:
        folder.write_config(config)


def _cross_fitter(setup: Setup, start: Checkpoint | InitialWeights) -> CrossFitter | None:
    task = setup.task
    if "validation" not in task.splits:
        return None
    cross_fitter = CrossFitter(task.scorer("validation"), setup.leading_metric, "loss" in task.metric_names)
    earlier = start.validation_outcomes if isinstance(start, Checkpoint) else {}
    for update in sorted(earlier):
        cross_fitter.add(update, earlier[update])
    return cross_fitter


def _load(setup: Setup, engine: Engine, start: Checkpoint | InitialWeights) -> TrainerState:
    if isinstance(start, Checkpoint):
        start.restore(engine, setup)
        log.info("Resuming after update %d of %d", start.trainer_state.update, len(setup.order))
        return start.trainer_state
    start.log_origin()
    if start.new and not setup.options.do_training:
        log.warning("Nothing is trained, so the scores of this untrained head mean nothing")
    engine.assign(WEIGHTS, start)
    setup.task.before_training(engine, start, host_engine)
    return TrainerState()


def _check_workers_agree(setup: Setup, engine: Engine, state: TrainerState) -> None:
    """Workers that differ would sum gradients of different things, and nothing else would show it."""
    if setup.cluster.size == 1:
        return
    parts = {
        "options": shared_by_workers(setup.options),
        "data": setup.task.fingerprint(),
        "layouts (unlike machines need --layout exact and --precision)": setup.plan.record(),  # after its causes
        "checkpoints (--resume needs a folder that all can read)": state.update,
        "models (in config.json)": [(block.name, block.config) for block in setup.workload.blocks],
        "models (in their weights). Unlike CPUs need --head-start priors": checksum_of(engine.tensors(WEIGHTS)),
    }
    for what, value in parts.items():
        bits = [bit == "1" for bit in f"{zlib.crc32(repr(value).encode()):032b}"]
        # Where two workers differ in a bit, one sets it and the other its negation.
        if sum(engine.any_worker(*bits, *(not bit for bit in bits))) > len(bits):
            raise UserError(f"The workers have different {what}. Start each with the same command and files.")


def _train_and_finish(
    setup: Setup,
    engine: Engine,
    folder: RunFolder,
    state: TrainerState,
    cross_fitter: CrossFitter | None,
    users_callbacks: Sequence[Any],
    fold_results: Mapping[str, Any],
) -> dict[str, Any]:
    trainer = Trainer(setup, engine, folder, state, cross_fitter)
    with trainer.callbacks(users_callbacks) as callbacks:
        with stop_requests() as stop_requested:
            trainer.train(stop_requested)
        trainer.end()
        if stop_requested.is_set():
            raise Interrupted(f"Saved after update {state.update}. To go on: {folder.resume_command}")
        results, analyses, findings = finish(
            setup, engine, folder, state, trainer.validations, trainer.restored_update, cross_fitter, fold_results
        )
        callbacks.call("on_results", results, analyses)
    engine.any_worker(False)  # no worker leaves before the chief has written everything
    log_results(setup, results, analyses, findings, folder)
    return results


@contextlib.contextmanager
def _errors_explained(folder: RunFolder | None) -> Iterator[None]:
    def how_to_go_on() -> str:
        if folder and folder.config.exists():
            return f" Then go on: {folder.resume_command}"
        return " Then run the command again."

    try:
        yield
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, Interrupted) or not (folder and folder.config.exists()):
            raise
        raise Interrupted(f"Stopped. To go on from the last checkpoint: {folder.resume_command}") from None
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
            raise TrainingError(
                "Out of memory. These need less: --enable-recomputation, a lower --max-seq-length, --layout exact with "
                "a small --global-batch.micro-batch-size, more --pipeline.stages on more devices, or a smaller --model."
                + how_to_go_on()
            ) from error
        if is_disk_full(error):
            message = f"The disk is full ({error}); any earlier checkpoints are whole. Free some space."
            raise TrainingError(message + how_to_go_on()) from error
        raise
