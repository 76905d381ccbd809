"""`folds`: an ordinary run for each fold, in a folder of its own, before the run on all rows."""

from __future__ import annotations

import contextlib
import csv
import logging
import statistics
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pipetune.data_utils.readers.limits import MAX_LINE_CHARACTERS
from pipetune.options.loading import replaced
from pipetune.options.roles import names_where
from pipetune.options.training import Options
from pipetune.run import resuming
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import read_json
from pipetune.utilities.writing import remove_folder, whole_file, write_json

log = logging.getLogger(__name__)

_OUT_OF_FOLD = "out_of_fold.csv"


def is_wanted(setup: Setup) -> bool:
    """Returns whether this run has folds to train, as opposed to having none or being one."""
    return setup.task.folds is not None and not setup.options.fold


def without_submission_in_a_fold(options: Options) -> Options:
    """A template holds the ids of the user's test file, which a fold does not predict."""
    if options.fold and options.data.submission_template:
        return replaced(options, {"data.submission_template": None})
    return options


def check(setup: Setup) -> None:
    if is_wanted(setup) and setup.cluster.size > 1:
        raise UserError(
            f"Several workers cannot share a whole cross-validation. Start them once for each of --fold 1 to --fold "
            f"{setup.options.folds}, or use one process."
        )


def check_same_data(setup: Setup, folder: RunFolder) -> None:
    """Checks a resumed cross-validation, whose folds come before its first checkpoint."""
    if is_wanted(setup) and folder.folds_data.exists():
        resuming.check_same_data(setup, read_json(folder.folds_data))


def describe(setup: Setup) -> None:
    if setup.task.folds is None or not is_wanted(setup):
        return
    sizes = np.bincount(setup.task.folds)[1:]
    rows = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
    log.info("Cross-validation: %d folds of %s rows, a run for each, and then this run on all rows", len(sizes), rows)


def _fold_options(options: Options, folder: RunFolder, number: int) -> Options:
    """`options` are resolved, so every fold has the recipe of the last run, and has it again after a resume."""
    fold = folder.fold(number)
    changes = {
        "fold": number,
        "run_dir": str(fold.path),
        "resume": str(fold.path) if fold.config.exists() else None,
        "save_ckpt_path": str(folder.checkpoints(options)) if options.save_ckpt_path else None,
        "enable_wandb": False,  # a sweep, WANDB_RUN_ID and a run that the user has open each expect one run
        **dict.fromkeys(names_where(lambda role: "enable_wandb" in role.needs)),
        "wandb_log_texts": False,
    }
    return replaced(options, changes)


def _held_out_scores(results: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a fold's scores, without the rows that the starting model had learnt."""
    unseen = results.get("unseen", {}).get("test", {})
    return unseen if unseen.get("rows") else results["test"]


def _summary(tests: Sequence[Mapping[str, Any]], metric_names: Sequence[str]) -> dict[str, Any]:
    """`tests` are the folds' test results. A score that is undefined in a fold is averaged over the others."""
    names = [name for name in metric_names if name in tests[0]]
    defined = {name: [test[name] for test in tests if test[name] is not None] for name in names}
    return {
        "rows": sum(test["rows"] for test in tests),
        "mean": {name: statistics.mean(scores) if scores else None for name, scores in defined.items()},
        "std": {name: statistics.stdev(scores) if len(scores) > 1 else None for name, scores in defined.items()},
        "folds": [{name: test[name] for name in ("rows", *names)} for test in tests],
    }


def _write_out_of_fold(folder: RunFolder, folds: np.ndarray) -> None:
    """Merges the folds' predictions, each in input order. Their cells are already safe in a spreadsheet."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    predictions = {}
    columns: list[str] = []
    for number in np.unique(folds).tolist():
        path = folder.fold(number).predictions / "test.csv"
        rows = []
        with contextlib.suppress(FileNotFoundError), open(path, newline="", encoding="utf-8") as stream:
            rows = list(csv.DictReader(stream))
        if len(rows) != np.count_nonzero(folds == number):
            raise UserError(
                f"{path} is missing or has changed. Restore it, or delete {folder.fold(number).path} to train that "
                f"fold again. Then go on: {folder.resume_command}"
            )
        predictions[number] = iter(rows)
        columns += [name for name in rows[0] if name not in columns]  # a resume may change `keep_columns`
    fold_column = "held_out_in_fold" if "fold" in columns else "fold"
    with whole_file(folder.predictions / _OUT_OF_FOLD) as output:
        writer = csv.DictWriter(output, [*columns, fold_column])
        writer.writeheader()
        writer.writerows({**next(predictions[number]), fold_column: number} for number in folds.tolist())


def run_folds(setup: Setup, folder: RunFolder, train: Callable[[Options], Mapping[str, Any]]) -> dict[str, Any]:
    """Trains the folds that have not finished, and returns what they add to the run's results.json."""
    if setup.task.folds is None or not is_wanted(setup):
        return {}
    write_json(folder.folds_data, setup.task.fingerprint())
    describe(setup)
    count, results = int(setup.task.folds.max()), []
    for number in range(1, count + 1):
        fold, options = folder.fold(number), _fold_options(setup.options, folder, number)
        finished = fold.finished_results()
        log.info("\nFold %d of %d%s", number, count, " has already finished" if finished else "")
        results.append(finished or train(options))
        if results[-1]["finished"]:
            remove_folder(fold.checkpoints(options))  # several times the model's size, and only a resume needs them
    _write_out_of_fold(folder, setup.task.folds)
    summary = _summary(list(map(_held_out_scores, results)), setup.task.metric_names)
    summary["failed_folds"] = sum(fold_results.get("failed", False) for fold_results in results)
    log.info("\nThe folds are done. Training on all rows")
    if all(fold_results["finished"] for fold_results in results):
        return {"cross_validation": summary}
    return {"cross_validation": summary, "finished": False}


def log_results(results: Mapping[str, Any], folder: RunFolder) -> None:
    summary = results.get("cross_validation")
    if not summary:
        return
    names = list(summary["mean"])

    def cells(scores: Mapping[str, float | None]) -> list[str]:
        return ["undefined" if scores[name] is None else f"{scores[name]:.4f}" for name in names]

    rows = [[number, f"{fold['rows']:,}", *cells(fold)] for number, fold in enumerate(summary["folds"], 1)]
    rows += [[kind, "", *cells(summary[kind])] for kind in ("mean", "std")]
    log.info("\nCross-validation, on each fold's held-out rows:\n%s", wording.table(["fold", "rows", *names], rows))
    log.info("Out-of-fold predictions: %s", folder.predictions / _OUT_OF_FOLD)
