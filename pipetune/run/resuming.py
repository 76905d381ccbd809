"""What may change when a run is resumed: its layout and its output, and neither its recipe nor its data."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from pipetune.backends.plan_summary import plan_from_record
from pipetune.options.config_files import INPUT_PATHS, anchor_paths, overlay, read_config
from pipetune.options.fields import leaves
from pipetune.options.loading import validate
from pipetune.options.training import Options
from pipetune.run.checkpoints import Checkpoint
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

_FREE_GROUPS = ("Layout", "Output", "IPU", "Graphcore's, with no effect")
_BATCH_LAYOUT = ("global_batch.micro_batch_size", "global_batch.replicas", "global_batch.grad_acc_steps_per_replica")
# Files may move, because their contents are compared.
_FREE_NAMES = (
    *_BATCH_LAYOUT,
    *("stop_after_updates", "do_test", "dataset_dir", "optimizer_opts.loss_scaling"),
    *(f"data.{name}" for name in ("train_file", "validation_file", "test_file", "submission_template")),
    *("datafiles", "qrels", "train_pairs", "valid_run", "test_run"),
    *("train_target_file", "validation_target_file", "test_target_file"),
)
_RECIPE = [leaf.name for leaf in leaves(Options) if leaf.group not in _FREE_GROUPS and leaf.name not in _FREE_NAMES]


def shared_values(options: Options) -> list[object]:
    """What all workers of a run must have in common, apart from paths, which may differ between machines."""
    values = options.model_dump()
    names = [name for name in (*_RECIPE, "stop_after_updates") if name not in INPUT_PATHS]
    return [value for value in (nested.get(values, name) for name in names) if value is not nested.MISSING]


def _saved_options(folder: RunFolder) -> Options:
    if not folder.config.is_file():
        raise UserError(
            f"--resume {folder.path} is not a run folder: it has no config.yml. Give the folder that holds it."
        )
    return validate(Options, read_config(folder.config), str(folder.config))


def _changed(saved: Options, options: Options) -> dict[str, str]:
    """option -> a sentence about its change"""
    before, after = saved.model_dump(), options.model_dump()
    pairs = {leaf.name: (nested.get(before, leaf.name), nested.get(after, leaf.name)) for leaf in leaves(Options)}
    shown = {name: ["unset" if v in (None, nested.MISSING) else repr(v) for v in pair] for name, pair in pairs.items()}
    return {name: f"{name} was {old}, and is now {new}" for name, (old, new) in shown.items() if old != new}


def resumed_options(given: Options) -> Options:
    """The saved options, with those that were given on top."""
    folder = RunFolder(Path(str(given.resume)).expanduser())
    if given.run_dir and Path(given.run_dir).resolve() != folder.path.resolve():
        raise UserError("--resume continues a run in its own folder, so --run-dir cannot name another. Remove one.")
    saved = _saved_options(folder)
    own = anchor_paths(given.model_dump(exclude_unset=True), Path.cwd())
    values = nested.without(saved.model_dump(exclude_unset=True), "stop_after_updates")
    # A moved training file does not retire the saved validation file, as it would in a new run.
    options = validate(Options, nested.merge(overlay(values, nested.without(own, "data")), own))
    refused = [change for name, change in _changed(saved, options).items() if name in _RECIPE]
    if refused:
        raise UserError(
            f"A resumed run keeps its recipe, but {'; '.join(refused)}. Drop that change, or start a new run from "
            f"these weights with --pretrained-ckpt-path {folder.path}."
        )
    return options


def check_same_data(setup: Setup, checkpoint: Checkpoint) -> None:
    before, now = checkpoint.state["data"], setup.task.fingerprint()
    different = [part for part in {**before, **now} if before.get(part) != now.get(part)]
    if different:
        raise UserError(
            f"The data has changed since this run began: the {' and the '.join(different)} differ. Restore the files, "
            f"or start a new run from these weights with --pretrained-ckpt-path {checkpoint.folder}."
        )


def on_saved_layout(setup: Setup, checkpoint: Checkpoint, folder: RunFolder) -> Setup:
    """Dropout masks follow the micro-batches, so an exact resume needs the layout that `auto` chose back then."""
    layout_names = [leaf.name for leaf in leaves(Options) if leaf.group == "Layout" or leaf.name in _BATCH_LAYOUT]
    asked_for_another = any(name in layout_names for name in _changed(_saved_options(folder), setup.options))
    saved, fresh = plan_from_record(checkpoint.state["layout"], setup.workload.blocks), setup.plan
    if replace(fresh, notes=()) == saved:
        return setup
    if asked_for_another or setup.cluster.size > 1 or (saved.backend, fresh.backend) != ("cpu", "cpu"):
        log.info("Resuming on another layout: the recipe is the same, but dropout masks and rounding will differ")
        return setup
    return replace(setup, plan=saved)
