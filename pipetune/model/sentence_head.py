"""What Sentence Transformers puts after an encoder: pooling over a text's tokens, and then modules such as Dense.

If the pooling leaves out the prompt, it reads `prompt_lengths` [rows, slots]: the tokens before each text itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pipetune.model.attention import same_segment, segments_at_slots
from pipetune.model.blocks import Block, Parameter, dense_parameters, norm_parameters
from pipetune.model.encoder import encoder_blocks, mean_over_groups
from pipetune.model.families.base import EncoderConfig
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import Scope, activate, flatten, unflatten

EMBEDDING = "sentence_embedding"  # the name of an embedder's output, in ONNX too
PROMPT_LENGTHS = "prompt_lengths"

_SMALLEST_NORM = 1e-12  # as in PyTorch's `normalize`
_LAYER_NORM_EPSILON = 1e-5  # PyTorch's default, which the LayerNorm module keeps


@dataclass(frozen=True)
class Module:
    """One step after the pooling."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    inputs: int
    outputs: int
    activation: str | None = None
    has_bias: bool = True
    has_residual: bool = False


@dataclass(frozen=True)
class SentenceHead:
    """The pooling and the modules of one model. Several pooling modes give vectors that are joined end to end."""

    encoder_width: int
    encoder_length: int  # the most tokens of a text
    pooling_modes: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    modules: tuple[Module, ...] = ()

    @property
    def pooled_width(self) -> int:
        return self.encoder_width * len(self.pooling_modes)

    @property
    def width(self) -> int:
        return self.modules[-1].outputs if self.modules else self.pooled_width

    @property
    def is_normalised(self) -> bool:
        return bool(self.modules) and self.modules[-1].kind == "Normalize"

    @property
    def module_names(self) -> list[str]:
        """Each module's folder in a saved model, which also begins the names of its tensors."""
        return [f"{number}_{module.kind}" for number, module in enumerate(self.modules, 2)]

    @property
    def parameters(self) -> dict[str, Parameter]:
        parameters: dict[str, Parameter] = {}
        for name, module in zip(self.module_names, self.modules):
            if module.kind == "LayerNorm":
                parameters.update(norm_parameters(name, f"{name}.norm", module.inputs))
            if module.kind != "Dense":
                continue
            parameters.update(dense_parameters(name, f"{name}.linear", module.inputs, module.outputs))
            if not module.has_bias:
                del parameters[f"{name}_bias"]
            if module.has_residual and module.inputs != module.outputs:
                shape = (module.outputs, module.inputs)
                parameters[f"{name}_residual_weight"] = Parameter(f"{name}.residual.weight", shape, "matrix")
        return parameters


def unit_vectors(ops: Ops, x: Array) -> Array:
    """Divides each row of x [texts, width] by its length. A row of zeros stays as it is."""
    squared_lengths = ops.sum(ops.square(x), 1, keepdims=True)
    return x / ops.sqrt(ops.maximum(squared_lengths, _SMALLEST_NORM**2))


def _running_maxima(ops: Ops, hidden: Array, segments: Array, positions: Array, longest: int) -> Array:
    """Gives each token the maximum over itself and the rest of its segment, by looking twice as far in each step.

    Masking the tokens for each slot would take an array of [rows, slots, length, width].
    """
    x = flatten(ops, hidden)
    flat_segments = ops.reshape(segments, [-1])
    flat_positions = ops.reshape(positions, [-1])
    count = ops.shape(flat_positions)[0]
    tokens = ops.arange(count)
    for step in range((longest - 1).bit_length()):
        distance = 2**step
        ahead = ops.minimum(tokens + distance, count - 1)
        is_in_segment = ops.equal(ops.take(flat_segments, ahead), flat_segments)
        is_in_row = ops.equal(ops.take(flat_positions, ahead), flat_positions + distance)
        jumps = ops.astype(is_in_segment, "int32") * ops.astype(is_in_row, "int32") * distance
        x = ops.maximum(x, ops.take(x, tokens + jumps))
    return unflatten(ops, x, segments)


