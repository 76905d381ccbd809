"""A model as data: an ordered list of named blocks and their tensors. Planning needs nothing more."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Iterable, Literal, Mapping, Sequence

ParameterKind = Literal["matrix", "table", "bias", "gain"]


@dataclass(frozen=True)
class Parameter:
    """One tensor, under its Hugging Face name and in Hugging Face's layout (matrices are [out, in])."""

    name: str
    shape: tuple[int, ...]
    kind: ParameterKind
    in_head: bool = False  # may be absent from a pretrained checkpoint, and learns at the head's rate
    trainable: bool = True
    zeroed: bool = False  # dropped on request: zero whatever the checkpoint holds
    deviation: float | None = None  # of its random values, where that is not the model's
    start: tuple[float, ...] | None = None  # starting values, where they are not random

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return self.kind in ("matrix", "table")


@dataclass(frozen=True)
class BlockSpec:
    name: str  # unique, such as hid_3
    kind: str | None  # the name that `pipeline.stages` uses; None for a block that stays with the one before it
    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # by their role in the block
    flops_per_token: float = 0  # in the forward pass
    saved_per_token: float = 0  # values kept for the backward pass, attention weights aside
    attention_heads: int = 0  # each keeps weights in proportion to the row's length
    width: int = 0  # values per token that the block hands on
    is_gelu_encoder: bool = False  # an `EncoderBlock` with the exact GELU, for which a back end may have faster code


def parameters_of(blocks: Iterable[BlockSpec]) -> list[Parameter]:
    """Each tensor once, though several blocks may share it."""
    return list({p.name: p for block in blocks for p in block.parameters.values()}.values())


def parameter_count(blocks: Iterable[BlockSpec]) -> int:
    return sum(parameter.size for parameter in parameters_of(blocks))


def dense(role: str, name: str, inputs: int, outputs: int, *, in_head: bool = False) -> dict[str, Parameter]:
    return {
        f"{role}_weight": Parameter(f"{name}.weight", (outputs, inputs), "matrix", in_head),
        f"{role}_bias": Parameter(f"{name}.bias", (outputs,), "bias", in_head),
    }


def layer_norm(role: str, name: str, width: int) -> dict[str, Parameter]:
    return {
        f"{role}_weight": Parameter(f"{name}.weight", (width,), "gain"),
        f"{role}_bias": Parameter(f"{name}.bias", (width,), "bias"),
    }


def model_width(blocks: Sequence[BlockSpec]) -> int:
    return max(block.width for block in blocks)
