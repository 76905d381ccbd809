"""`pipetune.tune`: checks the options, searches, and trains the best."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from pipetune.options.config_files import anchor_paths
from pipetune.options.loading import as_options, replaced, validate
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.training import Options
from pipetune.options.tuning import DEFAULT_TRIALS, TuneOptions
from pipetune.run import resuming
from pipetune.run.folder import RunFolder, open_run_folder
from pipetune.run.setup import Setup
from pipetune.run.training import train
from pipetune.run.tuning.trials import for_a_trial, planned_trial
from pipetune.utilities import terminal
from pipetune.utilities.errors import Interrupted, UserError
from pipetune.utilities.model_source import read_json
from pipetune.utilities.writing import write_json

log = logging.getLogger(__name__)

_PLAN = "search.json"  # the options that were given, and the number of trials


def _resumed_plan(given: Options, trials: int | None) -> tuple[Options, int]:
    folder = RunFolder(str(given.resume))
    path = folder.tuning / _PLAN
    if not path.is_file():
        raise UserError(f"--resume {folder.path} holds no search. Give the folder that `pipetune tune` printed.")
    plan = read_json(path)
    options = resuming.resumed_options(validate(Options, plan["options"], str(path)), given)
    return replaced(options, {"resume": None, "run_dir": str(folder.path)}), trials or plan["trials"]


def _check_test_files_exist(options: Options) -> None:
    """The search never opens them, so a mistyped name would otherwise show only at its end."""
    paths = [*options.data.test_file, *options.test_target_file, *filter(None, [options.test_run])]
    for path in paths if options.do_test is not False else ():
        if not (isinstance(path, MemoryTable) or os.path.exists(os.path.expanduser(path))):
            raise UserError(f"The test file {path} does not exist. Check the path.")


def _checked_setup(options: Options) -> Setup:
    """Returns the plan of the first trial, once all that can be checked before training has been."""
    from pipetune.run.tuning.search import NO_VALIDATION
    from pipetune.run.tuning.space import searched_names

    if not (options.do_training and options.do_validation):
        raise UserError("A search trains and validates. Leave --do-training and --do-validation on.")
    searched_names(options)
    _check_test_files_exist(options)
    setup = planned_trial(options)
    if setup.cluster.size > 1:
        raise UserError("Several workers cannot share a search. Run `pipetune tune` in one process.")
    if setup.task.samplers and "validation" not in setup.task.splits:
        raise UserError(NO_VALIDATION)
    return setup


@contextlib.contextmanager
def _interruption_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped. To go on: pipetune tune --resume {shlex.quote(str(folder.path))}") from None


def _search(options: Options, setup: Setup, trials: int) -> Options:
    """Returns the options of the final run."""
    from pipetune.run.tuning.search import Search

    with open_run_folder(options, setup.task.name) as folder, _interruption_explained(folder):
        log.info("Run folder: %s", folder.path)
        given = anchor_paths(options.model_dump(exclude_unset=True, exclude={"run_dir", "resume"}), Path.cwd())
        write_json(folder.tuning / _PLAN, {"options": given, "trials": trials})
        search = Search(options, setup.leading_metric, folder.tuning)
        search.run(trials)
        verdict = search.verdict()
        search.check_same_data()
        write_json(folder.tuning_verdict, verdict)
    return replaced(options, {**verdict["settings"], "run_dir": str(folder.path)})


def tune(
    options: Options | Mapping[str, Any] | str | os.PathLike[str] | None = None, *, trials: int | None = None
) -> dict[str, Any]:
    """Searches the learning rate, the epochs and the batch size, and ends with an ordinary run.

    `options` are those of `train`, and any of the three that they set stays fixed. The defaults are the first of the
    `trials`, and they stay unless another beats them on the validation rows by more than noise. Only the final run
    reads the test file. With `resume`, a search goes on from its last whole trial; any tables must be given again.

    Returns what `train` returns, with the outcome of the search under `tuning`.
    """
    given = as_options(options)
    trials = validate(TuneOptions, {"trials": trials}).trials
    if importlib.util.find_spec("optuna") is None:
        raise UserError("`pipetune tune` needs Optuna. Install it with `pip install optuna`.")
    with terminal.logging_to(sys.stdout, given.logging):
        if given.resume and RunFolder(given.resume).config.is_file():
            log.info("The search in %s is over, so only its run goes on", given.resume)
            return train(given)
        if given.resume:
            given, trials = _resumed_plan(given, trials)
        elif given.run_dir and RunFolder(given.run_dir).tuning.exists():
            command = f"pipetune tune --resume {shlex.quote(given.run_dir)}"
            raise UserError(f"{given.run_dir} already holds a search. Choose another --run-dir, or go on: {command}")
        setup = _checked_setup(given)
        if given.dry_run or given.compile_only:
            return train(for_a_trial(given))
        return train(_search(given, setup, trials or DEFAULT_TRIALS))
