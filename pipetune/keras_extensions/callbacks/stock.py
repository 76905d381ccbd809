"""Keras's stock callbacks expect `model.fit`. Each is made to work without it, or is refused before training.

They are known by name, since Keras may be absent, and its versions 2.6 and 3 keep them in different modules.
"""

from __future__ import annotations

from string import Formatter
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np

from pipetune.keras_extensions.tensorflow_start import check_installed, import_tensorflow
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError, suggestion

_SCHEDULE = "--optimizer-opts.learning-rate.schedule-name"
_RESUME = "Every run saves checkpoints: see --checkpoint.every-updates and --resume."
_UNSCORED = "update", "learning_rate", "grad_norm", "throughput", "num_samples"  # in every record of training
# The optimizer is not a Keras object, so callbacks cannot reach its learning rate or its state.
_REFUSED = {
    "LearningRateScheduler": f"The schedule is part of the recipe: choose it with {_SCHEDULE}.",
    "ReduceLROnPlateau": f"Decay the learning rate with {_SCHEDULE}, and stop early with --validation.patience.",
    "SwapEMAWeights": "The optimizer keeps no average of the weights. --validation.every picks the best ones.",
    "BackupAndRestore": _RESUME,
    "OrbaxCheckpoint": _RESUME,
    "BaseLogger": "Keras adds it to `fit` by itself. metrics.jsonl has the means; see --global-batches-per-log.",
}


class Logged(NamedTuple):
    """The keys of the logs that a run gives its callbacks."""

    training: Sequence[str]
    validation: Sequence[str]
    validates_each_epoch: bool

    @property
    def names(self) -> list[str]:
        return [*self.training, *self.validation]


def _stock_names(callback: Any) -> set[str]:
    """Returns the names of the callback's classes that are Keras's own."""
    return {kind.__name__ for kind in type(callback).__mro__ if "keras" in kind.__module__.split(".")}


def _refusal(callback: Any) -> tuple[str, str] | None:
    """Returns what cannot be used and what to use instead, or None if the callback is supported."""
    names = _stock_names(callback)
    for name in names & set(_REFUSED):
        return name, _REFUSED[name]
    if "ModelCheckpoint" in names and not callback.save_weights_only:
        return "ModelCheckpoint for whole models", f"Pass save_weights_only=True, or leave it out. {_RESUME}"
    if "TensorBoard" in names and (callback.embeddings_freq or getattr(callback, "_should_trace", False)):
        fix = "Pass embeddings_freq=0 and profile_batch=0, or use --enable-tensorboard."
        return "TensorBoard with embeddings or the profiler", fix
    return None


def _may_add_to_logs(callback: Any) -> bool:
    return type(callback).__name__ not in _stock_names(callback) - {"LambdaCallback"}


def _check_gets(callback: Any, verb: str, name: str, logged: Logged, others_may_log: bool) -> None:
    """Refuses a callback that reads a value which is not logged, since it would do nothing, mislead or fail."""
    lead = f"{type(callback).__name__} {verb} '{name}', which"
    if name in logged.validation and getattr(callback, "save_freq", "epoch") != "epoch":
        raise UserError(f"{lead} is not logged with updates. Pass save_freq='epoch'.")
    if name in logged.validation and not logged.validates_each_epoch:
        raise UserError(
            f"{lead} it needs at each epoch's end. Set --validation.every epoch, or leave the choice of the model to "
            "--validation.metric and --validation.patience."
        )
    if name not in logged.names and not others_may_log:
        other = " For a value of another callback's, pass mode='min' or mode='max'." if verb == "monitors" else ""
        raise UserError(
            f"{lead} this run does not log.{suggestion(name, logged.names)} It logs {', '.join(logged.names)}.{other}"
        )


def _set_direction(callback: Any, logged: Collection[str], falling: Collection[str]) -> None:
    """Keras 3 knows the direction only of metrics that a model was compiled with, and Keras 2 goes by `acc`."""
    name, mode = callback.monitor, getattr(callback, "mode", None)  # Keras 2 does not keep the mode
    rises = (name[len("val_") :] if name.startswith("val_") else name) not in falling
    if mode == "auto":
        callback.mode = "max" if rises else "min"
    elif mode is None and name in logged and rises and callback.monitor_op is np.less:
        callback.monitor_op, callback.best = np.greater, -np.inf
        callback.min_delta = abs(getattr(callback, "min_delta", 0))
    if callback.monitor_op is None:  # Keras 3 waits for an epoch's end, which is too late for a `save_freq` in updates
        callback._set_monitor_op()


def arguments_for(callback: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    """These two add an `epoch` of their own to the logs: to fill a path, which fails on a second, and as a column."""
    if not _stock_names(callback) & {"ModelCheckpoint", "CSVLogger"}:
        return arguments
    return [nested.without(each, "epoch") if isinstance(each, dict) else each for each in arguments]


def restores_weights(callback: Any) -> bool:
    return "EarlyStopping" in _stock_names(callback) and callback.restore_best_weights


def check_callbacks(callbacks: Sequence[Any], logged: Logged, falling: Collection[str]) -> None:
    """`falling` are the metrics for which lower is better."""
    others_may_log = any(map(_may_add_to_logs, callbacks))
    for callback in callbacks:
        refusal, names = _refusal(callback), _stock_names(callback)
        if refusal:
            raise UserError(f"Keras's {refusal[0]} cannot be used as a callback here. {refusal[1]}")
        if names & {"ModelCheckpoint", "TensorBoard"}:  # these use the whole Keras model
            import_tensorflow(f"The Keras callback {type(callback).__name__}")
        elif "Callback" in names:
            check_installed(f"The Keras callback {type(callback).__name__}")
        if "ModelCheckpoint" in names:
            counters = ["epoch"] if callback.save_freq == "epoch" else ["epoch", "batch"]
            for _, field, _, _ in Formatter().parse(str(callback.filepath)):
                if field and field not in (*counters, *_UNSCORED):
                    _check_gets(callback, "names its files by", field, logged, others_may_log)
        if "EarlyStopping" in names or ("ModelCheckpoint" in names and callback.save_best_only):
            has_direction = getattr(callback, "mode", None) != "auto" or callback.monitor == "val_loss"
            if callback.monitor not in _UNSCORED or not has_direction:
                _check_gets(callback, "monitors", callback.monitor, logged, others_may_log and has_direction)
        if names & {"EarlyStopping", "ModelCheckpoint"}:
            _set_direction(callback, logged.names, falling)
