"""Reads a run folder's options and scores for a comparison, whichever release wrote it and however far it got."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.options.config_files import anchor_paths, parse_yaml
from pipetune.options.loading import validate
from pipetune.options.migrations import migrated_config
from pipetune.options.no_effect import effective_values
from pipetune.options.roles import INPUT_PATHS, names_where
from pipetune.options.training import Options
from pipetune.run.folder import RunFolder
from pipetune.run.model_names import common_names
from pipetune.run.significance import Part, Score, row_weight
from pipetune.run.table_copies import with_copies_named
from pipetune.tasks.intervals import score_range
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import read_json

CROSS_VALIDATION = "cross_validation"

_COMPARED = [name for name in names_where(lambda role: role.kind != "output") if name != "seed"]
_RECIPE = names_where(lambda role: role.kind == "recipe")
_MODELS = ("model", "tokenizer", "pretrained_ckpt_path")
_MEANS_OF_ROWS = ("accuracy", "exact_match", "p_at_20", "ndcg_at_20", "map", "mrr")  # each row scores from 0 to 1
_FIRST_FORMAT_WITH_SOUND_INTERVALS = 2


@dataclass(frozen=True)
class StoredRun:
    """What `pipetune compare` knows of one run."""

    folder: RunFolder
    options: Options
    settings: dict[str, Any]  # the recipe and the layout, less the seed, by dotted name
    unknown_options: list[str]  # those that its release did not have
    finished: bool
    failed: bool  # whether its model has learnt nothing
    data_digest: str | None  # of the training and validation rows together; format 1 has none
    row_digests: dict[str, tuple[str, ...]]  # by split: of the scored rows, or each fold's; empty if none is stored
    scores: dict[str, dict[str, Score]]  # by split, and by metric with the leading one first
    notes: Mapping[str, list[str]]  # by split: what else its rows were used for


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


def _real_paths(value: Any) -> Any:
    """Follows the links in an absolute path, or in each of a list."""
    if isinstance(value, list):
        return [_real_paths(item) for item in value]
    return os.path.realpath(value) if isinstance(value, str) and os.path.isabs(value) else value


def _settings(options: Options, folder: RunFolder) -> dict[str, Any]:
    """Returns the options to compare. A relative path means what it would to `pipetune train --config`."""
    values = anchor_paths(anchor_paths(options.model_dump(), folder.path), Path.cwd())
    settings = {}
    for name in _COMPARED:
        value = nested.get(values, name)
        if value is nested.MISSING:
            value = None
        settings[name] = _real_paths(value) if name in INPUT_PATHS else value
    return settings


def _stored_parts(folder: RunFolder, split: str) -> tuple[str | None, dict[str, Part]]:
    """Returns the digest of a split's rows, and the resamples of each metric whose noise they can be trusted with."""
    resamples = read_json(folder.resamples).get(split) if folder.resamples.is_file() else None
    if not resamples:
        return None, {}
    results = read_json(folder.results)
    has_sound_intervals = results.get("format_version", 1) >= _FIRST_FORMAT_WITH_SOUND_INTERVALS
    intervals = results.get("intervals", {}).get(split, {}) if has_sound_intervals else {}
    parts = {}
    for metric, resampled in resamples["scores"].items():
        weight = 1 / max(1, resamples["rows"])
        if intervals.get(metric):
            weight = max(weight, row_weight(results[split][metric], intervals[metric], score_range(metric)))
        elif metric not in _MEANS_OF_ROWS:
            continue
        parts[metric] = Part(resamples["digest"], resamples["rows"], np.array(resampled, float), weight)
    return resamples["digest"], parts


def _scores(values: Mapping[str, Any], stored_parts: Sequence[Mapping[str, Part]]) -> dict[str, Score]:
    """Joins a split's values with the resamples of the folder, or of each fold, that they came from."""
    scores = {}
    for metric, value in values.items():
        if value is None or isinstance(value, float):  # the others are counts and details
            is_in_all = all(metric in parts for parts in stored_parts)
            own_parts = [parts[metric] for parts in stored_parts] if is_in_all else []
            scores[metric] = Score(math.nan if value is None else value, own_parts)
    return scores


def _read_splits(
    folder: RunFolder, results: Mapping[str, Any]
) -> tuple[dict[str, dict[str, Score]], dict[str, tuple[str, ...]]]:
    """Returns the scores and the digests of the rows, for each split that has scores."""
    sources = {}
    summary = results.get(CROSS_VALIDATION)
    if summary:
        folds = [folder.fold(number + 1) for number in range(len(summary["folds"]))]
        sources[CROSS_VALIDATION] = summary["mean"], [_stored_parts(fold, "test") for fold in folds]
    for split, values in results.items():
        if split.startswith(("validation", "test")):
            sources[split] = values, [_stored_parts(folder, split)]
    scores = {}
    row_digests = {}
    for split, (values, stored) in sources.items():
        by_metric = _scores(values, [parts for _, parts in stored])
        digests = tuple(digest for digest, _ in stored if digest)
        if by_metric:
            scores[split] = by_metric
            row_digests[split] = digests if len(digests) == len(stored) else ()
    return scores, row_digests


def _read_run(path: str) -> StoredRun:
    folder = RunFolder(path)
    try:
        _check_is_run(folder)
        options, unknown_options = _read_options(folder)
    except OSError as error:
        raise UserError(f"Cannot read {folder.path}: {error.strerror}. Make it readable, or leave it out.") from None
    results = read_json(folder.results) if folder.results.exists() else {}
    try:
        scores, row_digests = _read_splits(folder, results)
        notes = {split: list(map(str, texts)) for split, texts in results.get("notes", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"The scores in {folder.path} are not as a run writes them. Leave that folder out.") from None
    return StoredRun(
        folder=folder,
        options=options,
        settings=_settings(options, folder),
        unknown_options=unknown_options,
        finished=bool(results.get("finished")),
        failed=bool(results.get("failed")),
        data_digest=results.get("data_digest"),
        row_digests=row_digests,
        scores=scores,
        notes=notes,
    )


def _with_common_names(run: StoredRun, common: Mapping[str, str]) -> StoredRun:
    """Renames the run's models. A tokenizer or starting weights that are the model's own count as unset."""
    names = {option: common.get(run.settings[option]) for option in _MODELS}
    for option in ("tokenizer", "pretrained_ckpt_path"):
        if names[option] == names["model"]:
            names[option] = None
    return replace(run, settings={**run.settings, **names})


def read_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Reads each of these run folders once. A model that the runs name in several ways gets one name."""
    runs = {run.folder.path.resolve(): run for run in map(_read_run, paths)}.values()
    common = common_names(run.settings[option] for run in runs for option in _MODELS if run.settings[option])
    return [_with_common_names(run, common) for run in runs]
