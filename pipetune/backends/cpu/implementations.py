"""Chooses what runs each block and the update: traced programs, or fused kernels where the plan has them.

The kernels are imported only then, since that loads a compiler.
"""

from __future__ import annotations

import contextlib
import importlib
from concurrent.futures import Executor
from typing import Any, Collection, ContextManager, Mapping, Sequence

import tensorflow as tf

from pipetune.backends.cpu.machine import this_machine
from pipetune.backends.cpu.traced.programs import BlockPrograms
from pipetune.backends.cpu.traced.updater import Updater
from pipetune.backends.plan import Plan
from pipetune.keras_extensions.tensorflow_start import collector_paused
from pipetune.model.block import Block
from pipetune.model.blueprint import parameters_of
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError


def _load_kernels() -> None:
    try:
        with collector_paused():
            for module in ("encoder", "updater"):
                importlib.import_module(f"pipetune.backends.cpu.fused.{module}")
    except ImportError as error:
        raise UserError(
            f"The fused CPU kernels cannot be loaded: {str(error).rstrip('.')}. Mend the installation of Numba, "
            "or do without them, at some cost in speed: --fused-kernels false."
        ) from None


class Implementations:
    def __init__(self, plan: Plan, local_replicas: int) -> None:
        self._plan, self._cores = plan, this_machine().cores
        self.lanes = min(self._cores, local_replicas * len(plan.stages))  # the threads that work at the same time
        if plan.fused:
            _load_kernels()

    def of(self, block: Block) -> Any:
        if not (self._plan.fused and block.spec.is_gelu_encoder):
            return BlockPrograms.of(block, xla=self._plan.xla)
        from pipetune.backends.cpu.fused.encoder import FusedEncoder

        return FusedEncoder(block, self._cores // self.lanes)

    def updater(
        self,
        options: Options,
        weights: Mapping[str, tf.Variable],
        devices: Sequence[str],
        threads: Executor,
        sparse: Collection[str],
        *,
        lent: bool,
    ) -> Any:
        if not (self._plan.fused and options.optimizer_opts.name == "AdamW"):
            return Updater(self._plan, options, weights, devices, threads, sparse)
        from pipetune.backends.cpu.fused.updater import FusedUpdater

        trainable = [parameter for parameter in parameters_of(self._plan.blocks) if parameter.trainable]
        return FusedUpdater(options.optimizer_opts, trainable, weights, threads, self.lanes, sparse, lent=lent)

    def running(self) -> ContextManager[Any]:
        if not self._plan.fused:
            return contextlib.nullcontext()
        from pipetune.backends.cpu.fused.products import blas_on_one_thread

        return blas_on_one_thread()
