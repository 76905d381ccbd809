"""What may change when a run is resumed: its layout and its output, and neither its recipe nor its data."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.options.config_files import anchor_paths, overlay, parse_config, read_config
from pipetune.options.fields import leaves
from pipetune.options.loading import validate
from pipetune.options.migrations import config_version, migrated_model_config
from pipetune.options.roles import FIXED_ON_RESUME, layout_options
from pipetune.options.training import Options
from pipetune.run.checkpoints import Checkpoint
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.utilities import hub, nested
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource

log = logging.getLogger(__name__)


def stored_options(given: Options) -> Options:
    """Returns the options in the config.yml of the run to resume."""
    folder = RunFolder(str(given.resume))
    if given.run_dir and Path(given.run_dir).resolve() != folder.path.resolve():
        raise UserError("--resume continues a run in its own folder, so --run-dir cannot name another. Remove one.")
    if not folder.config.is_file():
        raise UserError(
            f"--resume {folder.path} is not a run folder: it has no config.yml. Give the folder that holds it."
        )
    return validate(Options, read_config(folder.config), str(folder.config))


def stored_version(options: Options) -> int:
    """Returns the format of the run to resume."""
    path = RunFolder(str(options.resume)).config
    return config_version(parse_config(path), str(path))


def stored_model(options: Options) -> tuple[Tokenizer, Mapping[str, Any]] | None:
    """A run keeps the tokens, columns and labels that it began with, though our way of choosing them may change."""
    checkpoints = RunFolder(str(options.resume)).checkpoints(options)
    for folder in sorted(checkpoints.glob("update-*[0-9]"), reverse=True):
        with contextlib.suppress(UserError):
            if all((folder / name).is_file() for name in ("config.json", "tokenizer_config.json")):
                source = ModelSource(str(folder))
                return Tokenizer(source), migrated_model_config(source.config(), source.name)
    return None


def _means_the_stored_commit(given: object, stored: object) -> bool:
    """`NAME` or `NAME@BRANCH`, as in the command that began the run, where the run has `NAME@COMMIT`."""
    if not (isinstance(given, str) and isinstance(stored, str)):
        return False
    (name, revision), (stored_name, commit) = hub.split_name(given), hub.split_name(stored)
    return name == stored_name and hub.is_commit(commit) and not hub.is_commit(revision)


def _changed(stored: Options, options: Options) -> dict[str, str]:
    """option -> a sentence about its change"""
    before, after = stored.model_dump(), options.model_dump()
    pairs = {leaf.name: (nested.get(before, leaf.name), nested.get(after, leaf.name)) for leaf in leaves(Options)}
    shown = {name: ["unset" if v in (None, nested.MISSING) else repr(v) for v in pair] for name, pair in pairs.items()}
    return {name: f"{name} was {old}, and is now {new}" for name, (old, new) in shown.items() if old != new}


def resumed_options(stored: Options, given: Options) -> Options:
    """The stored options, with those that were given on top."""
    changes = anchor_paths(given.model_dump(exclude_unset=True), Path.cwd())
    values = nested.without(stored.model_dump(exclude_unset=True), "stop_after_updates")
    for name in ("model", "tokenizer", "teacher", "data.hub_dataset"):
        if _means_the_stored_commit(nested.get(changes, name), nested.get(values, name)):
            changes = nested.without(changes, name)
    # A moved training file does not retire the saved validation file, as it would in a new run.
    options = validate(Options, nested.merge(overlay(values, nested.without(changes, "data")), changes))
    refused = [change for name, change in _changed(stored, options).items() if name in FIXED_ON_RESUME]
    if refused:
        raise UserError(
            f"A resumed run keeps its recipe, but {'; '.join(refused)}. Drop that change, or start a new run from "
            f"these weights with --pretrained-ckpt-path {Path(os.path.expanduser(str(given.resume)))}."
        )
    return options


def check_same_data(setup: Setup, before: Mapping[str, str], checkpoint: Checkpoint | None = None) -> None:
    """`before` is the task's fingerprint as the run stored it."""
    now = setup.task.fingerprint()
    different = [part for part in {**before, **now} if before.get(part) != now.get(part)]
    if not different:
        return
    finding, new_run = f"the {' and the '.join(different)} differ", "start a new run"
    if checkpoint and not checkpoint.is_partial:
        new_run += f" from these weights with --pretrained-ckpt-path {checkpoint.folder}"
    # The digests are of the examples, so they cannot tell a changed file from another reading of it.
    raise UserError(
        f"The data has changed since this run began, or is now read differently: {finding}. Restore any file that has "
        "changed. If one is read wrongly, set the option that settles it, such as --data.encoding or "
        f"--data.label-column (docs/runs.md). Otherwise {new_run}."
    )


def on_stored_layout(setup: Setup, checkpoint: Checkpoint, stored: Options) -> Setup:
    """Dropout masks follow the micro-batches, so an exact resume needs the layout that `auto` chose back then."""
    record = checkpoint.state["layout"]
    if all(record.get(name) == value for name, value in setup.plan.record().items()):
        return setup
    asked_for_another = set(_changed(stored, setup.options)) & set(layout_options(setup.backend.name))
    plan = setup.backend.restore_plan(record, setup.workload.blocks)
    keeps_layout = plan is not None and not asked_for_another and setup.cluster.size == 1
    if not keeps_layout:
        log.info("Resuming on another layout: the recipe is the same, but dropout masks and rounding will differ")
    if plan is None:
        return setup
    keeps_precision = setup.options.precision == "auto"
    return replace(setup, plan=setup.plan.resuming(plan, keeps_layout=keeps_layout, keeps_precision=keeps_precision))
