"""This back end's plan, and which blocks have fused kernels."""

from __future__ import annotations

from dataclasses import dataclass

from pipetune.backends.plan import Plan
from pipetune.model.blocks import Block
from pipetune.model.encoder import encoder_layer


@dataclass(frozen=True)
class CpuPlan(Plan):
    """A layout on the devices of stock TensorFlow."""

    xla: bool = False  # static shapes, compiled by XLA
    fused: bool = False  # whether the blocks that have fused kernels use them

    @property
    def on_gpu(self) -> bool:
        return self.backend == "gpu"

    @property
    def features(self) -> list[str]:
        return [name for name, is_on in {"XLA": self.xla, "fused kernels": self.fused}.items() if is_on]


def has_fused_kernels(block: Block) -> bool:
    return block.function is encoder_layer and block.config.activation == "gelu"
