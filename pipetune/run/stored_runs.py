"""Reads a run folder's options and scores for a comparison, whichever release wrote it and however far it got."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from pipetune.data_utils.formats.in_memory import with_copies_named
from pipetune.options.config_files import parse_yaml
from pipetune.options.loading import validate
from pipetune.options.migrations import migrated_config
from pipetune.options.no_effect import effective_values
from pipetune.options.roles import names_where
from pipetune.options.training import Options
from pipetune.run.folder import RunFolder
from pipetune.run.significance import Part, Score
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import read_json

CROSS_VALIDATION = "cross_validation"

_COMPARED = [name for name in names_where(lambda role: role.kind != "output") if name != "seed"]
_RECIPE = names_where(lambda role: role.kind == "recipe")
_SHARES_OF_ROWS = ("accuracy", "exact_match")


@dataclass(frozen=True)
class StoredRun:
    """What `pipetune compare` knows of one run."""

    folder: RunFolder
    options: Options
    unknown_options: list[str]  # those that its release did not have
    finished: bool
    scores: dict[str, dict[str, Score]]  # by split, and by metric with the leading one first
    notes: Mapping[str, list[str]]  # by split: what else its rows were used for

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe and the layout, less the seed, by dotted name."""
        values = self.options.model_dump()
        found = {name: nested.get(values, name) for name in _COMPARED}
        return {name: None if value is nested.MISSING else value for name, value in found.items()}


def _check_is_run(folder: RunFolder) -> None:
    path = folder.path
    if folder.config.is_file():
        return
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the folder that `pipetune train` printed as its run folder.")
    if RunFolder(path.parent).config.is_file():
        raise UserError(f"{path} is a part of a run. Give the run's folder, {path.parent}.")
    if any(path.glob(f"*/{folder.config.name}")):
        raise UserError(f"{path} is no run, but holds some. To compare them all: pipetune compare {path / '*'}")
    raise UserError(f"{path} is not a run folder: it has no config.yml. Give folders that `pipetune train` made.")


def _read_options(folder: RunFolder) -> tuple[Options, list[str]]:
    """The options with their paths as written, and the names of those that came after the run."""
    stored = parse_yaml(folder.config.read_text(encoding="utf-8", errors="replace"), str(folder.config))
    if not (isinstance(stored, dict) and "task" in stored and "seed" in stored):
        raise UserError(f"{folder.config} was not written by a run. Give folders that `pipetune train` made.")
    options = validate(Options, migrated_config(with_copies_named(stored, folder.path)), str(folder.config))
    written_today = effective_values(options, "cpu", "float32")
    absent = [name for name in _RECIPE if nested.get(stored, name) is nested.MISSING]
    return options, [name for name in absent if nested.get(written_today, name) is not nested.MISSING]


def _scores(values: Mapping[str, Any], rows: int, split: str, scored_in: list[RunFolder]) -> dict[str, Score]:
    """`scored_in` are the folders whose `split` gave these values."""
    stored = [read_json(folder.resamples).get(split) if folder.resamples.is_file() else None for folder in scored_in]
    scores = {}
    for metric, value in values.items():
        if value is None or isinstance(value, float):  # the others are counts and details
            known = [each for each in stored if each and metric in each["scores"]]
            parts = [Part(each["digest"], each["rows"], np.array(each["scores"][metric], float)) for each in known]
            parts = parts if len(parts) == len(stored) else []
            scores[metric] = Score(math.nan if value is None else value, rows, parts, metric in _SHARES_OF_ROWS)
    return scores


def _scores_by_split(folder: RunFolder, results: Mapping[str, Any]) -> dict[str, dict[str, Score]]:
    scores = {}
    summary = results.get(CROSS_VALIDATION)
    if summary:
        folds = [folder.fold(number + 1) for number in range(len(summary["folds"]))]
        scores[CROSS_VALIDATION] = _scores(summary["mean"], summary["rows"], "test", folds)
    for split, values in results.items():
        if split.startswith(("validation", "test")):
            scores[split] = _scores(values, values["rows"], split, [folder])
    return {split: by_metric for split, by_metric in scores.items() if by_metric}


def read_run(path: str) -> StoredRun:
    folder = RunFolder(path)
    try:
        _check_is_run(folder)
        options, unknown_options = _read_options(folder)
    except OSError as error:
        raise UserError(f"Cannot read {folder.path}: {error.strerror}. Make it readable, or leave it out.") from None
    results = read_json(folder.results) if folder.results.exists() else {}
    try:
        scores = _scores_by_split(folder, results)
        notes = {split: list(map(str, texts)) for split, texts in results.get("notes", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"The scores in {folder.path} are not as a run writes them. Leave that folder out.") from None
    return StoredRun(folder, options, unknown_options, bool(results.get("finished")), scores, notes)
