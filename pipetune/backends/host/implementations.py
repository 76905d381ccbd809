"""Chooses what runs each block: its traced programs, or fused kernels where the plan has them."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

from pipetune.backends.host.machine import this_machine
from pipetune.backends.host.programs import BlockPrograms
from pipetune.backends.plan import Plan
from pipetune.model.block import Block


class Implementations:
    def __init__(self, plan: Plan, lanes: int) -> None:
        """`lanes` threads run blocks at the same time."""
        self._xla, self._multiplier = plan.xla, None
        if plan.fused:  # only then, since these imports load a compiler
            from pipetune.backends.host.fused.products import Multiplier

            self._multiplier = Multiplier(this_machine().cores, lanes)

    def of(self, block: Block) -> Any:
        if self._multiplier and block.spec.is_gelu_encoder:
            from pipetune.backends.host.fused.encoder import FusedEncoder

            return FusedEncoder(block, self._multiplier)
        return BlockPrograms.of(block, xla=self._xla)

    def running(self) -> ContextManager[Any]:
        return self._multiplier.in_charge() if self._multiplier else contextlib.nullcontext()

    def close(self) -> None:
        if self._multiplier:
            self._multiplier.close()