def _token_weights(ops: Ops, mode: str, members: Array, positions: Array, first: Array | float) -> Array:
    """Returns each token's weight in each slot's vector, [rows, slots, length]. Pooling starts at position `first`."""
    if mode in ("cls", "max"):
        return members * ops.astype(ops.equal(positions, first), "float32")
    if mode == "lasttoken":
        return members * ops.astype(ops.equal(positions + 1, ops.sum(members, 2, keepdims=True)), "float32")
    weights = members * ops.clip(positions - first + 1, 0, 1)
    if mode == "weightedmean":
        weights = weights * (positions + 1)
    total = ops.maximum(ops.sum(weights, 2, keepdims=True), 1)
    return weights / (ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def pool(
    scope: Scope[SentenceHead],
    hidden: Array,
    segments: Array,
    positions: Array,
    slots: Array,
    prompt_lengths: Array | None = None,
) -> Array:
    """Turns [rows, length, width] into float32 [rows, slots, pooled width]."""
    ops = scope.ops
    hidden = ops.astype(hidden, "float32")
    members = ops.astype(same_segment(ops, segments_at_slots(ops, segments, slots), segments), "float32")
    token_positions = ops.astype(positions, "float32")[:, None, :]
    first = 0.0 if prompt_lengths is None else ops.astype(prompt_lengths, "float32")[:, :, None]
    vectors = []
    for mode in scope.config.pooling_modes:
        states = hidden
        if mode == "max":
            states = _running_maxima(ops, hidden, segments, positions, scope.config.encoder_length)
        vectors.append(ops.matmul(_token_weights(ops, mode, members, token_positions, first), states))
    return vectors[0] if len(vectors) == 1 else ops.concatenate(vectors, 2)


def _dense(scope: Scope[SentenceHead], name: str, module: Module, x: Array) -> Array:
    result = scope.dense(name, x)
    if module.activation == "sigmoid":
        result = scope.ops.sigmoid(result)
    elif module.activation:
        result = activate(scope.ops, module.activation, result)
    if not module.has_residual:
        return result
    return result + (x if module.inputs == module.outputs else scope.dense(f"{name}_residual", x))


def apply_modules(scope: Scope[SentenceHead], pooled: Array, groups: Array | None = None) -> Array:
    """Returns float32 [rows, slots, width]. Given `groups`, it averages over each text's segments."""
    ops = scope.ops
    x = ops.astype(flatten(ops, pooled), "float32")
    for name, module in zip(scope.config.module_names, scope.config.modules):
        if module.kind == "Dense":
            x = _dense(scope, name, module, x)
        elif module.kind == "LayerNorm":
            x = scope.layer_norm(name, x, _LAYER_NORM_EPSILON)
        else:
            x = unit_vectors(ops, x)
    return unflatten(ops, x if groups is None else mean_over_groups(ops, x, groups), pooled)


def _pool_block(head: SentenceHead) -> Block:
    inputs = ["hidden", "segments", "positions", "slots"]
    if not head.pools_prompt:
        inputs.append(PROMPT_LENGTHS)
    return Block("pool", "pool", pool, head, tuple(inputs), ("pooled",), width=head.encoder_width)


def embedder_blocks(config: EncoderConfig, head: SentenceHead) -> list[Block]:
    """Returns the blocks of a model that gives one vector for each text."""
    last = Block("head", "head", apply_modules, head, ("pooled",), (EMBEDDING,), head.parameters)
    return [*encoder_blocks(config), _pool_block(head), last]


def cross_encoder_blocks(config: EncoderConfig, head: SentenceHead) -> list[Block]:
    """Returns the blocks of a model whose modules end in one score, with the inputs and outputs of a classifier's."""
    last = Block("head", "head", apply_modules, head, ("pooled", "groups"), ("logits",), head.parameters)
    return [*encoder_blocks(config), _pool_block(head), last]
