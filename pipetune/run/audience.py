"""Gathers the callbacks of a run."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, Sequence

from pipetune.backends.engine import Engine
from pipetune.keras_extensions.callbacks.base import Audience
from pipetune.keras_extensions.callbacks.metrics_file import MetricsFile
from pipetune.keras_extensions.callbacks.progress_bar import ProgressBar
from pipetune.run.folder import RunFolder
from pipetune.run.progress import Progress
from pipetune.run.setup import Setup


@contextlib.contextmanager
def audience_of(
    setup: Setup, engine: Engine, folder: RunFolder, progress: Progress, config: Mapping[str, Any], extra: Sequence[Any]
) -> Iterator[Audience]:
    options = setup.options
    stop = min(len(setup.order), options.stop_after_updates or len(setup.order))
    own: list[Any] = []
    if engine.is_chief:
        own += [
            MetricsFile(folder.metrics, progress.metrics_bytes),
            ProgressBar(progress.update, stop, setup.leading_metric),
        ]
        if options.enable_wandb:
            from pipetune.keras_extensions.callbacks.wandb_logger import WandbLogger

            own.append(WandbLogger(options, folder.path, config))
        if options.enable_tensorboard:
            from pipetune.keras_extensions.callbacks.tensorboard_logger import TensorBoardLogger

            own.append(TensorBoardLogger(folder.path / "tensorboard"))
    engine.model.stop_training = False
    epochs = sum(-(-phase.examples // phase.sampler.epoch_size) for phase in setup.order.phases)
    steps = setup.order.phases[0].updates_per_epoch if setup.order.phases else 0
    audience = Audience([*own, *extra], engine.model, {"verbose": 0, "epochs": epochs, "steps": steps})
    succeeded = False
    try:
        yield audience
        succeeded = True
    finally:
        audience.tell("on_close", succeeded)
