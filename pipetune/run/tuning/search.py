"""The trials of one search, and whether the best of them beats the defaults by more than noise."""

from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any, Mapping, Sequence

from pipetune.options.config_files import read_config
from pipetune.options.loading import replaced, validate
from pipetune.options.training import Options
from pipetune.run import significance
from pipetune.run.folder import RunFolder
from pipetune.run.significance import FEWEST_SEEDS, Difference, Score
from pipetune.run.stored_runs import read_runs
from pipetune.run.tuning import space
from pipetune.run.tuning.trials import PoorTrial, Pruning, Trial, for_a_trial, merit_of, planned_trial, run_trial
from pipetune.tasks.task import LOWER_IS_BETTER
from pipetune.utilities import nested
from pipetune.utilities.errors import TrainingError, UserError, is_disk_full
from pipetune.utilities.model_source import read_json
from pipetune.utilities.writing import remove_folder, write_json

log = logging.getLogger(__name__)

NO_VALIDATION = (
    "A search needs validation rows to choose by, and this run has none. Add --data.validation-file, or more labelled "
    "rows."
)
_DATA_CHANGED = "The data has changed since this search began: the {} differ. Restore it, or start a new search."
_TRIALS = "trials.json"
_FLAGS = {space.LEARNING_RATE: "--lr", space.EPOCHS: "--epochs", space.BATCH_SIZE: "--batch-size"}


