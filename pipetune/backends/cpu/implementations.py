"""Chooses what runs each block and the update: traced programs, or fused kernels where the plan has them.

The kernels are imported only then, since that loads a compiler.
"""

from __future__ import annotations

import contextlib
import importlib
from concurrent.futures import Executor
from typing import Any, Collection, ContextManager, Iterator, Mapping, Protocol, Sequence

import numpy as np

from pipetune.backends.cpu.gradients import GradientSum
from pipetune.backends.cpu.plan import CpuPlan, has_fused_kernels
from pipetune.backends.cpu.stage import BlockPasses
from pipetune.backends.cpu.traced.programs import TracedBlock
from pipetune.backends.cpu.traced.updater import TracedUpdater
from pipetune.backends.engine import Job
from pipetune.backends.machine import this_machine
from pipetune.keras_extensions.functional import BlockLayer
from pipetune.keras_extensions.tensorflow_start import collector_paused
from pipetune.model.blocks import parameters_of
from pipetune.model.families.bert import encoder_layer
from pipetune.model.weights import Tensors
from pipetune.utilities.errors import UserError


def _load_kernels(module: str) -> Any:
    try:
        with collector_paused():
            return importlib.import_module(f"pipetune.backends.cpu.fused.{module}")
    except ImportError as error:
        raise UserError(
            f"The fused CPU kernels cannot be loaded: {str(error).rstrip('.')}. Mend the installation of Numba, "
            "or do without them, at some cost in speed: --fused-kernels false."
        ) from None


class Updater(Protocol):
    """Holds the optimizer's moments, and makes the weight update from the stages' sums of gradients."""

    def totals(self, sums: Sequence[GradientSum]) -> dict[str, Any]:
        """Each weight's gradient over all micro-batches, replicas and stages, until the next call."""

    def norm(self, gradients: Mapping[str, Any]) -> float: ...

    def apply(
        self, gradients: dict[str, Any], *, factor: float, rates: tuple[float, float], count: int, update: int
    ) -> None:
        """`factor` undoes the loss scale and clips. `rates` are the encoder's and the head's."""

    def moments(self, group: str) -> Iterator[tuple[str, np.ndarray]]: ...

    def set_moment(self, group: str, name: str, value: np.ndarray) -> None: ...

    def take_weights(self, tensors: Tensors) -> Tensors:
        """Assigns the weights that it keeps in memory of its own, and gives back the others."""


class Implementations:
    """Makes the `BlockPasses` and the `Updater` that a plan calls for."""

    def __init__(self, plan: CpuPlan, local_replicas: int, threads: int | None = None) -> None:
        self._plan = plan
        self._cores = threads or this_machine().cores
        self.threads_at_work = min(self._cores, local_replicas * len(plan.stages))
        if plan.fused:
            _load_kernels("encoder")

    def block_passes(self, layer: BlockLayer) -> BlockPasses:
        if not (self._plan.fused and has_fused_kernels(layer.block)):
            return TracedBlock.of(layer)
        block, threads = layer.block, self._cores // self.threads_at_work
        if block.function is encoder_layer:  # all in one call, which a small model needs
            return _load_kernels("encoder").FusedEncoder(block, threads)
        return _load_kernels("composed.layer").ComposedLayer(block, threads)

    def updater(self, job: Job, weights: Mapping[str, Any], threads: Executor, sparse: Collection[str]) -> Updater:
        if not (self._plan.fused and job.options.optimizer_opts.name == "AdamW"):
            return TracedUpdater(self._plan, job.options, weights, threads, sparse)
        from pipetune.backends.cpu.fused.updater import FusedUpdater

        trainable = {p: weights[p.name] for p in parameters_of(self._plan.blocks) if p.trainable}
        return FusedUpdater(job, trainable, threads, self.threads_at_work, sparse)

    def running(self) -> ContextManager[Any]:
        if not self._plan.fused:
            return contextlib.nullcontext()
        from pipetune.backends.cpu.fused.products import blas_on_one_thread

        return blas_on_one_thread()
