"""Finds out what earlier training means for a run's splits: its own before a resume, and its starting model's."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipetune.data_utils.history import History
from pipetune.options.loading import replaced
from pipetune.options.training import Options
from pipetune.run import resuming, split_files
from pipetune.run.checkpoints import CheckpointManager
from pipetune.run.folder import RunFolder
from pipetune.run.setup import set_up
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError


def _history_after_format_1(run: Path) -> History:
    """Format 1 kept no record of what was learnt. But if the run's files are unchanged, reading them again tells."""
    resume = Options.model_validate({"resume": str(run)})
    try:
        with terminal.logging_to(sys.stdout, "ERROR"):
            stored = resuming.stored_options(resume)
            options = replaced(stored, {"resume": str(run), "dry_run": True, "validation.metric": None})
            setup = set_up(options, None, resuming.stored_model(options), History(is_format_1=True))
            checkpoint, _ = CheckpointManager(RunFolder(run), setup).latest()
            if checkpoint is None:
                return History(is_incomplete=True)
            resuming.check_same_data(setup, checkpoint.state["data"])
    except UserError:
        return History(is_incomplete=True)
    return History(setup.task.split_record.learnt, is_incomplete=split_files.starting_run(stored) is not None)


def _history_after(run: Path | None) -> History:
    if run is None:
        return History()
    return split_files.history_after(run) or _history_after_format_1(run)


def history_of(options: Options) -> History:
    """A resumed run has its own history, and a fold has that of its cross-validation."""
    if options.resume:
        stored = split_files.stored_history(RunFolder(options.resume).path)
        if stored:
            return stored
        if resuming.stored_version(options) == 1:
            return History(is_format_1=True)
    if options.fold and options.run_dir:
        of_all_folds = split_files.stored_history(RunFolder(options.run_dir).path.parent)
        if of_all_folds:
            return replace(of_all_folds, validation_rows=None)
    of_start = _history_after(split_files.starting_run(options))
    of_teacher = _history_after(split_files.run_holding(options.teacher) if options.do_training else None)
    # A teacher passes on the labels that it has learnt, so those rows could not score its student.
    learnt = np.union1d(of_start.learnt, of_teacher.learnt)
    return History(learnt, is_incomplete=of_start.is_incomplete or of_teacher.is_incomplete)