def as_flags(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{_FLAGS[name]} {value:.3g}" for name, value in settings.items())


class Search:
    """Keeps its trials in a folder, and goes on from those that are there."""

    def __init__(self, options: Options, metric: str, folder: Path) -> None:
        self._options = for_a_trial(options)
        self._metric = metric
        self._folder = folder
        stored = read_json(folder / _TRIALS) if (folder / _TRIALS).is_file() else {}
        self._trials = [Trial(**each) for each in stored.get("trials", ())]
        self._data_digest = stored.get("data_digest")  # of the texts, which covers data from the Hub too
        self._fingerprint = stored.get("fingerprint", {})  # of the files' texts and labels

    def check_same_data(self) -> None:
        """Raises a `UserError` if a file has changed, so that new scores could not be set beside the earlier ones."""
        fingerprint = planned_trial(self._options).task.fingerprint()
        # A dry run lacks the parts that are still to be downloaded.
        different = [part for part, before in self._fingerprint.items() if fingerprint.get(part, before) != before]
        if different:
            raise UserError(_DATA_CHANGED.format(" and the ".join(different)))
        self._fingerprint = fingerprint

    def _run_folder(self, number: int, repeat: int = 0) -> RunFolder:
        return RunFolder(self._folder / (f"trial-{number}-seed-{repeat}" if repeat else f"trial-{number}"))

    def _score(self, changes: Mapping[str, Any], folder: RunFolder, pruning: Pruning | None = None) -> float | None:
        self.check_same_data()
        # Only the first trial tells what is odd about the data.
        is_quiet = self._trials or self._options.logging in ("ERROR", "CRITICAL")
        options = replaced(self._options, {**changes, "logging": "ERROR" if is_quiet else "WARNING"})
        results = run_trial(options, folder, pruning)
        if "validation" not in results:
            raise UserError(NO_VALIDATION)
        if self._trials and results["data_digest"] != self._data_digest:
            remove_folder(folder.path)
            raise UserError(_DATA_CHANGED.format("texts"))
        self._data_digest = results["data_digest"]
        return results["validation"].get(self._metric)

    def _default_trial(self) -> Trial:
        folder = self._run_folder(1)
        pruning = Pruning(self._metric)
        score = self._score({}, folder, pruning)
        if score is None:
            raise UserError(f"{self._metric} is undefined on the validation rows. Choose another --validation.metric.")
        resolved = validate(Options, read_config(folder.config)).model_dump()
        settings = {name: nested.get(resolved, name) for name in space.searched_names(self._options)}
        if space.EPOCHS in settings:
            settings[space.EPOCHS] = max(1, round(settings[space.EPOCHS]))
        return Trial(settings, "complete", score, merit_of(self._metric, score), pruning.progress)

    def _sampled_trial(self) -> Trial:
        asked = space.next_trial(self._trials, self._options.seed)
        pruning = Pruning(self._metric, asked)
        trial = Trial(dict(asked.params), progress=pruning.progress)
        try:
            trial.score = self._score(trial.settings, self._run_folder(len(self._trials) + 1), pruning)
            trial.merit = merit_of(self._metric, trial.score)
            trial.state = "failed" if trial.merit is None else "complete"
        except PoorTrial:
            trial.state = "stopped"
        except TrainingError as error:
            if error.__cause__ and is_disk_full(error.__cause__):
                raise
            log.info("%s", error)
            trial.state = "failed"
        return trial

    def run(self, count: int) -> None:
        """Makes trials until there are so many."""
        while len(self._trials) < count:
            trial = self._sampled_trial() if self._trials else self._default_trial()
            self._trials.append(trial)
            digests = {"data_digest": self._data_digest, "fingerprint": self._fingerprint}
            write_json(self._folder / _TRIALS, {**digests, "trials": list(map(asdict, self._trials))})
            outcome = f"{self._metric} {trial.score:.4f}" if trial.state == "complete" else trial.state
            kind = " (the defaults)" if len(self._trials) == 1 else ""
            log.info("Trial %d of %d%s, %s: %s", len(self._trials), count, kind, as_flags(trial.settings), outcome)

    def _stored_scores(self, folders: Sequence[RunFolder]) -> list[Score]:
        return [run.scores["validation"][self._metric] for run in read_runs([str(each.path) for each in folders])]

    def _with_new_seeds(self, number: int) -> list[Score]:
        """The seed with which a trial has won flatters it, so that one is not counted."""
        settings = self._trials[number - 1].settings if number > 1 else {}
        folders = [self._run_folder(number, repeat) for repeat in range(1, FEWEST_SEEDS + 1)]
        for repeat, folder in enumerate(folders, 1):
            self._score({**settings, "seed": (self._options.seed + repeat) % 2**32}, folder)
        return self._stored_scores(folders)

    def _gain(self, better: Sequence[Score], defaults: Sequence[Score]) -> Difference:
        if self._metric in LOWER_IS_BETTER:
            return significance.difference(defaults, better)
        return significance.difference(better, defaults)

    def _gain_over_the_defaults(self, number: int) -> Difference:
        better, defaults = self._stored_scores([self._run_folder(number), self._run_folder(1)])
        # With each score repeated, only the noise of the rows counts. A gain within that needs no more runs.
        gain = self._gain([better] * FEWEST_SEEDS, [defaults] * FEWEST_SEEDS)
        if not gain.is_beyond_noise:
            return gain
        log.info("Trial %d is ahead, so it and the defaults are trained again with %d new seeds", number, FEWEST_SEEDS)
        try:
            return self._gain(self._with_new_seeds(number), self._with_new_seeds(1))
        except TrainingError as error:
            if error.__cause__ and is_disk_full(error.__cause__):
                raise
            log.info("%s", error)
            return Difference(gain.value, None)

    def verdict(self) -> dict[str, Any]:
        """Returns the entry of results.json. Its `settings` are empty if the defaults stay."""
        merits = {number: trial.merit for number, trial in enumerate(self._trials, 1) if trial.merit is not None}
        best = max(merits, key=merits.__getitem__)
        verdict: dict[str, Any] = {"trials": len(self._trials), "metric": self._metric, "best_trial": best}
        if best == 1:
            log.info("No trial beats the defaults, so they stay")
            return {**verdict, "settings": {}}
        gain = self._gain_over_the_defaults(best)
        wins = gain.is_beyond_noise and gain.value > 0
        settings = self._trials[best - 1].settings
        noise = "the noise cannot be measured" if gain.margin is None else f"the noise is {gain.margin:.4f}"
        decision = f"the run gets {as_flags(settings)}" if wins else "the defaults stay"
        log.info("Trial %d gains %.4f in %s and %s, so %s", best, gain.value, self._metric, noise, decision)
        return {**verdict, "gain": gain.value, "noise": gain.margin, "settings": settings if wins else {}}
