"""What a run says of its results: on the terminal, and beside the scores in results.json."""

from __future__ import annotations

import logging
import math
from typing import Any, Mapping

from pipetune.report.distillation import side_by_side
from pipetune.report.page import number
from pipetune.run.folder import RunFolder
from pipetune.run.score_sheet import ScoreSheet
from pipetune.run.scoring import Learning
from pipetune.run.setup import Setup
from pipetune.tasks.task import LOWER_IS_BETTER
from pipetune.utilities import wording
from pipetune.utilities.analysis import ErrorAnalysis, Findings

log = logging.getLogger(__name__)

_ADVICE = "Try more --epochs, another --lr, or a larger --model"


def _doubt_about_learning(split: str, learning: Learning) -> list[str]:
    compared = f'{learning.metric} is {_shown(learning.score)}, and that of "{learning.trivial.name}" is'
    compared += f" {_shown(learning.trivial.scores[learning.metric])}"
    if learning.has_failed:
        return [f"The model has learnt nothing, as far as the {split} rows can tell: its {compared}."]
    if not learning.is_shown:
        return [f"The {split} rows cannot show that the model has learnt anything: its {compared}."]
    return []


def judgement(setup: Setup, sheet: ScoreSheet, cross_validation: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns what results.json says first: whether the model has failed, and why its scores may not be believed."""
    if not setup.options.do_training:
        return {"failed": False, "warnings": []}
    warnings = [
        f"The model has learnt every {split} row, or its group, so those scores do not tell how it does on new rows."
        for split, unseen in sheet.unseen.items()
        if unseen is None
    ]
    if setup.history.is_incomplete:
        warnings.append(
            "The starting model is from a run that did not record its rows, and whose files have changed. If it has "
            "learnt some of the rows that are scored here, these scores are too high."
        )
    if cross_validation and 2 * cross_validation["failed_folds"] > len(cross_validation["folds"]):
        folds = f"{cross_validation['failed_folds']} of the {len(cross_validation['folds'])} folds"
        return {"failed": True, "warnings": [f"The model has learnt nothing in {folds}.", *warnings]}
    judged = {split: unseen for split, unseen in sheet.unseen.items() if unseen}
    if not judged:
        if not (sheet.unseen or cross_validation):
            warnings.insert(0, "No labelled rows were held out, so the run has no score: nothing tells how good it is.")
        return {"failed": False, "warnings": warnings}
    split = max(judged, key=lambda name: len(judged[name].outcomes))
    learning = Learning.of(judged[split])
    return {"failed": learning.has_failed, "warnings": [*_doubt_about_learning(split, learning), *warnings]}


def defeats(results: Mapping[str, Any], metric: str) -> list[str]:
    """A sentence for each split on which the best baseline has a better `metric` than the model."""
    sign, sentences = -1 if metric in LOWER_IS_BETTER else 1, []
    for split, baselines in results.get("baselines", {}).items():
        score = results[split].get(metric)
        defined = {name: scores[metric] for name, scores in baselines.items() if scores.get(metric) is not None}
        best = max(defined, key=lambda name: sign * defined[name], default=None)
        if best and (score is None or sign * defined[best] > sign * score):
            sentence = f'On {split} the model loses to the baseline "{best}": {metric} {_shown(score)} against '
            low, high = results.get("intervals", {}).get(split, {}).get(metric, (1, 0))
            noise = ", though within the noise of these rows" if low <= defined[best] <= high else ""
            sentences.append(f"{sentence}{_shown(defined[best])}{noise}.")
    return sentences


def _shown(score: float | None) -> str:
    return "undefined" if score is None or math.isnan(score) else f"{score:.4f}"


def _log_split(setup: Setup, results: Mapping[str, Any], split: str) -> None:
    scores, metric = results[split], setup.task.metric_names[0]
    shown = [f"{name} = {_shown(scores[name])}" for name in setup.task.metric_names if name in scores]
    unseen = results.get("unseen", {}).get(split, {})
    if unseen.get("rows"):
        rows = wording.counted(unseen["rows"], "row")
        interval = unseen["intervals"].get(metric)
        bounds = f", 95% interval {_shown(interval[0])} to {_shown(interval[1])}" if interval else ""
        log.info("%s, not trained on (%s): %s = %s%s", split, rows, metric, _shown(unseen[metric]), bounds)
    log.info("%s (%s): %s", split, wording.counted(scores["rows"], "row"), ", ".join(shown) or "no labels")
    interval = results.get("intervals", {}).get(split, {}).get(metric)
    beside = [f"95% interval {_shown(interval[0])} to {_shown(interval[1])}"] if interval else []
    baselines = results.get("baselines", {}).get(split, {})
    beside += [
        f"{name} {_shown(baseline[metric])}" for name, baseline in baselines.items() if baseline.get(metric) is not None
    ]
    if beside:
        log.info("  %s: %s", metric, "; ".join(beside))
    for note in results.get("notes", {}).get(split, []):
        log.info("  %s", note)


def log_results(
    setup: Setup,
    results: Mapping[str, Any],
    analyses: Mapping[str, ErrorAnalysis],
    findings: Findings,
    folder: RunFolder,
) -> None:
    train = results["train"]
    if train["updates"]:
        speed = f" at {train['examples_per_second']:.1f} examples a second" if train["examples_per_second"] else ""
        skipped = f"; {train['skipped_updates']} overflowed and were skipped" if train["skipped_updates"] else ""
        log.info("\nMade %s%s%s", wording.counted(train["updates"], "update"), speed, skipped)
    for warning in results["warnings"] if results["finished"] else ():
        log.warning("%s", warning)
    for split in analyses:
        _log_split(setup, results, split)
    distillation = side_by_side(results, setup.task.metric_names)
    if distillation:
        cells = [list(map(number, row)) for row in distillation.rows]
        log.info("%s:\n%s", distillation.title, wording.table(distillation.columns, cells))
    samples = [analysis.samples for analysis in analyses.values() if analysis.samples]
    if samples:
        log.info("%s:\n%s", samples[-1].title, wording.table(samples[-1].columns, samples[-1].rows))
    lost = defeats(results, setup.task.metric_names[0])
    if (lost or results["failed"]) and results["finished"] and setup.options.do_training:
        log.warning("%s %s.", " ".join(lost) or "The run has failed.", findings.advice or _ADVICE)
    for name, table in findings.tables.items():
        if table.rows:
            log.info("%s: %s, in %s", table.title, wording.counted(len(table.rows), "row"), folder.path / name)
    if not results["finished"]:
        log.info("Stopped at update %d of %d. To go on: %s", train["updates"], len(setup.order), folder.resume_command)
    log.info("Report: %s", folder.report)
    if setup.options.do_training:
        log.info("Model:  %s%s", folder.model, " (it has learnt nothing)" if results["failed"] else "")
