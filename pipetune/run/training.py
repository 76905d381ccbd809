"""`pipetune.train`: checks, trains, scores and exports."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
import time
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from pipetune.backends import selection
from pipetune.backends.cluster import this_cluster
from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.backends.plan_summary import plan_record
from pipetune.model.blueprint import parameters_of
from pipetune.model.weights import StartingWeights
from pipetune.options.config_files import anchor_paths
from pipetune.options.loading import as_options
from pipetune.options.no_effect import effective_values
from pipetune.options.training import Options
from pipetune.run import resuming
from pipetune.run.checkpoints import Checkpoint, Checkpoints, set_aside
from pipetune.run.finishing import finish, log_outcome
from pipetune.run.folder import RunFolder, open_run_folder
from pipetune.run.progress import Progress
from pipetune.run.setup import Setup, set_up
from pipetune.run.signals import stop_requests
from pipetune.tasks.text_to_text.metrics import Evaluator
from pipetune.utilities import nested, terminal
from pipetune.utilities.errors import Interrupted, TrainingError, UserError

log = logging.getLogger(__name__)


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
    given = as_options(options)
    given = resuming.resumed_options(given) if given.resume else given
    selection.runs_on_ipu(given)
    is_chief = this_cluster().is_chief
    with terminal.logging_to(sys.stdout, given.logging if is_chief or given.logging == "DEBUG" else "ERROR"):
        if given.resume:
            folder = RunFolder(Path(str(given.resume)).expanduser())
            results = folder.finished_results()
            if results:
                log.info("The run in %s has already finished; its model is %s", folder.path, folder.model)
                return {**results, "run_dir": str(folder.path)}
        elif given.run_dir and is_chief and not given.compile_only:
            RunFolder(Path(given.run_dir).expanduser()).check_unused()
        setup = set_up(given, evaluator)
        if not (given.dry_run or given.compile_only):
            return _run(setup, callbacks)
        setup.announce()
        if given.dry_run:
            log.info("Dry run: the options and the layout are sound")
        else:
            _compile(setup)
        return {"layout": plan_record(setup.plan)}


def _compile(setup: Setup) -> None:
    started = time.perf_counter()
    with _explained_faults(None), contextlib.closing(setup.start_engine()) as engine:
        options = setup.options
        if options.do_training:
            engine.compile_training(setup.feed)
        if options.do_validation or options.do_test or setup.task.splits:
            setup.task.compile_scoring(engine, setup.plan.batching)
    log.info("Compiled every graph of the run in %.1f s; nothing was trained or saved", time.perf_counter() - started)


def _saved_values(setup: Setup) -> dict[str, Any]:
    values = anchor_paths(effective_values(setup.options, setup.plan.backend, setup.plan.precision), Path.cwd())
    if setup.options.save_ckpt_path:
        values["save_ckpt_path"] = os.path.abspath(os.path.expanduser(setup.options.save_ckpt_path))
    return nested.without(nested.without(values, "run_dir"), "resume")


def _run(setup: Setup, callbacks: Sequence[Any]) -> dict[str, Any]:
    options = setup.options
    # Fetched and checked first, so that a mistake leaves no run folder behind.
    start: Checkpoint | StartingWeights | None = None if options.resume else setup.task.starting_weights()
    is_chief = setup.cluster.is_chief
    read_only = contextlib.nullcontext(
        RunFolder(Path(options.resume or options.run_dir or options.output_dir).expanduser())
    )
    with open_run_folder(options, setup.task.name) if is_chief else read_only as folder, _explained_faults(folder):
        checkpoints = Checkpoints(folder.checkpoints(options), options.checkpoint.keep)
        if options.resume:
            start, damaged = checkpoints.newest_whole()
            if start:
                resuming.check_same_data(setup, start)
                setup = resuming.on_saved_layout(setup, start, folder)
            else:
                log.warning("%s has no whole checkpoint, so the run starts again from its beginning", folder.path)
            set_aside(damaged if is_chief else [])
        start = start or setup.task.starting_weights()
        setup.announce()
        log.info("Run folder: %s", folder.path)
        if is_chief:
            folder.write_config(_saved_values(setup))
        with contextlib.closing(setup.start_engine(lends_model=bool(callbacks))) as engine:
            progress = _load(setup, engine, start)
            _check_workers_agree(setup, engine, progress)
            results = _train_and_finish(setup, engine, folder, checkpoints, progress, callbacks)
    return {**results, "run_dir": str(folder.path)}


def _load(setup: Setup, engine: Engine, start: Checkpoint | StartingWeights) -> Progress:
    if isinstance(start, Checkpoint):
        start.restore(engine, parameters_of(setup.workload.blocks))
        log.info("Resuming after update %d of %d", start.progress.update, len(setup.order))
        return start.progress
    start.report()
    if start.new and not setup.options.do_training:
        log.warning("Nothing is trained, so the scores of this untrained head mean nothing")
    engine.assign(WEIGHTS, start)
    return Progress()


def _check_workers_agree(setup: Setup, engine: Engine, progress: Progress) -> None:
    """Workers that differ would sum gradients of different things, and nothing else would show it."""
    if setup.cluster.size == 1:
        return
    parts = {
        "layouts (use --layout exact on unlike machines)": plan_record(setup.plan),
        "data": setup.task.fingerprint(),
        "options": resuming.shared_values(setup.options),
        "checkpoints (--resume needs a folder that all can read)": progress.update,
    }
    for what, value in parts.items():
        bits = [bit == "1" for bit in f"{zlib.crc32(repr(value).encode()):032b}"]
        if sum(engine.agree(*bits, *(not bit for bit in bits))) > len(bits):
            raise UserError(f"The workers have different {what}. Start each with the same command and files.")


def _train_and_finish(
    setup: Setup,
    engine: Engine,
    folder: RunFolder,
    checkpoints: Checkpoints,
    progress: Progress,
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    # These import Keras, which had to wait for the engine.
    from pipetune.run.audience import audience_of
    from pipetune.run.supervisor import Supervisor

    with audience_of(setup, engine, folder, progress, _saved_values(setup), callbacks) as audience:
        supervisor = Supervisor(setup, engine, folder, checkpoints, audience, progress)
        with stop_requests() as stop_requested:
            audience.tell("on_train_begin", {})
            supervisor.train(stop_requested)
        audience.tell("on_train_end", {})
        if stop_requested.is_set():
            raise Interrupted(f"Saved after update {progress.update}. To go on: {folder.resume_command}")
        outcome = finish(setup, engine, folder, checkpoints, progress, supervisor.validations)
        audience.tell("on_results", outcome.results, outcome.findings)
    engine.agree(False)  # no worker leaves before the chief has written everything
    log_outcome(setup, outcome, folder)
    return outcome.results


@contextlib.contextmanager
def _explained_faults(folder: RunFolder | None) -> Iterator[None]:
    way_back = f" Then go on from the last checkpoint: {folder.resume_command}" if folder else ""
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
                + way_back
            ) from error
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if is_full:
            raise TrainingError(
                f"The disk is full ({error}); earlier checkpoints are whole. Free some space.{way_back}"
            ) from error
        raise
