"""The end of a run: picks the model, scores it, and writes the export, the predictions and the results."""

from __future__ import annotations

import json
import logging
import math
from dataclasses import dataclass
from typing import Any, Mapping

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.model.blueprint import parameters_of
from pipetune.report.model_card import model_card
from pipetune.report.page import write_report
from pipetune.run.checkpoints import Checkpoint, Checkpoints, Damaged
from pipetune.run.folder import RunFolder
from pipetune.run.progress import Progress
from pipetune.run.setup import Setup
from pipetune.tasks.task import Findings, Scored
from pipetune.utilities import wording
from pipetune.utilities.writing import FORMAT_VERSION, to_json, whole_folder, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Any]  # as in results.json
    findings: dict[str, Findings]  # by split


def scores_line(metrics: Mapping[str, Any]) -> str:
    shown = {
        name: "undefined" if value is None or math.isnan(value) else f"{value:.4f}" for name, value in metrics.items()
    }
    return ", ".join(f"{name} = {value}" for name, value in shown.items())


def _load_best(
    setup: Setup, engine: Engine, checkpoints: Checkpoints, progress: Progress, known: dict[int, Scored]
) -> int:
    """Puts the weights to export into the engine, and returns their update."""
    best = progress.best_update
    if best is None or best == progress.update:
        return progress.update
    if progress.update not in known:  # stopped between two validations
        known[progress.update] = setup.task.score("validation", engine, setup.plan.batching)
    if progress.improves(setup.leading_metric, known[progress.update].metrics[setup.leading_metric]):
        return progress.update
    if not engine.is_chief:  # it may not see the run folder, and what it scores is not kept
        return best
    try:
        checkpoint = Checkpoint.open(checkpoints.path(best))
    except Damaged as error:
        log.warning("The best checkpoint, of update %d, is damaged (%s); the last model takes its place", best, error)
        return progress.update
    engine.assign(WEIGHTS, checkpoint.tensors(WEIGHTS, parameters_of(setup.workload.blocks)))
    log.info("The best %s was at update %d of %d; that model is exported", setup.leading_metric, best, progress.update)
    return best


def _training_results(progress: Progress, exported_update: int) -> dict[str, Any]:
    return {
        "updates": progress.update,
        "examples": progress.examples,
        "examples_per_second": progress.timed_examples / progress.timed_seconds if progress.timed_seconds else None,
        "skipped_updates": progress.skipped_updates,
        "exported_update": exported_update,
        "stopped_early": progress.stopped_early,
        **({"phases": progress.phase_scores} if len(progress.phase_scores) > 1 else {}),
    }


def finish(
    setup: Setup,
    engine: Engine,
    folder: RunFolder,
    checkpoints: Checkpoints,
    progress: Progress,
    known: dict[int, Scored],
) -> Outcome:
    """`known` holds validations that were already made, by update."""
    task = setup.task
    update = _load_best(setup, engine, checkpoints, progress, known)
    scored = {
        split: known[update]
        if split == "validation" and update in known
        else task.score(split, engine, setup.plan.batching)
        for split in task.splits
    }
    results = {
        "format_version": FORMAT_VERSION,
        "finished": progress.stopped_early or progress.update == len(setup.order),
        "train": _training_results(progress, update),
        **{split: {"rows": own.rows, **own.metrics, **own.details} for split, own in scored.items()},
    }
    outcome = Outcome(json.loads(to_json(results)), {split: task.findings(split, own) for split, own in scored.items()})
    if engine.is_chief:
        if setup.options.do_training:
            with whole_folder(folder.model) as export:
                task.export(export, engine.tensors(WEIGHTS))
                (export / "README.md").write_text(model_card(setup, outcome.results), encoding="utf-8")
        for split, own in scored.items():
            task.write_predictions(split, own, folder.path)
        write_report(setup, folder, outcome.results, outcome.findings, engine.timeline)
        write_json(folder.results, outcome.results)  # last, because it marks the run as finished
    return outcome


def log_outcome(setup: Setup, outcome: Outcome, folder: RunFolder) -> None:
    results = outcome.results
    train = results["train"]
    if train["updates"]:
        speed = f" at {train['examples_per_second']:.1f} examples a second" if train["examples_per_second"] else ""
        skipped = f"; {train['skipped_updates']} overflowed and were skipped" if train["skipped_updates"] else ""
        log.info("\nMade %s%s%s", wording.counted(train["updates"], "update"), speed, skipped)
    for split in outcome.findings:
        metrics = {name: results[split][name] for name in setup.task.metric_names if name in results[split]}
        log.info(
            "%s (%s): %s", split, wording.counted(results[split]["rows"], "row"), scores_line(metrics) or "no labels"
        )
    samples = [findings.samples for findings in outcome.findings.values() if findings.samples]
    if samples:
        log.info("%s:\n%s", samples[-1].title, wording.table(samples[-1].columns, samples[-1].rows))
    if not results["finished"]:
        log.info("Stopped at update %d of %d. To go on: %s", train["updates"], len(setup.order), folder.resume_command)
    log.info("Report: %s", folder.report)
    if setup.options.do_training:
        log.info("Model:  %s", folder.model)
