"""T5's sizes, read from its Hugging Face config, and the blocks that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np

from pipetune.model.blueprint import BlockSpec, Parameter
from pipetune.model.encoder_spec import ACTIVATIONS
from pipetune.utilities.errors import UserError

SHARED, OWN_HEAD = "shared.weight", "lm_head.weight"
FLOAT16_OBJECTION = (
    "T5's feed-forward outputs exceed float16's range and turn into NaN, which no loss scale can prevent. "
    "Use --precision float32, or mixed_bfloat16 on a CPU or GPU."
)


@dataclass(frozen=True)
class T5Spec:
    vocabulary: int
    width: int
    heads: int
    head_width: int
    inner_width: int
    encoder_blocks: int
    decoder_blocks: int
    activation: str
    is_gated: bool
    dropout: float
    epsilon: float
    buckets: int
    max_distance: int
    start_id: int
    end_id: int
    scales_output: bool
    has_own_head: bool  # or else the output layer is the word table

    @classmethod
    def from_config(cls, config: Mapping[str, Any], name: str, dropout: float | None = None) -> T5Spec:
        if config.get("model_type") != "t5":
            raise UserError(
                f"The model {name} is of type '{config.get('model_type')}', but text_to_text needs a T5. "
                "Choose a --model such as google/flan-t5-small."
            )
        sizes = ("vocab_size", "d_model", "num_heads", "d_kv", "d_ff", "num_layers")
        if not all(config.get(key) for key in sizes):
            raise UserError(f"The config.json of {name} must have {', '.join(sizes)}. Choose another --model.")
        feed_forward = config.get("feed_forward_proj", "relu")
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.replace("gated-", "")
        if activation not in ACTIVATIONS:
            raise UserError(f"The model {name} has feed_forward_proj '{feed_forward}', which is not supported.")
        scales_output = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
        return cls(
            **dict(zip(("vocabulary", "width", "heads", "head_width", "inner_width"), map(config.__getitem__, sizes))),
            encoder_blocks=config["num_layers"],
            decoder_blocks=config.get("num_decoder_layers") or config["num_layers"],
            activation=ACTIVATIONS[activation],
            is_gated=feed_forward.startswith("gated-"),
            dropout=config.get("dropout_rate", 0.1) if dropout is None else dropout,
            epsilon=config.get("layer_norm_epsilon", 1e-6),
            buckets=config.get("relative_attention_num_buckets", 32),
            max_distance=config.get("relative_attention_max_distance", 128),
            start_id=config.get("decoder_start_token_id") or 0,
            end_id=config.get("eos_token_id", 1),
            scales_output=scales_output,
            has_own_head=not scales_output,
        )


def bucket_of(offsets: np.ndarray, buckets: int, max_distance: int, *, looks_ahead: bool) -> np.ndarray:
    """The row of the position-bias table for each offset, which is the key's position less the query's."""
    count = buckets // 2 if looks_ahead else buckets
    distances, exact = np.abs(offsets) if looks_ahead else np.maximum(-offsets, 0), count // 2
    # In float32, as the weights were trained: some distances lie on a bucket's very border.
    logarithms = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(np.log(max_distance / exact))
    far = np.minimum(exact + (logarithms * (count - exact)).astype(np.int32), count - 1)
    return (np.where(distances < exact, distances, far) + count * (looks_ahead & (offsets > 0))).astype(np.int32)


def _stack_block(spec: T5Spec, stack: str, index: int) -> BlockSpec:
    width, joined, inner = spec.width, spec.heads * spec.head_width, spec.inner_width
    attention = {"q": (joined, width), "k": (joined, width), "v": (joined, width), "o": (width, joined)}
    expansions = {"wi_0": (inner, width), "wi_1": (inner, width)} if spec.is_gated else {"wi": (inner, width)}
    layers = [
        ("self", "SelfAttention", attention),
        *[("cross", "EncDecAttention", attention)] * (stack == "decoder"),
        ("feed", "DenseReluDense", {**expansions, "wo": (width, inner)}),
    ]
    parameters = {}
    for number, (role, module, matrices) in enumerate(layers):
        prefix = f"{stack}.block.{index}.layer.{number}"
        parameters[f"{role}_norm"] = Parameter(f"{prefix}.layer_norm.weight", (width,), "gain")
        for matrix, shape in matrices.items():
            parameters[f"{role}_{matrix}_weight"] = Parameter(f"{prefix}.{module}.{matrix}.weight", shape, "matrix")
    # Costs are per token of source and target together, of which a block sees about half.
    flops, saved = sum(p.size for p in parameters.values()), 4 * width * len(layers) + inner * (1 + len(expansions))
    return BlockSpec(f"{stack[:3]}_{index}", stack[:3], parameters, flops, saved, spec.heads // 2, width)


def t5_blocks(spec: T5Spec) -> list[BlockSpec]:
    """`emb` has the position-bias tables and hands the biases on as activations, so only `head` shares a weight."""
    words, bias_shape = Parameter(SHARED, (spec.vocabulary, spec.width), "table"), (spec.buckets, spec.heads)
    biases = {
        f"{stack}_bias": Parameter(
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", bias_shape, "bias"
        )
        for stack in ("encoder", "decoder")
    }
    head = {
        "norm": Parameter("decoder.final_layer_norm.weight", (spec.width,), "gain", in_head=True),
        "output_weight": Parameter(OWN_HEAD, words.shape, "matrix", in_head=True) if spec.has_own_head else words,
    }
    memory_norm = {"norm": Parameter("encoder.final_layer_norm.weight", (spec.width,), "gain")}
    return [
        BlockSpec("emb", "emb", {"word": words, **biases}, 20 * spec.width, spec.width, width=spec.width),
        *(_stack_block(spec, "encoder", index) for index in range(spec.encoder_blocks)),
        BlockSpec("memory", None, memory_norm, width=spec.width),
        *(_stack_block(spec, "decoder", index) for index in range(spec.decoder_blocks)),
        BlockSpec("head", "head", head, words.size, spec.vocabulary),
    ]
