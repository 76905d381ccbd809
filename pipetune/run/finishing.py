"""The end of a run: picks the model, scores it, and writes the saved model, the predictions and the results."""

from __future__ import annotations

import json
import logging
from itertools import chain
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.model import stages as staging
from pipetune.model.blocks import parameters_of
from pipetune.report.model_card import model_card
from pipetune.report.page import RunSummary, write_report
from pipetune.run import verdict
from pipetune.run.checkpoints import Checkpoint, CheckpointManager, DamagedCheckpoint
from pipetune.run.cross_fitting import CrossFitter
from pipetune.run.folder import RunFolder
from pipetune.run.score_sheet import ScoreSheet
from pipetune.run.setup import Setup, host_engine
from pipetune.run.state import TrainerState
from pipetune.tasks.task import Evaluation
from pipetune.utilities.analysis import TO_LABEL, ErrorAnalysis, Findings, ReportTable
from pipetune.utilities.model_source import read_json
from pipetune.utilities.writing import FORMAT_VERSION, to_json, whole_file, whole_folder, write_json, write_rows

log = logging.getLogger(__name__)

_SAMPLED_UPDATES = 30
_CHOSE_THE_SETTINGS = "These rows chose the best of several settings, so their scores are optimistic."
_CHOSE_THE_WEIGHTS = "These rows chose the best of several weights, so their scores are optimistic."


def _load_best(
    setup: Setup,
    engine: Engine,
    folder: RunFolder,
    state: TrainerState,
    validations: dict[int, Evaluation],
    cross_fitter: CrossFitter | None,
) -> int:
    """Puts the weights to save into the engine, and returns their update."""
    if not setup.exports_best or state.best_update in (None, state.update):
        return state.update
    if state.update not in validations:  # stopped between two validations
        last = setup.task.evaluate("validation", engine)
        validations[state.update] = last
        state.record_validation(setup.leading_metric, last.metrics)
        if cross_fitter and last.outcomes is not None:
            cross_fitter.add(state.update, last.outcomes)
    best = state.best_update
    assert best is not None
    if best == state.update or not setup.cluster.is_chief:  # other workers may not see the run folder
        return best
    try:
        checkpoint = Checkpoint.open(CheckpointManager(folder, setup).path(best))
    except DamagedCheckpoint as error:
        log.warning("The best checkpoint, of update %d, is damaged (%s); the last model takes its place", best, error)
        return state.update
    engine.assign(WEIGHTS, checkpoint.tensors(WEIGHTS, parameters_of(setup.workload.blocks)))
    log.info("The best %s was at update %d of %d; that model is saved", setup.leading_metric, best, state.update)
    return best


def _training_results(state: TrainerState, exported_update: int) -> dict[str, Any]:
    return {
        "updates": state.update,
        "examples": state.examples,
        "examples_per_second": state.timed_examples / state.timed_seconds if state.timed_seconds else None,
        "skipped_updates": state.skipped_updates,
        "exported_update": exported_update,
        "stopped_early": state.stopped_early,
        **({"phases": state.phase_scores} if len(state.phase_scores) > 1 else {}),
    }


def _packing(setup: Setup) -> dict[str, float] | None:
    """The share of real tokens in what is computed, and in padded updates. Measured on updates spread over the run."""
    if not len(setup.order):
        return None
    feed, batching = setup.feed, setup.plan.batching
    real = computed = padded = 0
    for update in np.unique(np.linspace(0, len(setup.order) - 1, _SAMPLED_UPDATES).astype(int)).tolist():
        batches = list(chain(*feed.micro_batches(update, range(batching.replicas))))
        real += sum(batch.real_tokens for batch in batches)
        computed += sum(batch.computed_tokens for batch in batches)
        if not setup.backend.capabilities.varies_depth:
            computed += (batching.micro_batches * batching.replicas - len(batches)) * batches[0].computed_tokens
        sizes = [piece.size for rows in feed.rows(update) for row in rows for piece in row]
        padded += max(sizes) * len(sizes)
    return {"fill": real / computed, "padded_fill": real / padded}


def _records(folder: RunFolder) -> list[dict[str, Any]]:
    return [json.loads(line) for line in folder.metrics.read_text(encoding="utf-8").splitlines()]


