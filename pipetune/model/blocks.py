"""A model as data: an ordered list of blocks, each a plain function with its weights, inputs and outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Literal, Mapping, Sequence

from pipetune.model.ops import Array, Ops
from pipetune.model.scope import Scope

# precision -> (weights, arithmetic). Blocks cast by hand, since frameworks differ in how they cast.
DTYPES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "mixed_float16": ("float32", "float16"),
    "mixed_bfloat16": ("float32", "bfloat16"),
}


@dataclass(frozen=True)
class Parameter:
    """One tensor, under its Hugging Face name and in Hugging Face's layout (matrices are [out, in])."""

    name: str
    shape: tuple[int, ...]
    kind: Literal["matrix", "table", "bias", "norm_weight"]
    in_head: bool = False  # may be absent from a pretrained checkpoint, and learns at the head's learning rate
    trainable: bool = True  # a frozen weight is used and saved, but has no gradient and no moments
    is_adapter: bool = False  # is in no pretrained checkpoint, and a saved model merges it into its matrix
    has_effect: bool = True  # False for a frozen bias that the forward pass may leave out
    zeroed: bool = False  # starts at zero, whatever the checkpoint holds
    stddev: float | None = None  # of its random values, where that is not the model's
    initial_values: tuple[float, ...] | None = None  # where they are not random

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return self.kind in ("matrix", "table")


@dataclass(frozen=True)
class Block:
    """One step of a model: `function(scope, *inputs)` gives its output, or a tuple of several.

    An input is named after an int32 array of the micro-batch, or after the latest output of that name. A later block
    must read each output. Those of the last block are the model's: float32, with rows as their first axis.
    """

    name: str  # unique, such as hid_3
    kind: str | None  # the name that `pipeline.stages` uses; None for a block that stays with the one before it
    function: Callable[..., Any]
    config: Any  # hashable: blocks with the same function and config can share compiled code
    inputs: Sequence[str]
    outputs: Sequence[str]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # by their role in the block
    flops_per_token: float = 0  # in the forward pass
    saved_per_token: float = 0  # values kept for the backward pass, attention weights aside
    attention_heads: int = 0  # each keeps weights in proportion to the row's length
    width: int = 0  # values per token that the block hands on
    # In rows with a side for sources and one for targets, the block's own. Its figures take the two to be equally long.
    side: Literal["source", "target", None] = None
    seeds: int = 8  # set aside for its calls of dropout
    attends_in_chunks: bool = False  # a long row then keeps only some of its attention weights
    relative_terms: tuple[int, int] = (0, 0)  # values kept for each token and bucket of offsets, and the most buckets
    # Published models of its family have huge activations, so a forward pass in bfloat16 turns their gradients.
    has_outliers: bool = False

    @property
    def is_layer(self) -> bool:
        """Returns whether it is one of the transformer's layers, which have nearly all of a model's arithmetic."""
        return self.kind in ("hid", "enc", "dec")

    @property
    def reads(self) -> list[str]:
        """The dropout seed, int32 [1, 2], passes through every block, which hands on the next block's."""
        return [*self.inputs, "seed"]

    @property
    def writes(self) -> list[str]:
        return [*self.outputs, "seed"]

    def weights_from(self, by_name: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the weights that the forward pass uses, by role."""
        return {role: by_name[parameter.name] for role, parameter in self.parameters.items() if parameter.has_effect}

    def apply(
        self, ops: Ops, weights: Mapping[str, Array], arrays: Sequence[Array], dtype: str, training: bool
    ) -> list[Array]:
        """What the block `writes`, from what it `reads` and its weights by role, with arithmetic in `dtype`."""
        *inputs, seed = arrays
        used = {role: weights[role] for role, parameter in self.parameters.items() if parameter.has_effect}
        outputs = self.function(Scope(ops, self.config, used, dtype, seed[0] if training else None), *inputs)
        next_seed = seed + ops.asarray([[0, self.seeds]], "int32")
        return [*outputs, next_seed] if len(self.outputs) > 1 else [outputs, next_seed]


def run_blocks(
    blocks: Sequence[Block], inputs: Mapping[str, Array], call: Callable[[Block, list[Array]], Sequence[Array]]
) -> dict[str, Array]:
    """`inputs`, with all that the blocks write on top. `call(block, arrays)` runs one block as `Block.apply` does."""
    arrays = dict(inputs)
    for block in blocks:
        arrays.update(zip(block.writes, call(block, [arrays[name] for name in block.reads])))
    return arrays


def forward(
    ops: Any, blocks: Sequence[Block], weights: Mapping[str, Array], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """`run_blocks` in float32 and without dropout. `weights` are by their Hugging Face names."""

    def call(block: Block, arrays: list[Array]) -> list[Array]:
        return block.apply(ops, block.weights_from(weights), arrays, "float32", training=False)

    return run_blocks(blocks, inputs, call)


def with_backward_pass(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks that have a trainable weight, or that read what depends on one."""
    found = []
    depending: set[str] = set()
    for block in blocks:
        if any(parameter.trainable for parameter in block.parameters.values()) or depending & set(block.inputs):
            found.append(block)
            depending.update(block.outputs)
    return found


def parameters_of(blocks: Iterable[Block]) -> list[Parameter]:
    """Each tensor once, though several blocks may share it."""
    return list({p.name: p for block in blocks for p in block.parameters.values()}.values())


def frozen_parameters(blocks: Iterable[Block]) -> list[Parameter]:
    """Returns the parameters that are used but not trained."""
    return [parameter for parameter in parameters_of(blocks) if parameter.has_effect and not parameter.trainable]


def parameter_count(blocks: Iterable[Block]) -> int:
    return sum(parameter.size for parameter in parameters_of(blocks))


def model_width(blocks: Sequence[Block]) -> int:
    return max(block.width for block in blocks)


def dense_parameters(role: str, name: str, inputs: int, outputs: int, *, in_head: bool = False) -> dict[str, Parameter]:
    return {
        f"{role}_weight": Parameter(f"{name}.weight", (outputs, inputs), "matrix", in_head),
        f"{role}_bias": Parameter(f"{name}.bias", (outputs,), "bias", in_head),
    }


def norm_parameters(role: str, name: str, width: int) -> dict[str, Parameter]:
    return {
        f"{role}_weight": Parameter(f"{name}.weight", (width,), "norm_weight"),
        f"{role}_bias": Parameter(f"{name}.bias", (width,), "bias"),
    }
