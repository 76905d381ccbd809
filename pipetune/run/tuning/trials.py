"""One trial of a search: an ordinary run without the test file, of which only the scores are kept."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Mapping

from pipetune.options.loading import replaced
from pipetune.options.roles import names_where
from pipetune.options.training import Options
from pipetune.run.cross_fitting import Merit
from pipetune.run.folder import RunFolder
from pipetune.run.histories import history_of
from pipetune.run.setup import Setup, set_up
from pipetune.run.training import train
from pipetune.utilities import terminal
from pipetune.utilities.writing import remove_folder

if TYPE_CHECKING:
    import optuna

_STEPS = 3  # trials of different lengths are compared after each third of their training


@dataclass
class Trial:
    """What a search stores of one trial."""

    settings: dict[str, Any]  # by dotted name
    state: str = "complete"  # or stopped, for a poor one; or failed, for one that diverged
    score: float | None = None
    merit: float | None = None  # the score, negated if lower is better
    progress: dict[str, float] = field(default_factory=dict)  # the merit after each of the `_STEPS`


class PoorTrial(Exception):
    """Ends the run of a trial that is behind the others."""


class Pruning:
    """A callback that notes a trial's validation scores, and ends the trial if Optuna's `judge` finds them poor."""

    def __init__(self, metric: str, judge: optuna.Trial | None = None) -> None:
        self._metric = metric
        self._judge = judge
        self._epochs = 1
        self.progress: dict[str, float] = {}

    def set_params(self, params: Mapping[str, Any]) -> None:
        self._epochs = params["epochs"]

    def on_test_end(self, logs: Mapping[str, Any]) -> None:
        step = math.floor(_STEPS * logs["epoch"] / self._epochs)
        merit = merit_of(self._metric, logs.get(f"val_{self._metric}"))
        if not 0 < step < _STEPS or str(step) in self.progress or merit is None:
            return
        self.progress[str(step)] = merit
        if self._judge:
            self._judge.report(merit, step)
            if self._judge.should_prune():
                raise PoorTrial


def merit_of(metric: str, score: float | None) -> float | None:
    merit = Merit.of(metric, {metric: score}).score
    return merit if math.isfinite(merit) else None


def for_a_trial(options: Options) -> Options:
    """Returns the options without the test data, the folds and the loggers. All seeds validate on the same rows."""
    changes: dict[str, Any] = {
        "do_test": False,
        "data.test_file": [],
        "data.submission_template": None,
        "data.split_seed": options.seed if options.data.split_seed is None else options.data.split_seed,
        "test_run": None,
        "test_target_file": [],
        "folds": None,
        "fold": None,
        "keep_columns": [],
        "stop_after_updates": None,
        "save_ckpt_path": None,
        "enable_tensorboard": False,
        "enable_wandb": False,
        **dict.fromkeys(names_where(lambda role: "enable_wandb" in role.needs)),
        "wandb_log_texts": False,
        "run_dir": None,
        "resume": None,
    }
    return replaced(options, changes)


def planned_trial(options: Options) -> Setup:
    """Reads the data and plans a trial, as a dry run would, but in silence."""
    dry = replaced(for_a_trial(options), {"dry_run": True})
    with terminal.logging_to(sys.stdout, "ERROR"):
        return set_up(dry, history=history_of(dry))


def run_trial(options: Options, folder: RunFolder, pruning: Pruning | None = None) -> dict[str, Any]:
    """Returns the results of a run in this folder. One that was cut off starts again."""
    results = folder.finished_results()
    if not results:
        remove_folder(folder.path)
    try:
        return results or train(replaced(options, {"run_dir": str(folder.path)}), [pruning] if pruning else [])
    finally:
        remove_folder(folder.checkpoints(options))
        remove_folder(folder.model)