def _write_table(table: ReportTable, path: Path) -> None:
    if not table.rows:
        path.unlink(missing_ok=True)  # from before the run was resumed
        return
    with whole_file(path) as stream:
        if path.name == TO_LABEL:
            stream.write("\ufeff")  # without a byte-order mark, Excel shows UTF-8 in the machine's code page
        write_rows(stream, (dict(zip(table.columns, row)) for row in table.rows))


def finish(
    setup: Setup,
    engine: Engine,
    folder: RunFolder,
    state: TrainerState,
    validations: dict[int, Evaluation],
    restored_update: int | None,
    cross_fitter: CrossFitter | None,
    fold_results: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, ErrorAnalysis], Findings]:
    """The content of results.json, each split's analysis, and what else the task has found.

    `validations` are those already made, by update. With a `restored_update`, a callback has chosen the weights.
    """
    task, plan = setup.task, setup.plan
    if restored_update is None:
        update = _load_best(setup, engine, folder, state, validations, cross_fitter)
    else:
        update = restored_update
        log.info("A callback set the weights when training ended; those are scored and saved")
    as_trained = None
    if "validation" in task.splits:
        as_trained = validations.get(update) or task.evaluate("validation", engine)
    validation, findings = task.after_training(engine, as_trained, host_engine)
    evaluations = {
        split: validation if validation and split == "validation" else task.evaluate(split, engine)
        for split in task.splits
    }
    analyses = {split: task.analyse(split, evaluation) for split, evaluation in evaluations.items()}

    sheet = ScoreSheet(task, setup.leading_metric, findings.notes)
    tuning = {"tuning": read_json(folder.tuning_verdict)} if folder.tuning_verdict.is_file() else {}
    if tuning and tuning["tuning"]["settings"]:
        sheet.note("validation", _CHOSE_THE_SETTINGS)
    for split, evaluation in evaluations.items():
        outcomes = None
        if split == "validation" and cross_fitter and as_trained and as_trained.outcomes is not None:
            cross_fitter.scorer = task.scorer(split)  # which by now knows all that the task has fitted
            has_chosen = setup.exports_best and state.candidates + state.lacks_outcomes > 1
            can_undo = restored_update is None and cross_fitter.is_possible and not state.lacks_outcomes
            chose_weights = has_chosen and can_undo and update == state.best_update
            outcomes = cross_fitter.cross_fitted(as_trained.outcomes, chose_weights=chose_weights)
            if restored_update is not None or (has_chosen and not can_undo):
                sheet.note(split, _CHOSE_THE_WEIGHTS)
        sheet.add(split, evaluation, analyses[split], outcomes)
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "finished": state.stopped_early or state.update == len(setup.order),
        **verdict.judgement(setup, sheet, (fold_results or {}).get("cross_validation")),
        "train": _training_results(state, update),
        **sheet.results(),
        **findings.recorded,
        **tuning,
        "data_digest": task.split_record.data_digest,
        **(fold_results or {}),
    }
    results = json.loads(to_json(results))
    if not setup.cluster.is_chief:
        return results, analyses, findings

    if not results["finished"]:  # a resume would replace it, with any labels that the user has filled in
        findings.tables.pop(TO_LABEL, None)
    summary = RunSummary(
        name=folder.path.resolve().name,
        model=setup.model_name,
        data=task.name,
        options=setup.options,
        results=results,
        analyses=analyses,
        doubtful_rows=findings.tables,
        defeats=verdict.defeats(results, task.metric_names[0]),
        metric_names=task.metric_names,
        records=_records(folder),
        epoch_sizes=[sampler.epoch_size for sampler in task.samplers],
        token_lengths=task.token_lengths,
        layout=plan.headline,
        precision=plan.precision,
        replicas=plan.batching.replicas,
        stages=[staging.describe(stage) for stage in plan.stages],
        packing=_packing(setup),
        spans=engine.timeline,
    )
    if setup.options.do_training:
        with whole_folder(folder.model) as export:
            task.export(export, engine.tensors(WEIGHTS))
            (export / "README.md").write_text(model_card(summary), encoding="utf-8")
    for split, evaluation in evaluations.items():
        task.write_predictions(split, evaluation, folder.path)
    for name, table in findings.tables.items():
        _write_table(table, folder.path / name)
    write_report(summary, folder.report)
    folder.write_resamples(analyses)
    write_json(folder.results, results)  # last, because it marks the run as finished
    return results, analyses, findings
